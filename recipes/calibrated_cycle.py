"""The paper's model, mended."""

import math
from collections.abc import Mapping
from typing import Any

import keras

import keras_cycle as kc
from keras_cycle import Apply, Term, Update
from keras_cycle_recipes.calibrated import CalibratedRecipe, Entries

_PATCH_SIZE = 2


class CalibratedCycle(CalibratedRecipe):
    """Calibrated: a one-pass generator trained by proper scores, and an encoder that inverts it.

    The latent is as large as the null space. As in the paper, no term trains both networks, so
    they cannot agree on a hidden code.
    """

    name = "calibrated-cycle"

    moments_weight: float = 0.3
    crps_weight: float = kc.setting(1.0, "Weight of the CRPS of each value.", search=(0.3, 3.0))
    energy_weight: float = kc.setting(1.0, "Weight of the whole target's energy score.")
    patch_weight: float = kc.setting(1.0, "Weight of the energy score of an image's patches.")
    generator_steps: int = kc.setting(
        3, "Generator updates for each of the encoder's.", search=(1, 6), least=1
    )

    def create_entries(
        self, task: kc.Task, code_shape: tuple, map_options: Mapping[str, Any]
    ) -> Entries:
        *sides, channels = code_shape
        maps = {
            name: kc.layers.OnePassMap(
                [kc.networks.refiner(code_shape, self.size, channels)], **map_options
            )
            for name in ("generator", "encoder")
        }
        noise = kc.layers.LatentNoise(maps["generator"].get_latent_shape(code_shape))
        values = {
            "other_latent": Apply(noise, "measurement"),
            "other": Apply("generator", "context", "other_latent"),
            "draws": Apply(kc.layers.StackDraws(), "generated", "other"),
            "encoded": Apply("encoder", "context", "target", mode="encode"),
            "cycled_latent": Apply("encoder", "context", "generated", mode="encode"),
        }

        # An energy score grows with the root of the number of values in it.
        energy_weight = self.energy_weight / math.sqrt(task.targets[0].size)
        patch_weight = self.patch_weight / math.sqrt(_PATCH_SIZE ** len(sides) * channels)
        if not sides or any(side is not None and side <= _PATCH_SIZE for side in sides):
            patch_weight = 0.0
        patch_energy = kc.losses.EnergyScore(_PATCH_SIZE)
        scores = {
            "crps": Term(kc.losses.CRPS(), "draws", "target", self.crps_weight),
            "energy": Term(kc.losses.EnergyScore(), "draws", "target", energy_weight),
            "patch_energy": Term(patch_energy, "draws", "target", patch_weight),
        }
        l1 = keras.losses.MeanAbsoluteError()
        cycle = {"latent_reconstruction": Term(l1, "cycled_latent", "latent")}
        updates = {
            "generator": Update(
                ["conditioner", "generator"], ["moments", *scores], self.generator_steps, decay=True
            ),
            "encoder": Update(["encoder"], list(cycle), decay=True),
        }
        return Entries(maps, values, scores | cycle, updates)
