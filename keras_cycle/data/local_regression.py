"""A quick regression of each cell's targets on the measurements around it.

It stands in for the network in two questions that are asked before training: whether the
measurements are local to their targets, and whether a flip or a rotation preserves their relation.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_cycle.data.storage import select_evenly
from keras_cycle.regression import compute_moments, fit_ridge

_MAX_ROWS = 8192
_MAX_CHANNELS = 8
_NEIGHBORHOOD_SIDES = {1: 9, 2: 5, 3: 3}  # By spatial rank.
_RANDOM_FEATURE_COUNT = 32
_ENERGY_FLOOR = 0.1  # Relative to the mean squared contrast of a neighbourhood.
_MIN_EXPLAINED_VARIANCE = 0.5
_EXACT_FIT_TOLERANCE = 1e-10
_MIN_COMPLETE_ROWS = 256


class Batch(NamedTuple):
    """Aligned measurements and targets, each shaped `(cases, *spatial, channels)`."""

    measurements: np.ndarray
    targets: np.ndarray


class LocalRegression:
    """Fits ridge regressions to `train`, and scores them on `validation`.

    Attributes:
        error: The validation error of the fit to the unchanged training cases.
        is_local: Whether that fit explains most of the targets' variance.
        is_exact: Whether it explains all of it, as where a measurement is its target with gaps.
    """

    def __init__(self, train: Batch, validation: Batch) -> None:
        self._train = _sample_cells(Batch(*map(_standardize, train, train, strict=True)))
        validation = _sample_cells(Batch(*map(_standardize, validation, train, strict=True)))
        self._features, self._outputs = _create_rows(validation)
        self.error = self.compute_error(lambda cells: cells)
        self.is_local = self.error <= (1 - _MIN_EXPLAINED_VARIANCE) * self._outputs.var()
        self.is_exact = self.error <= _EXACT_FIT_TOLERANCE * self._outputs.var()

    def compute_error(self, transform: Callable[[np.ndarray], np.ndarray]) -> float:
        """Returns the validation error of a fit to training cases that `transform` has changed."""
        fit = fit_ridge(*_create_rows(Batch(*map(transform, self._train))))
        return float(np.square(self._features @ fit.weights + fit.intercept - self._outputs).mean())


def _standardize(batch: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns some channels of `batch`, with the mean and the scale of `reference` removed."""
    channels = select_evenly(batch.shape[-1], _MAX_CHANNELS)
    means, scales = compute_moments(reference[..., channels])
    return (batch[..., channels] - means) / np.where(scales > 0, scales, 1)


def _sample_cells(batch: Batch) -> Batch:
    """Returns a case for each of some cells: its neighbourhood, and its block of targets."""
    measurements, targets = batch
    rank, sides = measurements.ndim - 2, np.array(measurements.shape[1:-1])
    spatial_axes = tuple(range(1, rank + 1))
    strides = targets.shape[1:-1] // sides
    radii = np.minimum(_NEIGHBORHOOD_SIDES[rank], sides - 1) // 2
    neighborhoods = sliding_window_view(measurements, tuple(2 * radii + 1), spatial_axes)
    blocks = sliding_window_view(targets, tuple(strides), spatial_axes)

    grid_shape = neighborhoods.shape[: rank + 1]
    cell_count = math.prod(grid_shape)
    indices = np.random.default_rng(0).choice(cell_count, min(cell_count, _MAX_ROWS), replace=False)
    cases, *corners = np.unravel_index(indices, grid_shape)
    block_corners = (np.transpose(corners) + radii) * strides
    cells = neighborhoods[cases, *corners], blocks[cases, *block_corners.T]
    is_complete = ~np.any([np.isnan(v).reshape(len(v), -1).any(axis=1) for v in cells], axis=0)
    rows = is_complete if is_complete.sum() >= _MIN_COMPLETE_ROWS else slice(None)
    return Batch(*(np.moveaxis(np.nan_to_num(values[rows]), 1, -1) for values in cells))


def _create_rows(cells: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Returns the regressors, `(cells, features)`, and the outputs, `(cells, block_size)`."""
    row_count = len(cells.targets)
    values = cells.measurements.reshape(row_count, -1, cells.measurements.shape[-1])
    contrasts = (values - values.mean(axis=1, keepdims=True)).reshape(row_count, -1)
    # Second-order statistics are symmetric under reversal, so linear features cannot detect it.
    directions = np.random.default_rng(0).normal(size=(contrasts.shape[1], _RANDOM_FEATURE_COUNT))
    rectified = abs(contrasts @ directions) / math.sqrt(len(directions))
    features = np.hstack([values.reshape(row_count, -1), rectified, np.ones((row_count, 1))])
    # Weighted least squares, so that a few edges or spikes do not dominate the error.
    energies = np.square(contrasts).mean(axis=1, keepdims=True)
    weights = 1 / np.sqrt(energies / (energies.mean() or 1) + _ENERGY_FLOOR)
    return weights * features, weights * cells.targets.reshape(row_count, -1)
