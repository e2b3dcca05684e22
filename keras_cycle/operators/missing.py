"""Applies a linear map to targets in which NaN marks missing values."""

from collections.abc import Callable

import numpy as np

# A smaller sum of weights is within the rounding error of a long kernel.
_MIN_WEIGHT = 1e-4


def apply_to_valid_values(
    forward: Callable[[np.ndarray], np.ndarray], targets: np.ndarray
) -> np.ndarray:
    """Returns the linear map `forward` of `targets`, with NaN where it is undefined.

    A weighted mean, such as a block mean or a blur, is taken over the valid values (normalised
    convolution). Any other output is undefined if it depends on a missing value.

    >>> average = lambda values: (values[:, ::2] + values[:, 1::2]) / 2
    >>> apply_to_valid_values(average, np.array([[1, 3, 5, np.nan, np.nan, np.nan]]))
    array([[ 2.,  5., nan]])
    """
    is_missing = np.isnan(targets)
    outputs = forward(np.where(is_missing, 0, targets))
    if np.allclose(forward(np.ones_like(targets[:1])), 1, atol=_MIN_WEIGHT):
        weights = forward((~is_missing).astype(targets.dtype))
        return outputs / np.where(weights > _MIN_WEIGHT, weights, np.nan)
    # Random values, so that weights of opposite signs do not cancel.
    probe = np.random.default_rng(0).uniform(1, 2, targets.shape).astype(targets.dtype)
    return np.where(forward(is_missing * probe) == 0, outputs, np.nan)
