"""A search's trials: how one is scored, logged for TensorBoard, stored and listed."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_cycle import data, diagnostics
from keras_cycle.callbacks.events import EventFile
from keras_cycle.data.missing import are_finite_where_valid
from keras_cycle.data.storage import atomic_write
from keras_cycle.models.training.scores import SCORE_NAMES
from keras_cycle.runs.auditing import count_pixels_per_case
from keras_cycle.runs.tables import format_markdown_table

HPARAMS_SUFFIX = "hparams"
# The proper scores: no sampler does better on them, on average, than the true posterior.
_OBJECTIVES = ("crps", "energy")
_NUM_DRAWS = 8
_MIN_CASES, _MAX_CASES = 16, 1000
_MAX_PIXELS = 200_000


@dataclasses.dataclass
class Trial:
    """One trial, as stored in trial.json in its run directory.

    Attributes:
        name: The name of that directory.
        values: KerasTuner's hyperparameters.
        recipe: The recipe's name.
        settings: Those that were searched; empty in a trial of the recipe's defaults.
        scores: On the validation split, once it has finished.
        error: Why it failed, if it did.
        standard_errors: Those of `scores`, over the validation cases.
        parameter_count: The size of its model.
    """

    name: str
    values: dict[str, Any]
    recipe: str
    settings: dict[str, Any]
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    error: str | None = None
    standard_errors: dict[str, float] = dataclasses.field(default_factory=dict)
    parameter_count: int | None = None

    def format_score(self, name: str) -> str:
        if not self.scores:
            return "failed"
        error = f" ± {self.standard_errors[name]:#.2g}" if self.standard_errors else ""
        return f"{self.scores[name]:#.4g}{error}"

    def format_settings(self) -> str:
        """Returns the searched settings as `--set` takes them."""
        return " ".join(f"{name}={value}" for name, value in self.settings.items()) or "defaults"


class TrialStore:
    """The run directories of a search's trials, which are numbered from 1."""

    def __init__(self, search_directory: Path) -> None:
        self.directory = search_directory / "trials"

    def get_directory(self, number: int) -> Path:
        return self.directory / f"{number:02}"

    def read(self, number: int) -> Trial | None:
        """Returns the trial, or `None` if it has not been created."""
        path = self.get_directory(number) / "trial.json"
        try:
            return Trial(**json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is damaged; delete its directory to retrain it.") from error

    def read_finished(self, number: int) -> Trial | None:
        """Returns the trial if it has been scored or has failed, and otherwise `None`."""
        trial = self.read(number)
        return trial if trial and (trial.scores or trial.error) else None

    def write(self, trial: Trial) -> None:
        (self.directory / trial.name).mkdir(parents=True, exist_ok=True)
        with atomic_write(self.directory / trial.name / "trial.json") as temporary_path:
            temporary_path.write_text(json.dumps(dataclasses.asdict(trial), indent=2) + "\n")


@dataclasses.dataclass(frozen=True)
class Leaderboard:
    """The result of a search. It prints as a table.

    Attributes:
        trials: The trials, best first.
        report: The best one's audit.
        seconds: The training time of each trial that has a checkpoint, by its name.
    """

    trials: list[Trial]
    report: diagnostics.Report | None
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        rows = [
            ["Trial", "Recipe", "CRPS", "Energy", "Spread/skill", "Params", "Seconds", "Settings"]
        ]
        for trial in self.trials:
            size = f"{trial.parameter_count:,}" if trial.parameter_count else ""
            seconds = f"{self.seconds[trial.name]:.0f}" if trial.name in self.seconds else ""
            scores = map(trial.format_score, SCORE_NAMES)
            rows.append([trial.name, trial.recipe, *scores, size, seconds, trial.format_settings()])
        return f"Leaderboard, on the validation split:\n{format_markdown_table(rows)}"


def require_objective(objective: str) -> None:
    if objective not in _OBJECTIVES:
        raise ValueError(f"`objective` must be crps or energy. Received: {objective!r}")


def compute_validation_scores(
    model: Any, validation: data.Split
) -> dict[str, diagnostics.Estimate]:
    """Returns `crps`, `energy` and `spread_skill`, on the same cases and seed in every trial.

    Raises:
        FloatingPointError: If a draw is not finite.
    """
    case_count = _MAX_PIXELS // count_pixels_per_case(validation, model.axes)
    cases = validation.take(min(_MAX_CASES, max(_MIN_CASES, case_count)))
    inputs = model.pack_inputs(cases.measurements, cases.covariates, cases.targets)
    draws = model.sample(inputs, _NUM_DRAWS, seed=0)
    if not are_finite_where_valid(draws, cases.targets[:]):
        raise FloatingPointError("Training diverged: the draws are NaN or infinite.")
    scores = diagnostics.scores(cases.targets[:], draws)
    return {name: scores[name] for name in SCORE_NAMES}


def log_hparams(
    log_directory: Path, name: str, settings: Mapping[str, Any], scores: Mapping[str, float]
) -> None:
    """Adds a trial's row to TensorBoard's hparams table."""
    events = EventFile(log_directory, HPARAMS_SUFFIX)
    events.write_hparams(name, settings)
    # The table's columns are sorted by tag, and only the first few are shown at first.
    events.write(0, {f"0_final/{score_name}": value for score_name, value in scores.items()})
