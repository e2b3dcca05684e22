"""Exact tests that ranks are uniform, and the sample size that those tests need."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from scipy import special, stats

from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.ranks import Ranks
from keras_cycle.diagnostics.statistics.fixed import Statistic

FALSE_ALARM_RATE = 0.01
POWER = 0.8

# Each alternative to uniform ranks, with its fraction of a statistic's false-alarm rate.
_ALTERNATIVE_WEIGHTS = {"location": 0.25, "dispersion": 0.25, "shape": 0.5}
# The e-test has a martingale for each of these levels of the ranks' CDF and each betting fraction.
_E_TEST_LEVELS = np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97])
_BETTING_FRACTIONS = np.array([0.03, 0.1, 0.25, 0.5, 0.8, 0.97])


@dataclasses.dataclass(frozen=True)
class RankTest:
    """One statistic's result.

    Attributes:
        statistic: What was ranked.
        ranks: The targets' ranks.
        gap: Their Kolmogorov distance from uniform.
        p_values: For each alternative, adjusted for every test in the audit.
        critical_gap: The gap that would by itself establish a fault, were all cases in one
            group perfectly alike.
    """

    statistic: Statistic
    ranks: Ranks
    gap: Estimate
    p_values: Mapping[str, float]
    critical_gap: float

    @property
    def p_value(self) -> float:
        """The adjusted p-value of the statistic as a whole."""
        return min(self.p_values.values())

    @property
    def established(self) -> bool:
        """Whether the test rejects uniform ranks."""
        return self.p_value <= FALSE_ALARM_RATE


def run_rank_tests(
    ranks_by_statistic: Mapping[Statistic, Ranks], groups: np.ndarray, rng: np.random.Generator
) -> list[RankTest]:
    """Tests every statistic, with a family-wise error rate of at most `FALSE_ALARM_RATE`."""
    correction = _compute_bonferroni_factor(len(ranks_by_statistic), groups)
    tests = []
    for statistic, ranks in ranks_by_statistic.items():
        _, first_rows, labels = np.unique(
            groups[ranks.case_indices], return_index=True, return_inverse=True
        )
        # A case whose members all tie has no information, and would dilute the others.
        informative_rows = first_rows[ranks.tie_counts[first_rows] < ranks.num_draws]
        p_values = _compute_independent_p_values(ranks.randomize(rng)[informative_rows])
        if _has_shared_groups(groups):
            for alternative, p_value in _compute_e_test_p_values(ranks, labels).items():
                p_values[alternative] = min(p_values[alternative], p_value)
        adjusted = {name: min(1.0, p_value * correction) for name, p_value in p_values.items()}
        critical_gap = _compute_critical_distance(correction) / math.sqrt(len(first_rows))
        tests.append(RankTest(statistic, ranks, ranks.compute_gap(groups), adjusted, critical_gap))
    return tests


def estimate_sample_size(tests: list[RankTest], groups: np.ndarray, tolerance: float) -> int:
    """Returns how many groups a statistic must rank to detect a gap of `tolerance` with `POWER`.

    It puts the gap at the median, where it is hardest to detect, and allows for the smoothing of
    ranks by a finite number of draws.
    """
    num_draws = tests[0].ranks.num_draws
    gap = tolerance * num_draws / (num_draws + 2)
    correction = _compute_bonferroni_factor(len(tests), groups)
    sample_size = ((_compute_critical_distance(correction) + special.ndtri(POWER) / 2) / gap) ** 2
    if _has_shared_groups(groups):
        sizes = [_estimate_e_test_sample_size(t.ranks, groups, gap, correction) for t in tests]
        sample_size = min(sample_size, max(sizes))
    return math.ceil(sample_size)


def _has_shared_groups(groups: np.ndarray) -> bool:
    return bool(groups.max() + 1 < len(groups))


def _compute_bonferroni_factor(statistic_count: int, groups: np.ndarray) -> int:
    """With shared groups, each statistic has an e-test too."""
    return statistic_count * (2 if _has_shared_groups(groups) else 1)


def _compute_critical_distance(correction: int) -> float:
    return special.kolmogi(FALSE_ALARM_RATE * _ALTERNATIVE_WEIGHTS["shape"] / correction)


def _compute_independent_p_values(uniforms: np.ndarray) -> dict[str, float]:
    """Normal scores of uniform ranks have an exactly normal sum and chi-squared sum of squares."""
    count = len(uniforms)
    if not count:
        return dict.fromkeys(_ALTERNATIVE_WEIGHTS, 1.0)
    normal_scores = special.ndtri(uniforms.clip(1e-12, 1 - 1e-12))
    squares = np.square(normal_scores).sum()
    excess = np.arange(1, count + 1) / count - np.sort(uniforms)
    p_values = {
        "location": 2 * special.ndtr(-abs(normal_scores.sum()) / math.sqrt(count)),
        "dispersion": 2 * min(special.chdtr(count, squares), special.chdtrc(count, squares)),
        "shape": stats.kstwo.sf(max(excess.max(), 1 / count - excess.min()), count),
    }
    return {name: float(p_value) / _ALTERNATIVE_WEIGHTS[name] for name, p_value in p_values.items()}


def _compute_e_test_p_values(ranks: Ranks, labels: np.ndarray) -> dict[str, float]:
    """Computes an e-value as the mean of test martingales over groups.

    By Markov's inequality `1 / e` is a valid p-value, however dependent a group's cases are.
    """
    cdf = _average_by_group(ranks.compute_cdf(_E_TEST_LEVELS), labels)
    central_mass = (cdf[:, ::-1] - cdf)[:, :3]
    alternatives = {
        "location": (cdf, _E_TEST_LEVELS),
        "dispersion": (central_mass, 1 - 2 * _E_TEST_LEVELS[:3]),
    }
    p_values = {}
    for name, (observed, expected) in alternatives.items():
        ratios = np.hstack([observed / expected, (1 - observed) / (1 - expected)])
        log_martingales = np.log1p(_BETTING_FRACTIONS * (ratios[..., None] - 1)).sum(0)
        log_e_value = special.logsumexp(log_martingales) - math.log(log_martingales.size)
        p_values[name] = len(alternatives) * math.exp(-max(log_e_value, 0))
    return p_values


def _estimate_e_test_sample_size(
    ranks: Ranks, groups: np.ndarray, gap: float, correction: int
) -> float:
    """Returns how many groups the e-test needs, if they vary as much as these do."""
    log_threshold = math.log(
        2 * correction / FALSE_ALARM_RATE * _E_TEST_LEVELS.size * _BETTING_FRACTIONS.size
    )
    labels = np.unique(groups[ranks.case_indices], return_inverse=True)[1]
    fractions = _average_by_group(ranks.compute_cdf(0.5), labels)[:, 0]
    variance = fractions.var(ddof=1) if len(fractions) > 1 else 0.25
    # The logarithm of a martingale's factor, to second order around its mean.
    mean_factors = 1 + 2 * gap * _BETTING_FRACTIONS
    noise = 2 * _BETTING_FRACTIONS * math.sqrt(variance) / mean_factors
    growth = np.log(mean_factors) - noise**2 / 2
    noise, growth = special.ndtri(POWER) * noise[growth > 0], growth[growth > 0]
    roots = (noise + np.sqrt(noise**2 + 4 * growth * log_threshold)) / (2 * growth)
    return np.square(roots).min(initial=math.inf)


def _average_by_group(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Maps `(cases, columns)` to `(groups, columns)`."""
    sums = np.stack([np.bincount(labels, column) for column in values.T], 1)
    return sums / np.bincount(labels)[:, None]
