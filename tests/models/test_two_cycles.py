"""The paper's terms, and the gradients that each update takes, against NumPy."""

import keras
import numpy as np
import pytest

import keras_cycle as kc

pytestmark = pytest.mark.backend
RANDOM = np.random.default_rng(0)
TARGETS = RANDOM.normal(size=(6, 2, 2, 1)).astype("float32")
MEASUREMENTS = TARGETS.mean((1, 2), keepdims=True)
LATENTS, SHARES = RANDOM.normal(size=(6, 2)), RANDOM.random((6, 1))
WEIGHTS = {
    "generator": RANDOM.normal(size=(3, 4)),
    "encoder": RANDOM.normal(size=(5, 2)),
    "critic": RANDOM.normal(size=(4, 1)),
}
UPDATES = {
    "generator": {
        "generated_realism": 1,
        "cycled_realism": 1,
        "target_reconstruction": 1,
        "generated_consistency": 10,
        "cycled_consistency": 10,
    },
    "encoder": {"latent_reconstruction": 10, "encoded_kl": 1, "cycled_kl": 1},
    "critic": {"wasserstein": 1, "generated_penalty": 10, "cycled_penalty": 10},
}


def numpy_terms(generator, encoder, critic):
    y, x = MEASUREMENTS.reshape(6, 1), TARGETS.reshape(6, 4)
    encoded, generated = np.c_[y, x] @ encoder, np.c_[y, LATENTS] @ generator
    cycled_latent, cycled = np.c_[y, generated] @ encoder, np.c_[y, encoded] @ generator
    terms = {
        "target_reconstruction": np.abs(x - cycled).mean(),
        "latent_reconstruction": np.abs(LATENTS - cycled_latent).mean(),
        "wasserstein": -np.tanh(x @ critic).mean(),
    }
    for name, z in (("encoded", encoded), ("cycled", cycled_latent)):
        terms[f"{name}_kl"] = np.mean((z.mean(0) ** 2 + z.var(0) - 1) / 2 - np.log(z.std(0)))
    for name, fake in (("generated", generated), ("cycled", cycled)):
        terms[f"{name}_realism"] = -np.tanh(fake @ critic).mean()
        terms["wasserstein"] -= terms[f"{name}_realism"] / 2
        terms[f"{name}_consistency"] = np.abs(fake.mean(1, keepdims=True) - y).mean()
        blend = SHARES * x + (1 - SHARES) * fake
        slope = np.linalg.norm(critic) / np.cosh(blend @ critic) ** 2
        terms[f"{name}_penalty"] = np.mean((slope - 1) ** 2)
    return terms


def numpy_gradient(network, weighted_terms):
    def loss(step):
        terms = numpy_terms(**WEIGHTS | {network: WEIGHTS[network] + step})
        return sum(weight * terms[name] for name, weight in weighted_terms.items())

    shape = WEIGHTS[network].shape
    steps = 1e-6 * np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.reshape([(loss(step) - loss(-step)) / 2e-6 for step in steps], shape)


@pytest.fixture
def linear_model(monkeypatch):
    """Makes models with the weights and the random numbers above, trained by plain descent."""
    constant = lambda values: lambda *_: keras.ops.convert_to_tensor(values, "float32")  # noqa: E731
    monkeypatch.setattr(kc.layers.LatentNoise, "draw_normal", constant(LATENTS))
    monkeypatch.setattr(kc.layers.RandomBlend, "draw_uniform", constant(SHARES))

    def network(name, shapes, output_shape, activation=None):
        inputs = [keras.Input(shape) for shape in shapes]
        flat = keras.ops.concatenate([keras.layers.Flatten()(tensor) for tensor in inputs], -1)
        dense = keras.layers.Dense(WEIGHTS[name].shape[1], activation, use_bias=False)
        outputs = keras.layers.Reshape(output_shape)(dense(flat))
        dense.set_weights([WEIGHTS[name]])
        return keras.Model(inputs if len(inputs) > 1 else inputs[0], outputs)

    def make(**wiring):
        model = kc.CycleModel(
            network("generator", [(1, 1, 1), (2,)], (2, 2, 1)),
            network("encoder", [(1, 1, 1), (2, 2, 1)], (2,)),
            network("critic", [(2, 2, 1)], (1,), "tanh"),
            **wiring,
        )
        model.compile(keras.optimizers.SGD(1.0))
        return model

    return make


def gradients_taken(model):
    """Takes one step, returns how far each network moved, and puts the weights back."""
    model.train_on_batch(MEASUREMENTS, TARGETS)
    moves = {name: WEIGHTS[name] - getattr(model, name).get_weights()[0] for name in WEIGHTS}
    for name, weights in WEIGHTS.items():
        getattr(model, name).set_weights([weights])
    return moves


def assert_updates(model, updates):
    for update, weighted_terms in updates.items():
        for network, move in gradients_taken(model).items():
            expected = numpy_gradient(network, weighted_terms) if network == update else 0
            np.testing.assert_allclose(move, expected, rtol=1e-3, atol=2e-5, err_msg=update)


def test_every_term_has_its_numpy_value(linear_model):
    logs = linear_model().evaluate(MEASUREMENTS, TARGETS, verbose=0, return_dict=True)
    expected = numpy_terms(**WEIGHTS)
    for update, terms in UPDATES.items():
        expected[f"{update}_loss"] = sum(weight * expected[name] for name, weight in terms.items())
    expected["loss"] = sum(expected[f"{update}_loss"] for update in UPDATES)
    assert logs == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("batched_critic", [False, True])
def test_each_update_moves_its_own_network_down_its_own_terms(linear_model, batched_critic):
    model = linear_model()
    model.table.casewise = batched_critic
    assert_updates(model, UPDATES)


def test_overlap_gives_both_reconstructions_to_both_networks(linear_model):
    both = ("generator", "encoder")
    shared = {"target_reconstruction": 1, "latent_reconstruction": 10}
    model = linear_model(target_trains=both, latent_trains=both)
    assert_updates(model, {name: UPDATES[name] | shared for name in both})


def test_the_penalty_changes_the_critics_gradient(linear_model):
    without = {"wasserstein": 1}
    gap = numpy_gradient("critic", UPDATES["critic"]) - numpy_gradient("critic", without)
    assert np.abs(gap).max() > 1
    model = linear_model(penalty_weight=0)
    assert "generated_penalty" not in {metric.name for metric in model.metrics}
    assert_updates(model, UPDATES | {"critic": without})


def test_a_stock_loss_drops_in_and_takes_sample_weights(linear_model):
    model = linear_model(reconstruction=keras.losses.Huber(delta=100.0))
    weights = np.array([3.0, 0, 0, 1, 2, 0])
    logs = model.evaluate(MEASUREMENTS, TARGETS, sample_weight=weights, verbose=0, return_dict=True)
    y, x = MEASUREMENTS.reshape(6, 1), TARGETS.reshape(6, 4)
    errors = np.c_[y, np.c_[y, x] @ WEIGHTS["encoder"]] @ WEIGHTS["generator"] - x
    expected = np.mean(weights[:, None] * errors**2 / 2)
    assert logs["target_reconstruction"] == pytest.approx(expected, rel=1e-4)
