"""Validates the arrays that a user passes to `build`, `fit` and `sample`."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.data import checks, missing
from keras_cycle.data.sources import from_array
from keras_cycle.data.storage import DiskArray
from keras_cycle.operators.arrays import unmask_array

# Cases times spatial samples: the number of values from which a channel's spread is estimated.
_MIN_VALUES_PER_CHANNEL = 8


def check_arrays(measurements: Any, targets: Any, sample_weight: Any = None) -> list[Any]:
    """Returns those of the arguments that are not `None`, as arrays with their cases first.

    Arrays in memory and memory maps are scanned in chunks. Other lazy arrays, such as those from
    `data.split`, are returned unread.

    Raises:
        ValueError: If the lengths differ, or any value is complex, infinite, a fill value or too
            large for float32.
    """
    arguments = {"measurements": measurements, "targets": targets, "sample_weight": sample_weight}
    arrays = {name: to_array(array) for name, array in arguments.items() if array is not None}
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise ValueError(f"The arrays must hold the same cases, at least one. Received: {counts}")
    for name, array in arrays.items():
        if isinstance(array, np.ndarray | DiskArray):
            checks.scan_source(from_array(array, name))
    if missing.has_missing_values(arrays.get("sample_weight")):
        raise ValueError("sample_weight must be finite. Received: NaN")
    return list(arrays.values())


def check_missing_values(array: Any, label: str, are_allowed: bool) -> None:
    """Raises `ValueError` for a case with no valid value, or any NaN unless they `are_allowed`."""
    if not are_allowed:
        missing.require_complete(array, label)
    elif isinstance(array, np.ndarray | DiskArray):
        missing.require_nonempty_cases(from_array(array, label))


def check_training_arrays(
    measurements: np.ndarray, targets: np.ndarray, measurement_axes: AxisSpec, axes: AxisSpec
) -> None:
    """Raises `ValueError` for training data that is too small, or that float32 cannot resolve.

    Args:
        measurements: Training measurements in their own dtype and layout, or a subset of them.
        targets: Their targets.
        measurement_axes: The axes of one measurement.
        axes: The axes of one target.
    """
    sample_count = math.prod(axes.get_spatial_shape(targets.shape[1:]))
    if len(targets) * sample_count < _MIN_VALUES_PER_CHANNEL:
        raise ValueError(
            f"Estimating the targets' spread takes at least "
            f"{math.ceil(_MIN_VALUES_PER_CHANNEL / sample_count)} training cases of this shape. "
            f"Received: {len(targets)} of shape {targets.shape[1:]}"
        )
    inputs = {"targets": (targets, axes), "measurements": (measurements, measurement_axes)}
    for name, (array, array_axes) in inputs.items():
        source = dataclasses.replace(from_array(array, name), axes=array_axes)
        checks.require_float32_precision(source, checks.scan_source(source))


def to_array(values: Any) -> Any:
    """Converts a tensor, sequence, data frame or masked array to NumPy. Lazy arrays stay lazy."""
    if keras.ops.is_tensor(values) and not isinstance(values, np.ndarray):
        return keras.ops.convert_to_numpy(values)
    is_convertible = isinstance(values, list | tuple | np.ma.MaskedArray) or any(
        hasattr(values, method) for method in ("numpy", "to_numpy")
    )
    return unmask_array(values) if is_convertible else values
