"""The torch adapter."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_cycle.backend import defaults, keras_internals
from keras_cycle.backend.cuda_graphs import GraphedStep
from keras_cycle.backend.defaults import Tensor
from keras_cycle.backend.defaults import apply_gradients as apply_gradients
from keras_cycle.backend.defaults import apply_pointwise_conv as apply_pointwise_conv
from keras_cycle.backend.defaults import get_loss_divisor as get_loss_divisor
from keras_cycle.backend.defaults import trace_once as trace_once
from keras_cycle.backend.keras_internals import HostStepModel as HostStepModel
from keras_cycle.backend.replication import Replicas, select_devices


def compile_function(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool | None
) -> Callable[..., Any]:
    """Runs eagerly whatever `jit` says: `torch.compile` cannot differentiate twice."""

    def call(batch: dict[str, Tensor], seeds: np.ndarray, *others: Tensor) -> Any:
        arguments = keras.tree.map_structure(keras.ops.convert_to_tensor, (batch, seeds, *others))
        # An unseeded Dropout draws from torch's global generator, not from its own.
        with torch.no_grad(), _fork_global_generators():
            torch.manual_seed(int(seeds[0, 0]))
            return function(*arguments)

    return call


def compile_loop(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool
) -> Callable[..., None]:
    if _get_device().type == "cuda":
        return _compile_graph_loop(function, keras_internals.get_seed_states(variables))
    run_step = compile_function(function, variables, jit)

    def run_loop(
        arrays: Mapping[str, Tensor], indices: Any, seeds: Any, scalars: Any, count: int
    ) -> None:
        for step, rows in enumerate(keras.ops.convert_to_tensor(indices[:count])):
            batch = {name: array[rows] for name, array in arrays.items()}
            run_step(batch, seeds[step], *scalars[step])

    return run_loop


def _compile_graph_loop(
    function: Callable[..., Any], seed_states: Sequence[keras.Variable]
) -> Callable[..., None]:
    """Returns a loop that replays one CUDA graph for each shape of batch."""
    graphed_steps: dict[tuple, GraphedStep] = {}

    def run_loop(
        arrays: Mapping[str, Tensor], indices: Any, seeds: Any, scalars: Any, count: int
    ) -> None:
        device_indices, device_seeds, device_scalars = (
            torch.from_numpy(array[:count]).to(_get_device(), non_blocking=True)
            for array in (indices, seeds, scalars)
        )
        key = indices.shape[1], *((name, array.shape[1:]) for name, array in arrays.items())
        if key not in graphed_steps:
            batch = {name: array[device_indices[0]] for name, array in arrays.items()}
            inputs = batch, device_seeds[0].clone(), device_scalars[0].clone()
            graphed_steps[key] = GraphedStep(function, seed_states, inputs)
        run_step = graphed_steps[key]
        batch_buffers, seeds_buffer, scalars_buffer = run_step.inputs
        with torch.no_grad(), _fork_global_generators():
            for step in range(count):
                for name, array in arrays.items():
                    torch.index_select(array, 0, device_indices[step], out=batch_buffers[name])
                seeds_buffer.copy_(device_seeds[step])
                scalars_buffer.copy_(device_scalars[step])
                run_step(seeds[step])

    return run_loop


def _fork_global_generators() -> contextlib.AbstractContextManager:
    # By default, `fork_rng` initializes every GPU of the machine.
    device = _get_device()
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def copy_values(variables: Sequence[keras.Variable]) -> list[Tensor]:
    with torch.no_grad():
        return [keras_internals.get_raw_value(variable).clone() for variable in variables]


def value_and_gradients(
    function: Callable[[], tuple[Tensor, Any]], variables: Sequence[keras.Variable]
) -> tuple[Any, list[Tensor]]:
    with torch.enable_grad():
        loss, extras = function()
    sources = [variable.value for variable in variables]
    return extras, list(torch.autograd.grad(loss, sources, materialize_grads=True))


def input_gradient(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    # `keras.ops.grad` detaches here, and a penalty built on it would train nothing.
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        if not inputs.requires_grad:
            inputs = inputs.detach().requires_grad_()
        total = function(inputs).sum()
        return torch.autograd.grad(
            total, inputs, create_graph=differentiable, materialize_grads=True
        )[0]


def matmul_full_precision(a: Tensor, b: Tensor) -> Tensor:
    # TF32 can only be disabled for the whole process, and never applies to float64.
    return defaults.matmul_in_dtype(a, b, "float64" if _get_device().type == "cuda" else "float32")


def _get_device() -> torch.device:
    """Returns the device on which Keras creates tensors, which `KERAS_TORCH_DEVICE` overrides."""
    return torch.device(keras_internals.get_torch_device())


def get_device_name() -> str:
    device = _get_device()
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return f"cuda:{index} ({torch.cuda.get_device_name(index)})"
    return str(device)


def is_cpu_only() -> bool:
    return _get_device().type == "cpu"


class _Processes(Replicas):
    supports_loops = False

    def broadcast_variables(self, variables: Sequence[keras.Variable]) -> None:
        for variable in variables:
            torch.distributed.broadcast(variable.value.data, src=0)

    def broadcast_object[Value](self, value: Value) -> Value:
        values = [value]
        torch.distributed.broadcast_object_list(values, src=0)
        return values[0]

    def all_reduce_sum(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        # One message, since each has a fixed cost.
        flat = torch.cat([tensor.detach().float().ravel() for tensor in tensors.values()])
        torch.distributed.all_reduce(flat)
        sums = flat.split([tensor.numel() for tensor in tensors.values()])
        return {
            name: total.view(tensor.shape).to(tensor.dtype)
            for (name, tensor), total in zip(tensors.items(), sums, strict=True)
        }


def get_replicas(model: keras.Model | None = None) -> Replicas:
    if (distribution := keras.distribution.distribution()) is not None:
        raise NotImplementedError(
            "On torch, a CycleModel supports torch.distributed without keras.distribution. "
            f"Received: {type(distribution).__name__}"
        )
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return Replicas()
    count = torch.distributed.get_world_size()
    return _Processes(count, rank=torch.distributed.get_rank(), process_count=count)


def offset_global_seed(offset: Tensor) -> None:
    torch.manual_seed(torch.initial_seed() + int(offset))


@contextlib.contextmanager
def use_devices(count: int) -> Iterator[None]:
    if os.environ.get("WORLD_SIZE") != str(count):
        raise ValueError(
            "On torch, each device needs a process. Start the command with "
            f"`torchrun --standalone --nproc_per_node {count} -m keras_cycle`."
        )
    with contextlib.ExitStack() as stack:
        uses_cuda = _get_device().type == "cuda"
        if uses_cuda:
            gpus = select_devices(range(torch.cuda.device_count()), count)
            torch.cuda.set_device(gpus[int(os.environ["LOCAL_RANK"])])
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("nccl" if uses_cuda else "gloo")
            stack.callback(torch.distributed.destroy_process_group)
        yield
