"""Linear estimates of a code from its condition, which a conditioner then only has to correct.

A network that starts from the best linear estimate, in units of that estimate's error, is as good
as interpolation or linear regression before its first step, whatever the scale of the data.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

from keras_cycle.backend import Tensor, serializable
from keras_cycle.operators.arrays import slice_axis
from keras_cycle.regression import compute_moments, compute_robust_scale, fit_ridge

# Inputs stay nearly linear within this many robust standard deviations of their median.
_LINEAR_RANGE = 1.5
# A channel is heavy-tailed if its standard deviation is this many times its robust scale.
_HEAVY_TAIL_RATIO = 3.0
_MIN_RESIDUAL_SCALE = 1e-5
_MAX_DENSE_WEIGHTS = 2**22
_MAX_LOCAL_ROWS = 50_000
# The contrast of a flat region, relative to the typical contrast.
_MIN_CONTRAST = 0.02
_CONTRAST_EXPONENTS = (0.0, 0.25, 0.5, 0.75, 1.0)


class BaselineOutputs(NamedTuple):
    """What a `LinearBaseline` computes for a batch of conditions.

    Attributes:
        features: Network inputs of about unit size, on the condition's grid.
        mean: The linear estimate, in the codes' shape.
        scale: The expected size of its error, in the same shape.
    """

    features: Tensor
    mean: Tensor
    scale: Tensor


class LinearBaseline(keras.Layer):
    """A ridge regression of codes on conditions. `adapt` fits it, and training leaves it alone."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", "trainable": False, **kwargs})

    def adapt(self, conditions: np.ndarray, codes: np.ndarray) -> None:
        """Fits the layer to `(cases, *spatial, channels)` arrays of conditions and codes.

        NaN marks a code's value that is left out.
        """
        if not self.built:
            self.build(conditions.shape)
        median, robust_scale = compute_robust_scale(conditions.reshape(-1, conditions.shape[-1]))
        self.median.assign(median)
        self.robust_scale.assign(robust_scale)

    def get_typical_error(self) -> float:
        """Returns the median size of the estimate's error, over the values that have any."""
        scales = self.residual_scale.numpy()
        return float(np.median(scales[scales >= min(scales.max(), 2 * _MIN_RESIDUAL_SCALE)]))

    def add_weights(
        self, channel_count: int, kernel_shape: Sequence[int], output_shape: Sequence[int]
    ) -> None:
        self.median = self.add_weight((channel_count,), "zeros", name="median")
        self.robust_scale = self.add_weight((channel_count,), "ones", name="robust_scale")
        self.kernel = self.add_weight(tuple(kernel_shape), "zeros", name="kernel")
        self.bias = self.add_weight(tuple(output_shape), "zeros", name="bias")
        self.residual_scale = self.add_weight(tuple(output_shape), "ones", name="residual_scale")

    def compress_tails(self, conditions: Tensor) -> Tensor:
        """Makes outliers logarithmic, so that a few huge values do not hide all the others."""
        scaled = (conditions - self.median) / (_LINEAR_RANGE * self.robust_scale)
        return _LINEAR_RANGE * ops.arcsinh(scaled)


@serializable
class DenseBaseline(LinearBaseline):
    """Regresses each value of the code on the whole condition, for data of one size.

    Heavy-tailed channels enter with compressed tails, if that gives the smaller error.

    Args:
        code_shape: The shape of one code.
    """

    def __init__(self, code_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.code_shape = tuple(code_shape)

    @staticmethod
    def fits_in_memory(condition_shape: Sequence[int], code_shape: Sequence[int]) -> bool:
        return math.prod(condition_shape) * math.prod(code_shape) <= _MAX_DENSE_WEIGHTS

    def build(self, input_shape: tuple) -> None:
        kernel_shape = (math.prod(input_shape[1:]), math.prod(self.code_shape))
        self.add_weights(input_shape[-1], kernel_shape, self.code_shape)
        self.is_compressed = self.add_weight(input_shape[-1:], "zeros", name="is_compressed")

    def adapt(self, conditions: np.ndarray, codes: np.ndarray) -> None:
        super().adapt(conditions, codes)
        deviations = conditions.reshape(-1, conditions.shape[-1]).std(axis=0)
        is_heavy_tailed = deviations > _HEAVY_TAIL_RATIO * self.robust_scale.numpy()
        compressed = ops.convert_to_numpy(self.compress_tails(ops.convert_to_tensor(conditions)))
        candidates = []
        for is_compressed in np.unique([np.zeros_like(is_heavy_tailed), is_heavy_tailed], axis=0):
            regressors = np.where(is_compressed, compressed, conditions).reshape(len(codes), -1)
            candidates.append((fit_ridge(regressors, codes.reshape(len(codes), -1)), is_compressed))
        fit, is_compressed = min(candidates, key=lambda pair: np.sum(pair[0].residual_scale ** 2))
        self.is_compressed.assign(is_compressed.astype("float32"))
        self.kernel.assign(fit.weights)
        self.bias.assign(fit.intercept.reshape(self.code_shape))
        scale = np.maximum(fit.residual_scale, _MIN_RESIDUAL_SCALE)
        self.residual_scale.assign(scale.reshape(self.code_shape))

    def call(self, conditions: Tensor) -> BaselineOutputs:
        compressed = self.compress_tails(conditions)
        regressors = ops.where(self.is_compressed > 0, compressed, conditions)
        flat_mean = ops.matmul(ops.reshape(regressors, (-1, self.kernel.shape[0])), self.kernel)
        mean = ops.reshape(flat_mean, (-1, *self.code_shape)) + self.bias
        return BaselineOutputs(compressed, mean, ops.ones_like(mean) * self.residual_scale)

    def compute_output_spec(self, conditions: keras.KerasTensor) -> BaselineOutputs:
        shapes = (conditions.shape[1:], self.code_shape, self.code_shape)
        return BaselineOutputs(*(keras.KerasTensor((None, *shape)) for shape in shapes))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"code_shape": self.code_shape}


@serializable
class LocalBaseline(LinearBaseline):
    """A linear filter, for conditions and codes on one grid of 1 to 3 axes and of any size.

    Its features include the condition's details, divided by their local contrast.

    Args:
        code_channels: The length of a code's last axis.
        scales_with_contrast: Whether the expected error follows a fitted power of that contrast.
            What a network learns on textured regions then carries over to smooth ones.
        max_features: The window is the widest whose values, over all channels, are no more.
    """

    def __init__(
        self,
        code_channels: int,
        scales_with_contrast: bool = True,
        max_features: int = 256,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.code_channels = code_channels
        self.scales_with_contrast = scales_with_contrast
        self.max_features = max_features

    def build(self, input_shape: tuple) -> None:
        rank, channel_count = len(input_shape) - 2, input_shape[-1]
        sizes = (9, 5, 3) if rank == 1 else (5, 3)
        size = next((s for s in sizes if s**rank * channel_count <= self.max_features), 1)
        kernel_shape = (*[size] * rank, channel_count, self.code_channels)
        self.add_weights(channel_count, kernel_shape, (self.code_channels,))
        self.detail_scale = self.add_weight((channel_count,), "ones", name="detail_scale")
        self.contrast_exponent = self.add_weight((), "zeros", name="contrast_exponent")

    def adapt(self, conditions: np.ndarray, codes: np.ndarray) -> None:
        super().adapt(conditions, codes)
        inputs = ops.convert_to_tensor(conditions)
        details = ops.convert_to_numpy(inputs - _average_neighbors(inputs))
        detail_scale = np.sqrt(np.square(details).reshape(-1, details.shape[-1]).mean(axis=0))
        self.detail_scale.assign(np.where(detail_scale > 1e-6, detail_scale, 1.0))
        contrast = ops.convert_to_numpy(self._compute_contrast(inputs)[1]).reshape(-1, 1)

        valid_rows = np.flatnonzero(~np.isnan(codes).all(axis=-1))
        rows = np.random.default_rng(0).permutation(valid_rows)[:_MAX_LOCAL_ROWS]
        positions = np.unravel_index(rows, codes.shape[:-1])
        window_shape = self.kernel.shape[:-2]
        padded = ops.convert_to_numpy(_pad_edges(inputs, window_shape[0] // 2))
        windows = sliding_window_view(padded, window_shape, tuple(range(1, padded.ndim - 1)))
        regressors = np.moveaxis(windows[positions], 1, -1).reshape(len(rows), -1)
        fit = fit_ridge(regressors, codes[positions])
        self.kernel.assign(fit.weights.reshape(self.kernel.shape))
        self.bias.assign(fit.intercept)
        self._fit_scale(codes[positions] - regressors @ fit.weights - fit.intercept, contrast[rows])

    def _fit_scale(self, residuals: np.ndarray, contrast: np.ndarray) -> None:
        """Chooses the power of the contrast by the likelihood of Laplace-distributed residuals."""

        def compute_scale(exponent: float) -> np.ndarray:
            scale, _ = compute_moments(np.abs(residuals / contrast**exponent))
            return np.maximum(scale, _MIN_RESIDUAL_SCALE)

        exponent = min(
            _CONTRAST_EXPONENTS if self.scales_with_contrast else (0.0,),
            key=lambda value: np.log(compute_scale(value)).mean() + value * np.log(contrast).mean(),
        )
        self.contrast_exponent.assign(exponent)
        self.residual_scale.assign(math.sqrt(2) * compute_scale(exponent))

    def _compute_contrast(self, conditions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the high-pass filtered conditions, and their local root mean square."""
        details = (conditions - _average_neighbors(conditions)) / self.detail_scale
        energy = _average_neighbors(ops.mean(ops.square(details), axis=-1, keepdims=True))
        return details, ops.sqrt(energy + _MIN_CONTRAST**2)

    def call(self, conditions: Tensor) -> BaselineOutputs:
        padded = _pad_edges(conditions, self.kernel.shape[0] // 2)
        mean = ops.conv(padded, self.kernel, data_format="channels_last") + self.bias
        details, contrast = self._compute_contrast(conditions)
        features = [self.compress_tails(conditions), details / contrast, ops.log(contrast) / 2]
        scale = self.residual_scale * ops.power(contrast, self.contrast_exponent)
        return BaselineOutputs(ops.concatenate(features, axis=-1), mean, scale)

    def compute_output_spec(self, conditions: keras.KerasTensor) -> BaselineOutputs:
        *grid, channel_count = conditions.shape
        widths = (2 * channel_count + 1, self.code_channels, self.code_channels)
        return BaselineOutputs(*(keras.KerasTensor((*grid, width)) for width in widths))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "code_channels": self.code_channels,
            "scales_with_contrast": self.scales_with_contrast,
            "max_features": self.max_features,
        }


def _pad_edges(tensor: Tensor, width: int) -> Tensor:
    """Repeats the edges of each spatial axis. `ops.pad` has no such mode on every backend."""
    for axis in range(1, len(tensor.shape) - 1):
        first, last = slice_axis(tensor, axis, slice(1)), slice_axis(tensor, axis, slice(-1, None))
        tensor = ops.concatenate([*[first] * width, tensor, *[last] * width], axis)
    return tensor


def _average_neighbors(tensor: Tensor) -> Tensor:
    """Returns the mean over a window of 3 along each spatial axis."""
    tensor = _pad_edges(tensor, 1)
    for axis in range(1, len(tensor.shape) - 1):
        shifts = (slice(-2), slice(1, -1), slice(2, None))
        tensor = sum(slice_axis(tensor, axis, shift) for shift in shifts) / 3
    return tensor
