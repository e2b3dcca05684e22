"""Compiles a function of a model's variables, with its random numbers set from outside.

Keras does not save the state of seed generators. So each call sets them all, those inside a user's
networks too, from seeds that NumPy draws.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor
from keras_cycle.backend.keras_internals import get_seed_states

type Compiled = Callable[..., Any]


def compile_with_seeds(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool | None
) -> Compiled:
    """Returns `compiled(rng, batch, *scalars)` for `function(batch, *scalars)`.

    Args:
        function: Takes a dict of tensors, and float32 scalars.
        variables: All that `function` reads or assigns.
        jit: Whether to use XLA. `None` runs eagerly.
    """
    states = get_seed_states(variables)
    compiled = backend.compile_function(add_seeds_argument(function, states), variables, jit)

    def call(rng: np.random.Generator, batch: Mapping[str, Any], *scalars: float) -> Any:
        return compiled(dict(batch), draw_seeds(rng, len(states)), *map(np.float32, scalars))

    return call


def draw_seeds(rng: np.random.Generator, state_count: int) -> np.ndarray:
    """Returns int32 seeds of shape `(state_count + 1, 2)`, which is never empty."""
    return rng.integers(2**30, size=(state_count + 1, 2), dtype=np.int32)


def add_seeds_argument(
    function: Callable[..., Any], states: Sequence[keras.Variable]
) -> Callable[..., Any]:
    """Returns `seeded(batch, seeds, *scalars)`, which sets `states` for the call's duration."""

    def seeded(batch: Mapping[str, Tensor], seeds: Tensor, *scalars: Tensor) -> Any:
        previous_values = [ops.copy(state.value) for state in states]
        for index, state in enumerate(states):
            state.assign(ops.cast(seeds[index], state.dtype))
        outputs = function(batch, *scalars)
        # Otherwise `predict` would draw the same noise after each call with fixed seeds.
        for state, value in zip(states, previous_values, strict=True):
            state.assign(value)
        return outputs

    return seeded
