"""The default recipe on inputs that are wide, heavy-tailed or unlike its training data."""

import numpy as np
import pytest
from scipy import ndimage, stats

import keras_cycle as kc

SHALLOW = {"blocks": 1, "conditioner_blocks": 1, "steps": 4}


def compute_rmse(estimates, targets):
    return np.sqrt(np.square(estimates - targets).mean())


@pytest.mark.parametrize("reading_count", [500, 1000])
def test_many_readings_of_one_value_give_nearly_the_exact_error(reading_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2500, 1))
    readings = values + rng.normal(size=(2500, reading_count))
    model = kc.build("flow-matching", readings[:2000], values[:2000], seed=0, **SHALLOW)
    losses = model.fit(readings[:2000], values[:2000], epochs=20, verbose=0).history["loss"]
    draws = model.sample(readings[2000:], 32, seed=0)
    exact_error = (reading_count + 1) ** -0.5
    assert max(losses) < 1
    assert compute_rmse(draws.mean(axis=1), values[2000:]) < 1.3 * exact_error
    assert draws.std(axis=1).mean() == pytest.approx(exact_error, rel=0.3)


def test_poisson_counts_give_the_exact_posterior_though_a_few_are_huge():
    rng = np.random.default_rng(0)
    log_rates = rng.normal(0, 3, (20_000, 1))
    counts = rng.poisson(np.exp(log_rates))
    model = kc.build("flow-matching", counts, log_rates, seed=0, width=8, batch_size=512, **SHALLOW)
    model.fit(counts, log_rates, epochs=20, verbose=0)
    grid = np.linspace(-15, 15, 3001)
    for count in (0, 2, 9):
        density = stats.norm.pdf(grid, 0, 3) * stats.poisson.pmf(count, np.exp(grid))
        exact = stats.rv_discrete(values=(grid, density / density.sum()))
        draws = model.sample([[count]], 4000, seed=0)
        assert draws.mean() == pytest.approx(exact.mean(), abs=0.2 * exact.std())
        assert draws.std() == pytest.approx(exact.std(), rel=0.15)


def test_untrained_model_of_textures_beats_repetition_on_a_smooth_image():
    def create_images(count, amplitudes):
        noise = rng.normal(size=(count, 32, 32))
        return 100 + amplitudes * ndimage.gaussian_filter(noise, 1.5, axes=(1, 2))

    rng, operator = np.random.default_rng(0), kc.operators.Downsample(2)
    textures, smooth = create_images(64, rng.uniform(50, 200, (64, 1, 1))), create_images(4, 5)
    options = {"operator": operator, "patches": True, "preset": "tiny"}
    model = kc.build("flow-matching", operator(textures), textures, **options)
    estimates = model.sample(operator(smooth), 8, seed=0).mean(axis=1)
    repeated = operator(smooth).repeat(2, axis=1).repeat(2, axis=2)
    assert compute_rmse(estimates, smooth) < 0.5 * compute_rmse(repeated, smooth)
