"""A fixed mask: the measurement of inpainting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.axes import Shape
from keras_cycle.operators.arrays import Array, Namespace
from keras_cycle.operators.linear import LinearOperator


def to_boolean_mask(values: ArrayLike, name: str) -> np.ndarray:
    """Returns `values` as booleans, or raises `ValueError` for the argument `name`."""
    values = np.asarray(values)
    if not (is_binary := np.isin(values, (0, 1))).all():
        raise ValueError(
            f"`{name}` must hold only True and False, or 1 and 0. Received: {values[~is_binary][0]}"
        )
    return values.astype(bool)


class Mask(LinearOperator):
    """Keeps the observed values and sets the others to zero.

    >>> Mask([True, False, True])([[4.0, 5.0, 6.0]])
    array([[4., 0., 6.]])

    Args:
        observed: True (or 1) where a value is measured. It has the shape of one target, or its
            spatial shape if all channels share the mask.
        noise: Standard deviation of the Gaussian noise added to the observed values.
        poisson_gain: As for `Operator`.
    """

    def __init__(self, observed: ArrayLike, noise: float = 0.0, poisson_gain: float = 0.0) -> None:
        super().__init__(noise, poisson_gain)
        observed = to_boolean_mask(observed, "observed")
        if observed.all() or not observed.any():
            raise ValueError(
                "A mask must keep some values and hide others. "
                f"Received: {np.count_nonzero(observed)} of {observed.size} observed"
            )
        self.observed = observed

    def get_mask(self, target_shape: Sequence[int]) -> np.ndarray:
        target_shape = tuple(target_shape)
        if self.observed.shape in (target_shape, (*target_shape, 1)):
            return self.observed.reshape(target_shape)
        axes = self.get_axes(target_shape)
        sides = axes.get_spatial_shape(target_shape)
        one_channel_shape = axes.replace_spatial((1,) * len(target_shape), sides)
        if self.observed.shape not in (sides, one_channel_shape):
            raise ValueError(
                f"The mask must have the shape of one target, {target_shape}, with or without its "
                f"channel axis. Received: {self.observed.shape}"
            )
        return np.broadcast_to(self.observed.reshape(one_channel_shape), target_shape)

    def forward(self, targets: Array, xp: Namespace = np) -> Array:
        mask = xp.array(self.get_mask(targets.shape[1:]).copy())
        return xp.where(mask, targets, xp.zeros_like(targets))

    def apply_adjoint(self, measurements: Array, target_shape: Shape, xp: Namespace = np) -> Array:
        return self.forward(measurements, xp)

    def apply_pseudoinverse(
        self, measurements: Array, target_shape: Shape, xp: Namespace = np
    ) -> Array:
        """Returns the masked measurements: an orthogonal projection is its own pseudoinverse."""
        return self.forward(measurements, xp)

    def add_noise(self, measurements: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return self.forward(super().add_noise(measurements, generator))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"observed": self.observed.tolist()}

    def __repr__(self) -> str:
        return (
            f"Mask({self.observed.sum()} of {self.observed.size} observed, {self._format_noise()})"
        )
