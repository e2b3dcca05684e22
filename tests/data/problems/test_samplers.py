import numpy as np
import pytest
from scipy import stats

from keras_cycle.data.problems import inverse_cdf_sample, rejection_sample


def test_each_row_of_weights_is_its_own_distribution():
    draws = inverse_cdf_sample([[1, 0, 3], [0, 2, 2]], 20_000, seed=0)
    fractions = [np.bincount(row, minlength=3) / 20_000 for row in draws]
    np.testing.assert_allclose(fractions, [[0.25, 0, 0.75], [0, 0.5, 0.5]], atol=0.01)
    assert fractions[0][1] == fractions[1][0] == 0


def test_tabulated_density_is_sampled():
    edges = np.linspace(0, 1, 201)
    draws = inverse_cdf_sample(np.diff(stats.beta(2, 5).cdf(edges)), 20_000, seed=0, edges=edges)
    assert stats.kstest(draws, stats.beta(2, 5).cdf).pvalue > 0.01


def test_empty_bin_gets_no_values():
    draws = inverse_cdf_sample([1, 0, 1], 2000, seed=0, edges=[0, 1, 2, 3])
    assert not ((draws > 1) & (draws < 2)).any()


@pytest.mark.parametrize("weights", [[0, 0], [1, -1], [1, np.nan], [[1, 1], [0, 0]]])
def test_invalid_weights_are_refused(weights):
    with pytest.raises(ValueError, match="`weights` must be"):
        inverse_cdf_sample(weights, 1)


def test_invalid_edges_are_refused():
    with pytest.raises(ValueError, match="3 increasing"):
        inverse_cdf_sample([1, 1], 1, edges=[0, 2, 1])


def propose_uniform(slots, rng):
    return rng.random(len(slots))


def test_each_slot_has_its_own_density():
    draws = rejection_sample(
        propose_uniform, lambda slots, x: x ** (1 + 2 * (slots % 2)), 20_000, seed=0
    )
    assert stats.kstest(draws[::2], stats.beta(2, 1).cdf).pvalue > 0.01
    assert stats.kstest(draws[1::2], stats.beta(4, 1).cdf).pvalue > 0.01


def test_acceptance_above_one_is_refused():
    with pytest.raises(ValueError, match="probabilities"):
        rejection_sample(propose_uniform, lambda slots, x: 2 * x, 100, seed=0)


def test_rejection_sample_raises_value_error_after_max_rounds():
    with pytest.raises(ValueError, match="still rejected after 50"):
        rejection_sample(propose_uniform, lambda slots, x: 0 * x, 3, max_rounds=50)
