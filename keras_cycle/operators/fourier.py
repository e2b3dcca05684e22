"""Undersampled Fourier coefficients: the measurement of magnetic resonance imaging."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.complex_values import from_real_channels, to_real_channels
from keras_cycle.operators.arrays import Array, Namespace, cast_like
from keras_cycle.operators.linear import LinearOperator
from keras_cycle.operators.mask import to_boolean_mask


class Fourier(LinearOperator):
    """Computes `fftshift(fftn(ifftshift(x), norm="ortho")) * mask` over the spatial axes.

    Targets are real. Measurements are complex in NumPy, and real channels in `keras.ops`.

    >>> Fourier([0, 1, 1, 0])([[1.0, 1.0, 1.0, 1.0]]).real
    array([[0., 0., 2., 0.]])

    Args:
        mask: True (or 1) at the measured frequencies, in the spatial shape of one target. The zero
            frequency is at index `side // 2`.
        noise: Standard deviation of the Gaussian noise on the real and on the imaginary part of
            each measured coefficient.
    """

    has_closed_form_inverse = True

    def __init__(self, mask: ArrayLike, noise: float = 0.0) -> None:
        super().__init__(noise)
        self.mask = to_boolean_mask(mask, "mask")
        if not (1 <= self.mask.ndim <= 3 and self.mask.any()):
            raise ValueError(
                "`mask` must have 1 to 3 axes, and keep at least one frequency. "
                f"Received: shape {self.mask.shape}, with {self.mask.sum()} kept"
            )
        self._implied_spatial_rank = self.mask.ndim

    def forward(self, targets: Array, xp: Namespace = np) -> Array:
        axes = self._check_axes(targets.shape[1:])
        values = axes.to_canonical(targets, xp)
        spectrum = xp.stack(_transform(values, xp.zeros_like(values), xp), axis=-1)
        spectrum = xp.reshape(spectrum, (-1, *self.mask.shape, 2 * values.shape[-1]))
        spectrum = spectrum * cast_like(self.mask[..., None], spectrum, xp)
        measurements = _get_measurement_axes(axes).from_canonical(spectrum, xp)
        return from_real_channels(measurements, axes) if xp is np else measurements

    def apply_adjoint(self, measurements: Array, target_shape: Shape, xp: Namespace = np) -> Array:
        weights = xp.array(self.mask, dtype="float32")
        return self._invert_weighted(measurements, target_shape, weights, xp)

    def apply_regularized_inverse(
        self,
        measurements: Array,
        target_shape: Shape,
        penalty: Array,
        xp: Namespace = np,
        steps: int = 0,
    ) -> Array:
        # A real target has a symmetric spectrum, so each coefficient also measures its mirror.
        mirrored = self.mask[np.ix_(*((n // 2 * 2 - np.arange(n)) % n for n in self.mask.shape))]
        eigenvalues = xp.array(np.where(mirrored, 1.0, 0.5), dtype="float32")
        weights = xp.array(self.mask, dtype="float32") / (eigenvalues + penalty)
        return self._invert_weighted(measurements, target_shape, weights, xp)

    def _invert_weighted(
        self, measurements: Array, target_shape: Shape, weights: Array, xp: Namespace
    ) -> Array:
        """Returns the real part of the inverse transform of `weights` times the measurements."""
        axes = self._check_axes(target_shape)
        spectrum = _get_measurement_axes(axes).to_canonical(
            to_real_channels(measurements, axes), xp
        )
        spectrum = spectrum * weights[..., None]
        # That real part is also the one of the forward transform of the complex conjugate.
        values, _ = _transform(spectrum[..., ::2], -spectrum[..., 1::2], xp)
        return axes.from_canonical(values, xp)

    def add_noise(self, measurements: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        axes = _get_measurement_axes(self.axis_spec or self.get_axes(self.mask.shape))
        noisy = axes.to_canonical(super().add_noise(measurements, generator), np)
        return axes.from_canonical(noisy * self.mask[..., None], np)

    def _check_axes(self, target_shape: Shape) -> AxisSpec:
        """Returns the axes of one target, whose spatial shape must be the mask's."""
        self.get_spatial_axes(target_shape)
        axes = self.get_axes(target_shape)
        if (sides := axes.get_spatial_shape(target_shape)) != self.mask.shape:
            raise ValueError(
                f"The Fourier mask must have the spatial shape of one target, {sides}. "
                f"Received: {self.mask.shape}"
            )
        return axes

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"mask": self.mask.astype(int).tolist()}

    def __repr__(self) -> str:
        return f"Fourier({self.mask.sum()} of {self.mask.size} measured, {self._format_noise()})"


def _get_measurement_axes(axes: AxisSpec) -> AxisSpec:
    """Returns the axes of a measurement in real channels, for targets with `axes`."""
    return axes if axes.channel_axis else axes.derive_for_rank(axes.spatial_rank + 1)


def _transform(real: Array, imaginary: Array, xp: Namespace) -> tuple[Array, Array]:
    """Returns the centred orthonormal transform of canonical values, as its two parts."""
    sides, axes = tuple(real.shape[1:-1]), tuple(range(1, len(real.shape) - 1))
    if xp is np:
        spectrum = np.fft.fftn(
            np.fft.ifftshift(real + 1j * imaginary, axes), axes=axes, norm="ortho"
        )
        spectrum = np.fft.fftshift(spectrum, axes)
        return spectrum.real, spectrum.imag
    # `keras.ops` has no complex tensors, and transforms the last axis only.
    parts = real, imaginary
    for axis, side in zip(axes, sides, strict=True):
        spectrum = xp.fft([xp.roll(xp.swapaxes(p, axis, -1), -(side // 2), -1) for p in parts])
        parts = tuple(xp.swapaxes(xp.roll(p, side // 2, -1), axis, -1) for p in spectrum)
    scale = math.prod(sides) ** -0.5
    return parts[0] * scale, parts[1] * scale
