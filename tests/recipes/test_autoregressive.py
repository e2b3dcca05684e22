"""The autoregressive recipe: its likelihood, its inverse, and the values that it draws."""

import itertools

import numpy as np
import pytest
from scipy import stats

import keras_cycle as kc
from keras_cycle.layers.interlacing import create_interlacing
from keras_cycle.operators import Downsample, Mask, Matrix

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(200, 50, (12, 6, 4, 2)).astype("float32")
OPERATORS = {
    "downsample": Downsample(2),
    "mask": Mask(np.arange(24).reshape(6, 4) % 3 > 0),
    "matrix": Matrix(RNG.normal(size=(40, 48))),
    "noisy": Downsample(2, noise=5.0),
}


def build(measurements, targets, **options):
    """Returns a model with random weights, under which values depend on earlier ones."""
    model = kc.build("autoregressive", measurements, targets, preset="tiny", seed=0, **options)
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + 0.05 * rng.normal(size=weight.shape))
    return model


@pytest.mark.parametrize("shape", [(), (1,), (37,), (7, 5), (3, 4, 5)])
@pytest.mark.parametrize("group_count", [2, 16, 64])
def test_interlacing_draws_each_position_once_and_after_its_neighbors(shape, group_count):
    groups, neighbors, ranks = create_interlacing(shape, group_count)
    count = int(np.prod(shape))
    np.testing.assert_array_equal(groups.ravel()[ranks], range(count))
    assert len(groups) <= group_count and (groups < count).sum() == count
    labels = np.append(ranks // groups.shape[1], -1)
    assert (labels[neighbors] < labels[:-1, None]).all()
    assert ((neighbors < count).any(axis=1) == (labels[:-1] > 0)).all()


@pytest.mark.parametrize(
    "name", [pytest.param("downsample", marks=pytest.mark.backend), "mask", "matrix", "noisy"]
)
def test_continuous_likelihood_follows_from_the_jacobian_of_an_exact_inverse(name):
    operator = OPERATORS[name]
    measurements = operator(IMAGES, seed=0)
    model = build(measurements, IMAGES, operator=operator)
    latent = model.encode(measurements[:1], IMAGES[:1])
    steps = 0.004 * np.eye(latent.size).reshape(-1, *latent.shape[1:])
    repeated = measurements[:1].repeat(2 * latent.size, 0)
    outputs = model.generate(repeated, latent + np.concatenate([steps, -steps]))
    ahead, behind = outputs.reshape(2, latent.size, -1).astype(float)
    np.testing.assert_allclose((ahead + behind).mean(0) / 2, IMAGES[0].ravel(), atol=0.02)
    jacobian = (ahead - behind) / 0.008
    expected = stats.norm.logpdf(latent).sum() - np.linalg.slogdet(jacobian @ jacobian.T)[1] / 2
    assert model.log_likelihood(measurements[:1], IMAGES[:1])[0] == pytest.approx(
        expected, abs=0.05
    )


@pytest.mark.backend
def test_discrete_likelihood_sums_to_one_and_gives_the_frequencies_of_draws():
    operator = Downsample(3).with_axes("X")
    targets = 0.5 * RNG.integers(3, size=(300, 6))
    model = build(operator(targets), targets, operator=operator, axes="X")
    candidates = 0.5 * np.array(list(itertools.product(range(3), repeat=6)))
    measurement = np.array([[1.5, 1.0]]) / 3
    candidates = candidates[np.isclose(operator(candidates), measurement).all(axis=1)]
    measurements = measurement.repeat(len(candidates), 0)
    probabilities = np.exp(model.log_likelihood(measurements, candidates))
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)

    (draws,) = model.sample(measurement, 4096, seed=0)
    counts = (draws == candidates[:, None]).all(axis=2).sum(axis=1)
    assert counts.sum() == 4096
    assert np.abs(counts / 4096 - probabilities).max() < 0.025
    latents = model.encode(measurement.repeat(4096, 0), draws)
    assert stats.kstest(latents.ravel(), "norm").pvalue > 0.001
    np.testing.assert_array_equal(model.generate(measurement.repeat(4096, 0), latents), draws)


@pytest.mark.parametrize(
    ("generate", "atoms"),
    [
        (lambda: RNG.uniform(-1, 2, 2000), []),
        (lambda: RNG.normal(size=2000).clip(-1, 2), [-1, 2]),
        (lambda: RNG.uniform(-1, 2, 2000) * (RNG.random(2000) < 0.7), [0]),
    ],
    ids=["edges", "censored", "interior_atom"],
)
def test_density_and_atoms_make_up_the_distribution_of_draws(generate, atoms):
    targets = generate()[:, None]
    model = build(RNG.normal(size=(2000, 1)), targets)
    grid = np.linspace(-1, 2, 3001)[:-1] + 0.0005
    values = np.r_[grid, atoms][:, None]
    likelihoods = np.exp(model.log_likelihood(np.zeros_like(values), values))
    masses = np.r_[0.001 * likelihoods[:3000], likelihoods[3000:]]
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    draws = model.sample([[0.0]], 8192, seed=0).ravel()
    assert draws.min() >= -1 and draws.max() <= 2
    frequencies = [(draws == atom).mean() for atom in atoms]
    assert frequencies == pytest.approx(list(masses[3000:]), abs=0.015)
    assert draws.mean() == pytest.approx(masses @ values[:, 0], abs=0.04)


@pytest.mark.parametrize(
    ("axes", "shape", "factor"),
    [("YXC", (6, 4, 2), 2), ("ZYX", (4, 3, 5), (4, 1, 1))],
)
def test_draws_of_rain_match_any_measurement_and_keep_dry_blocks_dry(axes, shape, factor):
    operator = Downsample(factor).with_axes(axes)
    targets = np.float32(0.05) * RNG.normal(-5, 9, (64, *shape)).clip(0).round().astype("float32")
    measurements = operator(targets)
    model = build(measurements, targets, operator=operator, axes=axes)
    draws = model.sample(measurements, 1, seed=0)[:, 0]
    assert draws.min() == 0
    np.testing.assert_allclose(draws / 0.05, (draws / 0.05).round(), atol=1e-5)
    np.testing.assert_array_equal(operator(draws) == 0, measurements == 0)
    for changed in (measurements, 1.07 * measurements, measurements - 1):
        draws = model.sample(changed, 1, seed=0)[:, 0]
        np.testing.assert_allclose(operator(draws), changed, atol=1e-5)
        assert draws.min() >= min(0, changed.min()) - 1e-6 * (changed.min() < 0)


def test_tiles_of_a_long_signal_agree_with_one_pass():
    operator = Downsample(2).with_axes("X")
    targets = RNG.normal(size=(8, 64))
    model = build(operator(targets), targets, operator=operator, axes="X", patches=True, groups=16)
    measurements = RNG.normal(size=(1, 4201)) / 2
    latents = RNG.normal(size=(1, *model.latent_shape((4201,))))
    draws = model.generate(measurements, latents)
    np.testing.assert_allclose(model.encode(measurements, draws), latents, atol=0.01)


def test_missing_values_are_left_out_of_block_means():
    targets = IMAGES.round().clip(150)
    targets[:, :3, 0] = np.nan
    operator = Downsample(2)
    model = build(operator(targets), targets, operator=operator, bounds=(150, None))
    assert np.isfinite(model.evaluate(operator(targets), targets, verbose=0)).all()
    draws = model.sample(operator(targets), 1, seed=0)[:, 0]
    np.testing.assert_array_equal(draws % 1, targets % 1)
    np.testing.assert_allclose(operator(draws), operator(targets), rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [(1025, {}, "at most 1024"), (2, {"groups": 6}, "power of two")],
)
def test_unsupported_sizes_raise_value_error(size, settings, message):
    with pytest.raises(ValueError, match=message):
        kc.build("autoregressive", RNG.normal(size=(9, 1)), RNG.normal(size=(9, size)), **settings)
