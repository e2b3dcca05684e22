"""The losses in stock models, under stock `compile` and `fit`."""

import keras
import numpy as np
import pytest
from keras.layers import Dense, Reshape

from keras_cycle import layers, losses

pytestmark = pytest.mark.backend
INPUTS = np.random.default_rng(0).normal(size=(17, 4)).astype("float32")


def create_dense(*shape):
    return [Dense(int(np.prod(shape))), Reshape(shape)]


def create_critic_gradient():
    return [layers.InputGradient(keras.Sequential([Dense(4, "tanh"), Dense(1)]))]


EXAMPLES = {
    "batch_kl": (lambda: create_dense(3), losses.BatchKLDivergence(True, 0.5), (1,)),
    "variational_kl": (lambda: create_dense(6), losses.VariationalKLDivergence(), (1,)),
    "penalty": (create_critic_gradient, losses.GradientPenalty(), (1,)),
    "wasserstein": (lambda: create_dense(1), losses.Wasserstein(), ()),
    "consistency": (lambda: create_dense(6, 6, 1), losses.DownsampleConsistency(3), (2, 2, 1)),
    "crps": (lambda: create_dense(2, 3), losses.CRPS(), (3,)),
    "energy": (lambda: create_dense(2, 3, 3, 1), losses.EnergyScore(2), (3, 3, 1)),
}


@pytest.fixture(params=["float32", "mixed_float16", "mixed_bfloat16"])
def policy(request):
    keras.config.set_dtype_policy(request.param)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.mark.usefixtures("policy")
@pytest.mark.parametrize("name", EXAMPLES)
def test_loss_trains_with_last_batch_of_one_and_reloads(name, tmp_path):
    create_layers, loss, true_shape = EXAMPLES[name]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), *create_layers()])
    model.compile(keras.optimizers.SGD(0.02), loss)
    y_true = np.ones((17, *true_shape), "float32")
    history = model.fit(INPUTS, y_true, batch_size=16, epochs=8, shuffle=False, verbose=0)
    assert history.history["loss"][-1] < history.history["loss"][0]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.loss.get_config() == loss.get_config()


def test_gradient_penalty_update_of_linear_critic_matches_closed_form():
    critic = keras.Sequential([keras.Input((4,)), Dense(1, use_bias=False)])
    weights = np.array([[1.0], [2.0], [-2.0], [4.0]])
    critic.set_weights([weights])
    model = keras.Sequential([keras.Input((4,)), layers.InputGradient(critic)])
    model.compile(keras.optimizers.SGD(1.0), losses.GradientPenalty())
    assert model.train_on_batch(INPUTS, np.zeros(17)) == pytest.approx((5 - 1) ** 2)
    np.testing.assert_allclose(weights - critic.get_weights()[0], 2 * 4 * weights / 5, rtol=1e-5)


def test_batch_kl_as_activity_regularizer_adds_same_value(tmp_path):
    regularizer = losses.BatchKLDivergence(weight=0.1)
    model = keras.Sequential([keras.Input((4,)), Dense(3, activity_regularizer=regularizer)])
    model.compile("sgd", "mse")
    model.save(tmp_path / "model.keras")
    latents = INPUTS @ model.get_weights()[0]
    expected = 0.1 * np.mean(
        (latents.mean(0) ** 2 + latents.var(0) - 1 - np.log(latents.var(0))) / 2
    )
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(INPUTS, latents, verbose=0) == pytest.approx(expected, rel=1e-4)
