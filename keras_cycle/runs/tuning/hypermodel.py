"""Recipes as a KerasTuner `HyperModel`."""

import annotationlib
import collections
import inspect
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from keras_tuner.src.engine.tuner_utils import SaveBestEpoch

from keras_cycle import data, registry
from keras_cycle.callbacks import LatentStatistics
from keras_cycle.models import CycleModel
from keras_cycle.models.training.batches import (
    ArrayBatches,
    check_pairs,
    create_validation_source,
    read_cases,
)
from keras_cycle.models.training.simulation import is_simulator
from keras_cycle.models.training.validation_split import split_representatively
from keras_cycle.runs.tuning import trials
from keras_cycle.runs.tuning.search_space import RecipeLike, SearchSpace

# What KerasTuner minimises if a tuner is given no objective.
_UNNAMED_OBJECTIVE = "default_objective"
# The cases and the target values that are read from a dataset or a simulator.
_DATASET_LIMITS = 8192, 2**22


class RecipeHyperModel(keras_tuner.HyperModel):
    """Searches one or several recipes over the ranges that their settings declare.

    Any tuner's `search` takes the arguments of `CycleModel.fit`, and needs `validation_data` or
    `validation_split`. A trial is scored once, when it ends, on draws for the validation cases.
    It reports `val_crps`, `val_energy` and `val_spread_skill`. A trial that diverges fails, and
    the search goes on. The first trials take each recipe's defaults, except in a `GridSearch`.
    Execution `n` of every trial has the seed `seed + n`.

    Args:
        recipes: A name, a file or a class, or several.
        measurements: As for `build`, like the next three.
        objective: `crps` or `energy`.
        log_dir: If given, gets a TensorBoard directory with hparams for each trial.
        **arguments: The other arguments of `build`, such as `operator`. A setting among them is
            not searched, and goes to the recipes that have it.

    Attributes:
        objective: The `keras_tuner.Objective` to give a tuner, such as `val_crps`. A tuner with no
            objective minimises the same score.
    """

    def __init__(
        self,
        recipes: RecipeLike | Sequence[RecipeLike],
        measurements: Any,
        targets: Any = None,
        *,
        preset: str = "small",
        seed: int | None = 0,
        objective: str = "crps",
        log_dir: str | Path | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        trials.require_objective(objective)
        recipes = [recipes] if isinstance(recipes, str | os.PathLike | type) else recipes
        signature = inspect.signature(
            registry.build, annotation_format=annotationlib.Format.FORWARDREF
        )
        options = arguments.keys() & signature.parameters.keys()
        self._options = {name: arguments.pop(name) for name in options}
        self._options |= {"preset": preset, "seed": seed}
        self.space = SearchSpace(recipes, preset, arguments)
        self.objective = keras_tuner.Objective(f"val_{objective}", "min")
        self.log_dir = log_dir
        if targets is None:  # Read once, so that every build has the same scaling.
            measurements, targets = read_cases(measurements, *_DATASET_LIMITS)
        self._arrays = measurements, targets
        self._execution_counts = collections.Counter[Any]()
        self._execution_index = 0

    def get_build_arguments(self, hp: keras_tuner.HyperParameters) -> tuple[Any, dict[str, Any]]:
        """Returns the recipe and the keyword arguments with which `build` makes `hp`'s model."""
        name, searched_settings = self.space.declare(hp)
        arguments = self._options | self.space.fixed_settings[name] | searched_settings
        return self.space.recipes[name], arguments

    def build(self, hp: keras_tuner.HyperParameters) -> CycleModel:
        """Returns a new compiled model, of the recipe and settings that `hp` chooses."""
        recipe, arguments = self.get_build_arguments(hp)
        if arguments["seed"] is not None:
            arguments["seed"] += self._execution_index
        return registry.build(recipe, *self._arrays, **arguments)

    def fit(
        self,
        hp: keras_tuner.HyperParameters,
        model: CycleModel,
        x: Any = None,
        y: Any = None,
        *,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        **kwargs: Any,
    ) -> dict[str, float]:
        """Trains one execution of a trial, and returns its validation scores."""
        if type(self) is RecipeHyperModel:  # A subclass may declare names of its own.
            try:
                self.space.require_known_names(hp)
            except ValueError as error:
                raise keras_tuner.errors.FatalValueError(str(error)) from None
        arguments, validation = _resolve_validation(
            _pack_arguments(model, {"x": x, "y": y, **kwargs})
        )
        callbacks, run_name = list(callbacks), ""
        # KerasTuner names the tuner and the trial only in a callback of its own.
        if context := next((one for one in callbacks if hasattr(one, "trial")), None):
            model, run_name = self._prepare_execution(hp, model, context.tuner, context.trial)
        if log_directory := self.log_dir and Path(self.log_dir, run_name):
            callbacks.append(LatentStatistics(log_directory))
        scores: dict[str, float] = {}
        try:
            model.fit(callbacks=callbacks, **arguments)
            for callback in callbacks:
                if isinstance(callback, SaveBestEpoch):
                    # The tuner must keep what is scored, with the calibration that ends `fit`.
                    model.save_weights(callback.filepath)
            estimates = trials.compute_validation_scores(model, validation)
            scores = {name: estimate.value for name, estimate in estimates.items()}
        except FloatingPointError as error:
            raise keras_tuner.errors.FailedTrialError(str(error)) from None
        finally:
            if log_directory:
                name, searched_settings = self.space.declare(hp)
                hparams = {"recipe": name, **searched_settings}
                # Executions share their trial's name, so TensorBoard averages them in one row.
                trials.log_hparams(log_directory, run_name.partition("/")[0], hparams, scores)
        metrics = {f"val_{name}": value for name, value in scores.items()}
        if context and context.tuner.oracle.objective.name != _UNNAMED_OBJECTIVE:
            return metrics
        return metrics | {_UNNAMED_OBJECTIVE: metrics[self.objective.name]}

    def _prepare_execution(
        self, hp: keras_tuner.HyperParameters, model: CycleModel, tuner: Any, trial: Any
    ) -> tuple[CycleModel, str]:
        """Returns the model to train, with this execution's seed, and the name of its run."""
        index = self._execution_counts[trial] % tuner.executions_per_trial
        self._execution_counts[trial] += 1
        run_name = f"trial_{trial.trial_id}"
        run_name += f"/execution_{index}" if tuner.executions_per_trial > 1 else ""
        if "tuner/trial_id" in hp.values:  # Hyperband has loaded an earlier trial's weights.
            model.position.seed += index
            return model, run_name
        if recipe := self._get_default_recipe(hp, tuner, int(trial.trial_id)):
            self.space.reset_to_defaults(hp, recipe)
        if recipe or index:
            self._execution_index = index
            try:
                model = self.build(hp)
            finally:
                self._execution_index = 0
        return model, run_name

    def _get_default_recipe(
        self, hp: keras_tuner.HyperParameters, tuner: Any, trial_index: int
    ) -> str | None:
        """Returns the recipe whose defaults this trial takes in place of the tuner's proposal."""
        choice = next(entry for entry in hp.space if entry.name == "recipe")
        recipes = list(choice.values)
        is_replaced = trial_index < len(recipes) and not isinstance(tuner, keras_tuner.GridSearch)
        return recipes[trial_index] if is_replaced else None


def _pack_arguments(model: CycleModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments for `fit` with the covariates packed, so that they split with `x`."""
    if model.frame.packing and arguments["y"] is not None:
        x, y = check_pairs(arguments["x"], arguments["y"])
        arguments["x"] = model.pack_inputs(x, arguments.pop("covariates", ()), y)
    if "validation_covariates" in arguments:
        x, y, *weights = arguments["validation_data"]
        inputs = model.pack_inputs(x, arguments.pop("validation_covariates"), y)
        arguments["validation_data"] = inputs, y, *weights
    return arguments


def _resolve_validation(arguments: dict[str, Any]) -> tuple[dict[str, Any], data.Split]:
    """Returns the arguments for `fit`, and the cases that it then holds out in every recipe."""
    validation_data, fraction = arguments.get("validation_data"), arguments.get("validation_split")
    if validation_data is None and is_simulator(arguments["x"]):
        validation_data = arguments["x"]
    if validation_data is not None:
        if isinstance(validation_data, Iterator):
            raise keras_tuner.errors.FatalValueError(
                "Every trial must read the same `validation_data`: give arrays, a dataset or a "
                "simulator. Received: an iterator"
            )
        source = create_validation_source(validation_data, batch_size=1)
        is_arrays = isinstance(source, ArrayBatches)
        arrays = source.arrays[:2] if is_arrays else read_cases(source, *_DATASET_LIMITS)
        return arguments, data.Split(*arrays)
    if not fraction or arguments["y"] is None:
        raise keras_tuner.errors.FatalValueError(
            "Trials are scored on validation cases. Give `search` `validation_data`, or arrays "
            "and a `validation_split`."
        )
    arrays = check_pairs(arguments["x"], arguments["y"], arguments.get("sample_weight"))
    training_indices, validation_indices = split_representatively(arrays[:2], fraction)
    validation_data = tuple(array[validation_indices] for array in arrays)
    if validation_indices[0] < len(training_indices):  # Not the last cases, as the data is sorted.
        training_data = [array[training_indices] for array in arrays]
        arguments = arguments | dict(zip(("x", "y", "sample_weight"), training_data, strict=False))
        arguments |= {"validation_data": validation_data, "validation_split": 0.0}
    return arguments, data.Split(*validation_data[:2])
