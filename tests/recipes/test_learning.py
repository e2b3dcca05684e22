"""Recipes learn what theory says they should, on problems with known answers."""

import numpy as np
import pytest
from scipy import stats

import keras_cycle as kc


def build_model(recipe, measurements, targets, **settings):
    defaults = {"preset": "tiny", "normalization": None, "batch_size": 256}
    return kc.build(recipe, measurements, targets, seed=0, **defaults, **settings)


def test_cvae_approaches_optimum_of_linear_gaussian_problem():
    # x = A y + w z + noise. The posterior is Gaussian, so no model's negative ELBO is below its
    # entropy, and a decoder with the noise's spread can reach that.
    rng = np.random.default_rng(0)
    gain, loading, noise = np.array([[1.0, -0.5, 0.0], [0.5, 0.0, 1.0]]), np.full(3, 0.8), 0.3
    measurements = rng.normal(size=(8000, 2))
    residuals = rng.normal(size=(8000, 1)) * loading + noise * rng.normal(size=(8000, 3))
    targets = measurements @ gain + residuals
    covariance = np.outer(loading, loading) + noise**2 * np.eye(3)
    # The model scales each value by its range. Equal ranges let one sigma suit them all.
    limit = np.abs(targets).max()
    spanning = np.vstack([np.outer([-limit, limit], np.ones(3)), targets[2:]])
    settings = {"latent_size": 2, "sigma": noise / limit, "decoder_noise": True}
    model = build_model("cvae", measurements, spanning, learning_rate=0.01, **settings)
    model.fit(measurements, targets, steps_per_epoch=2500, verbose=0)

    optimum = (3 + np.linalg.slogdet(covariance / noise**2)[1]) / 2
    loss = model.evaluate(measurements, targets, 2000, verbose=0, return_dict=True)["loss"]
    assert loss == pytest.approx(optimum, abs=0.15)
    draws = model.sample([[1.0, -1.0]], num_draws=4000, seed=0)[0]
    np.testing.assert_allclose(draws.mean(0), [1.0, -1.0] @ gain, atol=0.15)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.15)


def test_gan_covers_two_modes():
    rng = np.random.default_rng(0)
    targets = rng.choice([-2.0, 2.0], (8000, 1)) + 0.3 * rng.normal(size=(8000, 2))
    measurements = rng.normal(size=(8000, 1))
    model = build_model("gan", measurements, targets, learning_rate=3e-3)
    model.fit(measurements, targets, steps_per_epoch=1200, verbose=0)

    draws = model.sample([[0.0]], num_draws=2000, seed=0)[0]
    fractions = [(np.linalg.norm(draws - mode, axis=1) < 1).mean() for mode in (-2, 2)]
    assert min(fractions) > 0.35
    assert sum(fractions) > 0.85


def test_cycle_gan_learns_from_unpaired_data():
    # Unpaired data fixes the map only up to its direction: it must be one-to-one, and must turn
    # the measurements' flat distribution into the targets' skewed one.
    rng = np.random.default_rng(0)
    measurements, test_measurements = rng.uniform(size=(2, 4000, 1))
    targets = 3 + 5 * rng.beta(2, 6, (4000, 1))
    model = build_model(
        "cycle-gan", measurements, targets, learning_rate=3e-3, beta_1=0, cycle_weight=0.5
    )
    model.fit(measurements, targets, steps_per_epoch=2500, verbose=0)

    draws = model.sample(test_measurements, num_draws=1)[:, 0, 0]
    assert stats.ks_2samp(draws, targets[:, 0]).statistic < 0.1
    assert abs(stats.spearmanr(draws, test_measurements[:, 0]).statistic) > 0.95
