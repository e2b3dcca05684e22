"""What the calibrated recipes promise beyond the contract of every recipe."""

import keras
import numpy as np
import pytest
from scipy import stats

import keras_cycle as kc
from keras_cycle.models.sampling import recalibration
from keras_cycle.operators import Blur, Downsample, Mask, Matrix

RECIPES = ["calibrated-cycle", "flow-matching", "invertible", "autoregressive"]
RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(100, 300, (12, 8, 8, 2)).astype("float32")
EXACT = {
    "downsample": (Downsample(2), 96),
    "mask": (Mask(np.arange(64).reshape(8, 8) % 4 > 0), 32),
    "matrix": (Matrix(RNG.normal(size=(20, 128))), 108),
}


def build_randomized(recipe, measurements, targets, **options):
    """A model whose networks, which start as the identity, do something."""
    model = kc.build(recipe, measurements, targets, preset="tiny", seed=0, **options)
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + 0.05 * rng.normal(size=weight.shape))
    return model


@pytest.mark.backend
@pytest.mark.parametrize(("recipe", "name"), list(zip(RECIPES, [*EXACT, "mask"], strict=True)))
def test_draws_keep_to_the_measurement_and_the_bounds(recipe, name):
    operator, freedom = EXACT[name]
    measurements = operator(IMAGES)
    model = build_randomized(recipe, measurements, IMAGES, operator=operator, bounds=(100, 300))
    draws = model.sample(measurements, 4, seed=0)
    assert 100 <= draws.min() < draws.max() <= 300
    assert draws.std(axis=1).max() > 10
    remeasured = operator(draws.reshape(48, 8, 8, 2))
    tolerance = 1e-5 * np.abs(measurements).max()
    np.testing.assert_allclose(remeasured, measurements.repeat(4, 0), atol=tolerance)
    assert model.encode(measurements, IMAGES)[0].size == freedom


@pytest.mark.parametrize("operator", [Downsample(2, noise=5.0), Blur(1.0, noise=5.0), None])
def test_draws_are_free_of_a_noisy_or_unknown_operator(operator):
    measurements = (operator or Downsample(2))(IMAGES, seed=0)
    model = build_randomized("flow-matching", measurements, IMAGES, operator=operator)
    assert np.prod(model.latent_shape()) == IMAGES[0].size
    assert model.sample(measurements, 8, seed=0).mean(axis=(2, 3, 4)).std(axis=1).min() > 0.5


@pytest.mark.backend
@pytest.mark.parametrize("name", EXACT)
def test_the_invertible_model_round_trips(name):
    operator = EXACT[name][0]
    measurements = operator(IMAGES)
    model = build_randomized("invertible", measurements, IMAGES, operator=operator, couplings=4)
    latents = model.encode(measurements, IMAGES)
    restored = model.generate(measurements, latents)
    np.testing.assert_allclose(restored, IMAGES, rtol=1e-5)
    np.testing.assert_allclose(model.encode(measurements, restored), latents, atol=1e-4)


@pytest.mark.parametrize("name", [*EXACT, None])
def test_the_log_likelihood_follows_from_the_jacobian(name):
    operator = name and EXACT[name][0]
    measurements = (operator or Downsample(2))(IMAGES)
    model = build_randomized("invertible", measurements, IMAGES, operator=operator)
    latent = model.encode(measurements[:1], IMAGES[:1])
    steps = 0.02 * np.eye(latent.size).reshape(-1, *latent.shape[1:])
    repeated = measurements[:1].repeat(latent.size, 0)
    ahead, behind = (model.generate(repeated, latent + sign * steps) for sign in (1, -1))
    jacobian = (ahead - behind).reshape(latent.size, -1).astype(float) / 0.04
    expected = stats.norm.logpdf(latent).sum() - np.linalg.slogdet(jacobian @ jacobian.T)[1] / 2
    assert model.log_likelihood(measurements, IMAGES)[0] == pytest.approx(expected, abs=0.02)


@pytest.mark.backend
def test_the_solver_follows_a_known_flow_in_both_directions():
    # A velocity of `state` multiplies by exp(pi / 2) over the quarter turn.
    inputs = [keras.Input((1,)) for _ in range(3)]
    flow = kc.layers.ODEFlow([keras.Model(inputs, keras.layers.Identity()(inputs[1]))], 1)
    one = keras.ops.ones((1, 1))
    errors = [
        abs(float(flow.to_residual(one, one, steps=steps)[0, 0]) / np.exp(np.pi / 2) - 1)
        for steps in (16, 32)
    ]
    assert errors[1] < errors[0] / 3 < 0.01
    assert float(flow.to_latent(one, one, steps=32)[0, 0]) == pytest.approx(
        np.exp(-np.pi / 2), rel=0.01
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_learns_a_known_posterior_with_correlation(recipe):
    def simulate(cases):
        measurements = rng.normal(size=(cases, 1))
        noise = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], cases)
        return measurements, measurements * [2, -1] + 0.5 * noise

    rng = np.random.default_rng(0)
    pairs = simulate(102_400)
    model = kc.build(
        recipe, *pairs, seed=0, width=8, blocks=1, conditioner_width=8, batch_size=1024
    )
    model.fit(*pairs, epochs=8, verbose=0)
    draws = model.sample([[-1.0], [0.5]], 4000, seed=0)
    np.testing.assert_allclose(draws.mean(axis=1), [[-2, 1], [1, -0.5]], atol=0.06)
    np.testing.assert_allclose(draws.std(axis=1), 0.5, rtol=0.1)
    assert [np.corrcoef(case.T)[0, 1] for case in draws] == pytest.approx([0.8, 0.8], abs=0.07)
    latents = model.encode(*simulate(2000))
    np.testing.assert_allclose(np.cov(latents.T), np.eye(2), atol=0.25)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_of_patches_samples_any_size(recipe):
    operator = Downsample(2)
    model = build_randomized(recipe, operator(IMAGES), IMAGES, operator=operator, patches=True)
    for sides in [(1, 3), (171, 9)]:
        measurements = RNG.uniform(150, 250, (1, *sides, 2)).astype("float32")
        np.testing.assert_allclose(
            operator(model.sample(measurements, 1)[0]), measurements, rtol=1e-5
        )


def simulate_noise_pairs(cases, seed):
    """Targets that are pure noise, with measurements that tell every case apart."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(cases, 30)), rng.normal(size=(cases, 20))


def test_little_data_does_not_make_the_draws_overconfident():
    pairs, (measurements, targets) = (
        simulate_noise_pairs(300, seed=0),
        simulate_noise_pairs(1000, seed=1),
    )
    ratios, epochs = {}, {}
    for guarded_term in ("moments", None):
        model = kc.build(
            "flow-matching", *pairs, seed=0, width=8, blocks=1, conditioner_blocks=1, batch_size=64
        )
        model.guarded_term = guarded_term
        epochs[guarded_term] = len(model.fit(*pairs, epochs=60, verbose=0).epoch)
        draws = model.sample(measurements, 8, seed=0)
        ratios[guarded_term] = kc.diagnostics.scores(targets, draws)["spread_skill"].value
    assert ratios[None] < 0.6
    assert ratios["moments"] == pytest.approx(1, abs=0.1)
    assert epochs["moments"] < epochs[None] / 2


@pytest.mark.parametrize("variety", [0.0, 0.25])
def test_recalibration_learns_how_much_the_errors_differ_between_cases(variety):
    def simulate(cases):
        sizes = rng.lognormal(0, variety, (cases, 1))
        return rng.normal(size=(cases, 1)), sizes * rng.normal(size=(cases, 64))

    # Untrained, the model draws white noise, whose length hardly varies.
    rng = np.random.default_rng(0)
    held_out, (measurements, targets) = simulate(1000), simulate(4000)
    model = kc.build("flow-matching", *held_out, preset="tiny", seed=0)
    recalibration.recalibrate(model, [held_out], trained_case_count=0)
    scores = kc.diagnostics.scores(targets, model.sample(measurements, 16, seed=0))
    assert scores["rank_gap"].value < 0.06
    assert scores["spread_skill"].value == pytest.approx(1, abs=0.04)
    # The log length of 64 normal values has a variance of 1 / 128.
    expected = np.sqrt(1 + 128 * variety**2)
    assert model.generator.stretch.numpy() == pytest.approx(expected, rel=0.15)
    restored = model.generate(measurements, model.encode(measurements, targets))
    np.testing.assert_allclose(restored, targets, atol=1e-4)


def test_model_saved_before_or_during_the_cooldown_ends_on_the_same_weights(tmp_path):
    def save_checkpoint(batch, logs):
        position = model.position
        if position.step == 20:
            model.save(tmp_path / "before.keras")
        elif position.last_step is not None:
            model.save(tmp_path / f"{position.last_step - position.step}.keras")

    pairs = simulate_noise_pairs(300, seed=0)
    model = kc.build("flow-matching", *pairs, preset="tiny", seed=0, batch_size=16)
    saver = keras.callbacks.LambdaCallback(on_train_batch_end=save_checkpoint)
    model.fit(*pairs, epochs=60, callbacks=[saver], verbose=0)
    for name in ("before", 3, 0):
        with pytest.warns(UserWarning, match="not calibrated"):
            resumed = kc.load(tmp_path / f"{name}.keras")
        resumed.fit(*pairs, epochs=60, initial_epoch=resumed.position.epoch, verbose=0)
        for expected, actual in zip(model.get_weights(), resumed.get_weights(), strict=True):
            np.testing.assert_array_equal(actual, expected)
