"""Coverage of single values by their predicted spread, and of sums over regions."""

import collections
import functools

import numpy as np

from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.statistics.coverage import Coverage
from keras_cycle.diagnostics.statistics.deviations import Deviations, flatten_members
from keras_cycle.diagnostics.statistics.fixed import ELEMENT_NAMES, average_blocks

# Ranges of the predicted spread's quantiles.
STRATA = ((0.0, 0.4), (0.4, 0.7), (0.7, 0.9), (0.9, 1.0))
MOST_UNCERTAIN = (0.7, 1.0)

_MAX_VALUES = 2**18
_REGION_SIDES = (4, 16)


class CoverageBySpread:
    """The target's rank at a random sample of the values, with the spread at each.

    The spread is that of the target and the draws together, without the lowest and the highest.
    Treating them alike keeps a right sampler's ranks uniform in every stratum, and trimming keeps
    a large error from raising its own spread.

    Args:
        clusters: A label for each case; standard errors treat different labels as independent.
        num_draws: The number of draws of each case.
    """

    def __init__(self, clusters: np.ndarray, num_draws: int) -> None:
        self._clusters, self._num_draws = clusters, num_draws
        self._batches: list[np.ndarray] = []

    def update(
        self, case_indices: np.ndarray, deviations: Deviations, rng: np.random.Generator
    ) -> None:
        """Samples values from one batch, leaving out those at which all members tie."""
        values = flatten_members(deviations.values)
        count = min(values.shape[-1], max(1, _MAX_VALUES // len(self._clusters)))
        members = values[..., rng.choice(values.shape[-1], count, replace=False)].swapaxes(1, 2)
        tie_counts = (members[..., 1:] == members[..., :1]).sum(-1)
        ranks = (members[..., 1:] < members[..., :1]).sum(-1) + rng.integers(tie_counts + 1)
        spreads = np.sort(members)[..., 1:-1].std(-1, np.float64)
        rows = np.broadcast_arrays(case_indices[:, None], ranks, spreads, rng.random(ranks.shape))
        self._batches.append(np.stack(rows)[:, tie_counts < self._num_draws])

    def select(self, low: float, high: float) -> Coverage:
        """Returns the coverage of the values whose spread lies between these quantiles."""
        count = self._sorted_ranks.shape[1]
        coverage = Coverage(self._clusters, self._num_draws)
        coverage.add_ranks(*self._sorted_ranks[:, round(low * count) : round(high * count)])
        return coverage

    def estimate_strata(self, level: float) -> dict[tuple[float, float], Estimate]:
        """Returns the coverage at `level` in each of `STRATA`."""
        return {stratum: self.select(*stratum).estimate_at(level) for stratum in STRATA}

    @functools.cached_property
    def _sorted_ranks(self) -> np.ndarray:
        """Each value's case and rank, `(2, values)`, by ascending spread."""
        *rows, spreads, tie_breakers = np.hstack(self._batches)
        return np.stack(rows)[:, np.lexsort([tie_breakers, spreads])].astype(int)


class RegionCoverage:
    """The coverage of sums over boxes of a few sizes, and over each whole case.

    The boxes start one sample in, so that no block mean in the measurement fixes their sums.

    Attributes:
        by_region: The coverage for each kind of region, by its description.
    """

    def __init__(self, clusters: np.ndarray, num_draws: int) -> None:
        self.by_region = collections.defaultdict[str, Coverage](
            lambda: Coverage(clusters, num_draws)
        )

    def update(
        self, case_indices: np.ndarray, deviations: Deviations, rng: np.random.Generator
    ) -> None:
        """Counts the ranks of one batch."""
        exact, axes = deviations.exact, deviations.spatial_axes
        spatial_shape, means = np.array(exact.shape[2:-1], int), {}
        inner = exact[:, :, *(slice(int(side > 1), None) for side in spatial_shape)]
        for side in _REGION_SIDES:
            if spatial_shape.max(initial=0) > side:
                sides = np.minimum(side, inner.shape[2:-1]).tolist()
                name = f"{' x '.join(map(str, sides))} {ELEMENT_NAMES[len(axes)]}s"
                means[name] = deviations.quantize(average_blocks(inner, sides))
        totals = deviations.quantize(exact.mean(axes, np.float64, keepdims=True))
        means["whole cases"] = totals if axes else totals.sum(-1, keepdims=True)
        for name, values in means.items():
            self.by_region[name].update(case_indices, values, rng)
