"""The loops of `fit` and `evaluate`: epochs, executions, validation and Keras's callback protocol.

They replace Keras's loops, whose executions have one length and one compiled function.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
from keras.callbacks import CallbackList

from keras_cycle.backend import keras_internals
from keras_cycle.models.training.batches import ArrayBatches, Batch, BatchReader, upload_batches
from keras_cycle.models.training.callback import expects_every_batch, get_max_steps
from keras_cycle.models.training.loss_trackers import Losses, list_loss_names
from keras_cycle.models.training.state import RunningMeans
from keras_cycle.models.training.trainer import FitContext, Trainer

# An automatic execution is kept this short, so that progress bars and Ctrl-C stay responsive.
_MAX_EXECUTION_SECONDS = 0.5
_MAX_UPLOAD_BYTES = 2**26


class FitLoop:
    """One call of `fit`.

    Args:
        trainer: The model's trainer.
        context: The data and the callbacks.
        verbose: As in Keras.
        steps_per_epoch: As in Keras, for a dataset.
        validation_steps: As in Keras.
        validation_freq: As in Keras.
    """

    def __init__(
        self,
        trainer: Trainer,
        context: FitContext,
        verbose: int | str,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_freq: int | Sequence[int] = 1,
    ) -> None:
        self.trainer, self.context = trainer, context
        self.model, self.position = trainer.model, trainer.position
        self.verbose, self.validation_freq = verbose, validation_freq
        self.training_data = BatchReader(context.training_data, steps_per_epoch)
        self.validation_data: BatchReader | None = None
        if context.validation_data is not None:
            self.validation_data = BatchReader(context.validation_data, validation_steps)
        self.callbacks = create_callback_list(
            self.model, context.callbacks, verbose, self.training_data, context.epoch_count
        )
        self._batch_count = 0
        self._step_seconds = math.inf

    def run(self, initial_epoch: int) -> None:
        """Trains from `initial_epoch` until the last epoch, or until a callback stops it."""
        model, position = self.model, self.position
        model.stop_training, logs = False, {}
        position.time_progress = 0.0
        if position.last_step is None:
            position.stop_reason = None
        self.callbacks.on_train_begin()
        initial_epoch = keras_internals.pop_restored_epoch(model) or initial_epoch
        self._batch_count = position.batch
        for epoch in range(initial_epoch, self.context.epoch_count):
            self.context.epoch = epoch
            logs = self._run_epoch()
            if model.stop_training or position.is_past_last_step:
                model.stop_training = True
                position.stop_reason = position.stop_reason or "A callback set `stop_training`."
                break
        model.optimizer.finalize_variable_values(model.trainable_weights)
        position.end_fit()
        self.callbacks.on_train_end(logs)
        if self.verbose and position.stop_reason:
            print(position.stop_reason)

    def _run_epoch(self) -> Losses:
        position, batch_count = self.position, self.training_data.batch_count
        if batch_count and batch_count != position.batches_per_epoch:
            position.batches_per_epoch, position.batch = batch_count, 0
        if position.batch == 0:
            position.losses.reset()
        self.callbacks.on_epoch_begin(self.context.epoch)
        self._train_remaining_batches()
        position.batches_per_epoch = batch_count or position.batch

        validation_losses = {}
        if self.validation_data and self._is_validation_due():
            validation_losses = run_evaluation(self.trainer, self.validation_data, self.callbacks)
        self._measure_missing_losses(validation_losses)
        logs = get_training_logs(self.trainer)
        logs |= self._measure_training_metrics()
        self.context.optimizer_statistics = self.trainer.fetch_optimizer_statistics()
        logs |= {f"val_{name}": value for name, value in validation_losses.items()}
        position.epoch, position.batch = position.epoch + 1, 0
        self.callbacks.on_epoch_end(self.context.epoch, logs)
        return logs

    def _train_remaining_batches(self) -> None:
        model, position = self.model, self.position
        executions = read_executions(
            self.trainer, self.training_data, position.batch, self._get_execution_length
        )
        while not position.is_past_last_step and (batches := next(executions, None)):
            if self.context.last_batch is None:
                self._check_processes_share_data(batches[0])
            self.callbacks.on_train_batch_begin(position.batch)
            start_time = time.monotonic()
            self.context.step_losses = self.trainer.train_step(batches)
            self._step_seconds = (time.monotonic() - start_time) / len(batches)
            self._batch_count += len(batches)
            self.context.last_batch = batches[-1]
            self.callbacks.on_train_batch_end(position.batch - 1, get_training_logs(self.trainer))
            if model.stop_training:
                break
        model.stop_training |= position.is_past_last_step

    def _get_execution_length(self) -> int:
        """Returns the number of steps that may run before the callbacks next do."""
        position, callbacks = self.position, self.context.callbacks
        if (length := self.trainer.steps_per_execution) == 1:
            return 1
        # Executions are aligned to the step count, so that a resumed fit has the same ones.
        limits: list[float] = [length - position.step % length]
        limits += [get_max_steps(callback, self._batch_count) for callback in callbacks]
        if position.last_step is not None:
            limits.append(position.last_step - position.step)
        if self.model.has_automatic_steps_per_execution:
            limits.append(_MAX_EXECUTION_SECONDS // max(self._step_seconds, 1e-6))
            limits += [1 for callback in callbacks if expects_every_batch(callback)]
        return max(int(min(limits)), 1)

    def _is_validation_due(self) -> bool:
        epoch_number = self.context.epoch + 1
        if isinstance(self.validation_freq, int):
            return epoch_number % self.validation_freq == 0
        return epoch_number in self.validation_freq

    def _measure_missing_losses(self, validation_losses: Losses) -> None:
        """Gives a value to the losses of updates that have had no batch yet, by evaluation."""
        results, table = self.position.losses.results, self.trainer.table
        names = [name for update in self.trainer.updates for name in list_loss_names(table, update)]
        if results.keys() >= set(names):
            return
        means = RunningMeans(results=validation_losses)
        if not validation_losses and self.context.last_batch:
            self.trainer.test_step([self.context.last_batch], 0, means := RunningMeans())
        for name in means.results.keys() & names:
            results.setdefault(name, means.results[name])

    def _measure_training_metrics(self) -> Losses:
        # A draw can cost many steps, so one batch stands for the epoch.
        metrics = self.model.draw_metrics
        metrics.reset_state()
        if batch := self.context.last_batch:
            metrics.update_state(self.model, batch, seed=0)
        return metrics.get_results()

    def _check_processes_share_data(self, batch: Batch) -> None:
        replicas = self.trainer.replicas
        if replicas.process_count == 1:
            return
        targets = batch.arrays["targets"]
        differs = not np.array_equal(targets, replicas.broadcast_object(targets))
        if replicas.all_reduce_sum({"": keras.ops.convert_to_tensor(float(differs))})[""] > 0:
            raise ValueError(
                "Give every process the same batches, without a DistributedSampler: each takes "
                "its own part. Received: different first batches"
            )


def create_callback_list(
    model: keras.Model,
    callbacks: Sequence[keras.callbacks.Callback],
    verbose: int | str,
    data: BatchReader,
    epoch_count: int | None = None,
) -> CallbackList:
    """Returns `callbacks` with Keras's progress bar and, given `epoch_count`, its history."""
    return CallbackList(
        list(callbacks),
        add_history=epoch_count is not None,
        add_progbar=verbose != 0,
        verbose=verbose,
        epochs=1 if epoch_count is None else epoch_count,
        steps=data.batch_count,
        model=model,
    )


def get_training_logs(trainer: Trainer) -> Losses:
    """Returns this epoch's mean losses. A loss with no step in it has its last measured value."""
    results, table = trainer.position.losses.results, trainer.table
    names = [name for update in trainer.updates for name in list_loss_names(table, update)]
    means = {name: results[name] for name in names if name in results}
    phase_lengths = {
        name: results.get(name, 0.0) for name in map("{}_steps".format, trainer.updates)
    }
    return trainer.model.loss_trackers.update_state(means | phase_lengths)


def run_evaluation(trainer: Trainer, data: BatchReader, callbacks: CallbackList) -> Losses:
    """Returns the mean of every loss over one epoch of `data`."""
    model, means, index, logs = trainer.model, RunningMeans(), 0, {}
    is_stepwise = model.has_automatic_steps_per_execution and any(
        expects_every_batch(callback, "test") for callback in callbacks.callbacks
    )
    length = 1 if is_stepwise else trainer.steps_per_execution
    model.stop_evaluating = False
    model.draw_metrics.reset_state()
    callbacks.on_test_begin()
    for batches in read_executions(trainer, data, 0, lambda: length):
        callbacks.on_test_batch_begin(index)
        trainer.test_step(batches, index, means)
        for seed, batch in enumerate(batches, index):
            model.draw_metrics.update_state(model, batch, seed)
        index += len(batches)
        logs = model.loss_trackers.update_state(means.results) | model.draw_metrics.get_results()
        callbacks.on_test_batch_end(index - 1, logs)
        if model.stop_evaluating:
            break
    callbacks.on_test_end(logs)
    return logs


def read_executions(
    trainer: Trainer, data: BatchReader, start: int, get_length: Callable[[], int]
) -> Iterator[Sequence[Batch]]:
    """Yields an epoch's batches from index `start`, in lists of at most `get_length()`.

    Where steps can run in a loop on the device, the batches are on the device.
    """
    can_loop, source = trainer.functions.executor.can_loop, data.source
    is_resident = isinstance(source, ArrayBatches) and can_loop(source.batch_size)
    iterator = data.read_epoch(start, trainer.replicas if is_resident else None)
    for first in iterator:
        if first.indices is not None:
            yield [first, *itertools.islice(iterator, get_length() - 1)]
            continue
        batch_bytes = sum(array.nbytes for array in first.arrays.values())
        capacity = min(max(_MAX_UPLOAD_BYTES // batch_bytes, 1), trainer.steps_per_execution)
        batches = [first, *itertools.islice(iterator, min(get_length(), capacity) - 1)]
        if all(can_loop(batch.size) for batch in batches):
            batches = upload_batches(batches, capacity * first.size, trainer.replicas)
        yield batches
