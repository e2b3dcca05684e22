"""rcGAN's feedback from the spread of validation draws to the weight of the spread's reward."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_cycle import backend
from keras_cycle.backend import serializable
from keras_cycle.layers import SpreadReward
from keras_cycle.models.training.batches import read_cases
from keras_cycle.models.training.callback import TrainingCallback
from keras_cycle.models.training.scores import sample_unchecked

_NUM_DRAWS = 8
# A true posterior's single draw has 2P / (P + 1) times the squared error of its mean of P.
_EXPECTED_DECIBELS = 10 * math.log10(2 * _NUM_DRAWS / (_NUM_DRAWS + 1))
_MAX_CASES, _MAX_VALUES = 2000, 2**17
# Above 2.17, the reward outgrows the L1 error and the spread has no optimum.
_MAX_MULTIPLIER = 2.0


@serializable
class SpreadController(TrainingCallback):
    """Adjusts each `SpreadReward` until the mean of 8 validation draws beats one draw by 2.5 dB.

    Its only state is the layer's `multiplier`, which is saved with the model's weights.

    Args:
        interval_steps: The number of training steps between two adjustments.
        gain: The change of the multiplier for each decibel that is missing.
    """

    needs_validation = True

    def __init__(self, interval_steps: int = 200, gain: float = 0.1) -> None:
        super().__init__()
        self.interval_steps, self.gain = interval_steps, gain

    def on_train_begin(self, logs: Any = None) -> None:
        self._cases: Sequence[np.ndarray] = ()

    def get_max_steps(self) -> float:
        return self.interval_steps - self.position.step % self.interval_steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        source = self.model.fit_context.validation_data
        if source is None or self.position.step % self.interval_steps:
            return
        self._cases = self._cases or read_cases(source, _MAX_CASES, _MAX_VALUES)
        decibels = backend.get_replicas(self.model).broadcast_object(self._measure_decibels())
        for layer in self.model.table.value_layers:
            if isinstance(layer, SpreadReward) and math.isfinite(decibels):
                multiplier = layer.multiplier.numpy() + self.gain * (_EXPECTED_DECIBELS - decibels)
                layer.multiplier.assign(float(np.clip(multiplier, 0, _MAX_MULTIPLIER)))

    def _measure_decibels(self) -> float:
        """Returns the squared error of single draws over that of their mean."""
        measurements, targets = self._cases
        draws = sample_unchecked(self.model, measurements, _NUM_DRAWS, self.position.step)
        errors = (draws - targets.reshape(draws[:, :1].shape)).astype(float)
        with np.errstate(all="ignore"):
            ratio = np.nanmean(errors**2) / np.nanmean(errors.mean(axis=1) ** 2)
        return float(10 * np.log10(ratio))

    def get_config(self) -> dict[str, Any]:
        return {"interval_steps": self.interval_steps, "gain": self.gain}
