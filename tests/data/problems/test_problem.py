import numpy as np
import pytest
from scipy import stats

from keras_cycle.data.problems import CounterExample, FourArcs, GaussianField, GaussianMixture
from keras_cycle.operators import Blur, Downsample, Mask, Matrix, Operator

HALF = np.indices((8, 8))[1] < 4
PROBLEMS = {
    "field": GaussianField,
    "colour field": lambda: GaussianField((4, 6, 3)),
    "mixture": GaussianMixture,
    "noise-free mixture": lambda: GaussianMixture(operator=Downsample(2)),
    "noisy inpainting": lambda: GaussianMixture(operator=Mask(HALF, 0.1)),
    "noise-free blur": lambda: GaussianField(operator=Blur(1.5)),
    "repeated rows": lambda: GaussianField(operator=Matrix(np.ones((3, 64)), 0.5)),
    "counter-example": CounterExample,
    "four arcs": FourArcs,
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_target_is_exchangeable_with_draws_even_with_a_shared_seed(name):
    problem = PROBLEMS[name]()
    measurements, targets = problem.simulate(1000, seed=0)
    draws = problem.posterior(measurements, 9, seed=0)
    assert draws.shape == (1000, 9, *problem.shape)
    assert measurements.dtype == targets.dtype == draws.dtype == np.float32
    np.testing.assert_array_equal(draws, problem.posterior(measurements, 9, seed=0))

    members = np.concatenate([targets[:, None], draws], 1).reshape(1000, 10, -1).astype(float)
    distances = np.linalg.norm(members - members.mean(1, keepdims=True), axis=-1)
    ranks = (distances[:, 1:] < distances[:, :1]).sum(1)
    assert stats.chisquare(np.bincount(ranks, minlength=10)).pvalue > 0.001


def test_field_posterior_matches_the_closed_form():
    matrix = np.random.default_rng(0).normal(size=(3, 4))
    problem = GaussianField((2, 2, 1), Matrix(matrix, 0.3))
    prior, measurement = problem.covariance, np.array([0.5, -0.2, 0.1])
    covariance = np.linalg.inv(np.linalg.inv(prior) + matrix.T @ matrix / 0.09)
    mean = covariance @ matrix.T @ measurement / 0.09
    draws = problem.posterior(measurement[None], 50_000, seed=0).reshape(-1, 4)
    np.testing.assert_allclose(problem.posterior_mean(measurement[None]).ravel(), mean, atol=1e-6)
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.005)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.002)


def test_mixture_weights_follow_bayes_rule():
    matrix = np.random.default_rng(0).normal(size=(2, 4))
    problem = GaussianMixture((2, 2, 1), Matrix(matrix, 0.3))
    measurement = np.array([0.3, -0.4])
    evidence = matrix @ problem.covariance @ matrix.T + 0.09 * np.eye(2)
    posterior_weights = problem.weights * [
        stats.multivariate_normal(matrix @ mean, evidence).pdf(measurement)
        for mean in problem.means
    ]
    np.testing.assert_allclose(
        problem.component_probabilities(measurement[None])[0],
        posterior_weights / sum(posterior_weights),
    )


def test_default_mixture_posterior_is_multimodal():
    problem = GaussianMixture()
    measurements, _ = problem.simulate(500, seed=0)
    assert np.median(problem.component_probabilities(measurements).max(1)) < 0.7


def test_noise_free_draws_match_their_measurement():
    problem = GaussianMixture(operator=Downsample(2))
    measurements, _ = problem.simulate(20, seed=0)
    draws = problem.posterior(measurements, 2, seed=0)
    np.testing.assert_allclose(problem.operator(draws[:, 1]), measurements, atol=1e-6)


def test_four_arcs_agree_with_quadrature():
    grid = (np.arange(400) + 0.5) / 400
    density = stats.norm.pdf(0.4, np.outer(grid, grid), 0.05).sum(1)
    draws = FourArcs().posterior([[0.4]], 8000, seed=0)[0]
    cdf = np.cumsum(density) / density.sum()
    assert stats.kstest(abs(draws[:, 0]), lambda x: np.interp(x, grid + 1 / 800, cdf)).pvalue > 0.01
    np.testing.assert_allclose(np.bincount((draws > 0) @ [1, 2]) / 8000, 0.25, atol=0.02)


def test_counter_example_has_the_stated_posterior():
    draws = CounterExample(0.8).posterior([[1.5]], 20_000, seed=0).ravel()
    assert stats.kstest(draws, stats.norm(1.2, 0.6).cdf).pvalue > 0.01


class Square(Operator):
    def forward(self, targets):
        return targets**2


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: GaussianField(operator=Square()), "must be linear"),
        (lambda: GaussianField((256, 256, 1)), "at most 4096"),
        (lambda: GaussianMixture(weights=(1, 1)), "three numbers"),
        (lambda: GaussianField().posterior(np.zeros((5, 8, 8, 1)), 2), r"shape \(4, 4, 1\)"),
        (lambda: FourArcs().posterior([[np.nan]], 2), "finite"),
    ],
)
def test_invalid_input_is_named(create, message):
    with pytest.raises(ValueError, match=message):
        create()
