"""Compiles and runs a step: on a full batch, on micro-batches and replicas, or in a device loop."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor, keras_internals
from keras_cycle.layers.noise import RandomLayer
from keras_cycle.models.compiled import Compiled, add_seeds_argument, draw_seeds
from keras_cycle.models.table.batch_shard import FULL_BATCH, BatchShard, Values
from keras_cycle.models.training.batches import Batch

# By default a CPU uses micro-batches for models this large, whose activations outgrow memory.
_LARGE_MODEL_WEIGHTS = 5_000_000
_CPU_SLICE_SIZE = 20

_COUPLED_CASES_MESSAGE = (
    "Slices, and replicas on TensorFlow or torch, need networks that treat each case on its own. "
    "Received: {}"
)


class StepInputs(NamedTuple):
    """The arguments of one step: its batch, the seeds from `draw_seeds`, and float scalars."""

    batch: Batch
    seeds: np.ndarray
    scalars: tuple[float, ...] = ()


class StepDefinition(NamedTuple):
    """A step, in a form that has the same result however its batch is divided.

    Attributes:
        key: Identifies the step, which is compiled once.
        shard_fn: Maps `(shard, batch, *scalars)` to a dict of tensors for one shard of the batch.
        finalize_fn: Maps `(sums, batch, *scalars)` to the step's outputs, where `sums` holds those
            tensors summed over the shards. By default, it returns `sums`.
    """

    key: Hashable
    shard_fn: Callable[..., Values]
    finalize_fn: Callable[..., Values] = lambda sums, *_: sums

    def run_on_full_batch(self, batch: Values, *scalars: Tensor) -> Values:
        return self.finalize_fn(self.shard_fn(FULL_BATCH, batch, *scalars), batch, *scalars)


class MicroBatchExecutor:
    """Runs a model's steps, and caches their compiled functions.

    Args:
        model: A compiled `CycleModel`.
        replicas: The devices that share each batch.
        extra_variables: Variables outside the model that the steps assign.
        max_block_length: The maximum number of steps in one call of `run_block`.
    """

    def __init__(
        self,
        model: keras.Model,
        replicas: backend.Replicas,
        extra_variables: Sequence[keras.Variable] = (),
        max_block_length: int = 1,
    ) -> None:
        self.model = model
        self.replicas = replicas
        self.max_block_length = max_block_length
        self._variables = [*model.variables, *model.optimizer.variables, *extra_variables]
        self._seed_states = keras_internals.get_seed_states(self._variables)
        self._functions: dict[Hashable, Compiled] = {}

    def draw_seeds(self, rng: np.random.Generator) -> np.ndarray:
        """Returns the seeds of one step."""
        return draw_seeds(rng, len(self._seed_states))

    def can_loop(self, batch_size: int) -> bool:
        """Returns whether steps on batches of this size can run in a loop on the device."""
        return (
            self.max_block_length > 1
            and self.replicas.supports_loops
            and not self.model.run_eagerly
            and not self.split_batch_indices(batch_size)
        )

    def split_batch_indices(self, batch_size: int) -> Sequence[np.ndarray]:
        """Returns the padded rows of each micro-batch on all replicas, or none for a full batch."""
        if (slice_size := self.model.slice_size) is None:
            slice_size = self._default_slice_size or batch_size
        elif slice_size < 1:
            raise ValueError(f"`slice_size` must be 1 or more. Received: {slice_size}")
        call_count = math.ceil(batch_size / (self.replicas.count * slice_size))
        shard_count = call_count * self.replicas.count
        if shard_count == 1:
            return []
        row_count = shard_count * math.ceil(batch_size / shard_count)
        return np.split(np.arange(row_count, dtype="int32"), call_count)

    def run_block(self, step: StepDefinition, block: Sequence[StepInputs]) -> None:
        """Runs consecutive steps for their effect on variables.

        Batches on the device must share their arrays and their size. They take one compiled call.
        """
        if block[0].batch.indices is None:
            for inputs in block:
                self.run(step, inputs)
            return

        def stack(rows: Sequence, dtype: str) -> np.ndarray:
            # A fixed length lets XLA compile once for blocks of every length.
            return np.resize(np.array(rows, dtype), (self.max_block_length, *np.shape(rows[0])))

        if (key := (step.key, "loop")) not in self._functions:
            seeded = add_seeds_argument(step.run_on_full_batch, self._seed_states)
            jit = bool(self.model.jit_compile)
            self._functions[key] = backend.compile_loop(seeded, self._variables, jit)
        batches, seeds, scalars = zip(*block, strict=True)
        self._functions[key](
            dict(batches[0].arrays),
            stack([batch.indices for batch in batches], "int32"),
            stack(seeds, "int32"),
            stack(scalars, "float32"),
            np.int32(len(block)),
        )

    def run(self, step: StepDefinition, inputs: StepInputs) -> Values:
        """Runs one step on all rows of its arrays, and returns its outputs."""
        batch = dict(inputs.batch.arrays)
        arguments = inputs.seeds, *map(np.float32, inputs.scalars)
        if not (micro_batches := self.split_batch_indices(inputs.batch.size)):
            return self._compile((step.key, "full"), step.run_on_full_batch)(batch, *arguments)

        def finalize(batch: Values, *scalars: Tensor) -> Values:
            return step.finalize_fn(select_by_prefix("sum", batch), batch, *scalars)

        run_shards = self._compile((step.key, "shard"), functools.partial(self._run_shard, step))
        sums: Values = {}
        for rows in micro_batches:
            outputs = run_shards(batch | {"rows": rows}, *arguments)
            sums = {name: sums[name] + outputs[name] for name in sums} or outputs
        batch |= add_prefix("sum", sums)
        return self._compile((step.key, "finalize"), finalize)(batch, *arguments)

    def check_cases_are_independent(self) -> None:
        """Raises for networks that a divided batch would train wrongly. They must have just run."""
        for layer in self._layers:
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
                cause = f"the batch normalisation {layer.name}"
                raise ValueError(_COUPLED_CASES_MESSAGE.format(cause))
            if keras_internals.has_activity_losses(layer):
                cause = f"{layer.name}, with a loss on its activity"
                raise ValueError(_COUPLED_CASES_MESSAGE.format(cause))

    def _compile(self, key: Hashable, function: Callable[..., Values]) -> Compiled:
        if key not in self._functions:
            seeded = add_seeds_argument(function, self._seed_states)
            jit = None if self.model.run_eagerly else bool(self.model.jit_compile)
            self._functions[key] = backend.compile_function(
                self.replicas.replicate_function(seeded), self._variables, jit
            )
        return self._functions[key]

    def _run_shard(self, step: StepDefinition, batch: Values, *scalars: Tensor) -> Values:
        rows = ops.reshape(batch["rows"], (self.replicas.count, -1))[self.replicas.get_index()]
        # Noise inside networks, such as dropout's, would otherwise repeat in every shard.
        for state in self._network_seed_states:
            state.assign(state + ops.cast(rows[0], state.dtype))
        backend.offset_global_seed(rows[0])
        shard = BatchShard(rows, ops.shape(batch["targets"])[0])
        return self.replicas.all_reduce_sum(step.shard_fn(shard, batch, *scalars))

    @functools.cached_property
    def _default_slice_size(self) -> int | None:
        table = self.model.table
        is_large = table.casewise and table.count_params() > _LARGE_MODEL_WEIGHTS
        return _CPU_SLICE_SIZE if is_large and backend.is_cpu_only() else None

    @functools.cached_property
    def _network_seed_states(self) -> list[keras.Variable]:
        """The seed states, without those of layers that draw noise for the full batch."""
        table = self.model.table
        layers = [layer for layer in table.value_layers if isinstance(layer, RandomLayer)]
        excluded = {id(variable) for layer in layers for variable in layer.variables}
        return [
            s for s in keras_internals.get_seed_states(table.variables) if id(s) not in excluded
        ]

    @functools.cached_property
    def _layers(self) -> list[keras.Layer]:
        return keras_internals.list_layers(self.model.table)


def add_prefix(prefix: str, values: Values) -> dict[str, Tensor]:
    """Returns `values` with keys `prefix/key`, so that several groups fit in one flat batch."""
    return {f"{prefix}/{name}": value for name, value in values.items()}


def select_by_prefix(prefix: str, batch: Values) -> dict[str, Tensor]:
    """Returns the entries that `add_prefix` added to `batch`, under their original keys."""
    start = f"{prefix}/"
    return {name.removeprefix(start): v for name, v in batch.items() if name.startswith(start)}
