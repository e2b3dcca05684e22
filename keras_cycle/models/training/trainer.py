"""Assigns each batch to the update that is due, and decides when an update's phase ends."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_cycle import backend
from keras_cycle.models.training.batches import Batch, to_batch_sequence
from keras_cycle.models.training.loss_trackers import Losses, list_loss_names
from keras_cycle.models.training.micro_batches import StepInputs
from keras_cycle.models.training.state import RunningMeans, TrainingState
from keras_cycle.models.training.step_functions import StepFunctions

# On a CPU, convolutions inside a compiled loop are several times slower.
_ACCELERATOR_STEPS_PER_EXECUTION = 100

_NO_VALIDATION_MESSAGE = (
    "The {0} update's patience needs validation data. Give `fit` a `validation_split` or "
    "`validation_data`, or train a fixed number of steps with `{0}_steps`."
)


@dataclasses.dataclass
class FitContext:
    """A running call of `fit`. Callbacks find it in `model.fit_context`.

    Attributes:
        training_data: `ArrayBatches`, or the user's dataset.
        validation_data: The same, or `None`.
        batch_size: The number of cases in a batch of arrays.
        callbacks: All callbacks of this process, in the order in which they run.
        epoch_count: The argument `epochs`.
        epoch: The index of the current epoch, counted from `initial_epoch`.
        step_losses: The update and the losses of each step since callbacks last ran.
        last_batch: The batch of the latest step.
        optimizer_statistics: `learning_rate/<update>` and `gradient_norm/<update>` of each
            update's latest step, at the end of the latest epoch.
    """

    training_data: Any
    validation_data: Any
    batch_size: int
    callbacks: Sequence[keras.callbacks.Callback]
    epoch_count: int
    epoch: int = 0
    step_losses: Sequence[tuple[str, Losses]] = ()
    last_batch: Batch | None = None
    optimizer_statistics: Losses = dataclasses.field(default_factory=dict)


class Trainer:
    """Runs the steps of a compiled `CycleModel`.

    Args:
        model: The model. This builds its optimizers.
        replicas: The devices that share each batch.

    Attributes:
        updates: The names of the updates that have trainable variables, in order.
        steps_per_execution: The maximum number of batches in a call of `train_step` or `test_step`.
        context: The running fit, if there is one.
    """

    def __init__(self, model: keras.Model, replicas: backend.Replicas) -> None:
        self.model = model
        self.table = model.table
        self.position: TrainingState = model.position
        self.replicas = replicas
        self.steps_per_execution: int = model.steps_per_execution
        if replicas.process_count > 1:
            self.steps_per_execution = 1  # Their callbacks differ, and could end executions apart.
        elif model.has_automatic_steps_per_execution and backend.prefers_step_blocks():
            self.steps_per_execution = _ACCELERATOR_STEPS_PER_EXECUTION
        variables = {name: self.table.list_trained_variables(name) for name in self.table.updates}
        self.updates = [name for name in variables if variables[name]]
        with replicas.scope():
            model.optimizer.build_members({name: variables[name] for name in self.updates})
            self.functions = StepFunctions(model, replicas, self.steps_per_execution)
        self.context: FitContext | None = None
        self._latest_multipliers: dict[str, float] = {}
        self._validation_batches: Any = ()
        self._validation_cache: tuple[int, list[StepInputs]] = (-1, [])

    def train_step(self, batches: Sequence[Batch]) -> list[tuple[str, Losses]]:
        """Takes one gradient step for each batch, and adds their losses to `position.losses`.

        Returns:
            The update and the losses of each step. They reach the host in one transfer.
        """
        position, updates = self.position, list[str]()
        while remaining := batches[len(updates) :]:
            update = self.updates[position.turn % len(self.updates)]
            block = self._select_block(update, remaining)
            self.functions.run_train_steps(update, self._plan_block(update, block, len(updates)))
            for _ in block:
                updates.append(update)
                self._advance(position)
                if self._should_end_phase(update):
                    position.losses.update({f"{update}_steps": position.phase_steps})
                    position.end_phase()
        names = [list_loss_names(self.table, update) for update in updates]
        step_losses = self.functions.loss_buffer.fetch(names)
        for batch, losses in zip(batches, step_losses, strict=True):
            position.losses.update(losses, batch.size)
        return list(zip(updates, step_losses, strict=True))

    def test_step(self, batches: Sequence[Batch], first_index: int, means: RunningMeans) -> None:
        """Adds every loss of each batch to `means`, with noise that depends only on its index."""
        steps = []
        for row, batch in enumerate(batches):
            rng = np.random.default_rng(first_index + row + 1)
            steps.append(StepInputs(batch, self.functions.executor.draw_seeds(rng), (row,)))
        for _, block in itertools.groupby(steps, lambda step: _get_block_key(step.batch)):
            self.functions.run_test_steps(list(block))
        names = [list_loss_names(self.table)] * len(batches)
        for batch, losses in zip(batches, self.functions.loss_buffer.fetch(names), strict=True):
            means.update(losses, batch.size)

    def fetch_optimizer_statistics(self) -> Losses:
        """Returns the learning rate and the unclipped gradient norm of each update's last step."""
        rows = self.functions.norm_buffer.fetch([[update] for update in self.table.updates])
        norms, statistics = {name: norm for row in rows for name, norm in row.items()}, {}
        for update, multiplier in self._latest_multipliers.items():
            learning_rate = keras.ops.convert_to_numpy(self.model.optimizer[update].learning_rate)
            statistics[f"learning_rate/{update}"] = multiplier * float(learning_rate)
            statistics[f"gradient_norm/{update}"] = norms[update]
        return statistics

    @contextlib.contextmanager
    def enter_fit(self, context: FitContext) -> Iterator[None]:
        """Checks that training is possible, synchronizes the replicas, and sets `self.context`."""
        if not self.updates:
            raise ValueError("There is nothing to train: every network is frozen.")
        for update in self.updates:
            self.replicas.check_optimizer(self.model.optimizer.get_inner_optimizer(update))
        early_stopped = [name for name in self.updates if self.table.updates[name].patience]
        if early_stopped and context.validation_data is None:
            raise ValueError(_NO_VALIDATION_MESSAGE.format(early_stopped[0]))
        self.replicas.broadcast_variables([*self.model.weights, *self.model.optimizer.variables])
        if self.replicas.process_count > 1:
            store: dict[str, np.ndarray] = {}
            self.position.save(store)
            self.position.load(self.replicas.broadcast_object(store))
        self._validation_batches = (
            to_batch_sequence(context.validation_data) if early_stopped else ()
        )
        self.context = context
        try:
            yield
        finally:
            self.context, self._validation_batches, self._validation_cache = None, (), (-1, [])

    def _select_block(self, update: str, batches: Sequence[Batch]) -> list[Batch]:
        """Returns the first `batches` that `update` takes before the host must decide anything."""
        entry = self.table.updates[update]
        if entry.patience is not None:
            batches = batches[:1]
        elif len(self.updates) > 1:
            batches = batches[: max(entry.steps - self.position.phase_steps, 1)]
        return list(next(itertools.groupby(batches, _get_block_key))[1])

    def _plan_block(self, update: str, block: Sequence[Batch], first_row: int) -> list[StepInputs]:
        """Returns each step's seeds and scalars, which are the same for any block length."""
        # A user's `LearningRateSchedule` replaces the built-in one.
        decays = self.table.updates[update].decay and not self.model.optimizer.has_schedule(update)
        state, steps = copy.copy(self.position), []
        for row, batch in enumerate(block, first_row):
            seeds = self.functions.executor.draw_seeds(state.create_rng("train", state.step))
            multiplier = state.compute_learning_rate_multiplier() if decays else 1.0
            scalars = row, state.fractional_epoch, state.learning_rate_scale * multiplier
            steps.append(StepInputs(batch, seeds, scalars))
            self._latest_multipliers[update] = scalars[-1]
            self._advance(state)
        return steps

    def _advance(self, state: TrainingState) -> None:
        state.step += 1
        state.phase_steps += 1
        if context := self.context:
            state.batch += 1
            epoch = context.epoch + min(state.fractional_epoch - state.epoch, 1)
            state.progress = min(max(epoch / context.epoch_count, state.time_progress), 1.0)

    def _should_end_phase(self, update: str) -> bool:
        entry, position = self.table.updates[update], self.position
        if position.phase_steps >= entry.steps:
            return True
        if entry.patience is None:
            return False
        if self._validation_cache[0] != position.turn:
            self._validation_cache = position.turn, self._cache_validation_batches(update)
        loss = self.functions.compute_validation_loss(update, self._validation_cache[1])
        position.phase_plateau.update([self.replicas.broadcast_object(loss)])
        return position.phase_plateau.wait_count >= entry.patience

    def _cache_validation_batches(self, update: str) -> list[StepInputs]:
        """Returns this phase's validation steps, with every value that it cannot change."""
        if not len(self._validation_batches):
            raise ValueError(_NO_VALIDATION_MESSAGE.format(update))
        position, draw_seeds = self.position, self.functions.executor.draw_seeds
        rng = position.create_rng("validate", position.turn)
        order = rng.permutation(len(self._validation_batches))
        loss_seeds, steps = draw_seeds(position.create_rng("held out")), []
        for index in order[: self.table.updates[update].validation_batches]:
            batch = Batch.unpack(self._validation_batches[index])
            inputs = StepInputs(batch, draw_seeds(rng), (position.phase_start_epoch,))
            steps.append(StepInputs(self.functions.cache_constants(update, inputs), loss_seeds))
        return steps


def _get_block_key(batch: Batch) -> tuple[int, int]:
    """Returns a key that is equal for the batches that one compiled loop can take."""
    return id(batch.arrays), batch.size
