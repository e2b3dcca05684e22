"""Layers that move between the levels of a U-Net, for sides that may be odd or dynamic."""

import math

import keras
from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.spatial import depth_to_space, space_to_depth


@serializable
class HalveResolution(keras.Layer):
    """Moves blocks of side 2 into the channels, after repeating the last sample of an odd side."""

    def call(self, inputs: Tensor) -> Tensor:
        rank = len(inputs.shape) - 2
        for axis in range(1, rank + 1):
            side, leading = ops.shape(inputs)[axis], (slice(None),) * axis
            if not isinstance(side, int) or side % 2:
                padded = ops.concatenate([inputs, inputs[*leading, -1:]], axis)
                inputs = padded[*leading, : side + side % 2]
        return space_to_depth(inputs, (2,) * rank)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        case_count, *sides, channel_count = input_shape
        halved_sides = [side and math.ceil(side / 2) for side in sides]
        return (case_count, *halved_sides, channel_count * 2 ** len(sides))


@serializable
class AddDoubledResolution(keras.Layer):
    """Maps `[fine, coarse]` to `fine` plus `coarse`, whose channels are moved into blocks."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        fine, coarse = inputs
        sides = ops.shape(fine)[1:-1]
        return fine + depth_to_space(coarse, (2,) * len(sides))[:, *map(slice, sides)]

    def compute_output_shape(self, input_shapes: list[tuple]) -> tuple:
        return input_shapes[0]
