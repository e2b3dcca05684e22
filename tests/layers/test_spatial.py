import itertools

import keras
import numpy as np
import pytest
from keras import ops

from keras_cycle.layers import spatial

pytestmark = pytest.mark.backend
BLOCK_SHAPES = [(), (3,), (2, 2), (3, 1), (2, 1, 3), (2, 2, 2)]


def create_tensor(block_shape):
    sides = [factor * (index + 2) for index, factor in enumerate(block_shape)]
    return np.random.default_rng(0).normal(size=(2, *sides, 2)).astype("float32")


def gather_blocks(tensor, block_shape):
    offsets = itertools.product(*map(range, block_shape))
    stops = [None] * len(block_shape)
    indices = (map(slice, offset, stops, block_shape, strict=True) for offset in offsets)
    return np.concatenate([tensor[:, *index] for index in indices], axis=-1)


@pytest.mark.parametrize("block_shape", BLOCK_SHAPES)
def test_rearrangements_match_strided_slices(block_shape):
    tensor = create_tensor(block_shape)
    expected = gather_blocks(tensor, block_shape)
    to_numpy = ops.convert_to_numpy
    np.testing.assert_array_equal(to_numpy(spatial.space_to_depth(tensor, block_shape)), expected)
    np.testing.assert_array_equal(to_numpy(spatial.depth_to_space(expected, block_shape)), tensor)
    np.testing.assert_array_equal(
        to_numpy(spatial.repeat_spatial(tensor, block_shape)),
        np.kron(tensor, np.ones((1, *block_shape, 1))),
    )


def test_channel_order_matches_keras():
    tensor = create_tensor((2, 2))
    expected = ops.convert_to_numpy(ops.space_to_depth(tensor, 2))
    np.testing.assert_array_equal(gather_blocks(tensor, (2, 2)), expected)


def test_saved_functional_model_accepts_dynamic_sides(tmp_path):
    block_shape = (2, 1, 3)
    inputs = keras.Input((None, None, None, 2))
    blocks = spatial.space_to_depth(inputs, block_shape)
    keras.Model(inputs, [blocks, spatial.depth_to_space(blocks, block_shape)]).save(
        tmp_path / "model.keras"
    )
    model = keras.saving.load_model(tmp_path / "model.keras")
    for tensor in (create_tensor(block_shape), create_tensor((4, 2, 3)), create_tensor((2, 3, 6))):
        blocks, restored = model.predict_on_batch(tensor)
        np.testing.assert_array_equal(blocks, gather_blocks(tensor, block_shape))
        np.testing.assert_array_equal(restored, tensor)


@pytest.mark.parametrize(
    ("function", "block_shape", "message"),
    [
        (spatial.space_to_depth, (2,), "one factor for each of the 2"),
        (spatial.space_to_depth, (4, 1), "must divide the spatial shape"),
        (spatial.depth_to_space, (2, 2), "number of channels, 3"),
    ],
)
def test_invalid_block_shape_raises_value_error(function, block_shape, message):
    with pytest.raises(ValueError, match=message):
        function(np.zeros((2, 6, 6, 3), "float32"), block_shape)


@pytest.mark.parametrize("rank", range(4))
def test_convolution_is_channels_last_under_channels_first_config(rank):
    keras.config.set_image_data_format("channels_first")
    try:
        layer = spatial.create_convolution(rank, 4, 3, strides=2)
    finally:
        keras.config.set_image_data_format("channels_last")
    assert layer(keras.Input((*(5,) * rank, 2))).shape == (None, *(3,) * rank, 4)
