"""Gaussian blur."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_cycle.axes import Shape
from keras_cycle.operators.arrays import (
    Array,
    Namespace,
    cast_like,
    multiply_along_axis,
    slice_axis,
)
from keras_cycle.operators.linear import LinearOperator

_TRUNCATION_SIGMAS = 4.0
# The pseudoinverse drops frequencies with a smaller gain, at which it would amplify rounding.
_MINIMUM_GAIN = 1e-3


class Blur(LinearOperator):
    """Convolves each channel with a Gaussian, reflecting the target at its edges.

    The result is that of `scipy.ndimage.gaussian_filter` over the spatial axes.

    Args:
        sigma: The Gaussian's standard deviation, in samples.
        noise: Standard deviation of the Gaussian noise added after blurring.
        poisson_gain: As for `Operator`.
    """

    stride = 1
    has_closed_form_inverse = True
    halo_size: int

    def __init__(self, sigma: float = 1.0, noise: float = 0.0, poisson_gain: float = 0.0) -> None:
        super().__init__(noise, poisson_gain)
        if not 0 < sigma < math.inf:
            raise ValueError(f"`sigma` must be a positive number of samples. Received: {sigma}")
        self.sigma = float(sigma)
        self.halo_size = int(_TRUNCATION_SIGMAS * self.sigma + 0.5)
        self._offsets = np.arange(-self.halo_size, self.halo_size + 1)
        kernel = np.exp(-0.5 * np.square(self._offsets / self.sigma))
        self._kernel = kernel / kernel.sum()

    def forward(self, targets: Array, xp: Namespace = np) -> Array:
        for axis in self.get_spatial_axes(targets.shape[1:]):
            side = targets.shape[axis]
            # `keras.ops.pad` has no symmetric mode on torch, nor one wider than the array.
            indices = np.pad(np.arange(side), self.halo_size, "symmetric")
            padded = xp.take(targets, indices, axis=axis)
            targets = sum(
                weight * slice_axis(padded, axis, slice(start, start + side))
                for start, weight in enumerate(self._kernel.tolist())
            )
        return targets

    def apply_adjoint(self, measurements: Array, target_shape: Shape, xp: Namespace = np) -> Array:
        # An even kernel with reflected edges makes a symmetric matrix.
        return self.forward(measurements, xp)

    def apply_pseudoinverse(
        self, measurements: Array, target_shape: Shape, xp: Namespace = np
    ) -> Array:
        """Inverts the blur at the frequencies that it attenuates by less than 1,000 times."""

        def invert(gains: np.ndarray) -> Array:
            is_kept = abs(gains) > _MINIMUM_GAIN
            inverse_gains = np.divide(1, gains, np.zeros_like(gains), where=is_kept)
            return cast_like(inverse_gains, measurements, xp)

        return self._filter_frequencies(measurements, target_shape, invert, xp)

    def apply_regularized_inverse(
        self,
        measurements: Array,
        target_shape: Shape,
        penalty: Array,
        xp: Namespace = np,
        steps: int = 0,
    ) -> Array:
        def invert(gains: np.ndarray) -> Array:
            gains = cast_like(gains, measurements, xp)
            return gains / (xp.square(gains) + penalty)

        return self._filter_frequencies(measurements, target_shape, invert, xp)

    def _filter_frequencies(
        self,
        values: Array,
        target_shape: Shape,
        compute_response: Callable[[np.ndarray], Array],
        xp: Namespace,
    ) -> Array:
        """Multiplies each frequency by `compute_response` of the blur's gain there.

        The discrete cosine transform (type II) diagonalises the operator.
        """
        gains = np.ones((1,) * (len(target_shape) + 1))
        transforms = {}
        for axis in self.get_spatial_axes(target_shape):
            side = target_shape[axis - 1]
            frequencies = np.pi / side * np.arange(side)
            cosines = np.cos(np.outer(frequencies, np.arange(side) + 0.5))
            transforms[axis] = cosines / np.linalg.norm(cosines, axis=1, keepdims=True)
            response = np.cos(np.outer(frequencies, self._offsets)) @ self._kernel
            gains = gains * response.reshape(side, *(1,) * (len(target_shape) - axis))

        for axis, transform in transforms.items():
            values = multiply_along_axis(values, transform, axis, xp)
        values = values * compute_response(gains)
        for axis, transform in transforms.items():
            values = multiply_along_axis(values, transform.T, axis, xp)
        return values

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"sigma": self.sigma}

    def __repr__(self) -> str:
        return f"Blur({self.sigma}, {self._format_noise()})"
