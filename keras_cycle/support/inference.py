"""Infers a support from training targets. A restriction is inferred only on evidence."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_cycle.support.support import ChannelSupport, Support

_EPSILON = float(np.finfo("float32").eps)
# A quantized value lies within this many rounding errors of its level, and a step spans many more.
_LEVEL_TOLERANCE, _MIN_STEP = 4, 16
_MAX_STEP_DIVISOR = 8
# Fewer distinct values can be evenly spaced by chance, unless they repeat.
_MIN_LEVELS = 8
# An atom is this many times as frequent as each of its nearest distinct values.
_ATOM_RATIO, _ATOM_NEIGHBORS = 3, 4
_MIN_ATOM_COUNT, _MAX_ATOMS = 8, 8
_MIN_BOUND_FRACTION, _MIN_INTERIOR_FRACTION = 1e-4, 0.01
# The 10 outermost of 100 extreme values span a tenth of their range at a sharp edge, and over half
# of it in an exponential or Gaussian tail. The error rates of this threshold are 0.3% and 0.02%.
_EDGE_COUNT, _TAIL_COUNT, _MAX_EDGE_SPAN = 10, 100, 0.2
# Zero is a bound if a normal distribution would have put this many cases below it.
_MIN_EXPECTED_NEGATIVES = 10
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_FULL_SCALE_MARGIN = 0.01
# The width of an interior atom's gap, in standard deviations.
_GAP_WIDTH = 0.3


def infer_support(
    targets: np.ndarray,
    bounds: Sequence[Any] | None = None,
    quantization_step: Any = None,
    atoms: Sequence[float] | None = None,
) -> Support:
    """Returns the support of each channel. An argument that is given replaces its inferred value.

    >>> counts = np.random.default_rng(0).poisson(2, (1000, 1))
    >>> print(infer_support(counts))
    at least 0, in steps of 1

    Args:
        targets: Shape `(cases, *spatial, channels)`. NaN is ignored.
        bounds: The minimum and the maximum: each `None`, a number, or an array with a number for
            each channel. Infinity is no bound.
        quantization_step: A number, or one for each channel. 0 is continuous.
        atoms: The values of positive probability, in every channel.

    Raises:
        ValueError: If the targets contradict `bounds` or `quantization_step`.
    """
    channel_count = targets.shape[-1]
    stated = None if bounds is None else _check_bounds(bounds, targets)
    steps = np.broadcast_to(np.array(quantization_step, object), channel_count)
    channels, gap_widths = [], []
    for index, step in enumerate(steps):
        channel = _Channel(targets[..., index], step)
        if stated is None:
            low, high = channel.find_bounds()
        else:
            (limits,) = stated.select([index]).channels
            low, high = limits.low, limits.high
        found = channel.find_atoms(low, high) if atoms is None else tuple(map(float, atoms))
        channels.append(ChannelSupport(low, high, found, channel.step, channel.origin))
        gap_widths.append(_GAP_WIDTH * channel.deviation or 1.0)
    return Support(channels, gap_widths, is_inferred=bounds is None)


def _check_bounds(bounds: Sequence[Any], targets: np.ndarray) -> Support:
    """Returns the support that `bounds` state, if it contains the targets."""
    channel_count = targets.shape[-1]
    if any(np.size(limit) not in (1, channel_count) for limit in bounds):
        raise ValueError(
            f"A bound must be one number, or one for each of the {channel_count} channels or "
            f"entries. Received: shapes {[np.shape(limit) for limit in bounds]}"
        )
    support = Support.from_bounds([b if b is None else np.ravel(b) for b in bounds])
    columns = targets.reshape(-1, channel_count).astype(float)
    minimum, maximum = np.fmin.reduce(columns), np.fmax.reduce(columns)
    tolerance = 1e-6 * (maximum - minimum)
    low, high = (np.array([getattr(c, end) for c in support.channels]) for end in ("low", "high"))
    if (is_outside := (minimum < low - tolerance) | (maximum > high + tolerance)).any():
        index = is_outside.argmax()
        raise ValueError(
            f"The bounds must contain the targets, which span {minimum[index]:g} to "
            f"{maximum[index]:g}{f' in channel {index}' * (channel_count > 1)}. "
            f"Received: {tuple(bounds)}"
        )
    return support


class _Channel:
    """The evidence in one channel's `(cases, *spatial)` values."""

    def __init__(self, values: np.ndarray, step: float | None) -> None:
        values = np.asarray(values, "float32").reshape(len(values), -1)
        levels, self.counts = np.unique(values[np.isfinite(values)], return_counts=True)
        self.levels = levels.astype(float)
        self.rounding_error = _EPSILON * np.abs(self.levels).max()
        self.mean = np.average(self.levels, weights=self.counts)
        self.deviation = math.sqrt(np.average((self.levels - self.mean) ** 2, weights=self.counts))
        self.step = self._find_step() if step is None else self._check_step(float(step))
        self.origin = float(self.levels[np.abs(self.levels).argmin()]) if self.step else 0.0
        if self.step:  # Rounding errors can split one level.
            indices = np.round((self.levels - self.origin) / self.step)
            _, first = np.unique(indices, return_index=True)
            self.levels, self.counts = self.levels[first], np.add.reduceat(self.counts, first)
        # Values of one case are correlated: any smooth field has a sharp edge at its own peak.
        rng = np.random.default_rng(0)
        sample = values[np.arange(len(values)), rng.integers(values.shape[1], size=len(values))]
        sample = sample[np.isfinite(sample)].astype(float)
        self.independent_values = np.sort(sample + self.step * rng.uniform(-0.5, 0.5, len(sample)))

    def find_bounds(self) -> tuple[float, float]:
        minimum, maximum = self.levels[0], self.levels[-1]
        low = self._find_bound(0, 1)
        if math.isinf(low) and minimum >= 0 and self._lacks_negative_values():
            low = 0.0
        high = self._find_bound(-1, -1)
        if math.isinf(high) and low in (0, -1) and 0 < self.step < _FULL_SCALE_MARGIN * maximum:
            # An integer range that is used to its end, as an image's is, need not pile up there.
            limit = min((scale for scale in _FULL_SCALES if scale >= maximum), default=math.inf)
            high = limit if maximum >= (1 - _FULL_SCALE_MARGIN) * limit else high
        return float(low), float(high)

    def find_atoms(self, low: float, high: float) -> tuple[float, ...]:
        total = self.counts.sum()
        atoms = []
        for index in np.argsort(-self.counts, kind="stable")[:_MAX_ATOMS]:
            is_frequent = self.counts[index] >= _MIN_INTERIOR_FRACTION * total
            is_interior = low < self.levels[index] < high
            if is_frequent and is_interior and not self.step and self._is_repeated(index):
                atoms.append(self.levels[index])
        for index, bound in [(0, low), (-1, high)]:
            is_at_bound = abs(self.levels[index] - bound) <= self.rounding_error
            if is_at_bound and self._is_piled_up(index):
                atoms.append(bound)
        return tuple(sorted(set(map(float, atoms))))

    def _find_bound(self, index: int, direction: int) -> float:
        """Returns the bound at `levels[index]`, from which the other values lie in `direction`."""
        extreme = self.levels[index]
        if self._is_piled_up(index):
            return extreme
        if len(self.independent_values) < 2 * _TAIL_COUNT:
            return -direction * math.inf
        distances = direction * (self.independent_values[::direction] - extreme) + self.step / 2
        edge_span = distances[_EDGE_COUNT]
        if not edge_span < _MAX_EDGE_SPAN * distances[_TAIL_COUNT]:
            return -direction * math.inf
        # The true edge lies a little further out, and is often a round number.
        for candidate in (0.0, float(f"{extreme:.1g}"), float(f"{extreme:.2g}")):
            if not self.step and 0 <= direction * (extreme - candidate) < edge_span:
                return candidate
        return extreme

    def _is_piled_up(self, index: int) -> bool:
        counts = self.counts if index == 0 else self.counts[::-1]
        is_frequent = counts[0] >= max(_MIN_ATOM_COUNT, _MIN_BOUND_FRACTION * counts.sum())
        neighbor_count = counts[1 : 1 + _ATOM_NEIGHBORS].max(initial=0)
        if not self.step:  # Where few distinct values repeat, each is an atom.
            neighbor_count = min(neighbor_count, counts.min())
        return bool(len(counts) == 1 or (is_frequent and counts[0] >= _ATOM_RATIO * neighbor_count))

    def _is_repeated(self, index: int) -> bool:
        """Whether a value stands out. Many equally frequent values are a comb, and no atoms."""
        background_count = np.sort(self.counts)[:-_MAX_ATOMS].max(initial=0)
        return bool(self.counts[index] >= max(_MIN_ATOM_COUNT, _ATOM_RATIO * background_count))

    def _lacks_negative_values(self) -> bool:
        probability = math.erfc(self.mean / (self.deviation * math.sqrt(2))) / 2
        return probability * len(self.independent_values) >= _MIN_EXPECTED_NEGATIVES

    def _find_step(self) -> float:
        """Returns the largest spacing of which all differences are multiples, or 0."""
        gaps = np.diff(self.levels)
        gaps = gaps[gaps > _LEVEL_TOLERANCE * self.rounding_error]
        is_repeated = self.counts.min() >= _MIN_ATOM_COUNT
        if len(gaps) < (1 if is_repeated else _MIN_LEVELS - 1):
            return 0.0
        for divisor in range(1, _MAX_STEP_DIVISOR + 1):
            # The smallest gaps give the step roughly, and the whole range gives it precisely.
            estimate = gaps[gaps < 1.01 * gaps.min()].mean() / divisor
            if estimate < _MIN_STEP * self.rounding_error:
                break
            step = np.ptp(self.levels) / np.round(gaps / estimate).sum()
            for candidate in (float(f"{step:.5g}"), float(step)):
                if self._compute_level_error(candidate) <= _LEVEL_TOLERANCE * self.rounding_error:
                    return candidate
        return 0.0

    def _check_step(self, step: float) -> float:
        if not 0 <= step < math.inf or (step and self._compute_level_error(step) > 0.05 * step):
            raise ValueError(
                "`quantization_step` must be 0, or divide the differences between the targets' "
                f"values, such as {self.levels[:3].round(8).tolist()}. Received: {step:g}"
            )
        return step

    def _compute_level_error(self, step: float) -> float:
        offsets = self.levels - self.levels[0]
        return float(np.abs(offsets - step * np.round(offsets / step)).max())
