"""The state of training. It is saved with the model, so that training resumes exactly."""

import dataclasses
import json
import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import field
from typing import Any

import keras
import numpy as np

from keras_cycle import migrations
from keras_cycle.backend import Tensor

_WARMUP_STEPS = 50
# The final fraction of a fit, over which the learning rate falls to zero.
_DECAY_FRACTION = 0.7


@dataclasses.dataclass
class EarlyStoppingState:
    """Counts the updates since any of several losses last improved."""

    best_losses: list[float] = field(default_factory=list)
    wait_count: int = 0

    def update(self, losses: Sequence[float]) -> None:
        best_losses = self.best_losses or [math.inf] * len(losses)
        self.wait_count = 0 if np.less(losses, best_losses).any() else self.wait_count + 1
        self.best_losses = np.fmin(losses, best_losses).tolist()


@dataclasses.dataclass
class RunningMeans:
    """Weighted means by name. After `reset`, each keeps its result until it is updated again."""

    sums: dict[str, list[float]] = field(default_factory=dict)
    results: dict[str, float] = field(default_factory=dict)

    def update(self, values: Mapping[str, float], weight: float = 1) -> None:
        for name, value in values.items():
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += weight * value
            sums[1] += weight
            self.results[name] = sums[0] / sums[1]

    def reset(self) -> None:
        self.sums.clear()


@dataclasses.dataclass
class DivergenceState:
    """What `DivergenceRecovery` has observed in an unfinished fit.

    Attributes:
        initial_losses: For each update, the largest term's magnitude in each of its first steps.
        loss_ratios: For each update, its latest largest term over the initial one.
        spike_counts: For each update, its consecutive steps with a loss above the threshold.
        recovery_count: The number of rollbacks.
        recovery_step: The step at which the latest rollback happened.
        start_step: The step at which the fit began.
        snapshot_steps: The step of each of `TrainingState.snapshots`.
    """

    initial_losses: dict[str, list[float]] = field(default_factory=dict)
    loss_ratios: dict[str, float] = field(default_factory=dict)
    spike_counts: dict[str, int] = field(default_factory=dict)
    recovery_count: int = 0
    recovery_step: int | None = None
    start_step: int = 0
    snapshot_steps: list[int] = field(default_factory=list)


@dataclasses.dataclass
class TrainingState:
    """`model.position`: counts over all of a model's training, in any number of calls of `fit`.

    A phase, or turn, is a run of consecutive steps of one update.

    Attributes:
        seed: With the counts below, determines every shuffle and every random number in training.
        epoch: The number of finished epochs.
        batch: The number of finished batches in this epoch.
        batches_per_epoch: The length of this epoch, or 0 if it is unknown.
        step: The number of finished batches in all epochs.
        turn: The number of finished phases of all updates.
        phase_steps: The number of steps taken in this phase.
        phase_start_epoch: The fractional epoch at which this phase began.
        phase_plateau: This phase's validation loss, for an update with `patience`.
        losses: This epoch's training losses.
        progress: The completed fraction of an unfinished fit, for the learning rate's decay.
        time_progress: The lower bound that `TimeLimit` sets on `progress`.
        last_step: The step at which that fit stops early, once a callback has decided so.
        cooldown_steps: The steps before `last_step` over which the learning rate falls to zero.
        learning_rate_scale: Multiplies every learning rate until that fit ends.
        stop_reason: Why the latest fit stopped before its last epoch, if it did.
        needs_calibration: Whether the weights were trained since `Calibration` last ran.
        plateau: The state of `EarlyStoppingOnPlateau`.
        overfitting: The state of `EarlyStoppingWithCooldown`.
        best_loss_ratio: Its validation loss over its training loss, in the best epoch.
        best_weights: Its copy of the trainable weights after that epoch.
        divergence: The state of `DivergenceRecovery`.
        snapshots: Its copies of the weights and the optimizers' variables, oldest first.
    """

    seed: int
    epoch: int = 0
    batch: int = 0
    batches_per_epoch: int = 0
    step: int = 0
    turn: int = 0
    phase_steps: int = 0
    phase_start_epoch: float = 0.0
    phase_plateau: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    losses: RunningMeans = field(default_factory=RunningMeans, compare=False, repr=False)
    progress: float = 0.0
    time_progress: float = 0.0
    last_step: int | None = None
    cooldown_steps: int = 0
    learning_rate_scale: float = 1.0
    stop_reason: str | None = None
    needs_calibration: bool = False
    plateau: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    overfitting: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    best_loss_ratio: float = 1.0
    best_weights: list[Tensor] = field(default_factory=list, compare=False, repr=False)
    divergence: DivergenceState = field(default_factory=DivergenceState)
    snapshots: list[list[Tensor]] = field(default_factory=list, compare=False, repr=False)

    @property
    def fractional_epoch(self) -> float:
        return self.epoch + (self.batch / self.batches_per_epoch if self.batches_per_epoch else 0)

    @property
    def is_past_last_step(self) -> bool:
        return self.last_step is not None and self.step >= self.last_step

    def create_rng(self, purpose: str, *counts: int) -> np.random.Generator:
        """Returns a generator that depends only on `seed` and the arguments."""
        return np.random.default_rng([self.seed, int.from_bytes(purpose.encode()), *counts])

    def compute_learning_rate_multiplier(self) -> float:
        """Returns the warm-up, decay and cooldown factor of an update with `decay`, in [0, 1]."""
        warmup, decay = (self.step + 1) / _WARMUP_STEPS, (1 - self.progress) / _DECAY_FRACTION
        multiplier = min(warmup, decay, 1.0)
        if self.last_step is None:
            return multiplier
        return multiplier * (self.last_step - self.step) / max(self.cooldown_steps, 1)

    def end_phase(self) -> None:
        self.turn += 1
        self.phase_steps = 0
        self.phase_start_epoch = self.fractional_epoch
        self.phase_plateau = EarlyStoppingState()

    def end_fit(self) -> None:
        """Resets the learning rate's schedule for the next fit."""
        if self.last_step is not None:
            self.plateau = EarlyStoppingState()
        self.overfitting, self.best_loss_ratio, self.best_weights = EarlyStoppingState(), 1.0, []
        self.progress = self.time_progress = 0.0
        self.last_step, self.cooldown_steps = None, 0

    def reset_divergence(self) -> None:
        self.divergence, self.snapshots, self.learning_rate_scale = DivergenceState(), [], 1.0

    def save(self, store: MutableMapping[str, np.ndarray]) -> None:
        """Writes the fields as JSON, and each snapshot as one vector."""
        fields = dataclasses.asdict(dataclasses.replace(self, snapshots=[], best_weights=[]))
        store["position"] = np.frombuffer(json.dumps(fields).encode(), np.uint8)
        for index, snapshot in enumerate(self.snapshots):
            store[f"snapshot_{index}"] = _flatten_snapshot(snapshot)
        if self.best_weights:
            store["best_weights"] = _flatten_snapshot(self.best_weights)

    def load(self, store: Mapping[str, Any], has_guarded_term: bool = False) -> None:
        """Reads what `save` wrote, in place, since a running fit refers to this object."""
        fields = json.loads(np.asarray(store["position"]).tobytes())
        fields = migrations.upgrade_training_state(fields, has_guarded_term)
        state = TrainingState(**fields)
        for name, value in fields.items():
            if isinstance(value, dict):
                setattr(state, name, type(getattr(self, name))(**value))
        snapshot_count = len(state.divergence.snapshot_steps)
        state.snapshots = [[np.asarray(store[f"snapshot_{i}"])] for i in range(snapshot_count)]
        stored_names = store.keys()  # Keras's store has no `in`.
        if "best_weights" in stored_names:
            state.best_weights = [np.asarray(store["best_weights"])]
        vars(self).update(vars(state))


def _flatten_snapshot(snapshot: Sequence[Tensor]) -> np.ndarray:
    """Returns the values of all tensors as one vector of dtype `floatx`, on the host."""
    arrays = [keras.ops.convert_to_numpy(tensor).ravel() for tensor in snapshot]
    return np.concatenate(arrays, dtype=keras.config.floatx(), casting="unsafe")


def assign_snapshot(variables: Sequence[keras.Variable], snapshot: Sequence[Tensor]) -> None:
    """Assigns a copy of `variables`, which holds a tensor for each or one vector for all."""
    offsets = np.cumsum([math.prod(variable.shape) for variable in variables])
    values = np.split(_flatten_snapshot(snapshot), offsets[:-1])
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value.reshape(variable.shape).astype(variable.dtype))
