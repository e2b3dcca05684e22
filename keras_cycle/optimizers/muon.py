"""Muon for convolutional networks."""

import math
from typing import Any

import keras
from keras import ops

from keras_cycle.backend import Tensor, serializable

# The quintic Newton-Schulz iteration of Jordan et al.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
# Adam updates thinner matrices, and those on which the iteration would cost more than a step.
_ORTHOGONALIZED_RANKS = range(8, 129)
# With `scale_by_fan_in`, the learning rate falls in proportion above these numbers of inputs.
_ADAM_FAN_IN, _MUON_FAN_IN = 24, 512


@serializable
class Muon(keras.optimizers.Adam):
    """Adam, but a matrix moves along its momentum with the singular values set to about 1.

    Unlike `keras.optimizers.Muon`, it takes convolution kernels too, as matrices with a column
    for each filter. A step has the size of Adam's, so one learning rate serves both.

    Args:
        learning_rate: As for Adam.
        scale_by_fan_in: Whether to lower the learning rate of a matrix with many inputs. If its
            inputs are correlated, the steps of all its rows add up in each output, so a rate that
            suits 50 inputs diverges at 500.

    References: Jordan et al., "Muon: an optimizer for hidden layers in neural networks", 2024;
    Liu et al., "Muon is scalable for LLM training", 2025.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        name: str = "muon",
        scale_by_fan_in: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, name=name, **kwargs)
        self.scale_by_fan_in = scale_by_fan_in

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Any) -> None:
        shape = tuple(variable.shape)
        matrix_shape = (math.prod(shape[:-1]), *shape[-1:])
        is_orthogonalized = min(matrix_shape) in _ORTHOGONALIZED_RANKS
        max_fan_in = _MUON_FAN_IN if is_orthogonalized else _ADAM_FAN_IN
        if self.scale_by_fan_in and matrix_shape[0] > max_fan_in:
            learning_rate = learning_rate * (max_fan_in / matrix_shape[0])
        if not is_orthogonalized:
            super().update_step(gradient, variable, learning_rate)
            return
        momentum = self._momentums[self._get_variable_index(variable)]
        self.assign(momentum, self.beta_1 * momentum + gradient)
        direction = _orthogonalize(ops.reshape(self.beta_1 * momentum + gradient, matrix_shape))
        step_size = ops.cast(learning_rate, variable.dtype) * 0.2 * math.sqrt(max(matrix_shape))
        self.assign_sub(variable, step_size * ops.reshape(direction, shape))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"scale_by_fan_in": self.scale_by_fan_in}


def _orthogonalize(matrix: Tensor) -> Tensor:
    if matrix.shape[0] < matrix.shape[1]:
        return ops.transpose(_orthogonalize(ops.transpose(matrix)))
    a, b, c = _COEFFICIENTS
    matrix = matrix / (ops.sqrt(ops.sum(ops.square(matrix))) + 1e-12)
    for _ in range(_ITERATIONS):
        gram = ops.matmul(ops.transpose(matrix), matrix)
        matrix = a * matrix + ops.matmul(matrix, b * gram + c * ops.matmul(gram, gram))
    return matrix
