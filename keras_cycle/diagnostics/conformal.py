"""Intervals with a coverage guarantee, from the draws of any sampler."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.data.storage import iterate_chunks
from keras_cycle.diagnostics.cases import (
    Cases,
    as_real_array,
    encode_groups,
    fill_masked,
    validate_shapes,
)
from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.interval_table import (
    LEVELS,
    IntervalTable,
    count_required_groups,
    find_level_index,
)

_MAX_DRAWN_VALUES = 2**23  # Larger input is subsampled within each case.


class ConformalCalibrator:
    """Widens or narrows a sampler's pointwise intervals until they have their stated coverage.

    Values are stratified by the spread of their draws, and each stratum is calibrated separately.

    >>> rng = np.random.default_rng(0)
    >>> targets = rng.normal(size=(2000, 10))
    >>> draws = 0.3 * rng.normal(size=(2000, 32, 10))  # Far too narrow.
    >>> calibrator = ConformalCalibrator().fit(targets[:1000], draws[:1000])
    >>> lower, upper = calibrator.predict_interval(draws[1000:], confidence_level=0.9)
    >>> print(f"{np.mean((lower <= targets[1000:]) & (targets[1000:] <= upper)):.1f}")
    0.9

    Args:
        bounds: The minimum and the maximum value of a target, to which intervals are clipped,
            though never past a draw. Either may be `None`, or broadcast against one target.

    Attributes:
        group_count: The number of independent cases that `fit` was given.
    """

    def __init__(self, bounds: Sequence[Any] | None = None) -> None:
        self.bounds = bounds
        self.group_count = 0
        self._tables: dict[int, IntervalTable] = {}

    def fit(self, targets: ArrayLike, draws: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Calibrates every confidence level, for this number of draws and for fewer.

        Args:
            targets: The true values of cases that had no influence on the sampler, `(cases, ...)`.
                Values that are NaN or masked, here or in `draws`, are left out.
            draws: The sampler's draws, `(cases, draws, ...)`. Both may be memory-mapped.
            groups: A label per case. Cases that share one count as one independent case.

        Returns:
            This calibrator.
        """
        targets = as_real_array(fill_masked(targets), "targets")
        draws = as_real_array(fill_masked(draws), "draws")
        validate_shapes(targets.shape, draws.shape)
        labels = encode_groups(groups, len(targets))
        targets, draws = subsample_values(targets, draws, len(targets), np.random.default_rng(0))
        is_valid = np.isfinite(targets) & np.isfinite(draws).all(axis=1)
        if not is_valid.any():
            raise ValueError("`targets` and `draws` must share some finite values. Received: none")
        labels = np.broadcast_to(labels[:, None], targets.shape)[is_valid]
        targets, draws = targets[is_valid].astype(float), draws.swapaxes(1, 2)[is_valid]
        max_count = draws.shape[1]
        counts = {max_count, *(2**power for power in range(1, max_count.bit_length()))}
        self._tables = {
            count: IntervalTable.fit(targets, draws[:, :count], labels) for count in counts
        }
        self.group_count = len(np.unique(labels))
        return self

    def predict_interval(
        self, draws: ArrayLike, confidence_level: float = 0.9
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `lower` and `upper`, `(cases, ...)`, and warns if they have no guarantee.

        Args:
            draws: At least two draws from the calibrated sampler, `(cases, draws, ...)`. The first
                are used: as many as `fit` had, or else the largest power of two available.
            confidence_level: The expected fraction of values inside their interval, ends included.
        """
        intervals = self.compute_interval(draws, confidence_level)
        if limitation := self.describe_limitation(confidence_level):
            warnings.warn(limitation, stacklevel=2)
        return intervals

    def compute_interval(
        self, draws: ArrayLike, confidence_level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Does the work of `predict_interval`, for a caller that reports the limitation itself."""
        level_index = find_level_index(confidence_level)
        draws = as_real_array(fill_masked(draws), "draws")
        if not self._tables:
            raise ValueError("Call `fit(targets, draws)` before `predict_interval`.")
        if draws.ndim < 2 or draws.shape[1] < 2:
            raise ValueError(
                "An interval takes at least 2 draws a case, shaped (cases, draws, ...). "
                f"Received: shape {draws.shape}"
            )
        count = max(count for count in self._tables if count <= draws.shape[1])
        flat = draws.reshape(*draws.shape[:2], -1)[:, :count]
        ends = np.empty((2, len(flat), flat.shape[2]), np.result_type(draws, np.float32))
        for cases in iterate_chunks(len(flat), flat.shape[1:]):
            for values in iterate_chunks(flat.shape[2], (count,)):
                chunk = flat[cases, :, values].swapaxes(1, 2)
                ends[:, cases, values] = self._tables[count].compute_ends(chunk, level_index)
        ends = ends.reshape(2, len(draws), *draws.shape[2:])
        minimum, maximum = self.bounds or (None, None)
        if minimum is not None:
            np.maximum(ends, np.minimum(minimum, draws.min(axis=1)), out=ends)
        if maximum is not None:
            np.minimum(ends, np.maximum(maximum, draws.max(axis=1)), out=ends)
        return ends[0], ends[1]

    def describe_limitation(self, confidence_level: float) -> str | None:
        """Returns why intervals at this level have no guarantee, or `None` if they have one."""
        level = LEVELS[find_level_index(confidence_level)]
        if level == 1:
            return f"Intervals above {LEVELS[-2]:.1%} have no guarantee."
        required_count = int(count_required_groups(level))
        if self.group_count >= required_count:
            return None
        return (
            f"The {100 * confidence_level:g}% intervals have no guarantee: it takes at least "
            f"{required_count:,} independent calibration cases, and there "
            f"{'is' if self.group_count == 1 else 'are'} {self.group_count:,}. They have that "
            "coverage on the calibration data only."
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the calibration, without `bounds`, as arrays that `from_arrays` reads."""
        counts, tables = zip(*self._tables.items(), strict=True)
        arrays = {
            name: np.stack([vars(table)[name] for table in tables]) for name in vars(tables[0])
        }
        return arrays | {"draw_counts": np.array(counts), "group_count": np.array(self.group_count)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        calibrator = cls()
        calibrator.group_count = int(arrays["group_count"])
        rows = zip(arrays["edges"], arrays["typical_spreads"], arrays["half_widths"], strict=True)
        tables = [IntervalTable(*row) for row in rows]
        calibrator._tables = dict(zip(arrays["draw_counts"].tolist(), tables, strict=True))
        return calibrator


def estimate_coverage(calibrator: ConformalCalibrator, cases: Cases) -> dict[str, Estimate]:
    """Returns the coverage of 90% intervals: of all values, then of the most uncertain 30%.

    As in the audit, values at which the target and all its draws are equal are left out.
    """
    targets = np.where(cases.missing, np.nan, cases.targets)
    targets, draws = subsample_values(targets, cases.draws, len(cases), np.random.default_rng(0))
    unbounded = ConformalCalibrator.from_arrays(calibrator.to_arrays())  # The layout is lost.
    lower, upper = unbounded.compute_interval(draws, 0.9)
    is_covered = (lower <= targets) & (targets <= upper)
    is_counted = np.isfinite(targets) & (draws != targets[:, None]).any(axis=1)
    spreads = np.where(is_counted, draws.std(axis=1, dtype=float), np.nan)
    threshold = np.nanquantile(spreads, 0.7) if is_counted.any() else np.inf
    selections = {"": is_counted, "_most_uncertain": spreads >= threshold}
    return {
        f"conformal_coverage_90{suffix}": Estimate.from_ratio(
            (is_covered & selection).sum(axis=1), selection.sum(axis=1), cases.clusters
        )
        for suffix, selection in selections.items()
    }


def subsample_values(
    targets: np.ndarray, draws: np.ndarray, case_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns some values of each case, as `(cases, values)` and `(cases, draws, values)`.

    Args:
        targets: Shaped `(cases, ...)`.
        draws: Shaped `(cases, draws, ...)`.
        case_count: The number of cases in the whole calibration set, which share one budget.
        rng: Chooses each case's values.
    """
    targets, draws = targets.reshape(len(targets), -1), draws.reshape(*draws.shape[:2], -1)
    count = max(1, _MAX_DRAWN_VALUES // (case_count * draws.shape[1]))
    if targets.shape[1] <= count:
        return targets, draws
    indices = np.sort([rng.choice(targets.shape[1], count, replace=False) for _ in targets])
    return np.take_along_axis(targets, indices, 1), np.take_along_axis(draws, indices[:, None], 2)
