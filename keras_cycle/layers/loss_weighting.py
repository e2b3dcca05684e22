"""Layers whose output is a loss term's input, under a weight that changes in training."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.noise import broadcast_per_case

# With normal errors, this multiplier makes the true spread optimal.
_NEUTRAL_MULTIPLIER = math.sqrt(math.pi / 2)


@serializable
class SpreadReward(keras.Layer):
    """Maps two draws to `multiplier * sqrt(2 / (pi P (P + 1))) * std`, with `P = 2`.

    rcGAN subtracts its mean from the L1 error of the draws' mean. `std` is each value's sample
    standard deviation.

    Attributes:
        multiplier: A weight that starts at 1.25, and that `callbacks.SpreadController` adjusts.

    Reference: Bendel et al., "A regularized conditional GAN for posterior sampling in image
    recovery problems", 2023.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        initializer = keras.initializers.Constant(_NEUTRAL_MULTIPLIER)
        self.multiplier = self.add_weight((), initializer, trainable=False, name="multiplier")
        self.built = True

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        first, second = inputs
        return self.multiplier * ops.abs(first - second) / math.sqrt(6 * math.pi)

    def compute_output_shape(self, input_shape: Sequence[tuple]) -> tuple:
        return input_shape[0]


@serializable
class ExponentialDecay(keras.Layer):
    """On `[x, epoch]`, multiplies `x` by a factor that falls geometrically from 1, and then stays.

    Args:
        final_factor: The last value of the factor.
        epochs: The epoch at which it is reached.
    """

    def __init__(self, final_factor: float, epochs: float, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.final_factor, self.epochs = final_factor, epochs

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        values, epoch = inputs
        factor = ops.exp(math.log(self.final_factor) * ops.minimum(epoch / self.epochs, 1.0))
        return broadcast_per_case(factor, values) * values

    def compute_output_shape(self, input_shape: Sequence[tuple]) -> tuple:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"final_factor": self.final_factor, "epochs": self.epochs}
