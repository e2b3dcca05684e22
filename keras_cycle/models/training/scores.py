"""Logs about a model's draws: proper scores, and the metrics of `compile`."""

import math
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_cycle import backend, diagnostics
from keras_cycle.backend import serializable
from keras_cycle.data.missing import are_finite_where_valid
from keras_cycle.models.training.batches import Batch, read_cases
from keras_cycle.models.training.callback import TrainingCallback
from keras_cycle.models.training.state import assign_snapshot

SCORE_NAMES = ("crps", "energy", "spread_skill")
_NUM_DRAWS = 4
_MAX_CASES, _MAX_VALUES = 1000, 2**17


@serializable
class ValidationScores(TrainingCallback):
    """Adds `val_crps`, `val_energy` and `val_spread_skill` to the logs of each validated epoch.

    It scores 4 draws, from fixed latents, for each of up to 1,000 validation cases. `fit` adds it
    if another callback monitors one of these names.
    """

    order = -2

    def on_train_begin(self, logs: Any = None) -> None:
        self._cases: Sequence[np.ndarray] = ()

    def on_epoch_end(self, epoch: int, logs: MutableMapping[str, float] | None = None) -> None:
        if not logs or "val_loss" not in logs:
            return
        source = self.model.fit_context.validation_data
        self._cases = self._cases or read_cases(source, _MAX_CASES, _MAX_VALUES)
        measurements, targets = self._cases
        draws = sample_unchecked(self.model, measurements, _NUM_DRAWS)
        logs.update({f"val_{name}": math.nan for name in SCORE_NAMES})
        if are_finite_where_valid(draws, targets):
            scores = diagnostics.scores(targets.reshape(draws[:, 0].shape), draws)
            logs.update({f"val_{name}": scores[name].value for name in SCORE_NAMES})


@serializable
class RestoreBestWeights(TrainingCallback):
    """Ends a fit with the weights of the epoch in which a log was lowest.

    Unlike Keras's `EarlyStopping(restore_best_weights=True)`, it resumes exactly, since the model
    saves its copy of the weights. It shares that copy with `EarlyStoppingWithCooldown`, so a model
    can have only one of the two.

    Args:
        monitor: The name of the log.
    """

    needs_validation = True

    def __init__(self, monitor: str = "val_crps") -> None:
        super().__init__()
        self.monitor = monitor

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model.guarded_term:
            raise ValueError(
                "RestoreBestWeights needs a model with no `guarded_term`, which restores the best "
                f"weights itself. Received: guarded_term={self.model.guarded_term!r}"
            )
        self._remember_best()

    def on_epoch_end(self, epoch: int, logs: MutableMapping[str, float] | None = None) -> None:
        if logs and self.monitor in logs:
            position = self.position
            position.overfitting.update([logs[self.monitor]])
            if not position.overfitting.wait_count:
                position.best_weights = backend.copy_values(self.model.weights)
        self._remember_best()

    def _remember_best(self) -> None:
        # `position` is reset before `on_train_end`.
        self._counter, self._best_weights = self.position.overfitting, self.position.best_weights

    def on_train_end(self, logs: Any = None) -> None:
        if self._best_weights and self._counter.wait_count:
            assign_snapshot(self.model.weights, self._best_weights)
            note = (
                f"The weights are those of epoch {self.position.epoch - self._counter.wait_count}, "
                f"where `{self.monitor}` was lowest: {self._counter.best_losses[0]:.4g}."
            )
            self.position.stop_reason = " ".join(filter(None, [self.position.stop_reason, note]))

    def get_config(self) -> dict[str, Any]:
        return {"monitor": self.monitor}


def create_missing_scores(callbacks: Iterable[keras.callbacks.Callback]) -> list[ValidationScores]:
    """Returns `[ValidationScores()]` if one of `callbacks` monitors a score that none logs."""
    monitored = {getattr(callback, "monitor", None) for callback in callbacks}
    is_needed = monitored & {f"val_{name}" for name in SCORE_NAMES}
    is_present = any(isinstance(callback, ValidationScores) for callback in callbacks)
    return [ValidationScores()] if is_needed and not is_present else []


class DrawMetrics:
    """The `metrics` of `compile`. Each compares the targets with one draw for each case.

    Args:
        metrics: Names, functions or `keras.Metric` instances.
    """

    def __init__(self, metrics: Sequence[Any] | None) -> None:
        if not isinstance(metrics, list | tuple | None):
            raise TypeError(f"`metrics` must be a list. Received: {metrics!r}")
        self.metrics = list(map(_create_metric, metrics or ()))

    def reset_state(self) -> None:
        for metric in self.metrics:
            metric.reset_state()

    def update_state(self, model: Any, batch: Batch, seed: int) -> None:
        if not self.metrics:
            return
        measurements, targets, *weights = batch.fetch_arrays()
        draws = sample_unchecked(model, measurements, 1, seed).reshape(targets.shape)
        # Keras's metrics reduce the last axis, and broadcast weights of the remaining rank.
        weights = [array.reshape(-1, *[1] * (targets.ndim - 2)) for array in weights]
        for metric in self.metrics:
            metric.update_state(targets, draws, *weights)

    def get_results(self) -> dict[str, float]:
        return {metric.name: float(metric.result()) for metric in self.metrics}


def _create_metric(identifier: Any) -> keras.Metric:
    metric = keras.metrics.get(identifier)
    if not isinstance(metric, keras.Metric):
        metric = keras.metrics.MeanMetricWrapper(metric, name=metric.__name__)
    if isinstance(identifier, str):
        metric.name = identifier
    return metric


def sample_unchecked(
    model: Any, measurements: np.ndarray, num_draws: int, seed: int = 0
) -> np.ndarray:
    """`model.sample` for the cases of a running fit, without the checks of a user's input."""
    return model._inference.sample(measurements, num_draws, np.random.default_rng(seed), None, {})
