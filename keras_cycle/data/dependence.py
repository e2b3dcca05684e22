"""Detects serial dependence: adjacent slices, consecutive frames and overlapping windows.

Two dissimilarities are measured between cases as a function of their lag in the source. The squared
distance finds aligned near-copies. Phase correlation finds shifted copies, whose pointwise
correlation can be zero. Cases are dependent if either grows over the first lags. Sorting by class
makes neighbours similar too, but equally so at all short lags, and is therefore not dependence.
"""

import math
from collections.abc import Callable

import numpy as np

from keras_cycle.data.sources import Source
from keras_cycle.data.storage import select_evenly

type _Dissimilarity = Callable[[np.ndarray, np.ndarray], np.ndarray]

_MIN_CASES = 10
# With fewer values, independent cases that are sorted by one of them would look dependent.
_MIN_VALUES_PER_CASE = 8
_MAX_VALUES_PER_CASE = 2**16
_PROBE_COUNT = 48
# Classes that hold at least twice this fraction of the cases are not taken for dependence.
_REFERENCE_LAG_FRACTION = 1 / 40
_MIN_REFERENCE_LAG = 4
_MIN_Z_SCORE = 3.3
_MAX_DISSIMILARITY_RATIO = 0.9


def estimate_dependence_range(source: Source, order: np.ndarray) -> int:
    """Returns the largest lag at which cases are near-copies, or 0 if neighbours are not.

    Args:
        source: The cases.
        order: The indices of those that form the sequence, in its order.
    """
    if len(order) < _MIN_CASES or source.shapes.prod(axis=1).min() < _MIN_VALUES_PER_CASE:
        return 0
    pairs = _LaggedPairs(source, order)
    aligned_lag = pairs.find_half_decay_lag(_compute_squared_distance, floor=None)
    # The overlap of two windows falls linearly, so it ends at twice the lag at which it halves.
    shifted_lag = 2 * pairs.find_half_decay_lag(_compute_phase_dissimilarity, floor=1.0)
    return max(aligned_lag, shifted_lag - 1)


class _LaggedPairs:
    """Compares evenly spaced probe cases with the cases a given lag later."""

    def __init__(self, source: Source, order: np.ndarray) -> None:
        self.source, self.order, self.case_count = source, order, len(order)
        self.probe_positions = select_evenly(len(order), _PROBE_COUNT)
        self.probes = self._read_centers(self.probe_positions)

    def find_half_decay_lag(self, dissimilarity: _Dissimilarity, floor: float | None) -> int:
        """Returns the lag by which the similarity of neighbours has halved, or 0 if there is none.

        Args:
            dissimilarity: Compares two batches, case by case.
            floor: Its value for cases with nothing in common. By default, that of distant cases.
        """

        def measure(lag: int) -> np.ndarray:
            later = self.probe_positions + lag
            positions = np.where(later < self.case_count, later, self.probe_positions - lag)
            return dissimilarity(self.probes, self._read_centers(positions))

        reference_lag = max(_MIN_REFERENCE_LAG, round(_REFERENCE_LAG_FRACTION * self.case_count))
        adjacent = measure(1)
        if not _is_significantly_smaller(adjacent, measure(reference_lag)):
            return 0
        max_lag = self.case_count // 3
        start, plateau = np.median(adjacent), np.median(measure(max_lag))
        halfway = (start + (plateau if floor is None else floor)) / 2
        threshold = min(halfway, start + 0.9 * (plateau - start))
        lag = 2
        while lag < max_lag and np.median(measure(lag)) < threshold:
            lag = math.ceil(1.25 * lag)
        return lag

    def _read_centers(self, positions: np.ndarray) -> np.ndarray:
        """Returns a central box of the cases at `positions`, shaped `(cases, *spatial, channels)`.

        A feature vector is treated as a signal, since it may be a window of one.
        """
        source, axes, indices = self.source, self.source.get_axes(), self.order[positions]
        if not axes.spatial_rank:
            return source.array[indices][:, :_MAX_VALUES_PER_CASE, None].astype(np.float32)
        sizes = source.get_spatial_shapes()
        max_samples = _MAX_VALUES_PER_CASE / axes.get_channel_count(source.shapes[0])
        box_shape = np.minimum(sizes.min(axis=0), math.ceil(max_samples ** (1 / axes.spatial_rank)))
        boxes = source.read_boxes(indices, (sizes[indices] - box_shape) // 2, box_shape)
        return axes.to_canonical(boxes, np).astype(np.float32)


def _is_significantly_smaller(values: np.ndarray, reference: np.ndarray) -> bool:
    """A paired sign test with a minimum effect size. Ties, as between empty cases, are omitted."""
    values, reference = values[values != reference], reference[values != reference]
    count = len(values)
    required_count = min(count, (count + _MIN_Z_SCORE * math.sqrt(count)) / 2)
    return bool(
        count >= _MIN_CASES - 1
        and (values < reference).sum() >= required_count
        and np.median(values) < _MAX_DISSIMILARITY_RATIO * np.median(reference)
    )


def _compute_squared_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the mean over the values that both cases have, or infinity if there are none."""
    squares = np.square(first - second, dtype=float).reshape(len(first), -1)
    return np.ma.masked_invalid(squares).mean(axis=1).filled(np.inf)


def _compute_phase_dissimilarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns 1 minus the peak of the phase correlation: 0 for a circularly shifted copy."""
    shape, axes = first.shape[1:-1], tuple(range(1, first.ndim - 1))

    def compute_phases(batch: np.ndarray) -> np.ndarray:
        # One-bit gradients weigh all samples equally, so no spike or border dominates.
        values = batch.mean(axis=-1)
        gradient_signs = np.nan_to_num(np.sign(values - np.roll(values, 1, axis=-1)))
        return np.sign(np.fft.rfftn(gradient_signs, axes=axes))

    cross_spectrum = compute_phases(first) * compute_phases(second).conj()
    return 1 - np.fft.irfftn(cross_spectrum, shape, axes).max(axis=axes)
