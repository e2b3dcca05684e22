"""Building blocks for canonical tensors, `(cases, *spatial, channels)` with 0 to 3 spatial axes.

Sides may be static or dynamic, and nothing here reads `keras.config.image_data_format()`.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.grouped_conv import GroupedConv1D, GroupedConv2D, GroupedConv3D

_CONVOLUTIONS = {1: keras.layers.Conv1D, 2: keras.layers.Conv2D, 3: GroupedConv3D}
_GROUPED_CONVOLUTIONS = {1: GroupedConv1D, 2: GroupedConv2D, 3: GroupedConv3D}


def create_convolution(
    spatial_rank: int, filters: int, kernel_size: int, **options: Any
) -> keras.Layer:
    """Returns a channels-last, same-padded convolution, or `Dense` if `spatial_rank` is 0.

    >>> create_convolution(1, 8, 3, strides=2)(keras.Input((15, 4))).shape
    (None, 8, 8)

    Args:
        spatial_rank: The number of spatial axes, from 0 to 3.
        filters: The number of output channels.
        kernel_size: The side of the kernel. `Dense` ignores it, and `strides`.
        **options: Further arguments of the layer, such as `strides` or `kernel_initializer`.
            With `groups`, the layer is this package's grouped convolution.
    """
    if spatial_rank == 0:
        options.pop("strides", None)
        return keras.layers.Dense(filters, **options)
    if spatial_rank not in _CONVOLUTIONS:
        raise ValueError(f"`spatial_rank` must be from 0 to 3. Received: {spatial_rank}")
    layer_class = (_GROUPED_CONVOLUTIONS if "groups" in options else _CONVOLUTIONS)[spatial_rank]
    return layer_class(filters, kernel_size, padding="same", data_format="channels_last", **options)


def apply_pointwise_conv(tensor: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Returns `tensor @ kernel + bias`, in the form that the backend differentiates fastest.

    Args:
        tensor: Shape `(cases, *spatial, channels)`.
        kernel: Shape `(channels, filters)`.
        bias: Shape `(filters,)`.
    """
    if len(tensor.shape) == 4:
        return backend.apply_pointwise_conv(tensor, kernel, bias)
    *leading_shape, channel_count = ops.shape(tensor)
    images = ops.reshape(tensor, (-1, 1, leading_shape[-1], channel_count))
    outputs = backend.apply_pointwise_conv(images, kernel, bias)
    return ops.reshape(outputs, (*leading_shape, kernel.shape[-1]))


def flatten(tensor: keras.KerasTensor) -> keras.KerasTensor:
    """Returns each case of a symbolic `tensor` as a vector, in C order."""
    return keras.layers.Flatten(data_format="channels_last")(tensor)


def crop_spatial(tensor: Tensor, sides: Sequence[int]) -> Tensor:
    """Returns the first `sides` samples along the spatial axes."""
    return tensor if tuple(tensor.shape[1:-1]) == tuple(sides) else tensor[:, *map(slice, sides)]


def space_to_depth(tensor: Tensor, block_shape: Sequence[int]) -> Tensor:
    """Moves each block of samples into the channels of one sample.

    >>> space_to_depth(keras.Input((60, 256, 3)), (4, 1)).shape
    (None, 15, 256, 12)

    Args:
        tensor: Shape `(cases, *spatial, channels)`.
        block_shape: One factor for each spatial axis, which it must divide.

    Returns:
        Shape `(cases, *(spatial // block_shape), prod(block_shape) * channels)`. The channels are
        ordered by offset in the block, in C order, and then by input channel.
    """
    if math.prod(block_shape) == 1:
        return tensor
    if keras.backend.is_keras_tensor(tensor):
        return SpaceToDepth(block_shape)(tensor)
    case_count, *sides, channel_count = ops.shape(tensor)
    rank = len(sides)
    coarse_sides = _divide_sides(sides, block_shape)
    tensor = ops.reshape(
        tensor, (case_count, *_interleave(coarse_sides, block_shape), channel_count)
    )
    order = (*range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2))
    tensor = ops.transpose(tensor, (0, *order, 2 * rank + 1))
    return ops.reshape(tensor, (case_count, *coarse_sides, math.prod(block_shape) * channel_count))


def depth_to_space(tensor: Tensor, block_shape: Sequence[int]) -> Tensor:
    """Inverts `space_to_depth`.

    Returns:
        Shape `(cases, *(spatial * block_shape), channels // prod(block_shape))`.
    """
    if math.prod(block_shape) == 1:
        return tensor
    if keras.backend.is_keras_tensor(tensor):
        return DepthToSpace(block_shape)(tensor)
    case_count, *sides, depth = ops.shape(tensor)
    rank = len(sides)
    fine_sides = _multiply_sides(sides, block_shape)
    channel_count = _divide_channels(depth, block_shape)
    tensor = ops.reshape(tensor, (case_count, *sides, *block_shape, channel_count))
    order = _interleave(range(1, rank + 1), range(rank + 1, 2 * rank + 1))
    tensor = ops.transpose(tensor, (0, *order, 2 * rank + 1))
    return ops.reshape(tensor, (case_count, *fine_sides, channel_count))


def repeat_spatial(tensor: Tensor, block_shape: Sequence[int]) -> Tensor:
    """Repeats each sample over a block, which is nearest-neighbour upsampling.

    Returns:
        Shape `(cases, *(spatial * block_shape), channels)`.
    """
    if (copy_count := math.prod(block_shape)) == 1:
        return tensor
    return depth_to_space(ops.concatenate([tensor] * copy_count, axis=-1), block_shape)


class _BlockRearrangement(keras.Layer):
    """Records a rearrangement in a functional model, whose sides may be unknown."""

    def __init__(self, block_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.block_shape = tuple(map(int, block_shape))

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"block_shape": self.block_shape}


@serializable
class SpaceToDepth(_BlockRearrangement):
    """`space_to_depth` as a layer."""

    def call(self, inputs: Tensor) -> Tensor:
        return space_to_depth(inputs, self.block_shape)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        case_count, *sides, channel_count = input_shape
        depth = math.prod(self.block_shape) * channel_count
        return (case_count, *_divide_sides(sides, self.block_shape), depth)


@serializable
class DepthToSpace(_BlockRearrangement):
    """`depth_to_space` as a layer."""

    def call(self, inputs: Tensor) -> Tensor:
        return depth_to_space(inputs, self.block_shape)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        case_count, *sides, depth = input_shape
        channel_count = _divide_channels(depth, self.block_shape)
        return (case_count, *_multiply_sides(sides, self.block_shape), channel_count)


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [entry for pair in zip(first, second, strict=True) for entry in pair]


def _pair_with_factors(sides: Sequence[Any], block_shape: Sequence[int]) -> list[tuple[Any, int]]:
    if len(sides) != len(block_shape):
        raise ValueError(
            f"`block_shape` must have one factor for each of the {len(sides)} spatial axes. "
            f"Received: block_shape={tuple(block_shape)}"
        )
    return list(zip(sides, block_shape, strict=True))


def _multiply_sides(sides: Sequence[Any], block_shape: Sequence[int]) -> list[Any]:
    pairs = _pair_with_factors(sides, block_shape)
    return [None if side is None else side * factor for side, factor in pairs]


def _divide_sides(sides: Sequence[Any], block_shape: Sequence[int]) -> list[Any]:
    pairs = _pair_with_factors(sides, block_shape)
    if any(isinstance(side, int) and side % factor for side, factor in pairs):
        raise ValueError(
            f"`block_shape` must divide the spatial shape {tuple(sides)}. "
            f"Received: block_shape={tuple(block_shape)}"
        )
    return [None if side is None else side // factor for side, factor in pairs]


def _divide_channels(depth: int, block_shape: Sequence[int]) -> int:
    if depth % math.prod(block_shape):
        raise ValueError(
            f"The size of a block must divide the number of channels, {depth}. "
            f"Received: block_shape={tuple(block_shape)}"
        )
    return depth // math.prod(block_shape)
