"""The result of an audit."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.data.storage import atomic_write
from keras_cycle.diagnostics.baselines import Baseline
from keras_cycle.diagnostics.cases import MIN_GROUPS_FOR_ERRORS
from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.latent.auditing import LatentReport
from keras_cycle.diagnostics.report.examples import Example
from keras_cycle.diagnostics.statistics.coverage import Coverage
from keras_cycle.diagnostics.statistics.findings import Finding
from keras_cycle.diagnostics.statistics.marginals import CoverageBySpread
from keras_cycle.diagnostics.statistics.significance import FALSE_ALARM_RATE, RankTest
from keras_cycle.diagnostics.statistics.uses import UseVerdict
from keras_cycle.diagnostics.statistics.verdict import MIN_CASES, Verdict

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report:
    """What `audit` found. It prints as a few lines.

    Attributes:
        verdict: "pass", "minor", "fail" or "inconclusive".
        reason: Why, in a sentence.
        uses: A verdict for each use of the draws: "mean", "intervals", "regions" and "structure".
        baselines: Classical estimates beside the draws' mean, the most accurate first.
        findings: What is wrong, by how much and what to try, the most informative first.
        scores: As from `scores`, with `coverage_50` and the like and, given an operator,
            `draw_misfit` and `target_misfit`.
        tests: Each statistic's ranks, gap and p-value.
        latent: The latent side, if an encoder and a generator were given and did not diverge.
        shape: The shape of one target.
        axes: Its axes, as stated or inferred.
        cases_needed: About how many cases like these a `pass` takes.
    """

    title: str
    verdict: Verdict
    reason: str
    uses: Mapping[str, UseVerdict]
    baselines: list[Baseline]
    findings: list[Finding]
    scores: Mapping[str, Estimate]
    tests: list[RankTest]
    latent: LatentReport | None
    case_count: int
    group_count: int
    num_draws: int
    shape: Shape
    axes: AxisSpec
    missing_fraction: float
    cases_needed: int
    tolerance: float
    seed: int
    coverage: Coverage
    coverage_by_spread: CoverageBySpread
    units: str | None
    examples: list[Example]

    @property
    def assumption(self) -> str | None:
        """What the verdicts by use assume, if there are too few groups to treat as the cases."""
        if self.group_count >= min(MIN_GROUPS_FOR_ERRORS, self.case_count):
            return None
        groups = f"these {self.group_count} groups" if self.group_count > 1 else "this one group"
        return (
            f"The first three uses are judged on {groups} of cases, as if the cases were "
            "independent. That carries over only to data like them."
        )

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.reason}"]
        if self.case_count >= MIN_CASES:
            lines += [f"  {line}" for line in (*self.uses.values(), self.assumption) if line]
        else:
            lines.append(f"  {self.uses['mean']}")
        lines += [finding.format_item() for finding in self.findings]
        lines.append(
            f"{self.case_count:,} cases x {self.num_draws} draws; CRPS {self.scores['crps']}, "
            f"energy {self.scores['energy']}, spread/skill {self.scores['spread_skill']}"
        )
        return "\n".join([*lines, str(self.latent)] if self.latent else lines)

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """Returns the contents of audit.json. A number that is not finite becomes `None`."""
        level = self.coverage.headline_level
        return {
            "format_version": FORMAT_VERSION,
            "title": self.title,
            "verdict": self.verdict,
            "reason": self.reason,
            "uses": {name: dataclasses.asdict(use) for name, use in self.uses.items()},
            "baselines": [
                {
                    "name": baseline.name,
                    "rmse": _serialize_estimate(baseline.rmse),
                    "error_ratio": _serialize_estimate(baseline.error_ratio),
                }
                for baseline in self.baselines
            ],
            "coverage_by_spread": [
                {"quantiles": list(stratum), "level": level, "coverage": _serialize_estimate(value)}
                for stratum, value in self.coverage_by_spread.estimate_strata(level).items()
            ],
            "units": self.units,
            "cases": self.case_count,
            "groups": self.group_count,
            "num_draws": self.num_draws,
            "cases_needed": self.cases_needed,
            **_serialize_results(self),
            "shape": list(self.shape),
            "axes": str(self.axes),
            "missing_share": self.missing_fraction,
            "tolerance": float(self.tolerance),
            "false_alarm_rate": FALSE_ALARM_RATE,
            "seed": int(self.seed),
            "tests": [
                {
                    "statistic": test.statistic.name,
                    "family": test.statistic.family,
                    "cases": len(test.ranks.case_indices),
                    "gap": _serialize_estimate(test.gap),
                    "p_value": test.p_value,
                    "established": test.established,
                }
                for test in self.tests
            ],
            "latent": _serialize_results(self.latent) if self.latent else None,
        }

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes report.html and audit.json into `folder`, and returns the page's path."""
        from keras_cycle.diagnostics.report import page  # Matplotlib is slow to import.

        html = page.render_page(vars(self) | {"assumption": self.assumption})
        summary = json.dumps(self.to_dict(), indent=2, allow_nan=False)
        directory = Path(folder).expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        # Both are written before either replaces an earlier one, so a full disk changes neither.
        with atomic_write(directory / "audit.json") as temporary_summary:
            temporary_summary.write_text(summary + "\n", encoding="utf-8")
            with atomic_write(directory / "report.html") as temporary_page:
                temporary_page.write_text(html, encoding="utf-8", errors="replace")
        return directory / "report.html"


def _serialize_results(report: Report | LatentReport) -> dict[str, Any]:
    return {
        "findings": [dataclasses.asdict(finding) for finding in report.findings],
        "scores": {name: _serialize_estimate(estimate) for name, estimate in report.scores.items()},
    }


def _serialize_estimate(estimate: Estimate) -> dict[str, float | None]:
    numbers = dataclasses.asdict(estimate)
    return {name: number if math.isfinite(number) else None for name, number in numbers.items()}
