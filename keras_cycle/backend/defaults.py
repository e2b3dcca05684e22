"""Implementations that several adapters share. `backend/__init__.py` states their contracts."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

type Tensor = Any


def apply_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[Tensor], variables: Sequence[keras.Variable]
) -> None:
    optimizer.apply(gradients, variables)


def apply_pointwise_conv(images: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    return keras.ops.matmul(images, matrix) + bias


def matmul_in_dtype(a: Tensor, b: Tensor, dtype: str = "float32") -> Tensor:
    product = keras.ops.cast(a, dtype) @ keras.ops.cast(b, dtype)
    return keras.ops.cast(product, "float32")


def offset_global_seed(offset: Tensor) -> None:
    pass


def trace_once(function: Callable[..., Any], jit: bool = False) -> Callable[..., Any]:
    return function


def get_loss_divisor() -> int:
    return 1
