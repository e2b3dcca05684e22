"""A censored mixture of logistics for each value, given the values drawn before it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras_cycle as kc
from keras_cycle import Apply, Term
from keras_cycle_recipes.calibrated import CalibratedRecipe, Entries

# A position's values are drawn in turn, each from all the earlier ones, at a quadratic cost.
_MAX_SLOT_COUNT = 1024
# With more, the order of a signal would not repeat within a tile.
_MAX_GROUP_COUNT = 64
# The smallest difference that the networks' inputs show, relative to the linear baseline's error.
_RELATIVE_RESOLUTION = 0.05


class Autoregressive(CalibratedRecipe):
    """Calibrated: draws value after value, with exact atoms, steps, bounds and likelihood."""

    name = "autoregressive"

    width: int = kc.setting(
        64, "Channels of the networks that run for each draw.", least=1, tiny=8, paper=128
    )
    blocks: int = kc.setting(1, "Residual blocks for each value.", search=(1, 3), least=1, paper=3)
    components: int = kc.setting(4, "Logistics in each mixture.", search=(3, 10), least=1, tiny=2)
    groups: int = kc.setting(
        16, "Groups in which positions are drawn: a power of two.", search=[16, 64], least=2, tiny=4
    )
    likelihood_weight: float = kc.setting(
        0.3, "Weight of the negative log-likelihood per value.", search=(0.1, 3.0)
    )

    @classmethod
    def choose_defaults(
        cls, preset: str, measurement_shape: tuple, target_shape: tuple
    ) -> dict[str, Any]:
        defaults = super().choose_defaults(preset, measurement_shape, target_shape)
        if preset == "small" and len(target_shape) == 1:
            defaults |= {"width": 32, "blocks": 2, "components": 10, "learning_rate": 0.005}
        return defaults

    def build(self, task: kc.Task) -> kc.CycleModel:
        if self.groups.bit_count() != 1 or self.groups > _MAX_GROUP_COUNT:
            raise ValueError(
                f"`groups` must be a power of two <= {_MAX_GROUP_COUNT}. Received: {self.groups}"
            )
        return super().build(dataclasses.replace(task, models_support=True))

    def get_map_options(
        self, frame: kc.layers.Frame, code_shape: tuple, typical_error: float
    ) -> dict[str, Any]:
        if code_shape[-1] > _MAX_SLOT_COUNT:
            raise ValueError(
                f"`autoregressive` takes at most {_MAX_SLOT_COUNT} values in a vector, or in a "
                "block of one measured sample. State the `axes` of a signal or an image, or use "
                f"`flow-matching`. Received: {code_shape[-1]}"
            )
        resolution = _RELATIVE_RESOLUTION * typical_error
        return super().get_map_options(frame, code_shape, typical_error) | {
            "block_model": kc.layers.BlockModel.from_frame(frame, code_shape[-1], resolution),
            "group_count": self.groups,
        }

    def create_entries(
        self, task: kc.Task, code_shape: tuple, map_options: Mapping[str, Any]
    ) -> Entries:
        networks = kc.networks.create_autoregressive_networks(
            code_shape, map_options["block_model"], self.size, self.components, self.groups
        )
        pair = "generator", "context", "target"
        values = {
            "generated": Apply("generator", "context", "latent", "measurement"),
            "encoded": Apply(*pair, "latent", "measurement", mode="encode"),
            "log_density": Apply(*pair, "measurement", mode="log_density"),
        }
        loss = kc.losses.NegativeLogLikelihood()
        return Entries(
            {"generator": kc.layers.AutoregressiveMap(networks, **map_options)},
            values,
            {"likelihood": Term(loss, "log_density", weight=self.likelihood_weight)},
            stopping=kc.callbacks.EarlyStoppingWithCooldown("likelihood", is_logarithmic=True),
        )
