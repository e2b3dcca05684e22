"""Describes each established fault in a sentence that gives its size."""

import dataclasses

from keras_cycle.diagnostics.statistics import advice
from keras_cycle.diagnostics.statistics.fixed import (
    DISTANCE,
    NEAREST_NEIGHBOR_OUTLIER,
    STANDARDIZED_DISTANCE,
)
from keras_cycle.diagnostics.statistics.informed import USER_FAMILY
from keras_cycle.diagnostics.statistics.marginals import MOST_UNCERTAIN
from keras_cycle.diagnostics.statistics.ranking import RankStatistics
from keras_cycle.diagnostics.statistics.significance import RankTest

# Gaps, relative to the largest gap of a specific statistic.
_MIN_RELATIVE_GAP = 0.6  # A finding below this is left out.
_OUTLIER_RELATIVE_GAP = 0.75  # Above this, a dropped mode is named first.
_NONSPECIFIC_RELATIVE_GAP = 1.6  # A nonspecific finding is kept only above this.

_MAX_FINDINGS = 4
_COLLAPSED_SPREAD_SKILL = 1e-4  # Below this, a case's draws count as equal.


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something wrong. It prints as its sentence.

    Attributes:
        sentence: What is wrong and by how much.
        family: The kind of fault, such as "spread", "bias" or "measurement".
        gap: For a fault in the draws, its ranks' distance from uniform.
        advice: What to try.
    """

    sentence: str
    family: str
    gap: float | None = None
    advice: str = ""

    def __str__(self) -> str:
        return self.sentence

    def format_item(self) -> str:
        """Returns the sentence as an item of a list, with the advice on a second line."""
        return f"- {self.sentence}\n  {self.advice}".rstrip()


def describe_faults(tests: list[RankTest], statistics: RankStatistics) -> list[Finding]:
    """Returns the largest established fault of each family, the most informative first.

    One fault disturbs many statistics, so gaps far below the largest are left out.
    """
    established = sorted((test for test in tests if test.established), key=_get_gap, reverse=True)
    if not established:
        return []
    if statistics.has_diverged:
        sentence = (
            f"The draws' median error is {statistics.relative_error:.2g} times the targets' "
            "range: the sampler has diverged, or its draws are in other units."
        )
        return [Finding(sentence, "scale", _get_gap(established[0]), advice.DIVERGENCE_ADVICE)]
    if statistics.scores["spread_skill"].value < _COLLAPSED_SPREAD_SKILL:
        sentence = "All the draws of a case are equal; the sampler shows no uncertainty."
        return [Finding(sentence, "spread", _get_gap(established[0]), advice.COLLAPSE_ADVICE)]

    user_tests = [test for test in established if test.statistic.family == USER_FAMILY]
    builtin_tests = [test for test in established if test.statistic.family != USER_FAMILY]
    selected = [*_select_findings(builtin_tests), *user_tests]
    return [_create_finding(test, statistics) for test in selected]


def _select_findings(tests: list[RankTest]) -> list[RankTest]:
    """Picks one test of each family, and a nonspecific one if those leave much unexplained."""
    # If most targets are outliers, the cause is simpler than a dropped mode.
    tests = [test for test in tests if not _is_outlier_test(test) or _get_gap(test) < 0.5] or tests
    specific = [test for test in tests if _is_shifted(test) and not test.statistic.is_nonspecific]
    max_gap = max(map(_get_gap, specific), default=0)
    # A dropped mode disturbs everything a little, and is the one finding that explains the rest.
    specific.sort(
        key=lambda test: (
            not _is_outlier_test(test) or _get_gap(test) < _OUTLIER_RELATIVE_GAP * max_gap
        )
    )
    by_family: dict[str, RankTest] = {}
    for test in specific:
        if _get_gap(test) >= _MIN_RELATIVE_GAP * max_gap or _is_outlier_test(test):
            by_family.setdefault(test.statistic.family, test)
    nonspecific = [test for test in tests if _get_gap(test) > _NONSPECIFIC_RELATIVE_GAP * max_gap]
    nonspecific.sort(key=lambda test: test.statistic.family == "classifier")  # It names no cause.
    return [*nonspecific[:1], *by_family.values()][:_MAX_FINDINGS]


def _create_finding(test: RankTest, statistics: RankStatistics) -> Finding:
    family, suggestion = test.statistic.family, None
    if _is_outlier_test(test):
        sentence = _describe_outliers(test)
    elif _is_shifted(test) and test.statistic in (DISTANCE, STANDARDIZED_DISTANCE):
        sentence, suggestion = _describe_spread(test, statistics)
    elif _is_shifted(test):
        sentence = _describe_shift(test)
    else:
        sentence = _describe_dispersion(test)
        family = family if family == USER_FAMILY else "spread"
    suggestion = suggestion or advice.ADVICE_BY_FAMILY[family]
    return Finding(sentence[0].upper() + sentence[1:], family, _get_gap(test), suggestion)


def _get_gap(test: RankTest) -> float:
    return test.gap.value


def _is_outlier_test(test: RankTest) -> bool:
    return test.statistic == NEAREST_NEIGHBOR_OUTLIER


def _compute_win_rate(test: RankTest) -> float:
    """Returns how often the target scores above a draw, counting ties as half."""
    ranks = test.ranks
    return float((ranks.below_counts + ranks.tie_counts / 2).mean() / ranks.num_draws)


def _is_shifted(test: RankTest) -> bool:
    """Whether ranks lean to one side, which moves the win rate by half the gap or more."""
    return abs(_compute_win_rate(test) - 0.5) > 0.45 * _get_gap(test)


def _get_diagnosis(test: RankTest, is_high: bool) -> str:
    return test.statistic.high_diagnosis if is_high else test.statistic.low_diagnosis


def _describe_shift(test: RankTest) -> str:
    statistic, rate = test.statistic, _compute_win_rate(test)
    if statistic.model_name:
        evidence = f"a {statistic.model_name} picks the truth over a draw {rate:.0%}"
    else:
        side = "above" if rate > 0.5 else "below"
        evidence = f"the truth's {statistic.name} is {side} a draw's {max(rate, 1 - rate):.0%}"
    return f"{_get_diagnosis(test, rate > 0.5)}: {evidence} of the time, where 50% is right."


def _describe_outliers(test: RankTest) -> str:
    ranks = test.ranks
    target_rate = (ranks.below_counts == ranks.num_draws).mean()
    draw_rate = (ranks.tie_counts == ranks.num_draws - 1).mean() / ranks.num_draws
    return (
        f"{_get_diagnosis(test, target_rate > draw_rate)}: the truth lies far from all the rest "
        f"in {target_rate:.1%} of cases, and a given draw in {draw_rate:.1%}."
    )


def _describe_dispersion(test: RankTest) -> str:
    name, num_draws = test.statistic.name, test.ranks.num_draws
    level = min(0.5, (num_draws - 1) / (num_draws + 1))
    lower, upper = test.ranks.compute_cdf([(1 - level) / 2, (1 + level) / 2]).mean(0)
    coverage = upper - lower
    if abs(coverage - level) < _get_gap(test):
        return (
            f"The draws' {name} has the wrong distribution: the truth's rank among them is "
            f"{100 * _get_gap(test):.0f} points from uniform."
        )
    return (
        f"The draws vary too {'little' if coverage < level else 'much'} in their {name}: "
        f"its {level:.0%} intervals hold the truth {coverage:.0%} of the time."
    )


def _describe_spread(test: RankTest, statistics: RankStatistics) -> tuple[str, str]:
    """Returns a sentence and advice. Draws are called too wide only if no figure says otherwise."""
    sentence = _describe_miscoverage(test, statistics) or _describe_shift(test)
    if _compute_win_rate(test) > 0.5:
        return sentence, advice.NARROW_ADVICE
    level, spread_skill = (
        statistics.coverage.headline_level,
        statistics.scores["spread_skill"].value,
    )
    uncertain = statistics.coverage_by_spread.select(*MOST_UNCERTAIN).estimate_at(level).value
    if uncertain >= level and spread_skill >= 0.98:
        return sentence, advice.WIDE_ADVICE
    sentence = (
        "the spread is uneven: more than needed for most values, but not for the hardest. "
        f"{level:.0%} intervals hold {statistics.coverage.estimate_at(level).value:.0%} of all "
        f"values and {uncertain:.0%} of the most uncertain 30%; spread/skill is {spread_skill:.2f}."
    )
    return sentence, advice.UNEVEN_SPREAD_ADVICE


def _describe_miscoverage(test: RankTest, statistics: RankStatistics) -> str | None:
    """States a fault of spread by its coverage, or returns `None` if coverage does not show it."""
    level = statistics.coverage.headline_level
    coverage, is_narrow = statistics.coverage.estimate_at(level), _compute_win_rate(test) > 0.5
    coverage_error = level - coverage.value if is_narrow else coverage.value - level
    if not coverage_error > max(0.01, 2 * coverage.standard_error):
        return None
    diagnosis = _get_diagnosis(test, is_narrow)
    spread_skill = statistics.scores["spread_skill"].value
    if spread_skill < 0.98 if is_narrow else spread_skill > 1.02:
        diagnosis += f" (their spread is {spread_skill:.2f} times their error)"
    return f"{level:.0%} intervals hold the truth {coverage.value:.0%} of the time; {diagnosis}."
