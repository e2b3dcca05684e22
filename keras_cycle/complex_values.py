"""Complex measurements as real channels, which is how networks and statistics take them."""

from typing import Any

import numpy as np

from keras_cycle.axes import AxisSpec


def is_complex(values: Any) -> bool:
    """Returns whether an array, which may be lazy, has a complex NumPy dtype."""
    return getattr(getattr(values, "dtype", None), "kind", None) == "c"


def to_real_channels(values: Any, axes: AxisSpec) -> Any:
    """Replaces each complex channel by its real and its imaginary part. Real values pass through.

    >>> to_real_channels(np.array([[1 + 2j, 3 + 4j]]), AxisSpec("X"))
    array([[[1., 2.],
            [3., 4.]]])

    Args:
        values: An array with its cases first. Cases without a channel axis get one, at the end.
        axes: The axes of one case, or of a related array such as its target.
    """
    if not is_complex(values):
        return values
    values = np.asarray(values)
    channel_axis = axes.derive_for_rank(values.ndim - 1).channel_axis
    if channel_axis is None:
        return np.stack([values.real, values.imag], axis=-1)
    parts = np.stack([values.real, values.imag], axis=channel_axis + 1)
    return parts.reshape(*values.shape[:channel_axis], -1, *values.shape[channel_axis + 1 :])


def from_real_channels(values: np.ndarray, axes: AxisSpec) -> np.ndarray:
    """Inverts `to_real_channels`, for complex cases that have exactly `axes`."""
    parts = np.moveaxis(values, axes.channel_axis or -1, -1)
    return axes.from_canonical(parts[..., ::2] + 1j * parts[..., 1::2], np)
