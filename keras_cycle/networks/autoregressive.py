"""The networks of an `AutoregressiveMap`. Each acts on one position at a time."""

import keras
import numpy as np
from keras import KerasTensor, ops

from keras_cycle.layers.block_model import BlockModel
from keras_cycle.layers.interlacing import list_offsets
from keras_cycle.networks.residual import Size, scale_width

_MESSAGE_WIDTH = 12
_OUTPUT_GAIN = 0.01


def create_autoregressive_networks(
    code_shape: tuple, block_model: BlockModel, size: Size, components: int, group_count: int
) -> list[keras.Model]:
    """Builds the head, the mixer and, unless the code is a vector, the message network.

    Args:
        code_shape: The shape of one code.
        block_model: That of the map.
        size: The networks' width, which is the conditioner's `features`, and the head's blocks.
        components: The number of logistics in each value's mixture.
        group_count: That of the map.
    """
    width, slot_count = scale_width(size.width, code_shape), block_model.drawn_count
    value_width, slot_width = block_model.get_input_widths()
    head = _create_head(width, slot_width, size.blocks, components)
    if len(code_shape) == 1:
        return [head, _create_mixer(width, 0, slot_count)]
    neighbor_count = len(list_offsets(len(code_shape) - 1, group_count))
    mixer = _create_mixer(width, neighbor_count * _MESSAGE_WIDTH, slot_count)
    return [head, mixer, _create_message_network(width, value_width)]


def _create_head(width: int, input_width: int, block_count: int, components: int) -> keras.Model:
    """Maps a slot's context and inputs to its mixture's logits, shifts and log scales."""
    context, inputs = keras.Input((width,)), keras.Input((input_width,))
    hidden = context + _apply_dense(inputs, width)
    for _ in range(block_count):
        hidden += _apply_dense(ops.silu(hidden), width, gain=0.3)
    # Equal components would get equal gradients, and never separate.
    shifts, log_scales = np.linspace(-0.3, 0.3, components), np.linspace(-2, 0, components)
    biases = np.concatenate([np.zeros(components), np.roll(shifts, components // 2), log_scales])
    outputs = _apply_dense(ops.silu(hidden), 3 * components, _OUTPUT_GAIN, dtype="float32")
    model = keras.Model([context, inputs], outputs, name="head")
    model.layers[-1].bias.assign(biases)
    return model


def _create_mixer(width: int, received_width: int, slot_count: int) -> keras.Model:
    """Maps a position's features, and its neighbours' messages, to each slot's context."""
    inputs = [keras.Input((width,))]
    hidden = inputs[0]
    if received_width:
        inputs.append(keras.Input((received_width,)))
        joined = ops.silu(_apply_dense(ops.concatenate(inputs, axis=-1), width))
        hidden += _apply_dense(joined, width, gain=0.3)
    contexts = _apply_dense(hidden, slot_count * width)
    return keras.Model(inputs, keras.layers.Reshape((slot_count, width))(contexts), name="mixer")


def _create_message_network(width: int, value_width: int) -> keras.Model:
    features, values = keras.Input((width,)), keras.Input((value_width,))
    hidden = ops.silu(features + _apply_dense(values, width))
    messages = _apply_dense(hidden, _MESSAGE_WIDTH, dtype="float32")
    return keras.Model([features, values], messages, name="messages")


def _apply_dense(
    inputs: KerasTensor, width: int, gain: float = 1, dtype: str | None = None
) -> KerasTensor:
    initializer = keras.initializers.VarianceScaling(gain)
    return keras.layers.Dense(width, kernel_initializer=initializer, dtype=dtype)(inputs)
