"""The TensorFlow adapter."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_cycle.backend import defaults, keras_internals
from keras_cycle.backend.defaults import Tensor
from keras_cycle.backend.defaults import offset_global_seed as offset_global_seed
from keras_cycle.backend.replication import Replicas, select_devices


class _UnshardedBatches:
    """Replaces the strategy in `predict`, where all replicas would draw the same latents."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)  # Callbacks ask it where to write.

    def experimental_distribute_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset

    def run(self, function: Callable[..., Any], args: tuple) -> Any:
        return function(*args)


class HostStepModel(keras_internals.HostStepModel):
    @property
    def distribute_strategy(self) -> Any:
        strategy = super().distribute_strategy
        return _UnshardedBatches(strategy) if get_replicas(self) != Replicas() else strategy


def compile_function(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool | None
) -> Callable[..., Any]:
    if jit is None:
        return function
    traced = tf.function(function, jit_compile=jit, autograph=False)
    graphs: dict[tuple, Callable[..., Any]] = {}

    def call(batches: dict[str, Tensor], *others: Tensor) -> Any:
        batches, others = tf.nest.map_structure(tf.convert_to_tensor, (batches, others))
        # One graph serves every batch size: tracing costs far more than a step.
        shapes = {name: (None, *batch.shape[1:])[: batch.ndim] for name, batch in batches.items()}
        key = tuple((name, shapes[name], batch.dtype) for name, batch in batches.items())
        if key not in graphs:
            specs = {name: tf.TensorSpec(shape, dtype) for name, shape, dtype in key}
            graphs[key] = traced.get_concrete_function(specs, *others)
        return graphs[key](batches, *others)

    return call


def compile_loop(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool
) -> Callable[..., None]:
    @tf.function(jit_compile=jit, autograph=False, reduce_retracing=True)
    def run_loop(
        arrays: Mapping[str, Tensor], indices: Tensor, seeds: Tensor, scalars: Tensor, count: Tensor
    ) -> None:
        def run_step(step: Tensor) -> list[Tensor]:
            batch = {name: tf.gather(array, indices[step]) for name, array in arrays.items()}
            function(batch, seeds[step], *tf.unstack(scalars[step]))
            return [step + 1]

        tf.while_loop(lambda step: step < count, run_step, [0], parallel_iterations=1)

    return lambda *arguments: run_loop(*tf.nest.map_structure(tf.convert_to_tensor, arguments))


def copy_values(variables: Sequence[keras.Variable]) -> list[Tensor]:
    # A variable copies its buffer when it is written while a tensor refers to it.
    return [tf.convert_to_tensor(variable.value) for variable in variables]


def trace_once(function: Callable[..., Any], jit: bool = False) -> Callable[..., Any]:
    if not tf.inside_function():
        return function
    return tf.function(function, autograph=False, jit_compile=jit or None)


def value_and_gradients(
    function: Callable[[], tuple[Tensor, Any]], variables: Sequence[keras.Variable]
) -> tuple[Any, list[Tensor]]:
    sources = [variable.value for variable in variables]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        loss, extras = function()
    return extras, tape.gradient(loss, sources, unconnected_gradients="zero")


def input_gradient(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        outputs = function(inputs)
    return tape.gradient(outputs, inputs, unconnected_gradients="zero")


def apply_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[Tensor], variables: Sequence[keras.Variable]
) -> None:
    if tf.distribute.has_strategy():
        # These are sums already, and Keras will sum again. Zero times infinity is NaN, so every
        # replica still sees an overflow.
        is_first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
        gradients = [gradient * tf.cast(is_first, gradient.dtype) for gradient in gradients]
    optimizer.apply(gradients, variables)


def apply_pointwise_conv(images: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    return tf.nn.bias_add(tf.nn.conv2d(images, matrix[None, None], 1, "VALID"), bias)


def get_loss_divisor() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def matmul_full_precision(a: Tensor, b: Tensor) -> Tensor:
    # TF32 can only be disabled for the whole process, and never applies to float64.
    return defaults.matmul_in_dtype(a, b, "float32" if is_cpu_only() else "float64")


def get_device_name() -> str:
    if is_cpu_only():
        return "cpu"
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    return f"gpu:0 ({details.get('device_name', 'unknown')})"


def is_cpu_only() -> bool:
    return not tf.config.get_visible_devices("GPU")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Mirrored(Replicas):
    strategy: tf.distribute.Strategy
    supports_loops = False  # An optimizer cannot synchronize replicas inside `tf.while_loop`.

    def scope(self) -> contextlib.AbstractContextManager:
        return self.strategy.scope()

    def broadcast_variables(self, variables: Sequence[keras.Variable]) -> None:
        for variable in variables:
            if not self.strategy.extended.variable_created_in_scope(variable.value):
                raise ValueError(
                    "Make the model, its networks and its optimizers inside `strategy.scope()`. "
                    f"Received: {variable.path}, which was made outside it"
                )

    def check_optimizer(self, optimizer: keras.Optimizer) -> None:
        if optimizer.gradient_accumulation_steps and self.count > 1:
            raise NotImplementedError(
                "Keras cannot accumulate gradients under MirroredStrategy. Multiply `batch_size` "
                "by that number, and set `slice_size` to limit memory. Received: "
                f"gradient_accumulation_steps={optimizer.gradient_accumulation_steps}"
            )

    def replicate_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            outputs = self.strategy.run(function, arguments)
            return self.strategy.experimental_local_results(outputs)[0]

        return run

    def get_index(self) -> Tensor:
        return tf.distribute.get_replica_context().replica_id_in_sync_group

    def all_reduce_sum(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return tf.distribute.get_replica_context().all_reduce("sum", dict(tensors))


def get_replicas(model: keras.Model | None = None) -> Replicas:
    if tf.distribute.has_strategy():
        strategy = tf.distribute.get_strategy()
    elif model is None or (strategy := keras_internals.get_creation_strategy(model)) is None:
        return Replicas()
    if not isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy):
        raise NotImplementedError(
            "On TensorFlow, a CycleModel supports MirroredStrategy. "
            f"Received: {type(strategy).__name__}"
        )
    return _Mirrored(strategy.num_replicas_in_sync, strategy=strategy)


def use_devices(count: int) -> contextlib.AbstractContextManager:
    return _create_strategy(count).scope()


@functools.cache  # Two strategies on the same devices would mix up each other's messages.
def _create_strategy(count: int) -> tf.distribute.MirroredStrategy:
    with contextlib.suppress(RuntimeError):  # Once TensorFlow has started, its devices are fixed.
        parts = [tf.config.LogicalDeviceConfiguration()] * count
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    devices = tf.config.list_logical_devices("CPU" if is_cpu_only() else "GPU")
    return tf.distribute.MirroredStrategy(select_devices(devices, count))
