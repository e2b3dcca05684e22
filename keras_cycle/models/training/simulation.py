"""Training pairs from a simulator: `simulator(case_count, seed) -> (measurements, targets)`."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from keras_cycle.models.inputs import check_arrays
from keras_cycle.models.training.state import TrainingState

type Simulator = Callable[[int, int], Any]

# The three uses have disjoint seeds, and small seeds are left for the user's test cases.
_TRAINING_SEED_RANGE = (2**16, 2**30)
_VALIDATION_SEED, BUILD_SEED = 2**30, 2**30 + 2
_DEFAULT_STEPS_PER_EPOCH = 100
_MIN_CASES = 16
_MAX_VALIDATION_CASES, _MAX_VALIDATION_VALUES = 4000, 2**20


class SimulatedBatches:
    """Batches whose seeds depend only on the model's seed, the epoch and their index in it.

    Args:
        simulator: Called once for each batch.
        batch_size: Its `case_count`.
        position: The model's state.
        steps: The number of batches in an epoch.
    """

    def __init__(
        self, simulator: Simulator, batch_size: int, position: TrainingState, steps: int | None
    ) -> None:
        self.simulator, self.batch_size, self.position = simulator, batch_size, position
        self.steps = steps or _DEFAULT_STEPS_PER_EPOCH

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        if index >= self.steps:
            raise IndexError(index)
        rng = self.position.create_rng("simulate", self.position.epoch, index)
        seed = int(rng.integers(*_TRAINING_SEED_RANGE))
        return _call_simulator(self.simulator, self.batch_size, seed)


def is_simulator(source: Any) -> bool:
    return callable(source) and not isinstance(source, Iterable)


def simulate_pairs(
    simulator: Simulator, first_seed: int, max_cases: int, max_values: int
) -> tuple[np.ndarray, ...]:
    """Returns up to `max_cases` pairs with about `max_values` target values, from two calls."""
    try:
        inspect.signature(simulator, annotation_format=Format.FORWARDREF).bind(0, 0)
    except TypeError as error:
        raise TypeError(
            f"A simulator is called as `simulator(case_count, seed)`. Received: {error}"
        ) from None
    first = _call_simulator(simulator, _MIN_CASES, first_seed)
    case_count = min(max_cases, max_values // math.prod(first[1].shape[1:]))
    if case_count <= _MIN_CASES:
        return first
    second = _call_simulator(simulator, case_count - _MIN_CASES, first_seed + 1)
    return tuple(map(np.concatenate, zip(first, second, strict=True)))


def simulate_validation_pairs(simulator: Simulator) -> tuple[np.ndarray, ...]:
    """Returns the validation cases, which are the same for every model and every fit."""
    limits = _MAX_VALIDATION_CASES, _MAX_VALIDATION_VALUES
    return simulate_pairs(simulator, _VALIDATION_SEED, *limits)


def _call_simulator(simulator: Simulator, case_count: int, seed: int) -> tuple[np.ndarray, ...]:
    outputs = simulator(case_count, seed)
    try:
        if not isinstance(outputs, tuple | list) or len(outputs) != 2:
            raise ValueError(f"Expected (measurements, targets). Received: {type(outputs)}")
        return tuple(check_arrays(*outputs))
    except ValueError as error:
        raise ValueError(f"`simulator({case_count}, {seed})`: {error}") from None
