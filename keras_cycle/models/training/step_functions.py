"""What each step computes from a batch: losses, gradients, and values to cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor
from keras_cycle.models.table.batch_shard import FULL_BATCH, FullBatch, Values
from keras_cycle.models.training.batches import Batch
from keras_cycle.models.training.loss_trackers import LossBuffer, list_loss_names
from keras_cycle.models.training.micro_batches import (
    MicroBatchExecutor,
    StepDefinition,
    StepInputs,
    add_prefix,
    select_by_prefix,
)


class StepFunctions:
    """The computations of a model's table. Training and test steps write to `loss_buffer`.

    Args:
        model: A compiled `CycleModel`, with built optimizers.
        replicas: The devices that share each batch.
        max_steps: The maximum number of steps between two fetches of `loss_buffer`.
    """

    def __init__(self, model: keras.Model, replicas: backend.Replicas, max_steps: int) -> None:
        self.model = model
        self.table = model.table
        self.replicas = replicas
        self.loss_buffer = LossBuffer(max_steps, len(list_loss_names(self.table)))
        self.norm_buffer = LossBuffer(len(self.table.updates), 1)  # A row for each update.
        buffers = [self.loss_buffer.variable, self.norm_buffer.variable]
        self.executor = MicroBatchExecutor(model, replicas, buffers, max_steps)

    def run_train_steps(self, update: str, block: Sequence[StepInputs]) -> None:
        """Takes gradient steps. Their scalars are `(row, epoch, learning_rate_multiplier)`."""
        step = _define_step(update, self._compute_gradients, self._apply_gradients)
        if self._list_coupled_terms(update) and self.executor.split_batch_indices(
            block[0].batch.size
        ):
            # A loss such as the batch KL needs all rows before any shard has its gradient.
            gather = _define_step(update, self._compute_coupled_inputs)
            for inputs in block:
                self.executor.run(step, self._extend_batch("full", gather, inputs))
        else:
            self.executor.run_block(step, block)

    def run_test_steps(self, block: Sequence[StepInputs]) -> None:
        """Computes every term, without instance noise. The steps' scalars are `(row,)`."""
        step = _define_step(None, self._compute_test_inputs, self._write_test_losses)
        self.executor.run_block(step, block)

    def cache_constants(self, update: str, inputs: StepInputs) -> Batch:
        """Returns the batch with every value that `update` cannot change. Scalars: `(epoch,)`."""
        step = _define_step(update, self._scatter_constants)
        arrays = self._extend_batch("constant", step, inputs).batch.arrays
        return Batch({name: ops.convert_to_tensor(array) for name, array in arrays.items()})

    def compute_validation_loss(self, update: str, cached: Sequence[StepInputs]) -> float:
        """Returns the sum of an update's loss over batches from `cache_constants`, in one fetch."""
        step = _define_step(update, self._compute_validation_inputs, self._compute_losses)
        losses = ops.stack([self.executor.run(step, inputs)["losses"] for inputs in cached])
        return sum(ops.convert_to_numpy(losses)[:, -1].tolist())

    def _extend_batch(self, prefix: str, step: StepDefinition, inputs: StepInputs) -> StepInputs:
        outputs = add_prefix(prefix, self.executor.run(step, inputs))
        return inputs._replace(batch=Batch({**inputs.batch.arrays, **outputs}))

    def _list_terms(self, update: str | None) -> Sequence[str]:
        return list(self.table.terms) if update is None else self.table.updates[update].terms

    def _list_coupled_terms(self, update: str) -> list[str]:
        terms = self._list_terms(update)
        return [name for name in terms if not self.table.terms[name].is_mean_over_cases]

    # The methods below are compiled. First, those of a training step.

    def _compute_gradients(
        self, update: str, shard: FullBatch, batch: Values, row: Tensor, epoch: Tensor, _: Tensor
    ) -> Values:
        constants = self._compute_constants(update, shard, batch, epoch)
        full_values, weights = select_by_prefix("full", batch), batch.get("sample_weight")

        def compute_loss() -> tuple[Tensor, Tensor]:
            values = self._compute_training_inputs(update, shard, constants)
            losses = {
                name: shard.compute_loss(self.table.terms[name], values, full_values, weights)
                for name in self._list_terms(update)
            }
            total = self.table.compute_update_loss(update, losses, shard.fraction)
            return self.model.optimizer[update].scale_loss(total), _stack(*losses.values(), total)

        variables = self.model.optimizer.get_trained_variables(update)
        losses, gradients = backend.value_and_gradients(compute_loss, variables)
        return {"losses": losses, **{str(index): g for index, g in enumerate(gradients)}}

    def _apply_gradients(
        self, update: str, sums: Values, batch: Values, row: Tensor, _: Tensor, multiplier: Tensor
    ) -> Values:
        variables = enumerate(self.model.optimizer.get_trained_variables(update))
        gradients = [ops.reshape(sums[str(index)], tuple(v.shape)) for index, v in variables]
        norm = _compute_global_norm(gradients) / self.model.optimizer[update].scale_loss(1.0)
        self.norm_buffer.write(float(list(self.table.updates).index(update)), _stack(norm))
        self.model.optimizer.apply_update(update, gradients, multiplier)
        self.model.optimizer.limit_initial_loss_scale(update, sums["losses"][-1])
        self.loss_buffer.write(row, sums["losses"])
        return {}

    def _compute_coupled_inputs(
        self, update: str, shard: FullBatch, batch: Values, row: Tensor, epoch: Tensor, _: Tensor
    ) -> Values:
        # All inputs are computed, so that random layers run in the order of `_compute_gradients`.
        constants = self._compute_constants(update, shard, batch, epoch)
        values = self._compute_training_inputs(update, shard, constants)
        names = self.table.list_term_inputs(self._list_coupled_terms(update))
        return _scatter(shard, {name: values[name] for name in names})

    # Test and validation steps.

    def _compute_test_inputs(
        self, update: None, shard: FullBatch, batch: Values, row: Tensor
    ) -> Values:
        inputs = self._preprocess_batch(shard, batch, 0.0)
        return _scatter(shard, self._compute_term_inputs(update, shard, inputs))

    def _write_test_losses(
        self, update: None, values: Values, batch: Values, row: Tensor
    ) -> Values:
        self.loss_buffer.write(row, self._compute_losses(update, values, batch)["losses"])
        return {}

    def _scatter_constants(
        self, update: str, shard: FullBatch, batch: Values, epoch: Tensor
    ) -> Values:
        return _scatter(shard, self._compute_constants(update, shard, batch, epoch))

    def _compute_validation_inputs(self, update: str, shard: FullBatch, batch: Values) -> Values:
        constants = self._gather(shard, select_by_prefix("constant", batch))
        return _scatter(shard, self._compute_term_inputs(update, shard, constants, training=True))

    def _compute_losses(self, update: str | None, values: Values, batch: Values) -> Values:
        weights, terms = batch.get("sample_weight"), self._list_terms(update)
        losses = {name: self.table.terms[name].evaluate(values, weights) for name in terms}
        updates = self.table.updates if update is None else [update]
        totals = [self.table.compute_update_loss(name, losses) for name in updates]
        return {"losses": _stack(*losses.values(), *totals)}

    # The table's values, for one shard.

    def _gather(self, shard: FullBatch, values: Values) -> Values:
        return {name: self.replicas.shard_batch(shard.gather_rows(v)) for name, v in values.items()}

    def _preprocess_batch(self, shard: FullBatch, batch: Values, epoch: Tensor) -> Values:
        measurements, targets = batch["measurements"], batch["targets"]
        inputs = self.model.preprocess_inputs(measurements, targets, for_losses=True)
        return self._gather(shard, inputs | {"epoch": ops.zeros(ops.shape(targets)[:1]) + epoch})

    def _compute_constants(
        self, update: str, shard: FullBatch, batch: Values, epoch: Tensor
    ) -> Values:
        """Returns the values that no network of `update` affects, which need no gradient."""
        entry = self.table.updates[update]
        names = self.table.find_constant_nodes(
            self.table.list_term_inputs(entry.terms),
            lambda value: isinstance(value.function, str) and value.function in entry.networks,
        )
        inputs = self._preprocess_batch(shard, batch, epoch)
        return self.table.compute(names, inputs, training=True, shard=shard)

    def _compute_training_inputs(self, update: str, shard: FullBatch, constants: Values) -> Values:
        trained = self.table.updates[update].networks
        return self._compute_term_inputs(update, shard, constants, training=True, trained=trained)

    def _compute_term_inputs(
        self, update: str | None, shard: FullBatch, known: Values, **options: Any
    ) -> Values:
        names = self.table.list_term_inputs(self._list_terms(update))
        values = self.table.compute(names, known, shard=shard, **options)
        if shard is not FULL_BATCH:
            self.executor.check_cases_are_independent()
        return values


def _define_step(update: str | None, *functions: Callable[..., Values]) -> StepDefinition:
    """Returns the step with these `shard_fn` and `finalize_fn`, bound to `update`."""
    bound = [functools.partial(function, update) for function in functions]
    return StepDefinition((functions[0].__name__, update), *bound)


def _scatter(shard: FullBatch, values: Values) -> Values:
    """Returns tensors whose sums over the shards are the full batch's values."""
    return {name: shard.scatter_rows(value) for name, value in values.items()}


def _compute_global_norm(tensors: Sequence[Tensor]) -> Tensor:
    values = ops.concatenate([ops.reshape(tensor, (-1,)) for tensor in tensors])
    return ops.sqrt(ops.sum(ops.square(values)))


def _stack(*losses: Tensor) -> Tensor:
    return ops.stack([ops.cast(loss, "float32") for loss in losses])
