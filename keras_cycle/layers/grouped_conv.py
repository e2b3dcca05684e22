"""Grouped convolutions that train quickly on every backend."""

import keras
import numpy as np
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor, serializable

# Narrower convolutions leave a CPU's vector units idle, so multiplying by zeros is cheaper.
_MINIMUM_SLICE_WIDTH = 16


class _SlicedConvolution(keras.Layer):
    """Makes a stock convolution compute its groups as dense convolutions of channel slices."""

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        convolve = super().convolution_op
        if self.groups == 1 or backend.grouped_convolution_is_fast():
            return convolve(inputs, kernel)
        groups_per_slice = self._choose_groups_per_slice(group_width=kernel.shape[-2])
        if groups_per_slice > 1:
            kernel = self._expand_to_block_diagonal(kernel, groups_per_slice)
        if groups_per_slice == self.groups:
            return convolve(inputs, kernel)
        slice_count = self.groups // groups_per_slice
        axis = -1 if self.data_format == "channels_last" else 1
        input_slices = ops.split(inputs, slice_count, axis)
        kernel_slices = ops.split(kernel, slice_count, -1)
        return ops.concatenate(list(map(convolve, input_slices, kernel_slices, strict=True)), axis)

    def _choose_groups_per_slice(self, group_width: int) -> int:
        maximum = max(1, _MINIMUM_SLICE_WIDTH // group_width)
        return max(count for count in range(1, maximum + 1) if self.groups % count == 0)

    def _expand_to_block_diagonal(self, kernel: Tensor, groups_per_slice: int) -> Tensor:
        """Returns the equivalent kernel for `groups_per_slice` times fewer groups."""
        input_groups = np.arange(groups_per_slice).repeat(kernel.shape[-2])
        output_groups = np.arange(self.groups).repeat(self.filters // self.groups)
        mask = ops.cast(input_groups[:, None] == output_groups % groups_per_slice, kernel.dtype)
        return ops.concatenate([kernel] * groups_per_slice, axis=-2) * mask


class _PlanarConv3D(keras.layers.Conv3D):
    """Computes a same-padded convolution as a 2-D one, with the depth taps stacked as channels.

    On a CPU, TensorFlow's own 3-D gradient is tens of times slower, and JAX's twice as slow.
    """

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        options = self.padding, self.data_format, tuple(self.dilation_rate)
        stride = self.strides[0]
        is_supported = options == ("same", "channels_last", (1, 1, 1)) and (
            stride == 1 or inputs.shape[1] is not None
        )
        if not is_supported or backend.grouped_convolution_is_fast():
            return super().convolution_op(inputs, kernel)
        tap_count, *plane_kernel_shape, channel_count, filter_count = kernel.shape
        _, depth, height, width, _ = ops.shape(inputs)
        padding = tap_count - 1
        if stride > 1:
            padding = max(padding - (inputs.shape[1] - 1) % stride, 0)
        depth_padding = (padding // 2, padding - padding // 2)
        padded = ops.pad(inputs, [(0, 0), depth_padding, (0, 0), (0, 0), (0, 0)])
        taps = [padded[:, tap : tap + depth : stride] for tap in range(tap_count)]
        stacked_count = tap_count * channel_count
        planes = ops.reshape(ops.concatenate(taps, axis=-1), (-1, height, width, stacked_count))
        kernel = ops.reshape(
            ops.transpose(kernel, (1, 2, 0, 3, 4)),
            (*plane_kernel_shape, stacked_count, filter_count),
        )
        outputs = ops.conv(planes, kernel, self.strides[1:], "same", "channels_last")
        return ops.reshape(outputs, (-1, (depth - 1) // stride + 1, *ops.shape(outputs)[1:]))


@serializable
class GroupedConv1D(_SlicedConvolution, keras.layers.Conv1D):
    """`GroupedConv2D` for signals: a faster `keras.layers.Conv1D(groups=...)`."""

    def call(self, inputs: Tensor) -> Tensor:
        if self.padding == "causal":
            return super().call(inputs)
        # `Conv1D.call` bypasses `convolution_op`, which the call of its base class uses.
        return super(keras.layers.Conv1D, self).call(inputs)


@serializable
class GroupedConv2D(_SlicedConvolution, keras.layers.Conv2D):
    """`keras.layers.Conv2D(groups=...)`, with the same arguments, weights and results.

    On a CPU, TensorFlow and JAX have no fast gradient for a grouped convolution. There this layer
    runs ordinary convolutions on slices of the channels; elsewhere it is the stock operation.

    >>> layer = GroupedConv2D(8, 3, groups=4, padding="same")
    >>> tuple(layer(np.zeros((1, 5, 5, 12))).shape), tuple(layer.kernel.shape)
    ((1, 5, 5, 8), (3, 3, 3, 8))
    """


@serializable
class GroupedConv3D(_SlicedConvolution, _PlanarConv3D):
    """`GroupedConv2D` for volumes: a faster `keras.layers.Conv3D`, with or without `groups`."""
