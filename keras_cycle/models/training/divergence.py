"""Detects a diverged fit, and resumes it from earlier weights at a lower learning rate."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_cycle import backend, losses
from keras_cycle.backend import serializable
from keras_cycle.models.training.callback import TrainingCallback
from keras_cycle.models.training.loss_trackers import Losses
from keras_cycle.models.training.state import RunningMeans, assign_snapshot

# Their scale follows the critic's, which may grow without any fault.
_ADVERSARIAL_LOSSES = (losses.Wasserstein, losses.GradientPenalty)
# An update's reference is the smallest loss of its first steps, in case one has an outlier.
_REFERENCE_STEPS = 5
# At the end of a fit there are no more steps to wait for.
_FINAL_SPIKE_COUNT = 3


@serializable
class DivergenceRecovery(TrainingCallback):
    """Rolls a diverged fit back, and continues it at a lower learning rate, with a warning.

    A step spikes if a term is not finite, or exceeds `max_ratio` times the reference: the magnitude
    of that update's largest term at the start of the fit, and at least 1. Adversarial terms spike
    only if they are not finite. A fit has diverged once a weight is not finite, or an update has
    `max_spikes` consecutive spikes, so one outlying batch does not count.

    A snapshot holds the weights and the optimizers' variables. It becomes the one to restore once
    the interval after it has passed without fault. A model that is saved during a fit holds both
    snapshots, so it recovers exactly as the unbroken fit would.

    Args:
        max_ratio: The factor by which a term may exceed the reference.
        max_spikes: The number of consecutive spikes that count as divergence.
        learning_rate_factor: Each rollback multiplies all learning rates by this, for that fit.
        max_recoveries: After this many rollbacks, divergence raises `FloatingPointError`.
        snapshot_interval: The number of steps between snapshots.
    """

    order = -2  # No other callback may act on a diverged model.

    def __init__(
        self,
        max_ratio: float = 1000.0,
        max_spikes: int = 5,
        learning_rate_factor: float = 0.25,
        max_recoveries: int = 4,
        snapshot_interval: int = 100,
    ) -> None:
        super().__init__()
        self.max_ratio = max_ratio
        self.max_spikes = max_spikes
        self.learning_rate_factor = learning_rate_factor
        self.max_recoveries = max_recoveries
        self.snapshot_interval = snapshot_interval

    def get_max_steps(self) -> int:
        return self.snapshot_interval - self.position.step % self.snapshot_interval

    def on_train_begin(self, logs: Any = None) -> None:
        self._variables = [*self.model.weights, *self.model.optimizer.variables]
        self._bounded_terms = {
            name
            for name, term in self.model.table.terms.items()
            if not isinstance(term.loss, _ADVERSARIAL_LOSSES)
        }

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not in `on_train_begin`, after which `BackupAndRestore` loads its weights.
        if not self.position.snapshots:
            self.position.divergence.start_step = self.position.step
            self._take_snapshot()

    def on_train_batch_end(self, batch: int, logs: Losses | None = None) -> None:
        state = self.position.divergence
        for update, step_losses in self.model.fit_context.step_losses:
            if cause := self._check_step(update, step_losses):
                self._recover(cause, logs)
                return
        # A loss that is still rising toward the threshold must not enter a snapshot.
        is_stable = all(ratio < math.sqrt(self.max_ratio) for ratio in state.loss_ratios.values())
        if is_stable and self.position.step % self.snapshot_interval == 0:
            self._take_snapshot()

    def on_epoch_end(self, epoch: int, logs: Losses | None = None) -> None:
        # No training loss has yet seen the weights that the epoch's last step left.
        validation_losses = {name: v for name, v in (logs or {}).items() if name.startswith("val_")}
        cause = describe_non_finite_weights(self.model) or describe_non_finite_loss(
            validation_losses
        )
        if cause and self.position.snapshots:
            self._recover(cause, logs)

    def on_train_end(self, logs: Any = None) -> None:
        state = self.position.divergence
        if max(state.spike_counts.values(), default=0) >= _FINAL_SPIKE_COUNT:
            self._recover("the loss exploded in the last steps")
        is_restored = state.recovery_step == self.position.step
        if is_restored and state.snapshot_steps == [state.start_step]:
            self._fail("the fit ended before it could recover")
        self.position.reset_divergence()

    def _check_step(self, update: str, step_losses: Losses) -> str | None:
        """Records one step, and returns the cause if it shows that the fit has diverged."""
        state = self.position.divergence
        non_finite = describe_non_finite_loss(step_losses)
        bounded = {name: v for name, v in step_losses.items() if name in self._bounded_terms}
        initial_losses = state.initial_losses.setdefault(update, [])
        if not non_finite and len(initial_losses) < _REFERENCE_STEPS:
            initial_losses.append(max(map(abs, bounded.values()), default=0.0))
        reference = max(min(initial_losses, default=1.0), 1.0)
        ratio = math.inf if non_finite else max(bounded.values(), default=0.0) / reference
        state.loss_ratios[update] = ratio
        spike_count = state.spike_counts.get(update, 0) + 1 if ratio > self.max_ratio else 0
        state.spike_counts[update] = spike_count
        has_diverged = spike_count >= self.max_spikes
        # Under loss scaling, a step that overflows is skipped and leaves the weights finite.
        if non_finite and (has_diverged or describe_non_finite_weights(self.model)):
            return non_finite
        if has_diverged:
            name = max(bounded, key=bounded.__getitem__)
            return f"the loss term {name} rose to {bounded[name]:.3g}, from about {reference:.3g}"
        return None

    def _take_snapshot(self) -> None:
        position, state = self.position, self.position.divergence
        position.snapshots = [*position.snapshots[-1:], backend.copy_values(self._variables)]
        state.snapshot_steps = [*state.snapshot_steps[-1:], position.step]

    def _recover(self, cause: str, logs: Losses | None = None) -> None:
        position, state = self.position, self.position.divergence
        self._restore_snapshot()
        if state.recovery_count == self.max_recoveries:
            self._fail(f"{cause}, even at {position.learning_rate_scale:.2g} of the learning rate")
        state.recovery_count += 1
        state.recovery_step = position.step
        state.spike_counts, state.loss_ratios = {}, {}
        position.learning_rate_scale *= self.learning_rate_factor
        # The diverged losses must not reach stopping rules, checkpoints or `TerminateOnNaN`.
        position.losses = RunningMeans()
        for name in [name for name, value in (logs or {}).items() if not math.isfinite(value)]:
            del logs[name]  # type: ignore[union-attr]
        warnings.warn(
            f"Training diverged at step {position.step}: {cause}. Restored the weights of step "
            f"{state.snapshot_steps[0]}, and multiplied the learning rate by "
            f"{position.learning_rate_scale:.2g}.",
            RuntimeWarning,
            stacklevel=2,
        )

    def _restore_snapshot(self) -> None:
        """Assigns the older snapshot, and drops the newer one, which may have begun to diverge."""
        position = self.position
        del position.snapshots[1:], position.divergence.snapshot_steps[1:]
        assign_snapshot(self._variables, position.snapshots[0])

    def _fail(self, cause: str) -> None:
        step = self.position.divergence.snapshot_steps[0]
        self.position.reset_divergence()
        raise FloatingPointError(
            f"Training diverged: {cause}. The model has the weights of step {step}. Check the "
            "data for extreme values, or lower the learning rate."
        )

    def get_config(self) -> dict[str, Any]:
        return {
            "max_ratio": self.max_ratio,
            "max_spikes": self.max_spikes,
            "learning_rate_factor": self.learning_rate_factor,
            "max_recoveries": self.max_recoveries,
            "snapshot_interval": self.snapshot_interval,
        }


def describe_non_finite_loss(logs: Mapping[str, float]) -> str | None:
    """Returns a phrase that names the terms that are NaN or infinite, if any."""
    names = [name for name, value in logs.items() if not math.isfinite(value)]
    terms = [name for name in names if not name.endswith("loss")] or names
    return f"the loss term {', '.join(terms)} turned NaN or infinite" if terms else None


def describe_non_finite_weights(model: keras.Model) -> str | None:
    """Returns a phrase that names the first trainable weight with a NaN or an infinity, if any."""
    for weight in model.trainable_weights:
        if not np.isfinite(weight.numpy()).all():
            return f"the weights {weight.path} turned NaN or infinite"
    return None
