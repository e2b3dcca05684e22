"""Trains the paper's models one after another, and writes up the result."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from keras_cycle import data
from keras_cycle.data.storage import atomic_write, path_exists
from keras_cycle.operators import Downsample
from keras_cycle.runs.folder import RunFolder
from keras_cycle.runs.loading import load
from keras_cycle.runs.plan import TrainingPlan, TrainingPolicy
from keras_cycle.runs.reproduction import figures
from keras_cycle.runs.reproduction.evidence import Evidence
from keras_cycle.runs.reproduction.findings import evaluate_findings
from keras_cycle.runs.study import StudyDirectory
from keras_cycle.runs.tables import format_markdown_table
from keras_cycle.runs.training import TrainingJob

_SMALL_PRESET_MINUTES = 10.0


class _Experiment(NamedTuple):
    recipe: str
    settings: dict[str, Any]
    time_fraction: float = 0.18
    initial_run: str | None = None


_EXPERIMENTS = {
    "two-cycle": _Experiment("two-cycle", {}),
    "encoder-only": _Experiment(
        "two-cycle", {"encoder_only": True, "stop_patience": None}, 0.1, initial_run="two-cycle"
    ),
    "no-latent-cycle": _Experiment("two-cycle", {"latent_weight": 0}),
    "overlap": _Experiment("two-cycle-overlap", {}),
    "conditional": _Experiment("two-cycle-conditional", {}),
    "variational": _Experiment("bicycle-wgan", {}),
}


def reproduce(pairs: data.Pairs, out: str | Path, plan: TrainingPlan | None = None) -> str:
    """Runs the paper's experiments in `out`, or resumes them there.

    Args:
        pairs: Images under `Downsample(2)`.
        out: Gets a run directory for each experiment, figure2.png, figure3.png, rare_features.png
            and findings.md.
        plan: Its `minutes` are for all experiments together, and its `epochs` for each. With
            neither, the `small` preset gets ten minutes and the others their own schedules.

    Returns:
        The table of findings.
    """
    plan = plan or TrainingPlan()
    if not isinstance(pairs.operator, Downsample) or pairs.operator.has_noise:
        raise ValueError(f"The paper downsamples without noise. Received: {pairs.operator}")
    if names := sorted(pairs.incomplete_sources) or [c.source.label for c in pairs.covariates]:
        raise ValueError(
            "The paper's experiments take no missing values and no covariates. "
            f"Received: {', '.join(names)}"
        )
    factors = set(pairs.operator.get_strides() or ())
    if pairs.axes.letters not in ("YX", "YXC") or len(factors) > 1:
        raise ValueError(
            "The paper's experiments need images (YX or YXC), with one factor for both axes. "
            f"Received: axes {pairs.axes} under {pairs.operator}"
        )
    if plan.audit_cases is not None and plan.audit_cases < figures.PLOTTED_CASE_COUNT:
        raise ValueError(
            f"The findings need --audit_cases of {figures.PLOTTED_CASE_COUNT} or more. "
            f"Received: {plan.audit_cases}"
        )
    if plan.preset == "small" and not (plan.minutes or plan.epochs):
        plan = dataclasses.replace(plan, minutes=_SMALL_PRESET_MINUTES)
    directory = StudyDirectory(out, "reproduction.json")
    policy = directory.read_policy()
    jobs = {
        name: _create_job(pairs, plan, policy, experiment, directory.path)
        for name, experiment in _EXPERIMENTS.items()
    }
    if (test_count := len(jobs["two-cycle"].dataset.test)) < figures.PLOTTED_CASE_COUNT:
        raise ValueError(
            f"The findings need {figures.PLOTTED_CASE_COUNT} test cases or more. "
            f"Received: {test_count}"
        )
    for job in jobs.values():
        job.keeps_best_weights = False
    command = {name: job.describe_command() for name, job in jobs.items()}
    with directory.acquire_directory(command, {"policy": dataclasses.asdict(policy)}):
        audits = {}
        for number, (name, job) in enumerate(jobs.items(), 1):
            audit_path = directory.path / name / "audit.json"
            if not path_exists(audit_path):
                print(f"\nExperiment {number} of {len(jobs)}: {name}", flush=True)
                with warnings.catch_warnings():
                    # Such a collapse is what the experiments are looking for.
                    warnings.filterwarnings("ignore", "After epoch")
                    job.run(audit_path.parent)
            audits[name] = json.loads(audit_path.read_bytes())
            if audits[name]["latent"] is None:
                raise FloatingPointError(f"Experiment {name} diverged; see {audit_path}.")
        cases, _ = RunFolder(directory.path / "two-cycle").read_held_out()
        models = {name: load(directory.path / name) for name in jobs}
        evidence = Evidence(
            models,
            audits,
            cases.take(len(cases)),
            jobs["two-cycle"].dataset.train,
            directory.path / "two-cycle",
        )
        figures.save_figures(evidence, directory.path)
        table = format_markdown_table(
            [("The paper's finding", "Ours", "Outcome"), *evaluate_findings(evidence)]
        )
        with atomic_write(directory.path / "findings.md") as temporary:
            temporary.write_text(table + "\n", encoding="utf-8")
    return table


def _create_job(
    pairs: data.Pairs,
    plan: TrainingPlan,
    policy: TrainingPolicy,
    experiment: _Experiment,
    out: Path,
) -> TrainingJob:
    plan = dataclasses.replace(
        plan,
        recipe=experiment.recipe,
        settings={**plan.settings, **experiment.settings},
        minutes=plan.minutes and round(plan.minutes * experiment.time_fraction, 6),
    )
    if experiment.initial_run is None:
        return TrainingJob(pairs, plan, policy)
    return _WarmStartJob(pairs, plan, policy, out / experiment.initial_run)


class _WarmStartJob(TrainingJob):
    """Starts from the weights of a finished run."""

    def __init__(
        self, pairs: data.Pairs, plan: TrainingPlan, policy: TrainingPolicy, initial_run: Path
    ) -> None:
        super().__init__(pairs, plan, policy)
        self.initial_run = initial_run

    def build(self) -> Any:
        model = super().build()
        for name, network in load(self.initial_run).table.networks.items():
            model.table.networks[name].set_weights(network.get_weights())
        return model
