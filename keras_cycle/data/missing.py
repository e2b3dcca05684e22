"""Missing values. Masks, no-data tags and fill values all become NaN where data enters."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from keras_cycle.data.sources import Source
from keras_cycle.data.storage import Cases, DiskArray, TemporaryArrayFile, iterate_chunks

# Positions that are missing in all cases must be this many times more frequent than by chance.
_MIN_RATIO_TO_CHANCE = 10


def mark_missing(source: Source, fill_value: float | None, scratch: Path | None = None) -> Source:
    """Returns `source` with NaN in place of `fill_value`.

    Args:
        source: The cases.
        fill_value: It is compared in float32, so 1e20 matches in files of either precision.
        scratch: The directory whose disk holds the copy.
    """
    if fill_value is None:
        return source
    file, dtype = TemporaryArrayFile(scratch), np.result_type(source.dtype, np.float32)

    def append(values: np.ndarray) -> DiskArray:
        with np.errstate(over="ignore"):
            is_missing = values.real.astype(np.float32) == np.float32(fill_value)
        return file.append(np.where(is_missing, np.nan, values.astype(dtype)))

    if isinstance(source.values, list):
        return dataclasses.replace(source, values=[append(case[:]) for case in source.values])
    for chunk in iterate_chunks(len(source), source.values.shape[1:]):
        append(source.values[chunk])
    return dataclasses.replace(source, values=file.as_array(source.values.shape, dtype))


def has_missing_values(array: Any) -> bool:
    """Returns whether `array` holds NaN. A lazy view is not read, but states it."""
    if isinstance(array, list):
        return any(map(has_missing_values, array))
    if not isinstance(array, np.ndarray | DiskArray):
        return getattr(array, "has_missing_values", False)
    chunks = iterate_chunks(len(array), array.shape[1:])
    return array.dtype.kind in "fc" and any(np.isnan(array[chunk]).any() for chunk in chunks)


def require_complete(array: Any, label: str) -> None:
    """Raises `ValueError` for missing values, in an input that had none in training."""
    if has_missing_values(array):
        raise ValueError(
            f"{label} must have no missing values, since the model was built from data that had "
            "none there: fill them in, or build it from data with such gaps. Received: NaN"
        )


def are_finite_where_valid(draws: np.ndarray, targets: np.ndarray) -> bool:
    """Returns whether `(cases, draws, ...)` draws are finite wherever their targets exist."""
    return bool((np.isfinite(draws) | np.isnan(targets).reshape(draws[:, :1].shape)).all())


def find_nonempty_cases(array: Cases) -> np.ndarray:
    """Returns whether each case has a valid value, shaped `(cases,)`."""
    value_axes = tuple(range(1, len(array.shape)))
    chunks = iterate_chunks(len(array), array.shape[1:])
    return np.concatenate([~np.isnan(array[chunk]).all(value_axes) for chunk in chunks])


def require_nonempty_cases(source: Source) -> None:
    """Raises `ValueError` if all the values of some case are missing."""
    if isinstance(source.values, list):
        is_nonempty = np.array([not np.isnan(case).all() for case in source.values])
    else:
        is_nonempty = find_nonempty_cases(source.values)
    if len(indices := np.flatnonzero(~is_nonempty)):
        others = f", and in {len(indices) - 1:,} more" * (len(indices) > 1)
        raise ValueError(
            "Every case needs a valid value: remove those that have none. Received: only missing "
            f"values in {source.describe_case(int(indices[0]))}{others}"
        )


def find_domain(targets: Cases) -> np.ndarray | None:
    """Returns True where a target exists in some case, such as at sea, in the shape of one case.

    It is `None` if that holds everywhere, or if the cases' gaps may overlap by chance alone.
    """
    domain, chance = np.zeros(targets.shape[1:], bool), 1.0
    for chunk in iterate_chunks(len(targets), targets.shape[1:]):
        is_missing = np.isnan(targets[chunk])
        domain |= ~is_missing.all(axis=0)
        chance *= is_missing.reshape(len(is_missing), -1).mean(axis=1).prod()
        if domain.all():
            return None
    return domain if 1 - domain.mean() > _MIN_RATIO_TO_CHANCE * chance else None
