"""The target's rank among its draws, with its ties."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.diagnostics.estimate import Estimate


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The rank of each case's target among its draws, by one statistic.

    A target that ties with some draws is equally likely to take each of their ranks.

    Attributes:
        case_indices: The cases that were ranked.
        below_counts: How many of each case's draws score less than the target.
        tie_counts: How many score the same.
        num_draws: Draws per case, so ranks run from 0 to this.
    """

    case_indices: np.ndarray
    below_counts: np.ndarray
    tie_counts: np.ndarray
    num_draws: int

    @classmethod
    def from_values(cls, values: np.ndarray, case_indices: np.ndarray) -> Self:
        """Ranks the first column of `values`, `(cases, members)`, among the other columns."""
        target, draws = values[:, :1], values[:, 1:]
        return cls(case_indices, (draws < target).sum(1), (draws == target).sum(1), draws.shape[1])

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([batch.case_indices for batch in batches]),
            np.concatenate([batch.below_counts for batch in batches]),
            np.concatenate([batch.tie_counts for batch in batches]),
            batches[0].num_draws,
        )

    def compute_cdf(self, levels: ArrayLike) -> np.ndarray:
        """Returns P(rank, scaled to [0, 1], is under each level), as `(cases, levels)`."""
        thresholds = np.atleast_1d(levels) * (self.num_draws + 1)
        cdf = (thresholds - self.below_counts[:, None]) / (self.tie_counts[:, None] + 1)
        return cdf.clip(0, 1)

    def randomize(self, rng: np.random.Generator) -> np.ndarray:
        """Returns randomised ranks, `(cases,)`, which are exactly U(0, 1) for a right sampler."""
        jitter = rng.random(len(self.case_indices))
        return (self.below_counts + jitter * (self.tie_counts + 1)) / (self.num_draws + 1)

    def compute_cdf_excess(self) -> np.ndarray:
        """Returns the ranks' CDF minus the uniform CDF, at `num_draws + 2` levels from 0 to 1."""
        level_count = self.num_draws + 2
        # Each case adds a ramp, whose second difference is two spikes.
        slopes = 1 / (self.tie_counts + 1)
        spikes = np.bincount(self.below_counts, slopes, level_count)
        spikes -= np.bincount(self.below_counts + self.tie_counts + 1, slopes, level_count)
        cdf = np.append(0, spikes.cumsum()[:-1].cumsum()) / len(self.case_indices)
        return cdf - np.linspace(0, 1, level_count)

    def compute_gap(self, groups: np.ndarray) -> Estimate:
        """Returns the Kolmogorov distance from uniform. `groups` covers unranked cases too."""
        level = int(np.abs(self.compute_cdf_excess()).argmax()) / (self.num_draws + 1)
        excess = Estimate.from_mean(
            self.compute_cdf(level)[:, 0] - level, groups[self.case_indices]
        )
        return Estimate(abs(excess.value), excess.standard_error)
