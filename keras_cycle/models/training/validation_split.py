"""Chooses the cases that `fit` holds out for validation."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_cycle.data.storage import select_evenly
from keras_cycle.regression import compute_moments

_MAX_HELD_OUT_CASES = 4000
_MIN_CASES_TO_SPLIT = 100
_COMPARED_CASES, _COMPARED_VALUES, _PROJECTION_COUNT = 512, 2**22, 6
# For independent cases, one of the 32 statistics exceeds this with a probability of 2e-5.
_SHIFT_Z_SCORE = 5.0


def split_cases(cases: np.ndarray, validation_split: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training and the validation indices among `cases`.

    It holds out the last `validation_split` of the cases, as Keras does. If that is 0, it holds out
    a random tenth up to a limit, or none of fewer than 100 cases.
    """
    if not validation_split:
        count = min(len(cases) // 10, _MAX_HELD_OUT_CASES) * (len(cases) >= _MIN_CASES_TO_SPLIT)
        return _split_randomly(cases, count)
    training_count = math.floor(len(cases) * (1 - validation_split))
    if not 0 < training_count < len(cases):
        raise ValueError(
            f"`validation_split` must leave some of the {len(cases)} cases on each side. "
            f"Received: {validation_split}"
        )
    return cases[:training_count], cases[training_count:]


def split_representatively(
    arrays: Sequence[Any], validation_split: float
) -> tuple[np.ndarray, np.ndarray]:
    """Like `split_cases`, but holds out random cases if the last ones differ in distribution.

    Args:
        arrays: The measurements and the targets, which may be sorted by class.
        validation_split: The fraction to hold out, or 0.
    """
    cases = np.arange(len(arrays[0]))
    training, validation = split_cases(cases, validation_split)
    if validation_split and any(_has_shift(array, training, validation) for array in arrays):
        warnings.warn(
            f"The last {len(validation)} cases differ in distribution from the others, as in "
            "sorted data, so `validation_split` holds out random cases instead. Pass "
            "`validation_data` to choose the cases yourself.",
            stacklevel=4,
        )
        return _split_randomly(cases, len(validation))
    return training, validation


def _split_randomly(cases: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    held_out = np.sort(np.random.default_rng(0).choice(len(cases), count, replace=False))
    return np.delete(cases, held_out), cases[held_out]


def _has_shift(array: Any, first: np.ndarray, second: np.ndarray) -> bool:
    """Runs Mann-Whitney tests on the location and the scale of a few summaries of each case."""
    count = min(_COMPARED_CASES, max(_COMPARED_VALUES // math.prod(array.shape[1:]), 32))
    first, second = (cases[select_evenly(len(cases), count)] for cases in (first, second))
    values = np.asarray(array[np.r_[first, second]], "float32")
    values = values.reshape(len(values), -1)
    values = np.where(np.isnan(values), compute_moments(values)[0].astype("float32"), values)
    directions = np.random.default_rng(0).standard_normal((values.shape[1], _PROJECTION_COUNT), "f")
    summaries = np.c_[values.mean(axis=1), values.std(axis=1), values @ directions]
    summaries = np.c_[summaries, np.abs(summaries - np.median(summaries, axis=0))]
    signs = np.sign(summaries[: len(first), None] - summaries[None, len(first) :])
    standard_error = math.sqrt((len(values) + 1) / (3 * len(first) * len(second)))
    return bool(np.abs(signs.mean(axis=(0, 1))).max() > _SHIFT_Z_SCORE * standard_error)
