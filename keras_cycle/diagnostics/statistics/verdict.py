"""Reduces the rank tests to a verdict, with its reason."""

import math
from typing import Literal, NamedTuple

from keras_cycle.diagnostics.cases import Cases
from keras_cycle.diagnostics.statistics.ranking import RankStatistics, add_training_groups
from keras_cycle.diagnostics.statistics.significance import POWER, RankTest, estimate_sample_size

type Verdict = Literal["pass", "minor", "fail", "inconclusive"]

MIN_CASES = 10  # Fewer can show that a fault exists, but not its size.
_MIN_GROUPS = 20  # Fewer say too little of how groups vary to quote a sample size.
_TIES_NOTE = (
    "Ties dominate: the data's rounding is coarser than the draws' spread, so a fault may be "
    "larger than it appears. Use a finer dtype, or subtract the offset before rounding."
)


class Decision(NamedTuple):
    """The verdict, its reason in a few sentences, and about how many cases a `pass` takes."""

    verdict: Verdict
    reason: str
    cases_needed: int


def compute_verdict(
    tests: list[RankTest], statistics: RankStatistics, cases: Cases, tolerance: float
) -> Decision:
    """Decides from the largest established gap, or else from the tests' power."""
    case_count = len(cases.usable_indices)
    group_count = len(set(cases.groups[cases.usable_indices]))
    sample_size = estimate_sample_size(tests, cases.groups, tolerance)
    required_groups = add_training_groups(sample_size, case_count / group_count)
    points = f"{100 * tolerance:g}"
    gap = max((test.gap.value for test in tests if test.established), default=None)
    outcome = "No fault was found" if gap is None else "A fault of unknown size was found"

    def decide(verdict: Verdict, *sentences: str) -> Decision:
        cases_needed = math.ceil(required_groups * case_count / group_count)
        return Decision(verdict, " ".join(sentences), cases_needed)

    if gap is not None and case_count >= MIN_CASES:
        size = f"ranks are up to {100 * gap:.1f} points from uniform (tolerance: {points})"
        if gap > tolerance:
            notes = [_TIES_NOTE] if statistics.ties_dominate else []
            return decide("fail", f"A large fault: {size}.", *notes)
        if all(test.gap.value <= tolerance for test in tests) and not statistics.ties_dominate:
            return decide("minor", f"A real but small fault: {size}.")
    if statistics.coverage.is_empty:
        return decide("inconclusive", "The draws equal the targets to rounding: nothing to rank.")
    if statistics.ties_dominate:
        return decide("inconclusive", f"{outcome}.", _TIES_NOTE)

    requirements, notes = [], []
    if statistics.held_out_group_count < sample_size or gap is not None:
        required_groups = max(required_groups, group_count + 1)
        if group_count == case_count:
            requirements.append(f"about {required_groups:,} cases (there are {case_count:,})")
        elif group_count >= _MIN_GROUPS:
            requirements.append(
                f"about {required_groups:,} groups of cases (there are {group_count:,})"
            )
        else:
            requirements.append(f"many more independent groups of cases (here: {group_count})")
            notes.append(_describe_observed_groups(statistics))
    required_draws = math.ceil(0.5 / tolerance) - 1  # Half a step of rank must not hide a gap.
    if cases.num_draws < required_draws:
        requirements.append(f"at least {required_draws} draws a case")
    if requirements:
        requirement = f"Judging ranks to within {points} points takes {' and '.join(requirements)}."
        return decide("inconclusive", f"{outcome}.", *notes, requirement)
    return decide(
        "pass",
        f"No fault was found by {len(tests)} statistics, each with a chance of {POWER:.0%} or more "
        f"of finding ranks {points} points from uniform.",
    )


def _describe_observed_groups(statistics: RankStatistics) -> str:
    """States what a few groups do show, and what generalising from them assumes."""
    level = statistics.coverage.headline_level
    return (
        f"In these cases, {level:.0%} intervals hold the truth "
        f"{statistics.coverage.estimate_at(level).value:.0%} of the time and spread/skill is "
        f"{statistics.scores['spread_skill'].value:.2f}; that carries over only to data like them."
    )
