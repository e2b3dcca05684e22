"""The three kinds of entry in a `Table`: values, terms and updates."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor
from keras_cycle.layers.noise import broadcast_per_case
from keras_cycle.losses import BatchKLDivergence
from keras_cycle.losses.cases import CaseLoss

_PER_CASE = (
    keras.losses.BinaryCrossentropy,
    keras.losses.Huber,
    keras.losses.MeanAbsoluteError,
    keras.losses.MeanSquaredError,
)
_PLAIN_MEANS = ("sum_over_batch_size", "mean")


class Apply:
    """A value: a network or a layer applied to other values.

    >>> generated = Apply("generator", "measurement", "latent")

    Args:
        function: The name of one of the table's networks, or a layer that no update trains.
        *inputs: Names of values. One is passed as it is, and several as a list.
        **options: Keyword arguments for the call.
    """

    def __init__(self, function: str | keras.Layer, *inputs: str, **options: Any) -> None:
        self.function = function
        self.inputs = inputs
        self.options = options


class Gradient(Apply):
    """A value: the gradient of a network's output with respect to its last input."""


@dataclasses.dataclass(frozen=True)
class Term:
    """A loss term.

    Args:
        loss: Any `keras.losses.Loss`.
        prediction: The name of the value passed as `y_pred`.
        truth: The name of the value passed as `y_true`, or a number to fill it with.
        weight: Multiplies the term. Zero removes it, and any value that only it needs.
    """

    loss: keras.losses.Loss
    prediction: str
    truth: str | float = 0.0
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.loss, keras.losses.Loss):
            raise TypeError(f"A term needs a keras.losses.Loss instance. Received: {self.loss!r}")

    @property
    def inputs(self) -> list[str]:
        return [name for name in (self.prediction, self.truth) if isinstance(name, str)]

    @property
    def is_mean_over_cases(self) -> bool:
        """Whether the loss is known to be a mean of per-case losses. Others may couple cases."""
        is_known = isinstance(self.loss, CaseLoss) or type(self.loss) in _PER_CASE
        return is_known and self.loss.reduction in _PLAIN_MEANS

    def evaluate(self, values: Mapping[str, Tensor], sample_weight: Tensor | None = None) -> Tensor:
        """Returns the unweighted term, a float32 scalar, for `values` with cases first."""
        prediction = ops.cast(values[self.prediction], "float32")
        if isinstance(self.truth, str):
            truth = ops.cast(values[self.truth], "float32")
        else:
            truth = ops.zeros_like(prediction) + self.truth
        if isinstance(self.loss, BatchKLDivergence):
            # It has the full batch already, so it must not reduce over replicas.
            return self.loss.call(truth, prediction, sample_weight)
        if sample_weight is None and backend.get_loss_divisor() == 1:
            return self.loss(truth, prediction)
        unreduced = self.loss.call(truth, prediction)
        if sample_weight is not None:
            # A stock loss returns a number for each pixel, and needs weights of that rank.
            sample_weight = broadcast_per_case(sample_weight, unreduced)
        is_divided = len(unreduced.shape) and self.loss.reduction != "sum"
        divisor = backend.get_loss_divisor() if is_divided else 1
        return divisor * self.loss(truth, prediction, sample_weight)


@dataclasses.dataclass(frozen=True)
class Update:
    """A gradient step of some networks on the weighted sum of some terms.

    Updates run in phases, or turns, in the table's order. Each step takes a fresh batch.

    Args:
        networks: Names of the networks that it trains.
        terms: Names of the terms that it minimises.
        steps: The number of steps in one phase. With `patience`, the maximum number.
        patience: Ends the phase once the validation loss has not improved for this many
            consecutive steps.
        validation_batches: How many batches that loss is taken on. They, and all values that the
            update cannot change, are fixed for the phase.
        decay: Whether the learning rate warms up and then falls to zero over each `fit`.
    """

    networks: Sequence[str]
    terms: Sequence[str]
    steps: int = 1
    patience: int | None = None
    validation_batches: int = 5
    decay: bool = False

    def __post_init__(self) -> None:
        counts = {"steps": self.steps, "validation_batches": self.validation_batches}
        for name, count in (counts | {"patience": self.patience}).items():
            if count is not None and count < 1:
                raise ValueError(f"An update's `{name}` must be 1 or more. Received: {count}")
