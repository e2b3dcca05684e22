"""Average pooling: the measurement of super-resolution."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.operators.arrays import Array, Namespace, slice_axis
from keras_cycle.operators.linear import LinearOperator


class Downsample(LinearOperator):
    """Averages each block of samples.

    >>> Downsample(2)([[[1, 2], [3, 6]]])
    array([[[3.]]])
    >>> Downsample((2, 1))([[[1, 2], [3, 6]]])
    array([[[2., 4.]]])

    Args:
        factor: The side of a block, or one side for each spatial axis. It must divide the
            targets' sides.
        noise: Standard deviation of the Gaussian noise added to each average.
        poisson_gain: As for `Operator`.
    """

    halo_size = 0

    def __init__(
        self, factor: int | Sequence[int] = 2, noise: float = 0.0, poisson_gain: float = 0.0
    ) -> None:
        super().__init__(noise, poisson_gain)
        factors = np.ravel(factor).tolist()
        if not (
            all(isinstance(entry, int) and entry >= 1 for entry in factors)
            and math.prod(factors) >= 2
            and len(factors) <= 3
        ):
            raise ValueError(
                "`factor` must be an integer, 2 or more, or a positive integer for each of up to "
                f"three spatial axes, not all 1. Received: {factor}"
            )
        self.factor: int | Shape = tuple(factors) if np.ndim(factor) else factors[0]
        self._implied_spatial_rank = None if isinstance(self.factor, int) else len(factors)
        self.stride = self.factor if isinstance(self.factor, int) else None

    def forward(self, targets: Array, xp: Namespace = np) -> Array:
        factors = self._get_factors_by_axis(targets.shape[1:])
        # Strided sums are several times faster than a mean over short axes.
        for axis, factor in factors.items():
            first, *others = (
                slice_axis(targets, axis, slice(offset, None, factor)) for offset in range(factor)
            )
            targets = sum(others, first)
        return targets / math.prod(factors.values())

    def apply_adjoint(self, measurements: Array, target_shape: Shape, xp: Namespace = np) -> Array:
        block_size = math.prod(self._get_factors_by_axis(target_shape).values())
        return self.apply_pseudoinverse(measurements, target_shape, xp) / block_size

    def apply_pseudoinverse(
        self, measurements: Array, target_shape: Shape, xp: Namespace = np
    ) -> Array:
        """Returns each measured value, repeated over its block."""
        for axis, factor in self._get_factors_by_axis(target_shape).items():
            measurements = xp.repeat(measurements, factor, axis=axis)
        return measurements

    def get_strides(self) -> Shape | None:
        if isinstance(self.factor, int):
            return super().get_strides()
        return self.factor if self.axis_spec is None else self._expand_factor(self.axis_spec)

    def get_block_shape(self) -> Shape | None:
        return self.get_strides()

    def _expand_factor(self, axes: AxisSpec) -> Shape:
        """Returns one factor for each spatial axis of `axes`."""
        if isinstance(self.factor, int):
            return (self.factor,) * axes.spatial_rank
        if len(self.factor) != axes.spatial_rank:
            raise ValueError(
                f"`factor` must be one number, or one for each of the {axes.spatial_rank} spatial "
                f"axes of {axes}. State other axes with --axes. Received: factor={self.factor}"
            )
        return self.factor

    def _get_factors_by_axis(self, target_shape: Shape) -> dict[int, int]:
        """Maps each spatial axis of a batch to its factor, which must divide the axis's size."""
        spatial_axes = self.get_spatial_axes(target_shape)
        axes = self.get_axes(target_shape)
        sides, factors = axes.get_spatial_shape(target_shape), self._expand_factor(axes)
        if any(side and side % factor for side, factor in zip(sides, factors, strict=True)):
            raise ValueError(
                f"Downsampling by {' x '.join(map(str, factors))} needs sides that the factors "
                f"divide. Received: {' x '.join(map(str, sides))}"
            )
        return dict(zip(spatial_axes, factors, strict=True))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"factor": self.factor}

    def __repr__(self) -> str:
        return f"Downsample({self.factor}, {self._format_noise()})"
