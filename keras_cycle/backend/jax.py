"""The JAX adapter. It threads Keras's variables through JAX's pure functions."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import keras

from keras_cycle.backend.defaults import Tensor
from keras_cycle.backend.defaults import apply_pointwise_conv as apply_pointwise_conv
from keras_cycle.backend.defaults import get_loss_divisor as get_loss_divisor
from keras_cycle.backend.defaults import offset_global_seed as offset_global_seed
from keras_cycle.backend.defaults import trace_once as trace_once
from keras_cycle.backend.keras_internals import HostStepModel as HostStepModel
from keras_cycle.backend.keras_internals import get_raw_value, get_stateless_scope, set_raw_value
from keras_cycle.backend.replication import Replicas, select_devices


class _Scope(keras.StatelessScope):
    """Sees the enclosing scope's values, which a stock scope does not, and records assignments."""

    def __init__(self, overrides: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__(collect_losses=True)
        if enclosing := get_stateless_scope():
            self.state_mapping.update(enclosing.state_mapping)
        self.state_mapping.update((id(variable), value) for variable, value in overrides)
        self.assigned: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.assigned[id(update[0])] = update[0]

    def get_assignments(self) -> dict[int, Tensor]:
        """Returns the new value of each assigned variable, by the variable's id."""
        return {key: self.state_mapping[key] for key in self.assigned}


def compile_function(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool | None
) -> Callable[..., Any]:
    def pure(values: list[Tensor], *arguments: Any) -> tuple[Any, dict[int, Tensor]]:
        with _Scope(zip(variables, values, strict=True)) as scope:
            outputs = function(*arguments)
        assigned = scope.get_assignments()
        return outputs, {i: assigned[id(v)] for i, v in enumerate(variables) if id(v) in assigned}

    compiled = jax.jit(pure) if jit else pure

    def call(*arguments: Any) -> Any:
        outputs, new_values = compiled(copy_values(variables), *arguments)
        for index, value in new_values.items():
            set_raw_value(variables[index], value)
        return outputs

    return call


def compile_loop(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool
) -> Callable[..., None]:
    def run_loop(
        arrays: Mapping[str, Tensor], indices: Tensor, seeds: Tensor, scalars: Tensor, count: Tensor
    ) -> None:
        assigned_ids: set[int] = set()

        def run_step(step: Tensor, values: list[Tensor]) -> list[Tensor]:
            batch = {name: array[indices[step]] for name, array in arrays.items()}
            with _Scope(zip(variables, values, strict=True)) as scope:
                function(batch, seeds[step], *scalars[step])
            assigned_ids.update(scope.assigned)
            return [scope.state_mapping[id(variable)] for variable in variables]

        # Unlike `scan`, this compiles once for every `count`.
        values = jax.lax.fori_loop(0, count, run_step, [variable.value for variable in variables])
        for variable, value in zip(variables, values, strict=True):
            if id(variable) in assigned_ids:
                variable.assign(value)

    return compile_function(run_loop, variables, jit=True)


def copy_values(variables: Sequence[keras.Variable]) -> list[Tensor]:
    # Arrays are immutable, and no compiled function donates them.
    return [get_raw_value(variable) for variable in variables]


def _differentiate(
    function: Callable[[Any], tuple[Tensor, Any]],
    point: Any,
    variables: Sequence[keras.Variable] = (),
) -> tuple[Any, Any]:
    """Differentiates at `point`, which stands in for `variables` if there are any."""
    assigned: dict[int, keras.Variable] = {}

    def pure(point: Any) -> tuple[Tensor, Any]:
        with _Scope(zip(variables, point, strict=True) if variables else ()) as scope:
            value, extras = function(point)
        assigned.update(scope.assigned)
        return value, (extras, scope.get_assignments())

    gradient, (extras, assignments) = jax.grad(pure, has_aux=True)(point)
    for key, value in assignments.items():
        assigned[key].assign(value)
    return extras, gradient


def value_and_gradients(
    function: Callable[[], tuple[Tensor, Any]], variables: Sequence[keras.Variable]
) -> tuple[Any, list[Tensor]]:
    return _differentiate(
        lambda _: function(), [variable.value for variable in variables], variables
    )


def input_gradient(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return _differentiate(lambda point: (function(point).sum(), None), inputs)[1]


def apply_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[Tensor], variables: Sequence[keras.Variable]
) -> None:
    # `apply` would assign inside `cond`, which here takes effect even on the branch not taken.
    weights, slots = optimizer.stateless_apply(
        [slot.value for slot in optimizer.variables],
        gradients,
        [variable.value for variable in variables],
    )
    for variable, value in zip([*variables, *optimizer.variables], [*weights, *slots], strict=True):
        variable.assign(value)


def matmul_full_precision(a: Tensor, b: Tensor) -> Tensor:
    a, b = keras.ops.cast(a, "float32"), keras.ops.cast(b, "float32")
    return jax.numpy.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def get_device_name() -> str:
    device = jax.local_devices()[0]
    return "cpu" if device.platform == "cpu" else f"{device} ({device.device_kind})"


def is_cpu_only() -> bool:
    return jax.default_backend() == "cpu"


class _UnshardedBatches(keras.distribution.DataParallel):
    """Leaves the sharding of a batch to the step, since Keras's fails on an uneven one."""

    def get_data_layout(self, data_shape: tuple) -> keras.distribution.TensorLayout:
        return keras.distribution.TensorLayout([None] * len(data_shape), self.device_mesh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Mesh(Replicas):
    """XLA partitions one step on the full batch, so its statistics and noise are global."""

    mesh: keras.distribution.DeviceMesh

    def scope(self) -> contextlib.AbstractContextManager:
        return _UnshardedBatches(self.mesh).scope()

    def upload(self, array: Any) -> Tensor:
        return jax.device_put(array, self._create_sharding())

    def shard_batch(self, batch: Tensor) -> Tensor:
        if not isinstance(batch, jax.core.Tracer):
            return batch  # Only compiled code can shard unevenly.
        sharding = self._create_sharding(self.mesh.axis_names[0])
        return jax.lax.with_sharding_constraint(batch, sharding)

    def _create_sharding(self, *axis_names: str) -> jax.sharding.NamedSharding:
        partition = jax.sharding.PartitionSpec(*axis_names)
        return jax.sharding.NamedSharding(self.mesh.backend_mesh, partition)


def get_replicas(model: keras.Model | None = None) -> Replicas:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return Replicas()
    if not isinstance(distribution, keras.distribution.DataParallel) or jax.process_count() > 1:
        raise NotImplementedError(
            "On JAX, a CycleModel supports DataParallel in one process. "
            f"Received: {type(distribution).__name__} in {jax.process_count()}"
        )
    return _Mesh(mesh=distribution.device_mesh)


def use_devices(count: int) -> contextlib.AbstractContextManager:
    with contextlib.suppress(RuntimeError):  # Once JAX has started, its devices are fixed.
        jax.config.update("jax_num_cpu_devices", count)
    return keras.distribution.DataParallel(devices=select_devices(jax.devices(), count)).scope()
