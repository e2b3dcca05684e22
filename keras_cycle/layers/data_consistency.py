"""The frame and the data-consistency step of a model that knows its linear operator.

Reference: Aggarwal, Mani and Jacob, "MoDL: model-based deep learning architecture for inverse
problems", 2019.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.frames import ScaledFrame, rescale
from keras_cycle.layers.null_space import project_into_bounds
from keras_cycle.layers.regularized_inverse import RegularizedInverse
from keras_cycle.layers.spatial import depth_to_space, space_to_depth

# Multiples of the frame's penalty, among which `DataConsistency.from_frame` chooses.
_PENALTY_FACTORS = 4.0 ** np.arange(8)
_MIN_TYPICAL_ERROR = 1e-5


@serializable
class PseudoinverseFrame(ScaledFrame):
    """The condition is the regularised pseudoinverse of the measurement, in the code's layout.

    Args:
        inverse: The operator.
        penalty: Regularises the pseudoinverse, lightly enough that it loses no information.
        is_exact: Whether measurements have no noise. `restore` then makes a target match its own.
    """

    def __init__(
        self, inverse: RegularizedInverse, penalty: float, is_exact: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.inverse, self.penalty, self.is_exact = inverse, penalty, is_exact

    def condition(self, measurements: Tensor) -> Tensor:
        center = ops.broadcast_to(self.target_scaling[0], (1, *self.inverse.target_shape))
        estimate = center + self._compute_correction(measurements, center)
        return space_to_depth(rescale(estimate, self.target_scaling), self.target_fold)

    def restore(self, measurements: Tensor, codes: Tensor) -> Tensor:
        if not self.is_exact:
            return super().restore(measurements, codes)
        targets = self._unscale_codes(codes)
        correct = functools.partial(self._compute_correction, measurements)
        if self.bounds:
            return project_into_bounds(targets, correct, self.support)
        return targets + correct(targets)

    def _compute_correction(self, measurements: Tensor, targets: Tensor) -> Tensor:
        return self.inverse.invert(measurements - self.inverse.measure(targets), self.penalty)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "inverse": keras.saving.serialize_keras_object(self.inverse),
            "penalty": self.penalty,
            "is_exact": self.is_exact,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"inverse": keras.saving.deserialize_keras_object(config["inverse"])})


@serializable
class DataConsistency(keras.Layer):
    """Maps `[codes, conditions]` of a `PseudoinverseFrame` to the correction `A+ (y - A x)`.

    The penalty of `A+` is learned, so the correction is partial where the noise is large.

    Args:
        inverse: The operator.
        scales: The frame's scale of each channel of a target.
        fold: The frame's `target_fold`.
        penalty: The initial penalty.
        typical_error: The root mean squared error of the corrected zero code.
    """

    def __init__(
        self,
        inverse: RegularizedInverse,
        scales: Any,
        fold: Sequence[int],
        penalty: float,
        typical_error: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.inverse, self.scales, self.fold = inverse, np.array(scales, "float32"), tuple(fold)
        self.penalty, self.typical_error = penalty, typical_error
        self.log_penalty_factor = self.add_weight((), "zeros", name="log_penalty_factor")
        self.built = True

    @classmethod
    def from_frame(
        cls, frame: PseudoinverseFrame, conditions: np.ndarray, codes: np.ndarray
    ) -> Self:
        """Returns the layer whose initial penalty best recovers `codes` from their `conditions`."""
        layer = cls(
            frame.inverse.clone(), frame.target_scaling[1], frame.target_fold, frame.penalty
        )
        starts, errors = ops.convert_to_tensor(conditions[..., : codes.shape[-1]]), {}
        for penalty in (frame.penalty * _PENALTY_FACTORS).tolist():
            estimates = ops.convert_to_numpy(layer._project(starts, penalty))
            errors[penalty] = float(np.sqrt(np.square(estimates - codes).mean()))
        layer.penalty = min(errors, key=errors.__getitem__)
        layer.typical_error = max(errors[layer.penalty], _MIN_TYPICAL_ERROR)
        return layer

    def get_typical_error(self) -> float:
        return self.typical_error

    def call(self, inputs: list[Tensor]) -> Tensor:
        codes, conditions = inputs
        return self._project(conditions - codes, self.penalty * ops.exp(self.log_penalty_factor))

    def _project(self, codes: Tensor, penalty: Tensor) -> Tensor:
        scales = ops.convert_to_tensor(self.scales)
        targets = self.inverse.project(depth_to_space(codes, self.fold) * scales, penalty)
        return space_to_depth(targets / scales, self.fold)

    def compute_output_spec(self, inputs: list[keras.KerasTensor]) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[0].shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "inverse": keras.saving.serialize_keras_object(self.inverse),
            "scales": self.scales.tolist(),
            "fold": self.fold,
            "penalty": self.penalty,
            "typical_error": self.typical_error,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"inverse": keras.saving.deserialize_keras_object(config["inverse"])})
