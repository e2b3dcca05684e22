"""Convolution with a measured point-spread function."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.operators.arrays import Array, Namespace, cast_like, multiply_along_axis
from keras_cycle.operators.linear import LinearOperator


class PSFBlur(LinearOperator):
    """Convolves each channel with a point-spread function, reflecting the target at its edges.

    The result is that of `scipy.ndimage.convolve` with `psf / psf.sum()`.

    >>> PSFBlur([0, 3, 1])([[0.0, 4.0, 0.0]]).round(6) + 0
    array([[0., 3., 1.]])

    Args:
        psf: The image of a point at index `side // 2`, with one axis for each spatial axis.
        noise: Standard deviation of the Gaussian noise added after blurring.
        poisson_gain: As for `Operator`.
    """

    stride = 1
    halo_size: int

    def __init__(self, psf: ArrayLike, noise: float = 0.0, poisson_gain: float = 0.0) -> None:
        super().__init__(noise, poisson_gain)
        psf = np.asarray(psf)
        is_real = psf.dtype.kind in "biuf" and np.isfinite(psf).all()
        if not (is_real and 1 <= psf.ndim <= 3 and psf.sum(dtype=float) > 0):
            raise ValueError(
                "`psf` must have 1 to 3 axes, and real, finite values with a positive sum. "
                f"Received: {psf.dtype} of shape {psf.shape}"
            )
        self.psf = psf.astype(np.float64)
        self._implied_spatial_rank = psf.ndim
        self.halo_size = max(psf.shape) // 2

    def forward(self, targets: Array, xp: Namespace = np) -> Array:
        axes = self._check_axes(targets.shape[1:])
        values = axes.to_canonical(targets, xp)
        for axis, indices in enumerate(self._list_padded_indices(values.shape[1:-1]), 1):
            values = xp.take(values, indices, axis=axis)
        return axes.from_canonical(_correlate(values, np.flip(self.psf) / self.psf.sum(), xp), xp)

    def apply_adjoint(self, measurements: Array, target_shape: Shape, xp: Namespace = np) -> Array:
        axes = self._check_axes(target_shape)
        values = axes.to_canonical(measurements, xp)
        sides, widths = values.shape[1:-1], [(size - 1, size - 1) for size in self.psf.shape]
        values = xp.pad(values, [(0, 0), *widths, (0, 0)])
        values = _correlate(values, self.psf / self.psf.sum(), xp)
        # Adds each sample of the padding to the sample that it reflects.
        for axis, indices in enumerate(self._list_padded_indices(sides), 1):
            is_source = np.arange(sides[axis - 1])[:, None] == indices
            values = multiply_along_axis(values, is_source, axis, xp)
        return axes.from_canonical(values, xp)

    def _list_padded_indices(self, sides: Shape) -> list[np.ndarray]:
        return [
            np.pad(np.arange(side), ((size - 1) // 2, size // 2), "symmetric")
            for side, size in zip(sides, self.psf.shape, strict=True)
        ]

    def _check_axes(self, target_shape: Shape) -> AxisSpec:
        if len(self.get_spatial_axes(target_shape)) != self.psf.ndim:
            raise ValueError(
                "The point-spread function must have one axis for each spatial axis of "
                f"{self.get_axes(target_shape)}. Received: shape {self.psf.shape}"
            )
        return self.get_axes(target_shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"psf": self.psf.tolist()}

    def __repr__(self) -> str:
        return f"PSFBlur({' x '.join(map(str, self.psf.shape))}, {self._format_noise()})"


def _correlate(values: Array, kernel: np.ndarray, xp: Namespace) -> Array:
    """Correlates each channel of canonical `values` with `kernel`, where it fits entirely."""
    if xp is np:
        from scipy import signal

        # A transform would spread each missing value over its whole case.
        method = "auto" if np.isfinite(values).all() else "direct"
        outputs = signal.correlate(values, kernel[None, ..., None], "valid", method)
        return cast_like(outputs, values, np)
    identity = np.eye(values.shape[-1])
    kernel = cast_like(kernel[..., None, None] * identity, values, xp)
    return xp.conv(values, kernel, data_format="channels_last")
