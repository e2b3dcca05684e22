"""Callbacks that end a fit: at a time limit, on a plateau, or when the model overfits."""

import math
from collections.abc import Mapping
from time import monotonic
from typing import Any

from keras_cycle import backend
from keras_cycle.backend import serializable
from keras_cycle.models.training.callback import TrainingCallback
from keras_cycle.models.training.state import assign_snapshot

# The learning rate follows the clock only between executions, so they must be a small fraction.
_MIN_EXECUTIONS = 100
_MAX_RESERVED_FRACTION = 0.2


@serializable
class TimeLimit(TrainingCallback):
    """Ends a fit in time, and completes the learning rate's decay by then. See `fit(minutes=)`.

    The time includes compilation, the last validation and calibration. With several processes,
    all follow the clock of the first.

    Args:
        minutes: The time limit, from the start of each fit.
    """

    def __init__(self, minutes: float) -> None:
        super().__init__()
        if not minutes > 0:
            raise ValueError(f"`minutes` must be positive. Received: {minutes}")
        self.minutes = minutes

    def on_train_begin(self, logs: Any = None) -> None:
        callbacks = [c for c in self.model.fit_context.callbacks if isinstance(c, TrainingCallback)]
        self._closing_steps = sum(callback.estimate_closing_steps() for callback in callbacks)
        self._replicas = backend.get_replicas(self.model)
        self._start_time = self._last_step_time = monotonic()
        self._first_step: tuple[float, int] | None = None
        self._epoch_end_seconds = 0.0
        self._max_steps = 1.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._first_step:
            self._epoch_end_seconds = monotonic() - self._last_step_time
        else:
            self._initial_progress = self.position.progress

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        position = self.position
        position.time_progress = self._replicas.broadcast_object(self._measure_progress())
        position.progress = max(position.progress, position.time_progress)
        if position.time_progress >= 1:
            self.model.stop_training = True
            position.stop_reason = position.stop_reason or (
                f"Training stopped at step {position.step}: its time limit was reached."
            )

    def get_max_steps(self) -> float:
        return self._max_steps

    def _measure_progress(self) -> float:
        """Returns the fraction of the time that is used, not counting the first step's."""
        now = self._last_step_time = monotonic()
        self._first_step = self._first_step or (now, self.position.step)
        first_time, first_step = self._first_step
        seconds = 60 * self.minutes
        step_seconds = (now - first_time) / max(self.position.step - first_step, 1)
        deadline = self._start_time + seconds - self._epoch_end_seconds
        if self._closing_steps:
            compile_seconds = first_time - self._start_time
            closing_seconds = compile_seconds + self._closing_steps * step_seconds
            deadline -= min(closing_seconds, _MAX_RESERVED_FRACTION * seconds)
        if now >= deadline:
            return 1.0
        if step_seconds:
            self._max_steps = min(deadline - now, seconds / _MIN_EXECUTIONS) // step_seconds
        fraction = (now - first_time) / (deadline - first_time)
        return self._initial_progress + (1 - self._initial_progress) * fraction

    def get_config(self) -> dict[str, Any]:
        return {"minutes": self.minutes}


@serializable
class EarlyStoppingOnPlateau(TrainingCallback):
    """Ends a fit once no update's validation loss improves. See `CycleModel(stop_patience=)`.

    It ignores the epochs that begin with instance noise.

    Args:
        patience: The number of epochs without an improvement at which training ends.
    """

    def __init__(self, patience: int) -> None:
        super().__init__()
        self.patience = patience

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        position, table = self.position, self.model.table
        names = [f"val_{update}_loss" for update in table.updates]
        has_noise = position.epoch - 1 < table.noise_epochs
        if has_noise or position.last_step is not None or not logs or names[0] not in logs:
            return
        position.plateau.update([logs[name] for name in names])
        if position.plateau.wait_count >= self.patience:
            position.last_step, self.model.stop_training = position.step, True
            position.stop_reason = (
                f"Training stopped after epoch {position.epoch}: no update's validation loss "
                f"has improved for {self.patience} epochs."
            )

    def get_config(self) -> dict[str, Any]:
        return {"patience": self.patience}


@serializable
class EarlyStoppingWithCooldown(TrainingCallback):
    """Once a term overfits, restores the best weights and decays the learning rate to zero.

    See `CycleModel(guarded_term=)`.

    Args:
        term: The name of a positive term, or of a logarithmic one.
        min_ratio: The term overfits only if the ratio of its validation value to its training
            value exceeds this, and has grown by this factor since its best epoch. Validation cases
            that are merely harder than the training cases therefore do not count.
        patience_epochs: Its validation value must also not have improved for this many epochs.
        patience_steps: The same in steps. The longer of the two applies.
        cooldown_fraction: The length of the decay, as a fraction of the steps up to the best epoch.
        is_logarithmic: Whether ratios are taken of the term's exponential, as suits a negative
            log-likelihood per value.
    """

    needs_validation = True

    def __init__(
        self,
        term: str,
        min_ratio: float = 1.1,
        patience_epochs: int = 2,
        patience_steps: int = 100,
        cooldown_fraction: float = 0.25,
        is_logarithmic: bool = False,
    ) -> None:
        super().__init__()
        self.term = term
        self.min_ratio = min_ratio
        self.patience_epochs = patience_epochs
        self.patience_steps = patience_steps
        self.cooldown_fraction = cooldown_fraction
        self.is_logarithmic = is_logarithmic

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        position, counter = self.position, self.position.overfitting
        if position.last_step is not None or not logs or f"val_{self.term}" not in logs:
            return
        training_loss, validation_loss = logs.get(self.term, math.inf), logs[f"val_{self.term}"]
        counter.update([validation_loss])
        if self.is_logarithmic:
            # A sharp density's likelihood fluctuates widely between steps, so the best one counts.
            loss_ratio = math.exp(min(counter.best_losses[0] - training_loss, 100))
        else:
            loss_ratio = validation_loss / training_loss if training_loss else math.inf
        if not counter.wait_count:
            # An early epoch's training loss includes untrained steps, which lowers the ratio.
            position.best_loss_ratio = max(loss_ratio, 1.0)
            position.best_weights = backend.copy_values(self.model.trainable_weights)
        patience = max(self.patience_epochs, self.patience_steps / position.batches_per_epoch)
        if (
            counter.wait_count >= patience
            and loss_ratio > self.min_ratio * position.best_loss_ratio
        ):
            self._start_cooldown()
            position.stop_reason = (
                f"Training stopped early: after epoch {position.epoch}, `{self.term}` overfitted, "
                f"at {validation_loss:.3g} on validation data and {training_loss:.3g} in training."
            )

    def _start_cooldown(self) -> None:
        position = self.position
        if position.best_weights:
            assign_snapshot(self.model.trainable_weights, position.best_weights)
        best_step = position.step - position.overfitting.wait_count * position.batches_per_epoch
        position.cooldown_steps = round(self.cooldown_fraction * best_step)
        position.last_step = position.step + position.cooldown_steps
        self.model.stop_training |= position.is_past_last_step

    def get_config(self) -> dict[str, Any]:
        return {
            "term": self.term,
            "min_ratio": self.min_ratio,
            "patience_epochs": self.patience_epochs,
            "patience_steps": self.patience_steps,
            "cooldown_fraction": self.cooldown_fraction,
            "is_logarithmic": self.is_logarithmic,
        }
