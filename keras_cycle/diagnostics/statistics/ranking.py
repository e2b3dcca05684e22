"""The one pass over the cases, which computes every rank and score."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_cycle.diagnostics.cases import Batch, Cases
from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.ranks import Ranks
from keras_cycle.diagnostics.scoring import ScoreAccumulator
from keras_cycle.diagnostics.statistics.coverage import Coverage
from keras_cycle.diagnostics.statistics.deviations import (
    Normalizer,
    divide_no_nan,
    find_coarsest_dtype,
)
from keras_cycle.diagnostics.statistics.features import Features
from keras_cycle.diagnostics.statistics.fixed import (
    Statistic,
    StatisticValues,
    compute_fixed_statistics,
)
from keras_cycle.diagnostics.statistics.informed import (
    Measurements,
    MisfitStatistic,
    UserStatistic,
    compute_similarity,
)
from keras_cycle.diagnostics.statistics.learned import LearnedStatistics
from keras_cycle.diagnostics.statistics.marginals import (
    MOST_UNCERTAIN,
    CoverageBySpread,
    RegionCoverage,
)
from keras_cycle.operators import Operator

# The models are fitted after each of these: a fraction of the groups, or a case count if sooner.
_FIT_SCHEDULE = ((0.15, 300), (0.5, 1500))
_MAX_PILOT_CASES = 64
_MAX_PILOT_VALUES = 2**23
_DIVERGED_RELATIVE_ERROR = 100
_QUANTIZATION_LEVELS = 1e5  # A statistic in float32 is accurate to about this many.


@dataclasses.dataclass(frozen=True)
class RankStatistics:
    """The result of `compute_rank_statistics`.

    Attributes:
        ranks: The targets' ranks by each statistic.
        scores: As from `scores`, with coverage and, given an operator, the misfits.
        coverage: The ranks value by value.
        coverage_by_spread: A sample of those, by the predicted spread.
        region_coverage: The ranks of sums over regions.
        case_crps: Each case's CRPS, summed over its values.
        held_out_group_count: How many groups came after the first fit, and so were ranked by
            every statistic.
        ties_dominate: Whether the data's rounding is coarser than the posterior spread.
        relative_error: The draws' median error, over the targets' range.
    """

    ranks: dict[Statistic, Ranks]
    scores: dict[str, Estimate]
    coverage: Coverage
    coverage_by_spread: CoverageBySpread
    region_coverage: RegionCoverage
    case_crps: np.ndarray
    held_out_group_count: int
    ties_dominate: bool
    relative_error: float

    @property
    def has_diverged(self) -> bool:
        return self.relative_error > _DIVERGED_RELATIVE_ERROR


def compute_rank_statistics(
    cases: Cases,
    measurements: Measurements,
    operator: Operator | None,
    user_functions: Mapping[str, Callable[..., Any]],
    rng: np.random.Generator,
) -> RankStatistics:
    """Ranks and scores every usable case, reading each once."""
    pilot, dtype = _read_pilot(cases)
    normalizer = Normalizer(pilot, cases.axes, dtype)
    misfit = MisfitStatistic(operator, measurements, pilot, dtype) if operator else None
    informed: list[Callable[[Batch], StatisticValues]] = [misfit] if misfit else []
    for name, function in user_functions.items():
        informed.append(UserStatistic(name, function, measurements, pilot, dtype))

    accumulator, learned = ScoreAccumulator(cases), LearnedStatistics(rng)
    compared_count = pilot.members.shape[1] - 1
    coverage = Coverage(cases.groups, compared_count)
    by_spread = CoverageBySpread(cases.clusters, compared_count)
    by_region = RegionCoverage(cases.clusters, compared_count)
    (summary_rng,) = rng.spawn(1)  # The summaries leave the tests' random numbers alone.
    batch_ranks = collections.defaultdict(list)
    stages = _split_into_stages(cases, rng)
    for stage in stages:
        learned.fit()
        for full_batch in cases.iterate_batches(stage):
            accumulator.update(full_batch)
            batch, measured = full_batch.thin_draws(), measurements.values[full_batch.case_indices]
            deviations = normalizer.compute_deviations(batch)
            coverage.update(batch.case_indices, deviations.values, rng)
            by_spread.update(batch.case_indices, deviations, summary_rng)
            by_region.update(batch.case_indices, deviations, summary_rng)

            values = _quantize(compute_fixed_statistics(deviations))
            values |= _quantize(compute_similarity(deviations, measured, measurements.axes))
            covariates = [covariate[batch.case_indices] for covariate in measurements.covariates]
            features = Features.from_deviations(deviations, values, [measured, *covariates])
            values |= _quantize(learned.compute_values(deviations, features))
            for compute_values in informed:
                values |= _quantize(compute_values(batch))
            for statistic, member_values in values.items():
                batch_ranks[statistic].append(Ranks.from_values(member_values, batch.case_indices))
            if stage is not stages[-1]:
                learned.store_batch(deviations, features)

    scores = accumulator.compute_scores()
    for level in coverage.levels:
        scores[f"coverage_{100 * level:.0f}"] = coverage.estimate_at(level)
    level = coverage.headline_level
    uncertain_coverage = by_spread.select(*MOST_UNCERTAIN).estimate_at(level)
    scores[f"coverage_{100 * level:.0f}_most_uncertain"] = uncertain_coverage
    return RankStatistics(
        ranks={statistic: Ranks.concatenate(ranks) for statistic, ranks in batch_ranks.items()},
        scores=scores | (misfit.compute_scores(cases.groups) if misfit else {}),
        coverage=coverage,
        coverage_by_spread=by_spread,
        region_coverage=by_region,
        case_crps=accumulator.case_crps,
        held_out_group_count=sum(len(np.unique(cases.groups[stage])) for stage in stages[1:]),
        ties_dominate=normalizer.ties_dominate,
        relative_error=_compute_relative_error(pilot),
    )


def add_training_groups(held_out_group_count: int, cases_per_group: float) -> int:
    """Returns the total number of groups that leaves this many after the first fit."""
    fraction, max_case_count = _FIT_SCHEDULE[0]
    training_group_count = min(
        held_out_group_count * fraction / (1 - fraction), max_case_count / cases_per_group
    )
    return held_out_group_count + math.ceil(training_group_count)


def _read_pilot(cases: Cases) -> tuple[Batch, np.dtype]:
    """Returns a few cases from which to estimate units, and their coarsest dtype."""
    max_count = _MAX_PILOT_VALUES // (cases.size * (1 + cases.num_draws))
    indices = cases.select_evenly(min(_MAX_PILOT_CASES, max_count))
    dtype = find_coarsest_dtype(cases.targets[indices], cases.draws[indices, :2])
    return cases.read_batch(indices).thin_draws(), dtype


def _compute_relative_error(pilot: Batch) -> float:
    targets, draws = pilot.members[:, 0][~pilot.missing], pilot.members[:, 1][~pilot.missing]
    return float(divide_no_nan(np.median(np.abs(draws - targets)), np.ptp(targets)))


def _split_into_stages(cases: Cases, rng: np.random.Generator) -> list[np.ndarray]:
    """Splits the usable cases' indices at random by `_FIT_SCHEDULE`, keeping each group whole."""
    groups = np.unique(cases.groups[cases.usable_indices], return_inverse=True)[1]
    group_count, case_count = groups.max() + 1, len(groups)
    shuffled_groups = rng.permutation(group_count)[groups]
    order = rng.permutation(case_count)
    order = order[np.argsort(shuffled_groups[order], kind="stable")]
    boundaries = [
        min(math.ceil(fraction * group_count), math.ceil(max_count * group_count / case_count))
        for fraction, max_count in _FIT_SCHEDULE
    ]
    stages = np.split(order, np.searchsorted(shuffled_groups[order], boundaries))
    return [cases.usable_indices[stage] for stage in stages if len(stage)]


def _quantize(statistics: StatisticValues) -> dict[Statistic, np.ndarray]:
    """Rounds away arithmetic noise, so that equal members tie whatever their order in memory."""
    quantized = {}
    for statistic, values in statistics:
        values = values.astype(np.float64)
        step = np.abs(values).max(1, keepdims=True) / _QUANTIZATION_LEVELS
        quantized[statistic] = np.rint(divide_no_nan(values - values.mean(1, keepdims=True), step))
    return quantized
