"""Stacks several draws for each case, as the scoring rules expect them."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_cycle.backend import Tensor, serializable


@serializable
class StackDraws(keras.Layer):
    """Stacks a list of `(cases, ...)` tensors as `(cases, draws, ...)`."""

    def call(self, inputs: Tensor | Sequence[Tensor]) -> Tensor:
        return ops.stack(keras.tree.flatten(inputs), axis=1)
