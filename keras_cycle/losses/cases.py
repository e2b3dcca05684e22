"""Base classes and reductions for losses with one value a case, which `sample_weight` weighs."""

from typing import Any

import keras
from keras import ops

from keras_cycle.backend import Tensor


class CaseLoss(keras.losses.Loss):
    """A loss whose `call` returns shape `(cases,)`.

    It takes nested lists as arrays, where the stock class would take them as structures.
    """

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        return super().__call__(
            ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred), sample_weight
        )


class UnsupervisedLoss(CaseLoss):
    """Ignores `y_true`, which may be anything, even `None`."""

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        return super().__call__(0.0, y_pred, sample_weight)


def sum_per_case(values: Tensor) -> Tensor:
    """Returns the sums of `(cases, ...)` values, with shape `(cases,)`."""
    return ops.sum(values, axis=_get_value_axes(values)) if len(values.shape) > 1 else values


def average_per_case(values: Tensor) -> Tensor:
    """Returns the means of `(cases, ...)` values, with shape `(cases,)`."""
    return ops.mean(values, axis=_get_value_axes(values)) if len(values.shape) > 1 else values


def _get_value_axes(values: Tensor) -> tuple[int, ...]:
    return tuple(range(1, len(values.shape)))


def compute_safe_sqrt(squares: Tensor) -> Tensor:
    """Returns the square root, with a gradient of zero at zero where `sqrt` gives NaN."""
    is_zero = ops.equal(squares, 0)
    roots = ops.sqrt(ops.where(is_zero, ops.ones_like(squares), squares))
    return ops.where(is_zero, squares, roots)
