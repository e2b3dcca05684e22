"""The mixture likelihood against SciPy, and in a stock Keras model."""

import keras
import numpy as np
import pytest
from keras import ops
from scipy import special, stats

from keras_cycle.losses import LogisticMixtureLikelihood

pytestmark = pytest.mark.backend
PARAMETERS = np.random.default_rng(0).normal(size=(5, 3, 4, 2)).astype("float32")
VALUES = np.array([[-1, 2], [0.5, 0], [2, 1.5], [1, -1], [-0.5, 1]], "float32")


def evaluate_mixture(method, values):
    logits, locations, log_scales = PARAMETERS.swapaxes(0, 1).astype(float)
    components = getattr(stats.logistic(locations, np.exp(log_scales)), method)(values[:, None])
    return (special.softmax(logits, axis=1) * components).sum(axis=1)


@pytest.mark.parametrize("step", [0, 0.5])
def test_value_matches_scipy(step):
    below, above = (evaluate_mixture("cdf", VALUES + sign * step / 2) for sign in (-1, 1))
    interior = above - below if step else evaluate_mixture("pdf", VALUES)
    expected = np.select([VALUES == -1, VALUES == 2], [above, 1 - below], interior)
    loss = LogisticMixtureLikelihood((-1, 2), step, reduction=None)
    loss = keras.losses.deserialize(keras.losses.serialize(loss))
    actual = ops.convert_to_numpy(loss(VALUES, PARAMETERS.reshape(5, -1)))
    np.testing.assert_allclose(actual, -np.log(expected).mean(axis=1), rtol=1e-5)


def test_distant_value_has_the_exact_tail_probability():
    loss = LogisticMixtureLikelihood(quantization_step=1)
    assert float(loss([[500.0]], [[0.0, 0.0, 0.0]])) == pytest.approx(
        499.5 - np.log(1 - np.exp(-1))
    )


def test_stock_model_learns_the_probability_of_an_atom():
    targets = np.random.default_rng(0).logistic(1, 1, 2048).clip(0)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3)])
    loss = LogisticMixtureLikelihood(bounds=(0, None))
    model.compile(keras.optimizers.Adam(0.05), loss)
    model.fit(np.zeros((2048, 1)), targets, batch_size=512, epochs=15, verbose=0)
    draws = ops.convert_to_numpy(loss.sample(model(np.zeros((4096, 1))), seed=0))
    assert (draws == 0).mean() == pytest.approx(special.expit(-1), abs=0.04)
    assert draws.mean() == pytest.approx(targets.mean(), abs=0.12)
