"""What the calibrated recipes share."""

import abc
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras

import keras_cycle as kc
from keras_cycle import Apply, Term, Update

# On a CPU, more steps on smaller batches learn faster than the reverse.
_MAX_POSITIONS_PER_BATCH = 4096
_MIN_BATCH_SIZE = 8
# Large whole cases, as in tomography, come in smaller batches, of about this many target values.
_MAX_VALUES_PER_BATCH, _MIN_LARGE_BATCH_SIZE = 2**17, 2
# A step on vectors costs mostly overhead, so a larger batch is nearly free.
_VECTOR_BATCH_SIZE = 256
# The minimum standard deviation of a value, relative to the linear baseline's typical error.
_MIN_RELATIVE_SCALE = 3e-3


class Entries(NamedTuple):
    """A recipe's own part of the model.

    By default, one update trains all networks on all terms, and stops once `moments` overfits.
    """

    maps: Mapping[str, kc.layers.LatentMap]
    values: Mapping[str, Apply]
    terms: Mapping[str, Term]
    updates: Mapping[str, Update] | None = None
    stopping: keras.callbacks.Callback | None = None


class CalibratedRecipe(kc.Recipe):
    """A conditioner that reads each measurement once, and a `LatentMap` that makes the draws.

    The conditioner corrects a linear estimate. Under a noise-free linear operator, they model its
    null space alone.
    """

    any_size = True

    epochs: int = kc.setting(
        20, "The maximum number of passes over the data.", least=1, tiny=1, paper=200
    )
    learning_rate: float = kc.setting(
        0.015, "The peak learning rate.", search=(2e-3, 3e-2), paper=0.005
    )
    weight_decay: float = kc.setting(0.05, "Decoupled weight decay.", search=(0.01, 0.3))
    conditioner_width: int = kc.setting(
        48, "Channels of the conditioner.", search=[32, 48, 64], least=1, tiny=8, paper=128
    )
    conditioner_blocks: int = kc.setting(3, "Its residual blocks.", least=1, tiny=1, paper=6)
    width: int = kc.setting(
        32, "Channels of the networks that run for each draw.", least=1, tiny=8, paper=96
    )
    blocks: int = kc.setting(3, "Their residual blocks.", search=(2, 5), least=1, tiny=1, paper=6)
    moments_weight: float = kc.setting(1.0, "Weight of the score of the mean and the scale.")

    @property
    def size(self) -> kc.networks.Size:
        return kc.networks.Size(self.width, self.blocks)

    @classmethod
    def choose_defaults(
        cls, preset: str, measurement_shape: tuple, target_shape: tuple
    ) -> dict[str, Any]:
        if preset != "small":
            return {}
        # The networks run on the coarser grid. A vector measurement has none.
        grids = [shape[:-1] for shape in (measurement_shape, target_shape) if len(shape) > 1]
        if not grids:
            return {"batch_size": _VECTOR_BATCH_SIZE}
        position_count = min(map(math.prod, grids))
        batch_size = 2 ** round(math.log2(_MAX_POSITIONS_PER_BATCH / position_count))
        preset_batch_size = cls.get_settings()["batch_size"].get_value(preset)
        limit = max(_MAX_VALUES_PER_BATCH // math.prod(target_shape), _MIN_LARGE_BATCH_SIZE)
        batch_size = max(batch_size, min(_MIN_BATCH_SIZE, limit))
        return {"batch_size": min(batch_size, preset_batch_size)}

    @abc.abstractmethod
    def create_entries(
        self, task: kc.Task, code_shape: tuple, map_options: Mapping[str, Any]
    ) -> Entries:
        """Returns entries that may use the values `context`, `latent` and `generated`.

        Args:
            task: The problem.
            code_shape: The shape of one code.
            map_options: Keyword arguments for each `LatentMap`.
        """

    def get_map_options(
        self, frame: kc.layers.Frame, code_shape: tuple, typical_error: float
    ) -> dict[str, Any]:
        """Returns `map_options`. `typical_error` is the linear baseline's, in the code's units."""
        return {
            "channels": code_shape[-1],
            "free": frame.get_free_mask(),
            "has_case_masks": frame.has_case_masks,
            "min_scale": _MIN_RELATIVE_SCALE * typical_error,
        }

    def build(self, task: kc.Task) -> kc.CycleModel:
        frame = task.null_space_frame()
        condition_shape, code_shape = task.shapes(frame)
        baseline = task.fit_baseline(frame)
        typical_error = 1.0 if baseline is None else baseline.get_typical_error()
        map_options = self.get_map_options(frame, code_shape, typical_error)
        entries = self.create_entries(task, code_shape, map_options)

        size = kc.networks.Size(self.conditioner_width, self.conditioner_blocks)
        conditioner = kc.networks.conditioner(
            condition_shape, code_shape, size, self.width, baseline, task.is_restoration
        )
        networks = {"conditioner": task.attach_backbone(conditioner, frame), **entries.maps}
        noise = kc.layers.LatentNoise(entries.maps["generator"].get_latent_shape(code_shape))
        values = {"context": Apply("conditioner", "measurement")}
        if frame.has_case_masks:
            append_mask = Apply(keras.layers.Concatenate(dtype="float32"), "features", "free_mask")
            values = {"features": values["context"], "context": append_mask}
        values |= {
            "moments": Apply("generator", "context", mode="moments"),
            "latent": Apply(noise, "measurement"),
            "generated": Apply("generator", "context", "latent"),
            **entries.values,
        }
        moments = Term(kc.losses.MomentMatching(), "moments", "target", self.moments_weight)
        terms = {"moments": moments, **entries.terms}
        updates = entries.updates or {"generator": Update(list(networks), list(terms), decay=True)}

        table = kc.Table(networks, values, terms, updates)
        stopping = entries.stopping or kc.callbacks.EarlyStoppingWithCooldown("moments")
        callbacks = [kc.callbacks.DivergenceRecovery(), stopping, kc.callbacks.Calibration()]
        model = kc.CycleModel(table=table, frame=frame, default_callbacks=callbacks)
        optimizer = kc.optimizers.Muon(
            self.learning_rate,
            scale_by_fan_in=True,
            beta_2=0.99,
            weight_decay=self.weight_decay,
            global_clipnorm=1.0,
        )
        model.compile(optimizer)
        return model
