import keras
import numpy as np
import pytest
from keras import ops

from keras_cycle import backend
from keras_cycle.layers import LatentInjection, NormalizedActivation, ResNeXtBlock

pytestmark = pytest.mark.backend
to_numpy = ops.convert_to_numpy


@pytest.mark.parametrize(("sides", "strides"), [((3, 3), 1), ((5,), 2), ((3, 2, 4), 2)])
def test_block_matches_numpy(sides, strides):
    inputs = np.random.default_rng(0).normal(size=(2, *sides, 6)).astype("float32")
    block = ResNeXtBlock(4, 5, groups=2, kernel_size=1, strides=strides)
    outputs = to_numpy(block(inputs))
    assert outputs.shape == block.compute_output_shape(inputs.shape)
    inputs = inputs[:, *[slice(None, None, strides)] * len(sides)]

    def activate(values):
        values = np.where(values > 0, values, 0.3 * values)
        return (values - values.mean(-1, keepdims=True)) / np.sqrt(
            values.var(-1, keepdims=True) + 1e-3
        )

    first, grouped, last, shortcut = (
        w.numpy().squeeze() for w in block.weights if w.name == "kernel"
    )
    halves = np.split(activate(activate(inputs) @ first), 2, -1)
    mixed = np.concatenate([halves[0] @ grouped[:, :2], halves[1] @ grouped[:, 2:]], -1)
    np.testing.assert_allclose(outputs, activate(mixed) @ last + inputs @ shortcut, atol=1e-4)


@pytest.mark.parametrize("is_inline", [False, True])
def test_fused_block_matches_plain_layers_under_gradient_penalty(is_inline, monkeypatch):
    monkeypatch.setattr(backend, "LAYER_NORM_IS_FUSED", not is_inline)
    rng = np.random.default_rng(0)
    images = ops.convert_to_tensor(rng.normal(size=(2, 5, 4, 6)), "float32")
    block = ResNeXtBlock(8, 5, groups=2, strides=2)
    block.build(images.shape)
    block.set_weights([rng.normal(size=weight.shape) / 2 for weight in block.weights])

    def apply_plain_layers(inputs):
        features = inputs
        for activation, convolution in zip(block.branch[::2], block.branch[1::2], strict=True):
            features = convolution(activation.normalize(ops.leaky_relu(features, 0.3)))
        return features + block.shortcut(inputs)

    def compute_results(network):
        def compute_penalty():
            gradient = backend.input_gradient(lambda point: ops.sin(network(point)), images)
            return ops.sum(ops.square(gradient)), gradient

        def compute_outputs_and_gradients(batch, seeds):
            return network(images), backend.value_and_gradients(
                compute_penalty, block.trainable_weights
            )

        compiled = backend.compile_function(
            compute_outputs_and_gradients, block.variables, jit=keras.backend.backend() == "jax"
        )
        return map(to_numpy, keras.tree.flatten(compiled({}, np.zeros((1, 2), "int32"))))

    for actual, expected in zip(
        compute_results(block), compute_results(apply_plain_layers), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("normalization", ["layer", "batch", None])
def test_block_round_trips_through_saving(normalization, tmp_path):
    images = np.random.default_rng(0).normal(size=(4, 5, 7, 4)).astype("float32")
    block = ResNeXtBlock(8, groups=2, strides=2, normalization=normalization)
    model = keras.Sequential([keras.Input((5, 7, 4)), block])
    model(images, training=True)
    is_updated = [w.numpy().any() for w in block.weights if w.name == "moving_mean"]
    assert is_updated == [True] * 3 * (normalization == "batch")
    model.save(tmp_path / "model.keras")
    outputs = to_numpy(keras.saving.load_model(tmp_path / "model.keras")(images))
    assert outputs.shape == (4, *model.output_shape[1:]) == (4, 3, 4, 4)
    np.testing.assert_array_equal(outputs, to_numpy(model(images)))


def test_block_raises_value_error_on_unknown_normalization():
    with pytest.raises(ValueError, match="Received: 'group'"):
        ResNeXtBlock(8, normalization="group")(np.zeros((1, 4, 4, 8)))


def test_activation_has_value_and_gradient_of_stock_leaky_relu():
    inputs = ops.convert_to_tensor([[-2.0, 0.0, 3.0]])
    layer, stock = NormalizedActivation(None), keras.layers.LeakyReLU(0.3)
    np.testing.assert_allclose(to_numpy(layer(inputs)), [[-0.6, 0, 3]])
    np.testing.assert_array_equal(
        *(to_numpy(backend.input_gradient(function, inputs)) for function in (layer, stock))
    )


@pytest.mark.parametrize(
    ("sides", "kernel_size"), [((5, 3), 1), ((5, 3), 3), ((5, 3), 4), ((6,), 4), ((2, 5, 3), 4)]
)
def test_injection_equals_convolution_of_tiled_latent(sides, kernel_size):
    rng = np.random.default_rng(0)
    features, latents = rng.normal(size=(2, *sides, 2)), rng.normal(size=(2, 6))
    layer = LatentInjection(4, kernel_size)
    outputs = to_numpy(layer([features, latents]))
    tiled = np.einsum("bc,...->b...c", latents, np.ones(sides))
    stock = getattr(keras.layers, f"Conv{len(sides)}D")(4, kernel_size, padding="same")
    stock.build(tiled.shape)
    stock.set_weights(layer.get_weights())
    expected = np.concatenate([features, to_numpy(stock(tiled))], -1)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


@pytest.mark.parametrize("channel_count", [1, 2])
def test_branch_sees_a_narrow_input_unless_the_block_was_saved_without_that(channel_count):
    images = np.random.default_rng(0).normal(0, 50, (1, 4, 4, channel_count)).astype("float32")
    block = ResNeXtBlock(8)
    old_config = {k: v for k, v in block.get_config().items() if k != "normalize_narrow_inputs"}
    layers = block, ResNeXtBlock.from_config(block.get_config())
    for layer in (*layers, ResNeXtBlock.from_config(old_config)):
        first, second = (to_numpy(layer(inputs)) - inputs for inputs in (images, images + 30))
        unchanged_signs = np.allclose(first, second, atol=1e-2)
        assert unchanged_signs == layer.normalize_narrow_inputs
    assert [layer.normalize_narrow_inputs for layer in layers] == [False, False]


def test_block_takes_keras_activation_initializer_and_regularizer(tmp_path):
    block = ResNeXtBlock(
        3,
        kernel_size=1,
        normalization=None,
        activation=keras.activations.tanh,
        kernel_initializer=keras.initializers.Constant(0.5),
        kernel_regularizer=keras.regularizers.L2(0.1),
    )
    keras.Sequential([keras.Input((5, 2)), block]).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    inputs = np.random.default_rng(0).normal(size=(2, 5, 2)).astype("float32")
    branch = 1.5 * np.tanh(1.5 * np.tanh(0.5 * np.tanh(inputs).sum(-1, keepdims=True)))
    np.testing.assert_allclose(to_numpy(model(inputs)), inputs + branch, atol=1e-5)
    assert to_numpy(sum(model.losses)) == pytest.approx(0.1 * 0.25 * (6 + 9 + 6))
