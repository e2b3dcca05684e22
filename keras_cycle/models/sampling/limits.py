"""The plausible values of each measured channel, which show wrong units and fill values."""

import dataclasses
from typing import Self

import numpy as np

_TAIL_FRACTION, _MIN_TAIL_COUNT = 0.01, 10
# A limit lies this many tail widths beyond the extreme, or this fraction of the central range.
_TAIL_MARGIN, _RANGE_MARGIN = 3, 0.5
_NEGATIVE_MARGIN = 0.01  # Of the central range, where training had no negative value.
_MAGNITUDE_MARGIN = 10


@dataclasses.dataclass(frozen=True)
class MeasurementLimits:
    """Each attribute has a value for each channel, or one for all.

    Attributes:
        minimum: The lowest training value.
        maximum: The highest training value.
        lower: Values below this are implausible.
        upper: Values above this are implausible.
        magnitude: A field whose largest magnitude is below this is implausible, unless it is zero.
    """

    minimum: list[float]
    maximum: list[float]
    lower: list[float]
    upper: list[float]
    magnitude: list[float]

    @classmethod
    def from_range(cls, low: float, high: float) -> Self:
        """Returns limits for a model that has stored only one range for all channels."""
        margin = _RANGE_MARGIN * (high - low)
        return cls([low], [high], [low - margin], [high + margin], [0.0])

    @classmethod
    def estimate(cls, measurements: np.ndarray) -> Self:
        """Estimates limits from training measurements, `(cases, *spatial, channels)`."""
        rows = [_estimate_channel(channel) for channel in np.moveaxis(measurements, -1, 0)]
        return cls(*np.transpose(rows).tolist())

    def describe_violation(self, measurements: np.ndarray) -> str | None:
        """Returns a warning about the first implausible channel of `(..., channels)`, if any."""
        values = measurements.reshape(-1, measurements.shape[-1]).astype(float)
        lows, highs = np.fmin.reduce(values), np.fmax.reduce(values)
        magnitudes = np.maximum(-lows, highs)
        is_outside = (lows < self.lower) | (highs > self.upper)
        is_implausible = is_outside | ((magnitudes > 0) & (magnitudes < self.magnitude))
        if not is_implausible.any():
            return None
        index = is_implausible.argmax()
        minimum, maximum = (
            np.resize(ends, len(lows))[index] for ends in (self.minimum, self.maximum)
        )
        return (
            f"The measurements{f' in channel {index}' * (len(lows) > 1)} span {lows[index]:g} to "
            f"{highs[index]:g}, {'far outside' if is_outside[index] else 'a small part of'} the "
            f"{minimum:g} to {maximum:g} seen in training. Check their units, and mark missing "
            "values with NaN; the draws may be meaningless."
        )


def _estimate_channel(cases: np.ndarray) -> list[float]:
    """Returns the attributes of `MeasurementLimits` for one channel, `(cases, *spatial)`."""
    values = np.sort(cases[np.isfinite(cases)]).astype(float)
    if not len(values):
        return [0.0] * 5
    count = min(max(_MIN_TAIL_COUNT, int(_TAIL_FRACTION * len(values))), (len(values) - 1) // 2)
    minimum, low, high, maximum = values[[0, count, -1 - count, -1]]
    tail_margin = _TAIL_MARGIN * (1 + 2 * count / len(values))  # Few values understate a tail.
    lower = minimum - tail_margin * (low - minimum)
    upper = maximum + max(tail_margin * (maximum - high), _RANGE_MARGIN * (high - low))
    sign_limit = -_NEGATIVE_MARGIN * (high - low) if minimum >= 0 else -np.inf
    lower = min(lower, max(minimum - _RANGE_MARGIN * (high - low), sign_limit))
    peaks = np.abs(np.nan_to_num(cases)).reshape(len(cases), -1).max(axis=1)
    magnitude = np.quantile(peaks, _TAIL_FRACTION) / _MAGNITUDE_MARGIN if cases.ndim > 1 else 0
    rounding = 1e-6 * max(-minimum, maximum)
    return [minimum, maximum, lower - rounding, upper + rounding, magnitude]
