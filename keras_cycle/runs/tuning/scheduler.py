"""Chooses the next trial of a search, and tracks which worker has it."""

import math
import threading
import warnings

import keras_tuner
from sklearn.exceptions import ConvergenceWarning

from keras_cycle.runs.tuning.search_space import SearchSpace
from keras_cycle.runs.tuning.trials import Trial, TrialStore

# Bayesian optimisation has too few observations before this many trials.
_RANDOM_TRIAL_COUNT = 10


class TrialScheduler:
    """Assigns trials by number, and reads their scores from the store. It is thread-safe.

    KerasTuner's own files do not survive a kill. So its oracle starts empty, and the stored trials
    are replayed to it.

    Args:
        space: What to search.
        store: Where trials are read and written.
        trial_count: How many trials the search has, unless the store holds more.
        objective: The score to minimise.
        seed: Fixes the proposals.
        oracle_directory: A temporary directory for KerasTuner's files.
    """

    def __init__(
        self,
        space: SearchSpace,
        store: TrialStore,
        trial_count: int,
        objective: str,
        seed: int,
        oracle_directory: str,
    ) -> None:
        self._space, self._store = space, store
        self._trial_count, self._objective = trial_count, objective
        self._oracle = keras_tuner.BayesianOptimization(
            space.declare,
            objective=keras_tuner.Objective("score", "min"),
            max_trials=None,
            num_initial_points=_RANDOM_TRIAL_COUNT,
            seed=seed + 1,  # KerasTuner takes 0 for no seed.
            max_consecutive_failed_trials=-1,
            directory=oracle_directory,
        ).oracle
        self._oracle.verbose = 0  # It would print proposals that are not the ones trained.
        self._next_number = 1
        self._is_space_exhausted = False
        self._running: dict[int, keras_tuner.engine.trial.Trial] = {}
        self._finished: list[Trial] = []
        self._assignments: dict[str, int | None] = {}
        self._lock = threading.Lock()

    def assign_trial(self, worker_name: str) -> int | None:
        """Returns the number of the worker's unfinished trial, or else of the next, or `None`."""
        with self._lock:
            self._synchronize()
            if self._assignments.get(worker_name) not in self._running:
                self._assignments[worker_name] = self._start_next() if self._has_next() else None
            return self._assignments[worker_name]

    def is_complete(self) -> bool:
        with self._lock:
            self._synchronize()
            return not self._running and not self._has_next()

    def has_stopped_all_workers(self) -> bool:
        """Whether each worker that took a trial has since been told that none is left."""
        with self._lock:
            return not any(self._assignments.values())

    def rank_trials(self) -> list[Trial]:
        """Returns the finished trials, best first and failed ones last."""
        return sorted(
            self._finished,
            key=lambda trial: (trial.scores.get(self._objective, math.inf), trial.name),
        )

    def _has_next(self) -> bool:
        number = self._next_number
        is_requested = number <= self._trial_count or self._store.read(number) is not None
        return is_requested and not self._is_space_exhausted

    def _synchronize(self) -> None:
        """Reports to the oracle every trial that the store shows as finished."""
        for number in list(self._running):
            self._report_if_finished(number)
        while self._store.read_finished(self._next_number) and (replayed := self._start_next()):
            self._report_if_finished(replayed)

    def _start_next(self) -> int | None:
        number = self._next_number
        with warnings.catch_warnings():
            # It concerns the oracle's Gaussian process, which a user cannot configure.
            warnings.simplefilter("ignore", ConvergenceWarning)
            proposal = self._oracle.create_trial(str(number))
        if proposal.status != "RUNNING":
            self._is_space_exhausted = True
            return None
        trial = self._store.read(number) or self._create_trial(number, proposal.hyperparameters)
        proposal.hyperparameters.values = trial.values
        self._running[number], self._next_number = proposal, number + 1
        return number

    def _create_trial(self, number: int, hp: keras_tuner.HyperParameters) -> Trial:
        """Stores a trial: each recipe's defaults first, and after those the values in `hp`."""
        if uses_defaults := number <= len(self._space.recipes):
            hp = keras_tuner.HyperParameters()
            hp.values["recipe"] = list(self._space.recipes)[number - 1]
        recipe, settings = self._space.declare(hp)
        # Rounded, so that the leaderboard's settings reproduce the trial as they are printed.
        for name, value in settings.items():
            settings[name] = float(f"{value:.3g}") if isinstance(value, float) else value
        directory = self._store.get_directory(number)
        trial = Trial(directory.name, hp.values, recipe, {} if uses_defaults else settings)
        self._store.write(trial)
        return trial

    def _report_if_finished(self, number: int) -> None:
        if (trial := self._store.read_finished(number)) is None:
            return
        proposal = self._running.pop(number)
        proposal.status = "COMPLETED" if trial.scores else "FAILED"
        if trial.scores:
            self._oracle.update_trial(proposal.trial_id, {"score": trial.scores[self._objective]})
        self._oracle.end_trial(proposal)
        self._finished.append(trial)
