"""The tune job: a search with a run directory for each trial, and a copy of the best one."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_cycle import data, registry
from keras_cycle.data.storage import atomic_write
from keras_cycle.diagnostics import Report
from keras_cycle.runs import auditing
from keras_cycle.runs.folder import RunFolder
from keras_cycle.runs.loading import load
from keras_cycle.runs.plan import TrainingPlan
from keras_cycle.runs.study import StudyDirectory
from keras_cycle.runs.training import TrainingJob
from keras_cycle.runs.tuning import cluster
from keras_cycle.runs.tuning.scheduler import TrialScheduler
from keras_cycle.runs.tuning.search_space import SearchSpace
from keras_cycle.runs.tuning.trials import (
    HPARAMS_SUFFIX,
    Leaderboard,
    Trial,
    TrialStore,
    compute_validation_scores,
    log_hparams,
    require_objective,
)

_DEFAULT_TRIAL_MINUTES = 0.5


def tune(
    pairs: data.Pairs,
    out: str | Path,
    recipes: Sequence[str] = (),
    trials: int = 8,
    plan: TrainingPlan | None = None,
    objective: str = "crps",
) -> Leaderboard:
    """Searches the recipes' declared ranges, or resumes, and makes `out` the best trial's run.

    Each recipe's defaults come first, then random settings, then Bayesian optimisation.

    With KerasTuner's `KERASTUNER_*` variables set, this process is a chief or a worker. Workers
    train the trials and return an empty leaderboard. The chief alone writes the best trial's files.

    Args:
        pairs: The data.
        out: Gets a run directory for each trial under `trials`, and the best trial's files.
        recipes: Names or files. By default, the default recipe.
        trials: How many in all. A larger number extends a finished search.
        plan: For each trial. Its settings are fixed, and its budget defaults to half a minute.
        objective: `crps` or `energy`, of draws for the validation split.

    Returns:
        The trials, best first, with the audit of the best.
    """
    recipes = recipes or [registry.DEFAULT_RECIPE]
    if trials < len(recipes):
        raise ValueError(
            f"--trials must be at least {len(recipes)}, one for each recipe. Received: {trials}"
        )
    config = cluster.ClusterConfig.from_environment()
    search = _Search(pairs, out, recipes, plan or TrainingPlan(), objective, trials)
    if config is None or config.is_chief:
        return search.run_primary(config)
    search.run_worker(config)
    return Leaderboard([], None)


class _Search:
    """The state of `tune` that its chief and its workers each derive from the same command."""

    def __init__(
        self,
        pairs: data.Pairs,
        out: str | Path,
        recipes: Sequence[str],
        plan: TrainingPlan,
        objective: str,
        trial_count: int,
    ) -> None:
        require_objective(objective)
        self.pairs, self.objective, self.trial_count = pairs, objective, trial_count
        self.directory = StudyDirectory(out, "search.json")
        self.store = TrialStore(self.directory.path)
        self.policy = self.directory.read_policy()
        self.space = SearchSpace(recipes, plan.preset, plan.settings)
        self.recipe_sources = dict(zip(self.space.recipes, recipes, strict=True))
        has_budget = plan.minutes or plan.epochs or "epochs" in plan.settings
        if not has_budget and plan.preset != "tiny":
            plan = dataclasses.replace(plan, minutes=_DEFAULT_TRIAL_MINUTES)
        self.plan = plan
        # Scores compare only on the same cases, so if one recipe takes patches then all do.
        patches = (self._create_job(recipe, {}).dataset.patch for recipe in self.space.recipes)
        self.plan = dataclasses.replace(plan, patch=next(filter(None, patches), 0))
        commands = {
            recipe: self._create_job(recipe, {}).describe_command() for recipe in self.space.recipes
        }
        self.command = {"recipes": list(commands), "objective": objective, **commands}

    def run_primary(self, chief: cluster.ClusterConfig | None) -> Leaderboard:
        """Runs every trial, on workers or else in this process, and exports the best."""
        details = {"policy": dataclasses.asdict(self.policy)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.directory.acquire_directory(self.command, details))
            scheduler = TrialScheduler(
                self.space,
                self.store,
                self.trial_count,
                self.objective,
                self.plan.seed,
                oracle_directory=stack.enter_context(tempfile.TemporaryDirectory()),
            )
            if chief is None:
                self._run_trials(scheduler.assign_trial, "search")
            else:
                stack.enter_context(cluster.serve_trials(scheduler, chief))
            trials = scheduler.rank_trials()
            if not trials[0].scores:
                raise FloatingPointError(f"Every trial failed. The first: {trials[0].error}")
            seconds = {
                trial.name: progress.seconds
                for trial in trials
                if (progress := RunFolder(self.store.directory / trial.name).read_progress())
            }
            return Leaderboard(trials, self._export_best_trial(trials[0]), seconds)

    def run_worker(self, worker: cluster.ClusterConfig) -> None:
        """Runs the trials that the chief assigns to this worker."""
        # With nothing left to train, the chief may have exited already.
        is_finished = all(map(self.store.read_finished, range(1, self.trial_count + 1)))
        if not is_finished or self.store.read(self.trial_count + 1):
            client = cluster.ChiefClient(worker)
            client.wait_until_ready()
            self.directory.require_acquired(self.command)
            self._run_trials(client.assign_trial, worker.name)
        print("No trial is left for this worker.")

    def _run_trials(self, assign_trial: Callable[[str], int | None], worker_name: str) -> None:
        previous_number = None
        while number := assign_trial(worker_name):
            if (trial := self.store.read(number)) is None or number == previous_number:
                raise ValueError(
                    "The chief and its workers must share one --out. Received: "
                    f"{self.directory.path}, which does not hold the chief's trial {number}"
                )
            print(f"\nTrial {number} of {self.trial_count}: {trial.format_settings()}")
            self._run_trial(trial, RunFolder(self.store.get_directory(number)))
            previous_number = number

    def _run_trial(self, trial: Trial, run: RunFolder) -> None:
        """Trains or resumes `trial`, and stores its scores or its error."""
        job = self._create_job(trial.recipe, trial.settings)
        # `fit` gives a callback its model, whose sampler is compiled already.
        callback = keras.callbacks.Callback()
        try:
            job.run(run.path, [callback])
            model = load(run.path) if callback.model is None else callback.model
            estimates = compute_validation_scores(model, job.dataset.validation)
            trial.scores = {name: score.value for name, score in estimates.items()}
            trial.standard_errors = {name: s.standard_error for name, s in estimates.items()}
            trial.parameter_count = model.count_params()
        except (FloatingPointError, ValueError) as error:
            is_locked = isinstance(error.__context__, BlockingIOError)  # By another process.
            if is_locked or (isinstance(error, ValueError) and not trial.settings):
                raise  # The cause is the data or the command, and not the searched settings.
            trial.error = str(error)
            print(f"The trial failed. {error}")
        hparams = {"recipe": trial.recipe}
        for setting in self.space.list_searched_settings(trial.recipe):
            hparams[setting.name] = getattr(job.configured, setting.name)
        log_hparams(run.tensorboard, trial.name, hparams, trial.scores)
        self.store.write(trial)

    def _create_job(self, recipe: str, settings: dict[str, Any]) -> TrainingJob:
        plan = dataclasses.replace(
            self.plan,
            recipe=self.recipe_sources[recipe],
            settings=self.space.fixed_settings[recipe] | settings,
            audit_cases=0,
        )
        return TrainingJob(self.pairs, plan, self.policy)

    def _export_best_trial(self, trial: Trial) -> Report | None:
        """Copies `trial`'s run into the search's directory, and audits it on the test split."""
        source, run = RunFolder(self.store.directory / trial.name), RunFolder(self.directory.path)
        self._remove_previous_export(run)
        ignore_hparams = shutil.ignore_patterns(f"*.{HPARAMS_SUFFIX}")
        shutil.copytree(
            source.tensorboard, run.tensorboard, ignore=ignore_hparams, dirs_exist_ok=True
        )
        for name in ("model.keras", "run.json"):
            with atomic_write(run.path / name) as temporary_path:
                shutil.copyfile(source.path / name, temporary_path)
        print(f"\nTrial {trial.name} wins. Its model is {run.model}")
        dataset = self._create_job(trial.recipe, trial.settings).dataset
        held_out = auditing.choose_cases(
            dataset.test, self.plan.audit_cases, self.pairs.axes, dataset.patch is not None
        )
        if not len(held_out):
            return None
        run.write_held_out(held_out, self.pairs.operator)
        return auditing.audit_run(run.path, operator=self.pairs.operator)

    def _remove_previous_export(self, run: RunFolder) -> None:
        """Deletes an earlier best trial's record, report and events, and no file of the user's."""
        for name in ("run.json", "report.html", "audit.json"):
            (run.path / name).unlink(missing_ok=True)
        for log_directory in self.store.directory.glob(f"*/{run.tensorboard.name}"):
            for path in log_directory.rglob("events.out.tfevents.*"):
                (run.tensorboard / path.relative_to(log_directory)).unlink(missing_ok=True)
