"""How often the draws' central intervals hold the target, value by value."""

import numpy as np

from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.statistics.deviations import flatten_members

_STANDARD_LEVELS = (0.5, 0.8, 0.9, 0.95)


class Coverage:
    """A histogram per case of the target's rank at each value.

    Values at which all members tie are left out.
    """

    def __init__(self, groups: np.ndarray, num_draws: int) -> None:
        self._groups, self._num_draws = groups, num_draws
        self._counts = np.zeros((len(groups), num_draws + 1))

    def update(
        self, case_indices: np.ndarray, members: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Counts the ranks in quantised `members`, `(cases, members, ...)`. `rng` breaks ties."""
        values = flatten_members(members)
        below_counts = (values[:, 1:] < values[:, :1]).sum(1, np.int16)
        tie_counts = (values[:, 1:] == values[:, :1]).sum(1, np.int16)
        case_count, rank_count = len(case_indices), self._num_draws + 1
        ranks = below_counts + rng.integers(tie_counts + 1)
        bins = ranks + rank_count * np.arange(case_count)[:, None]
        counts = np.bincount(bins[tie_counts < self._num_draws], minlength=rank_count * case_count)
        self._counts[case_indices] = counts.reshape(-1, rank_count)

    def add_ranks(self, case_indices: np.ndarray, ranks: np.ndarray) -> None:
        """Counts single values, given the case and the rank of each."""
        np.add.at(self._counts, (case_indices, ranks), 1)

    @property
    def is_empty(self) -> bool:
        """Whether the draws tie with the targets everywhere."""
        return not self._counts.any()

    @property
    def max_level(self) -> float:
        """The level of the interval from the lowest draw to the highest."""
        return (self._num_draws - 1) / (self._num_draws + 1)

    @property
    def levels(self) -> list[float]:
        """The standard levels that this many draws resolve, or else `max_level`."""
        return [level for level in _STANDARD_LEVELS if level <= self.max_level] or [self.max_level]

    @property
    def headline_level(self) -> float:
        """The level that sentences quote: 90%, if the draws resolve it."""
        return max(level for level in self.levels if level <= 0.9)

    def estimate_at(self, level: float) -> Estimate:
        """Returns the fraction of values inside the central interval: ideally `level`."""
        rank_count = self._num_draws + 1
        edges = np.linspace(0, 1, rank_count + 1).clip((1 - level) / 2, (1 + level) / 2)
        inside_counts = self._counts @ (np.diff(edges) * rank_count)
        return Estimate.from_ratio(inside_counts, self._counts.sum(1), self._groups)

    def estimate_histogram(self) -> list[Estimate]:
        """Returns the fraction of values at each of the `num_draws + 1` ranks."""
        totals = self._counts.sum(1)
        return [Estimate.from_ratio(counts, totals, self._groups) for counts in self._counts.T]
