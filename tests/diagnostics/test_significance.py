import numpy as np
import pytest

from keras_cycle.diagnostics.ranks import Ranks
from keras_cycle.diagnostics.statistics.fixed import TOTAL
from keras_cycle.diagnostics.statistics.significance import estimate_sample_size, run_rank_tests


def run_total_test(values, groups, rng):
    return run_rank_tests({TOTAL: Ranks.from_values(values, np.arange(len(values)))}, groups, rng)[
        0
    ]


@pytest.mark.parametrize(("group_count", "copies"), [(40, 1), (3, 20), (40, 5)])
def test_p_values_are_valid_with_ties_and_copies(group_count, copies):
    rng = np.random.default_rng(0)
    groups = np.arange(group_count).repeat(copies)
    p_values = np.array(
        [
            run_total_test(rng.poisson(1, (group_count, 6))[groups], groups, rng).p_value
            for _ in range(400)
        ]
    )
    assert (p_values <= 0.1).mean() < 0.13


@pytest.mark.parametrize("copies", [1, 3])
def test_estimated_sample_size_gives_the_stated_power(copies):
    """The fault moves a tenth of the ranks from just above the median to just below it."""
    rng = np.random.default_rng(0)

    def simulate_test(group_count):
        quantiles = rng.random(group_count)
        quantiles[(quantiles > 0.5) & (quantiles < 0.6)] -= 0.1
        below_counts = (quantiles * 1000).astype(int).repeat(copies)
        groups = np.arange(group_count).repeat(copies)
        ranks = Ranks(np.arange(len(below_counts)), below_counts, 0 * below_counts, 999)
        return run_rank_tests({TOTAL: ranks}, groups, rng), groups

    sample_size = estimate_sample_size(*simulate_test(300), tolerance=0.1)
    assert np.mean([simulate_test(sample_size)[0][0].established for _ in range(100)]) > 0.75
    assert np.mean([simulate_test(sample_size // 4)[0][0].established for _ in range(50)]) < 0.5
