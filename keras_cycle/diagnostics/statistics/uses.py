"""A verdict for each use of the draws: a sampler can be wrong as a whole, and still serve some."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from keras_cycle.diagnostics.baselines import Baseline
from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.statistics.marginals import MOST_UNCERTAIN
from keras_cycle.diagnostics.statistics.ranking import RankStatistics
from keras_cycle.diagnostics.statistics.significance import RankTest
from keras_cycle.diagnostics.statistics.verdict import MIN_CASES, Verdict

TITLES = {
    "mean": "Mean as an estimate",
    "intervals": "Pointwise intervals",
    "regions": "Regional sums",
    "structure": "Joint structure",
}

_STANDARD_ERRORS = 3  # A departure counts beyond this many.
_MINOR_ERROR_RATIO, _FAIL_ERROR_RATIO = 1.02, 1.1
_MAX_RATIO_ERROR = 0.1  # A larger standard error gives no `pass`, unless the ratio is far below 1.
# Of coverage at 90%. Intervals that are too wide mislead less than those that are too narrow.
_MINOR_SHORTFALL, _FAIL_SHORTFALL, _MINOR_EXCESS, _FAIL_EXCESS = 0.02, 0.05, 0.03, 0.08
_MAX_COVERAGE_ERROR = 0.03
_STRUCTURE_FAMILIES = ("correlation", "scale", "tails", "modes", "repeats", "classifier")
_SEVERITY: tuple[Verdict, ...] = ("pass", "inconclusive", "minor", "fail")


@dataclasses.dataclass(frozen=True)
class UseVerdict:
    """Whether the draws serve one use. It prints as one line.

    Attributes:
        title: The use, such as "Pointwise intervals".
        verdict: "pass", "minor", "fail" or "inconclusive".
        reason: The figures behind it, in a sentence or two.
    """

    title: str
    verdict: Verdict
    reason: str

    def __str__(self) -> str:
        return f"{self.title}: {self.verdict}. {self.reason}"


def compute_use_verdicts(
    statistics: RankStatistics,
    tests: Sequence[RankTest],
    baselines: Sequence[Baseline],
    conformal_coverage: Mapping[str, Estimate],
    *,
    case_count: int,
    cases_needed: int,
    num_draws: int,
    tolerance: float,
) -> dict[str, UseVerdict]:
    """Returns the verdicts by the keys of `TITLES`. The keyword arguments are as in `Report`."""
    decisions = {
        "mean": _judge_mean(baselines, num_draws),
        "intervals": _judge_intervals(statistics, conformal_coverage),
        "regions": _judge_regions(statistics),
        "structure": _judge_structure(tests, tolerance, case_count >= cases_needed),
    }
    return {
        name: UseVerdict(TITLES[name], verdict if case_count >= MIN_CASES else "inconclusive", text)
        for name, (verdict, text) in decisions.items()
    }


def _judge_mean(baselines: Sequence[Baseline], num_draws: int) -> tuple[Verdict, str]:
    if not baselines or math.isnan(baselines[0].error_ratio.value):
        return "inconclusive", "No baseline applies, or the best one has no error."
    name, ratio = baselines[0].name, baselines[0].error_ratio
    margin = _STANDARD_ERRORS * ratio.standard_error
    # The mean of a right sampler's draws has this much more error than the posterior mean.
    inflation = math.sqrt(1 + 1 / num_draws)
    size = f"{ratio.value:.2f}" if ratio.value < 100 else f"{ratio.value:.2g}"
    if ratio.value + margin < 1:
        return "pass", f"It beats {name}, the best baseline, with {size} times its error."
    evidence = f"{name}, the best baseline, with {size} times its error"
    if ratio.value - margin > _MINOR_ERROR_RATIO * inflation:
        verdict: Verdict = "fail" if ratio.value > _FAIL_ERROR_RATIO * inflation else "minor"
        return verdict, f"It is worse than {evidence}. Train longer, or use that baseline."
    if ratio.standard_error <= _MAX_RATIO_ERROR and ratio.value <= _FAIL_ERROR_RATIO * inflation:
        return "pass", f"It is about as accurate as {evidence}."
    return "inconclusive", f"These cases cannot tell it from {evidence}."


def _judge_coverage(coverage: Estimate, level: float) -> Verdict:
    shortfall, scale = level - coverage.value, (1 - level) / 0.1
    limits = (_MINOR_SHORTFALL, _FAIL_SHORTFALL) if shortfall > 0 else (_MINOR_EXCESS, _FAIL_EXCESS)
    minor_limit, fail_limit = np.multiply(limits, math.sqrt(scale))
    if abs(shortfall) > max(minor_limit, _STANDARD_ERRORS * coverage.standard_error):
        return "fail" if abs(shortfall) > fail_limit else "minor"
    is_precise = coverage.standard_error <= _MAX_COVERAGE_ERROR * math.sqrt(scale)
    return "pass" if is_precise and abs(shortfall) <= fail_limit else "inconclusive"


def _judge_intervals(
    statistics: RankStatistics, conformal_coverage: Mapping[str, Estimate]
) -> tuple[Verdict, str]:
    if statistics.coverage.is_empty:
        return "inconclusive", "The draws equal the targets to rounding."
    level, by_spread = statistics.coverage.headline_level, statistics.coverage_by_spread
    overall = by_spread.select(0, 1).estimate_at(level)
    uncertain = by_spread.select(*MOST_UNCERTAIN).estimate_at(level)
    verdict = max((_judge_coverage(c, level) for c in (overall, uncertain)), key=_SEVERITY.index)
    reason = (
        f"The draws' {level:.0%} intervals hold {statistics.coverage.estimate_at(level).value:.0%} "
        f"of values, and {uncertain.value:.0%} of the most uncertain 30%."
    )
    (low, high), worst = min(by_spread.estimate_strata(level).items(), key=lambda row: row[1].value)
    if verdict == "pass" and worst.value < level and _judge_coverage(worst, level) == "fail":
        verdict = "minor"
        reason += (
            f" From percentile {100 * low:g} to {100 * high:g} of spread, it is {worst.value:.0%}."
        )
    if conformal_coverage:
        overall, uncertain = conformal_coverage.values()
        reason += f" Conformal 90% intervals hold {overall.value:.0%} and {uncertain.value:.0%}."
    return verdict, reason


def _judge_regions(statistics: RankStatistics) -> tuple[Verdict, str]:
    level, by_region = statistics.coverage.headline_level, statistics.region_coverage.by_region
    estimates = {name: c.estimate_at(level) for name, c in by_region.items() if not c.is_empty}
    if not estimates:
        return "inconclusive", "The draws' sums equal the targets': the measurement fixes them."
    verdicts = [_judge_coverage(estimate, level) for estimate in estimates.values()]
    # Larger regions are fewer, so they may be inconclusive where smaller ones pass.
    conclusive = [verdict for verdict in verdicts if verdict != "inconclusive"] or verdicts
    figures = ", ".join(f"{estimate.value:.0%} for {name}" for name, estimate in estimates.items())
    verdict = max(conclusive, key=_SEVERITY.index)
    remark = " More independent cases would tell." * (verdict == "inconclusive")
    return verdict, f"Their {level:.0%} intervals hold {figures}.{remark}"


def _judge_structure(
    tests: Sequence[RankTest], tolerance: float, has_power: bool
) -> tuple[Verdict, str]:
    tests = [test for test in tests if test.statistic.family in _STRUCTURE_FAMILIES]
    if established := [test for test in tests if test.established]:
        worst = max(established, key=lambda test: test.gap.value)
        named = max(established, key=lambda test: (not test.statistic.model_name, test.gap.value))
        return "fail" if worst.gap.value > tolerance else "minor", (
            f"A single draw differs from the truth, as in its {named.statistic.name} "
            f"({100 * named.gap.value:.0f} points)."
        )
    if has_power:
        return "pass", "No fault was found in correlation, tails or modes."
    worst = max(tests, key=lambda test: test.gap.value)
    return "inconclusive", (
        f"The largest gap is {100 * worst.gap.value:.0f} points, in the {worst.statistic.name}. "
        "The independent cases are too few to establish a fault, or to rule one out."
    )
