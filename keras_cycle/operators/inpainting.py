"""A gap at a new position in each case: the measurement of inpainting."""

from typing import Any

import numpy as np

from keras_cycle.operators.arrays import Array
from keras_cycle.operators.operator import Operator


class Inpainting(Operator):
    """Replaces a segment or a box of each case by NaN, at a uniformly random position.

    The position is part of the random measurement, so `add_noise` makes the gap and `forward` is
    the identity. All channels share the gap.

    >>> Inpainting(2).with_axes("X")([[1.0, 2.0, 3.0, 4.0, 5.0]], seed=1)
    array([[ 1., nan, nan,  4.,  5.]])

    Args:
        length: The side of the gap, in samples.
        noise: Standard deviation of the Gaussian noise added to the observed values.
        poisson_gain: As for `Operator`.
    """

    stride = 1
    halo_size = 0

    def __init__(self, length: int, noise: float = 0.0, poisson_gain: float = 0.0) -> None:
        super().__init__(noise, poisson_gain)
        if not isinstance(length, int | np.integer) or length < 1:
            raise ValueError(f"`length` must be an integer, 1 or more. Received: {length}")
        self.length = int(length)
        self.min_patch_size = 2 * self.length

    @property
    def has_noise(self) -> bool:
        return True

    def forward(self, targets: Array) -> Array:
        return targets

    def add_noise(self, measurements: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        case_count, *case_shape = measurements.shape
        sides = {axis: case_shape[axis - 1] for axis in self.get_spatial_axes(case_shape)}
        if max(sides.values()) <= self.length:
            raise ValueError(
                f"A gap of length {self.length} leaves nothing to observe: cases and patches must "
                f"be longer. Received: {' x '.join(map(str, sides.values()))} samples"
            )
        is_hidden = np.array(True)
        indices = np.ix_(*map(range, measurements.shape))
        for axis, side in sides.items():
            starts = generator.integers(max(side - self.length, 0) + 1, size=case_count)
            offsets = indices[axis] - np.take(starts, indices[0])
            is_hidden = is_hidden & (offsets >= 0) & (offsets < self.length)
        return np.where(is_hidden, np.nan, super().add_noise(measurements, generator))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"length": self.length}

    def __repr__(self) -> str:
        return f"Inpainting({self.length}, {self._format_noise()})"
