"""The adapter for backends without gradients, such as NumPy: layers and sampling work."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras

from keras_cycle.backend import defaults
from keras_cycle.backend.defaults import apply_pointwise_conv as apply_pointwise_conv
from keras_cycle.backend.defaults import get_loss_divisor as get_loss_divisor
from keras_cycle.backend.defaults import offset_global_seed as offset_global_seed
from keras_cycle.backend.defaults import trace_once as trace_once
from keras_cycle.backend.keras_internals import HostStepModel as HostStepModel
from keras_cycle.backend.replication import Replicas


def raise_not_implemented(*arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError(
        "Training needs gradients: set KERAS_BACKEND to tensorflow, jax or torch. "
        f"Received: {keras.backend.backend()}"
    )


value_and_gradients = input_gradient = apply_gradients = raise_not_implemented
compile_loop = copy_values = use_devices = raise_not_implemented


def compile_function(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool | None
) -> Callable[..., Any]:
    return function


matmul_full_precision = defaults.matmul_in_dtype


def get_device_name() -> str:
    return "cpu"


def is_cpu_only() -> bool:
    return True


def get_replicas(model: keras.Model | None = None) -> Replicas:
    return Replicas()
