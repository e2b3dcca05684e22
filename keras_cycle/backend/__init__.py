"""The few things that Keras does not offer alike on every backend.

This is the only package that imports TensorFlow, JAX or torch. Each adapter provides:

- `compile_function(function, variables, jit)`: a faster `function(batch, seeds, *scalars)`, with
  the same side effects on `variables`. `batch` is a dict of arrays; the other arguments have fixed
  shapes. `jit` requests XLA, and `None` eager execution.
- `compile_loop(function, variables, jit)`: returns `run(arrays, indices, seeds, scalars, count)`.
  For each `step` below `count`, that calls `function` on the rows `indices[step]` of the device's
  `arrays`, with `seeds[step]` and `scalars[step]`. It returns nothing to the host.
- `trace_once(function)`: the same function, quicker to compile where a step calls it repeatedly.
- `value_and_gradients(function, variables)`: for a `function()` that returns `(loss, extras)`,
  returns `(extras, gradients)`.
- `apply_gradients(optimizer, gradients, variables)`.
- `input_gradient(function, inputs)`: the gradient of `sum(function(inputs))`, itself
  differentiable.
- `copy_values(variables)`: their values, on the device, unaffected by later assignments.
- `apply_pointwise_conv(images, matrix, bias)`: a 1x1 convolution, in the form that trains fastest.
- `matmul_full_precision(a, b)`: a differentiable float32 matrix product that never uses TF32.
- `get_loss_divisor()`: what Keras divides a mean loss by in the current distribution scope.
- `offset_global_seed(offset)`: changes the random numbers that come from no `SeedGenerator`.
- `get_device_name()`: the device on which Keras computes, such as `"cuda:0 (NVIDIA H100)"`.
- `is_cpu_only()`.
- `get_replicas(model)`: the `Replicas` that the user has set up. It raises for unsupported ones.
- `use_devices(count)`: a context that sets them up, in a process that has computed nothing yet.
- `HostStepModel`: a `keras.Model` that Keras does not distribute.
"""

import importlib
import subprocess

import keras

from keras_cycle.backend import keras_internals as keras_internals
from keras_cycle.backend.defaults import Tensor as Tensor
from keras_cycle.backend.replication import Replicas as Replicas
from keras_cycle.backend.serialization import serializable as serializable

_NAME = keras.backend.backend()
_SUPPORTS_TRAINING = _NAME in ("tensorflow", "jax", "torch")
_adapter = importlib.import_module(f"{__name__}.{_NAME if _SUPPORTS_TRAINING else 'forward_only'}")

LAYER_NORM_IS_FUSED = _NAME == "torch"
HostStepModel = _adapter.HostStepModel
apply_gradients = _adapter.apply_gradients
compile_function = _adapter.compile_function
compile_loop = _adapter.compile_loop
copy_values = _adapter.copy_values
input_gradient = _adapter.input_gradient
get_loss_divisor = _adapter.get_loss_divisor
apply_pointwise_conv = _adapter.apply_pointwise_conv
offset_global_seed = _adapter.offset_global_seed
get_device_name = _adapter.get_device_name
matmul_full_precision = _adapter.matmul_full_precision
is_cpu_only = _adapter.is_cpu_only
get_replicas = _adapter.get_replicas
trace_once = _adapter.trace_once
use_devices = _adapter.use_devices
value_and_gradients = _adapter.value_and_gradients


def check_training_support() -> None:
    """Raises `NotImplementedError` on a backend without gradients."""
    if not _SUPPORTS_TRAINING:
        _adapter.raise_not_implemented()


def grouped_convolution_is_fast() -> bool:
    return _NAME not in ("tensorflow", "jax") or not is_cpu_only()


def prefers_step_blocks() -> bool:
    """Returns whether `fit` runs blocks of steps by default.

    On torch a block is a CUDA graph, which is opt-in because its capture has not run on a GPU.
    """
    return _NAME != "torch" and not is_cpu_only()


def describe_device() -> dict[str, str | None]:
    """Returns the `backend`, its `device`, and the name of an `unused_gpu`, or `None`.

    A GPU is unused if the backend computes on the CPU although the NVIDIA driver lists one.
    """
    unused_gpu = _find_nvidia_gpu() if is_cpu_only() else None
    return {"backend": _NAME, "device": get_device_name(), "unused_gpu": unused_gpu}


def _find_nvidia_gpu() -> str | None:
    # A CPU build of a framework cannot list GPUs, so the driver is queried.
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except OSError, subprocess.SubprocessError:
        return None
    return names.stdout.partition("\n")[0].strip() or None
