"""Validates the values of a source, from a file or an array, before time is spent on it."""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator

import numpy as np

from keras_cycle.complex_values import is_complex
from keras_cycle.data import missing
from keras_cycle.data.sources import Source
from keras_cycle.data.storage import iterate_chunks

_FLOAT32 = np.finfo(np.float32)
# A channel's range must span at least this many rounding steps of float32.
_MIN_FLOAT32_STEPS = 256
# Sums of squares of larger values overflow float32.
_MAX_MAGNITUDE = 1e16

# Conventional fill values: a run of nines, the lowest int16, or anything huge.
_NINES = re.compile(r"-?(9{3,}|9{2,}\.9+)")
_INT16_FILL_VALUES = (-32768.0, -32767.0)
_HUGE_MAGNITUDE = 1e8
# These are also looked for inside the data's range, as in a map of depths.
_COMMON_FILL_VALUES = (-999.0, -9999.0)


@dataclasses.dataclass(frozen=True)
class ValueRange:
    """The extremes of each channel's or feature's valid values, shaped `(channels,)`.

    A channel with no valid value has NaN.
    """

    minima: np.ndarray
    maxima: np.ndarray
    has_missing_values: bool

    @property
    def minimum(self) -> float:
        return float(np.fmin.reduce(self.minima))

    @property
    def maximum(self) -> float:
        return float(np.fmax.reduce(self.maxima))


def scan_source(source: Source) -> ValueRange:
    """Reads all of `source` in bounded memory, and returns the range of its valid values.

    Raises:
        ValueError: If any value is complex, infinite, a fill value, or too large for float32.
    """
    if is_complex(source):
        raise ValueError(
            f"{source.label} must hold real numbers: stack the real and imaginary parts as "
            f"channels. Received: {source.dtype}"
        )
    minima, maxima, has_missing_values = np.array(np.nan), np.array(np.nan), False
    for _, chunk in _iterate_channels_last(source):
        minima = np.fmin(minima, _reduce_to_channels(np.fmin.reduce, chunk), dtype=float)
        maxima = np.fmax(maxima, _reduce_to_channels(np.fmax.reduce, chunk), dtype=float)
        has_missing_values = has_missing_values or missing.has_missing_values(chunk)
    value_range = ValueRange(minima, maxima, has_missing_values)
    if (abs(np.array([minima, maxima])) > _FLOAT32.max).any():
        raise ValueError(_describe_infinite_values(source))
    for candidate in _list_fill_candidates(value_range):
        if count := _count_fill_values(source, candidate):
            raise ValueError(
                f"{source.label} holds the fill value {candidate:g}, which marks missing values: "
                f"pass --fill_value={candidate:.9g}, or replace it by NaN. "
                f"Received: {count:,} such values"
            )
    if max(-value_range.minimum, value_range.maximum) > _MAX_MAGNITUDE:
        raise ValueError(
            f"{source.label} is too large for float32, in which its squares overflow: remove any "
            f"fill values, or use units that keep it below {_MAX_MAGNITUDE:g}. "
            f"Received: values from {value_range.minimum:g} to {value_range.maximum:g}"
        )
    return value_range


def scan_training_source(source: Source) -> ValueRange:
    """Like `scan_source`, and also refuses empty cases, and constant or unresolved data."""
    value_range = scan_source(source)
    if value_range.has_missing_values:
        missing.require_nonempty_cases(source)
    _require_variation(source, value_range)
    require_float32_precision(source, value_range)
    return value_range


def require_float32_precision(source: Source, value_range: ValueRange) -> None:
    """Raises `ValueError` for a channel whose variation float32 cannot resolve."""
    # A channel that varies only by the rounding of its own dtype is constant, which is allowed.
    epsilon = np.finfo(source.dtype).eps if source.dtype.kind == "f" else 0
    extents, magnitudes = value_range.maxima - value_range.minima, abs(value_range.maxima)
    is_unresolved = extents < _MIN_FLOAT32_STEPS * float(_FLOAT32.eps) * magnitudes
    is_constant = extents <= 16 * float(epsilon) * magnitudes
    if is_constant.all():
        is_constant = extents == 0
    if len(indices := np.flatnonzero(is_unresolved & ~is_constant)):
        index = indices[0]
        kind = "Column" if source.shapes.shape[1] == 1 else "Channel"
        raise ValueError(
            f"{kind} {index} of {source.label} varies too little for float32 to resolve: subtract "
            f"its offset. Received: values from {value_range.minima[index].item()!r} to "
            f"{value_range.maxima[index].item()!r}"
        )


def _require_variation(source: Source, value_range: ValueRange) -> None:
    """Raises `ValueError` for constant data, from which nothing can be learned."""
    if value_range.minimum == value_range.maximum:
        raise ValueError(f"{source.label} is constant: every value is {value_range.minimum:g}.")
    if len(source) > 1 and not source.has_mixed_sizes:
        values = source.array
        first, chunks = values[0], iterate_chunks(len(values), values.shape[1:])
        if all((values[chunk] == first).all() for chunk in chunks):
            raise ValueError(f"{source.label} is constant: all its cases are the same.")


def compute_digest(source: Source) -> str:
    """Returns the SHA-256 of the shapes and float32 values, whatever files they are stored in."""
    digest = hashlib.sha256(np.ascontiguousarray(source.shapes, "<i8").data)
    for _, chunk in _iterate_stored_chunks(source):
        values = np.ascontiguousarray(chunk, "<f4")
        values = np.where(np.isnan(values), np.nan, values)  # NaN has many bit patterns.
        digest.update(values.data)
    return digest.hexdigest()


def _iterate_stored_chunks(source: Source) -> Iterator[tuple[int, np.ndarray]]:
    """Yields batches in storage order, each with the index of its first case.

    A large case is divided along its first axis, unless that holds the channels.
    """
    if isinstance(source.values, list):
        yield from ((index, case[None]) for index, case in enumerate(source.values))
        return
    values, (_, length, *row_shape) = source.values, source.values.shape
    is_divisible = _get_channel_axis(source) != 1
    for cases in iterate_chunks(len(values), values.shape[1:]):
        for rows in iterate_chunks(length, tuple(row_shape)) if is_divisible else [slice(None)]:
            yield cases.start, values[cases, rows]


def _iterate_channels_last(source: Source) -> Iterator[tuple[int, np.ndarray]]:
    axis = _get_channel_axis(source)
    for start, chunk in _iterate_stored_chunks(source):
        yield start, chunk[..., None] if axis is None else np.moveaxis(chunk, axis, -1)


def _get_channel_axis(source: Source) -> int | None:
    # A custom model may take cases of a higher rank than any `AxisSpec` has.
    return source.get_axes().channel_axis if source.shapes.shape[1] <= 4 else None


def _reduce_to_channels(reduce: Callable[..., np.ndarray], chunk: np.ndarray) -> np.ndarray:
    """Reduces one leading axis at a time, which is much faster than all of them at once."""
    while chunk.ndim > 1:
        chunk = reduce(chunk, axis=0)
    return chunk


def _describe_infinite_values(source: Source) -> str:
    counts: collections.Counter[int] = collections.Counter()
    for start, chunk in _iterate_stored_chunks(source):
        with np.errstate(over="ignore"):
            is_infinite = np.isinf(chunk.astype(np.float32)).reshape(len(chunk), -1)
        counts += collections.Counter(dict(enumerate(is_infinite.sum(axis=1).tolist(), start)))
    first = min(counts)
    count = counts[first] if source.files else counts.total()
    received = f"Received: {count:,} infinite value{'s' * (count > 1)}"
    if not source.files:
        return f"{source.label} must be finite. {received}, starting in case {first}"
    others = f", and some in {len(counts) - 1} more of the files" * (len(counts) > 1)
    return f"{source.describe_case(first)} must be finite. {received}{others}"


def _list_fill_candidates(value_range: ValueRange) -> list[float]:
    """Returns the conventional fill values that are extremes of a channel, or may lie inside."""
    minimum, maximum = value_range.minimum, value_range.maximum
    extremes = np.unique([value_range.minima, value_range.maxima])
    candidates = {
        value
        for value in extremes[abs(extremes) > 99].tolist()
        if _NINES.fullmatch(f"{value:.7g}") or value in _INT16_FILL_VALUES
    }
    candidates |= {value for value in (minimum, maximum) if abs(value) >= _HUGE_MAGNITUDE}
    candidates |= {value for value in _COMMON_FILL_VALUES if minimum <= value <= maximum}
    return sorted(candidates)


def _count_fill_values(source: Source, candidate: float) -> int:
    """Counts `candidate` in the channels where it is isolated from the other values.

    It is isolated if it lies far outside their range, or if it is negative and repeats with almost
    no values near it. Clipping and saturation also repeat a value, but have values near it.
    """
    if not any((chunk == candidate).any() for _, chunk in _iterate_stored_chunks(source)):
        return 0
    counts = neighbor_counts = np.array(0)
    minima, maxima = np.array(np.inf), np.array(-np.inf)
    for _, chunk in _iterate_channels_last(source):
        distances = abs(chunk.astype(float) - candidate)
        is_equal, is_near = distances == 0, distances < 0.05 * abs(candidate)
        counts = counts + _reduce_to_channels(np.sum, is_equal)
        neighbor_counts = neighbor_counts + _reduce_to_channels(np.sum, is_near & ~is_equal)
        others = np.where(is_equal, np.nan, chunk.astype(float))
        minima = np.fmin(minima, _reduce_to_channels(np.fmin.reduce, others))
        maxima = np.fmax(maxima, _reduce_to_channels(np.fmax.reduce, others))
    extents = maxima - minima
    margins = np.maximum(minima - candidate, candidate - maxima)
    is_huge = abs(candidate) >= _HUGE_MAGNITUDE
    is_isolated = (extents > 0) & (margins > (1000 if is_huge else 3) * extents)
    if candidate < 0 and not is_huge:
        is_isolated |= (counts >= 3) & (counts > 10 * neighbor_counts)
    return int(counts[is_isolated].sum())
