"""Centres each case's members, removes their units, and turns rounding errors into ties.

Every step treats a case's target and draws alike, which keeps the rank tests exact.
"""

import dataclasses
import functools
import math

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.diagnostics.cases import Batch, to_canonical_members

# The tie threshold allows for this much accumulated rounding error.
_ROUNDING_STEPS = 8  # Of the floating-point spacing at a case's largest value.
_VARIATION_FRACTION = 4e-6  # Of the variation across cases: what float32 arithmetic loses.
_MIN_SPREAD_FRACTION = 1e-3  # Of the typical posterior spread.
_MAX_SPREAD_FRACTION = 0.25  # Of a spread that the dtype resolves.

_BLANK_CASE_FRACTION = 1e-5
_MIN_STD_FRACTION = 0.01  # Of a case's spread: standardising magnifies no smaller one further.
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


@dataclasses.dataclass(frozen=True)
class Deviations:
    """A batch's members in the canonical layout, in units of the typical posterior spread.

    Attributes:
        exact: Each member minus its case's centre, `(cases, members, *spatial, channels)`.
        centre: That centre minus the channel's typical level. Its members axis has length 1.
        tie_threshold: The largest difference that counts as a tie, per case and channel.
        spatial_axes: The indices of the spatial axes in these arrays; none for vectors.
    """

    exact: np.ndarray
    centre: np.ndarray
    tie_threshold: np.ndarray
    spatial_axes: Shape

    def quantize(self, averages: np.ndarray) -> np.ndarray:
        """Rounds `exact`, or block averages of it, so that members within the threshold tie."""
        min_step = _MIN_SPREAD_FRACTION * math.sqrt(averages.size / self.exact.size)
        step = np.maximum(self.tie_threshold, min_step)
        quantized = np.rint(averages / step)
        quantized *= step
        return quantized

    @functools.cached_property
    def values(self) -> np.ndarray:
        """`exact`, quantised."""
        return self.quantize(self.exact)

    @functools.cached_property
    def variance(self) -> np.ndarray:
        """The variance of each value across members, `(cases, values)`."""
        values = flatten_members(self.values)
        return np.einsum("cmv,cmv->cv", values, values) / values.shape[1]

    @functools.cached_property
    def standardized(self) -> np.ndarray:
        """Each value over its own standard deviation, `(cases, members, values)`."""
        min_variance = _MIN_STD_FRACTION**2 * self.variance.mean(1, keepdims=True)
        inverse_std = divide_no_nan(1, np.sqrt(self.variance + min_variance))
        return flatten_members(self.values) * inverse_std[:, None]


class Normalizer:
    """Each channel's typical level, posterior spread and tie threshold, from a few cases.

    Args:
        pilot: The cases to estimate them from.
        axes: The axes of one member.
        dtype: The coarsest dtype that the values have passed through.
        is_derived: Whether the values were computed from the members, as by an operator. Their
            whole spread may then be rounding error, so it never lowers the tie threshold.

    Attributes:
        scale: The unit of each channel's deviations, `(channels,)`.
        ties_dominate: Whether rounding is coarser than the spread in every channel.
    """

    def __init__(
        self, pilot: Batch, axes: AxisSpec, dtype: np.dtype, is_derived: bool = False
    ) -> None:
        self._axes, self._dtype = axes, dtype
        self._epsilon = float(np.finfo(dtype).eps)
        values = _flatten_spatial(to_canonical_members(pilot.members, axes))
        missing = _flatten_spatial(to_canonical_members(pilot.missing[:, None], axes))
        centres = values.mean(1, keepdims=True)
        deviations = values - centres
        self._level = np.ma.median(np.ma.array(centres, mask=missing), (0, 1, 2)).filled(0)
        values = np.where(missing, 0, values - self._level)
        spread, variation = _estimate_typical_rms(deviations), _estimate_typical_rms(values)

        # A channel whose target is constant has no units of its own, and borrows the largest.
        is_constant = np.ptp(values[:, 0], axis=(0, 1)) == 0
        variation = np.where(is_constant, variation.max(), variation)
        self._min_threshold = _VARIATION_FRACTION * variation

        # Where the threshold would hide a spread that is more than rounding error, it is lowered.
        magnitude = np.abs(self._level) + variation
        typical_threshold = self._compute_threshold(magnitude)
        is_hidden = typical_threshold >= _MAX_SPREAD_FRACTION * spread
        # Storing a value loses half a step. Arithmetic loses more, but is float32 at the coarsest.
        rounding_error = max(self._epsilon / 2, 2 * min(self._epsilon, _FLOAT32_EPSILON))
        rounding_error = rounding_error * magnitude
        if not is_hidden.all():  # The measurement may fix these channels, to float32 accuracy.
            rounding_error += self._min_threshold
        is_resolved = np.maximum(spread, _estimate_typical_rms(deviations[:, :1])) > rounding_error
        self._is_lowered = is_hidden & is_resolved & (not is_derived)
        self._max_threshold = np.where(self._is_lowered, _MAX_SPREAD_FRACTION * spread, np.inf)
        resolution = np.where(self._is_lowered, self._epsilon * magnitude, typical_threshold)
        self.ties_dominate = bool((resolution > spread).all())

        spread = np.where(is_constant & (spread <= self._min_threshold), spread.max(), spread)
        threshold = np.minimum(self._compute_threshold(np.abs(self._level)), self._max_threshold)
        scale = np.maximum(spread, 10 * threshold)
        self.scale = np.where(scale > 0, scale, 1)

    def compute_deviations(self, batch: Batch) -> Deviations:
        """Centres each case of `batch` on the mean of its members."""
        members = to_canonical_members(batch.members, self._axes)
        missing = to_canonical_members(batch.missing[:, None], self._axes)
        spatial_axes = tuple(range(2, 2 + self._axes.spatial_rank))
        if self._is_lowered.any():  # Targets and draws of different dtypes must share one grid.
            limit = np.finfo(self._dtype).max
            rounded = members.clip(-limit, limit).astype(self._dtype)
            members = np.where(self._is_lowered, rounded, members)
        centre = members.mean(1, keepdims=True)
        exact = np.subtract(members, centre, order="C")
        exact /= self.scale
        threshold = self._compute_threshold(np.abs(centre).max(spatial_axes, keepdims=True))
        return Deviations(
            exact=exact.astype(np.float32),
            centre=((centre - self._level) / self.scale * ~missing).astype(np.float32),
            tie_threshold=(np.minimum(threshold, self._max_threshold) / self.scale).astype(
                np.float32
            ),
            spatial_axes=spatial_axes,
        )

    def _compute_threshold(self, magnitude: np.ndarray) -> np.ndarray:
        return self._min_threshold + _ROUNDING_STEPS * self._epsilon * magnitude


def find_coarsest_dtype(*arrays: np.ndarray, initial: np.dtype | None = None) -> np.dtype:
    """Returns the coarsest of `initial` and the arrays' floating-point dtypes; at most float64.

    Float64 values that float32 holds exactly count as float32.
    """
    dtypes = [np.dtype(np.float64) if initial is None else initial]
    for array in arrays:
        if np.issubdtype(array.dtype, np.floating):
            dtypes.append(array.dtype)
            with np.errstate(over="ignore"):
                if np.array_equal(array, array.astype(np.float32), equal_nan=True):
                    dtypes.append(np.dtype(np.float32))
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def flatten_members(array: np.ndarray) -> np.ndarray:
    """Reshapes `(cases, members, ...)` to `(cases, members, values)`."""
    return array.reshape(*array.shape[:2], -1)


def divide_no_nan(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    """Returns the quotient, or zero where `denominator` is zero."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


def _flatten_spatial(array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape[:2], -1, array.shape[-1])


def _estimate_typical_rms(values: np.ndarray) -> np.ndarray:
    """Returns each channel's 90th percentile over cases, or its maximum if most cases are blank."""
    rms = np.sqrt(np.square(values).mean((1, 2)))
    percentile, maximum = np.quantile(rms, 0.9, axis=0), rms.max(0)
    return np.where(percentile > _BLANK_CASE_FRACTION * maximum, percentile, maximum)
