"""The demo: the paper's model and the default recipe, on a problem whose posterior is known."""

from pathlib import Path

from keras_cycle import data, diagnostics
from keras_cycle.runs.auditing import NUM_DRAWS
from keras_cycle.runs.console import start_backend
from keras_cycle.runs.folder import RunFolder
from keras_cycle.runs.plan import TrainingPlan
from keras_cycle.runs.training import train

PAPER_RECIPE = "two-cycle"
_CASE_COUNT = 30_000
_PAPER_TIME_FRACTION = 1 / 3
_SCORES = {"crps": "CRPS", "energy": "Energy", "spread_skill": "Spread/skill"}


def run_demo(out: str | Path, minutes: float = 2.0, seed: int = 0) -> str:
    """Trains for `minutes` in all, into a run folder for each recipe under `out`.

    Returns:
        The verdicts as a table, with each model's scores beside the exact posterior's.
    """
    start_backend()
    from keras_cycle import registry

    problem = data.problems.GaussianMixture()
    _, targets = problem.simulate(_CASE_COUNT, seed)
    pairs = data.pair(data.from_array(targets, "GaussianMixture"), operator=problem.operator)
    fractions = {
        PAPER_RECIPE: _PAPER_TIME_FRACTION,
        registry.DEFAULT_RECIPE: 1 - _PAPER_TIME_FRACTION,
    }
    rows = [_format_row("Sampler", "Verdict", list(_SCORES.values()), "Report")]
    for recipe, fraction in fractions.items():
        directory = RunFolder(Path(out, recipe))
        plan = TrainingPlan(recipe, minutes=round(fraction * minutes, 3), seed=seed)
        report = train(pairs, directory.path, plan)
        assert report is not None
        print(report, end="\n\n")
        rows.append(
            _format_row(
                recipe, report.verdict, _format_scores(report), directory.path / "report.html"
            )
        )

    cases, _ = directory.read_held_out()
    measurements, truth = cases.measurements[:], cases.targets[:]
    exact = diagnostics.audit(truth, problem.posterior(measurements, NUM_DRAWS, seed), measurements)
    rows.append(_format_row("exact posterior", exact.verdict, _format_scores(exact), ""))
    rows.append("Lower CRPS and energy scores are better; spread/skill is ideally 1.")
    return "\n".join(rows)


def _format_scores(report: diagnostics.Report) -> list[str]:
    return [f"{report.scores[name].value:#.3g}" for name in _SCORES]


def _format_row(sampler: str, verdict: str, scores: list[str], report: object) -> str:
    cells = "".join(f"{cell:<14}" for cell in (verdict, *scores))
    return f"{sampler:<20}{cells}{report}".rstrip()
