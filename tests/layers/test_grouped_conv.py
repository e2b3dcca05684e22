from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

from keras_cycle import backend
from keras_cycle.layers import GroupedConv1D, GroupedConv2D, GroupedConv3D

pytestmark = pytest.mark.backend
to_numpy = ops.convert_to_numpy


def convolve_groups(inputs, kernel, groups, stride):
    """A "valid" grouped convolution in NumPy."""
    rank = inputs.ndim - 2
    windows = np.lib.stride_tricks.sliding_window_view(
        inputs, kernel.shape[:-2], range(1, rank + 1)
    )
    windows = np.moveaxis(windows[:, *[slice(None, None, stride)] * rank], rank + 1, -1)
    pairs = zip(np.split(windows, groups, -1), np.split(kernel, groups, -1), strict=True)
    return np.concatenate([np.tensordot(*pair, rank + 1) for pair in pairs], -1)


@pytest.fixture(params=[True, False], ids=["native", "sliced"])
def implementation(request, monkeypatch):
    monkeypatch.setattr(backend, "grouped_convolution_is_fast", lambda: request.param)


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize(
    ("layer_class", "shape", "filters", "groups", "stride"),
    [
        (GroupedConv2D, (7, 6, 8), 8, 4, 1),
        (GroupedConv2D, (7, 6, 48), 24, 6, 2),
        (GroupedConv2D, (7, 6, 32), 6, 2, 1),
        (GroupedConv2D, (7, 6, 6), 12, 6, 1),
        (GroupedConv2D, (7, 6, 5), 3, 1, 2),
        (GroupedConv1D, (7, 48), 24, 6, 2),
        (GroupedConv3D, (4, 5, 3, 48), 24, 6, 1),
    ],
)
def test_outputs_match_numpy(layer_class, shape, filters, groups, stride):
    inputs = np.random.default_rng(0).normal(size=(2, *shape)).astype("float32")
    layer = layer_class(filters, 3, groups=groups, strides=stride)
    outputs = to_numpy(layer(inputs))
    expected = convolve_groups(inputs, layer.kernel.numpy(), groups, stride)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


@pytest.mark.parametrize("strides", [1, 2])
def test_weights_are_interchangeable_with_stock_layer(strides):
    images = np.random.default_rng(1).normal(size=(2, 7, 7, 32)).astype("float32")
    options = {"groups": 4, "strides": strides, "padding": "same", "bias_initializer": "normal"}
    stock, layer = keras.layers.Conv2D(16, 4, **options), GroupedConv2D(16, 4, **options)
    expected = to_numpy(stock(images))
    layer.build(images.shape)
    layer.set_weights(stock.get_weights())
    np.testing.assert_allclose(to_numpy(layer(images)), expected, atol=1e-5)


@pytest.mark.parametrize("channels", [8, 64])
def test_input_gradient_matches_kernel_sums(channels):
    layer = GroupedConv2D(channels, 1, groups=4)
    images = ops.ones((1, 2, 2, channels))
    layer.build(images.shape)
    gradient = to_numpy(backend.input_gradient(layer, images))[0, 0, 0]
    expected = np.concatenate(
        [part.sum(-1) for part in np.split(layer.kernel.numpy()[0, 0], 4, -1)]
    )
    assert np.abs(gradient).min() > 0
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layer_class", "rank"), [(GroupedConv1D, 1), (GroupedConv2D, 2), (GroupedConv3D, 3)]
)
def test_sliced_implementation_runs_only_dense_convolutions(layer_class, rank, monkeypatch):
    monkeypatch.setattr(backend, "grouped_convolution_is_fast", lambda: False)
    inputs = np.ones((1, *[3] * rank, 32), "float32")
    with mock.patch("keras.src.ops.conv", wraps=ops.conv) as conv:
        layer_class(8, 3, groups=2)(inputs)
    assert [call.args[0].shape[-1] for call in conv.call_args_list] == [16, 16]


@pytest.mark.backend
@pytest.mark.parametrize(
    ("depth", "kernel_size", "strides"), [(5, 3, 1), (4, 4, 1), (5, 4, 2), (6, 3, 2), (6, 1, 2)]
)
def test_planar_3d_convolution_equals_the_stock_layer(depth, kernel_size, strides):
    volumes = np.random.default_rng(0).normal(size=(2, depth, 3, 4, 2)).astype("float32")
    stock, planar = (
        layer_class(3, kernel_size, strides=strides, padding="same")
        for layer_class in (keras.layers.Conv3D, GroupedConv3D)
    )
    expected = keras.ops.convert_to_numpy(stock(volumes))
    planar.build(volumes.shape)
    planar.set_weights(stock.get_weights())
    np.testing.assert_allclose(keras.ops.convert_to_numpy(planar(volumes)), expected, atol=1e-5)
