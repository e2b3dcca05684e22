"""Intervals, exceedance probabilities, region means and p-values of new cases."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.data.storage import iterate_chunks
from keras_cycle.diagnostics.cases import as_real_array, fill_masked
from keras_cycle.diagnostics.conformal import ConformalCalibrator
from keras_cycle.diagnostics.interval_table import find_level_index
from keras_cycle.diagnostics.ood import OODDetector

_MIN_OOD_CASES = 50  # Fewer give no p-value below 0.02.


class Summarizer:
    """Computes what `sample` writes beside the mean and the standard deviation.

    >>> summarizer = Summarizer(2, "X", region_labels=[1, 1, 2], exceedance_threshold=2.5)
    >>> outputs = summarizer.summarize(None, np.array([[1.0, 2.0, 3.0], [3.0, 4.0, 5.0]]))
    >>> outputs["region_mean"], outputs["region_exceedance_probability"]
    (array([2.5, 4. ], dtype=float32), array([0.5, 1. ], dtype=float32))

    Args:
        num_draws: The number of draws of each case.
        axes: The axes of one target.
        calibrator: Gives `lower` and `upper`.
        ood_detector: Gives `ood_p_value`.
        confidence_level: The level of the intervals of values and of regions.
        region_labels: Shaped as one target, or as its spatial axes for a mean of each channel.
            Each whole number from 0 up is a region; negative values and NaN belong to none.
        exceedance_threshold: Gives the fraction of draws that exceed it.

    Attributes:
        notes: Lines that say why an output is omitted, or does not have its stated level.
        region_labels: The label of each region in ascending order, or `None`.
    """

    def __init__(
        self,
        num_draws: int,
        axes: str | AxisSpec,
        calibrator: ConformalCalibrator | None = None,
        ood_detector: OODDetector | None = None,
        confidence_level: float = 0.9,
        region_labels: ArrayLike | None = None,
        exceedance_threshold: float | None = None,
    ) -> None:
        find_level_index(confidence_level)
        if exceedance_threshold is not None and not math.isfinite(exceedance_threshold):
            raise ValueError(
                f"`exceedance_threshold` must be finite. Received: {exceedance_threshold}"
            )
        self._num_draws, self._axes, self._level = num_draws, AxisSpec(str(axes)), confidence_level
        self._calibrator, self._ood_detector = calibrator, ood_detector
        self._threshold = exceedance_threshold
        self._regions = None if region_labels is None else _Regions(region_labels)
        self.region_labels = None if self._regions is None else self._regions.labels
        self.notes = self._list_notes()

    def check_target_shape(self, target_shape: Shape) -> None:
        """Raises `ValueError` unless `region_labels` fits a target of this shape."""
        shapes = dict.fromkeys([self._axes.get_spatial_shape(target_shape), tuple(target_shape)])
        if self._regions is not None and self._regions.shape not in shapes:
            raise ValueError(
                "`region_labels` must lie on the target's grid, with shape "
                f"{' or '.join(map(str, filter(None, shapes)))}. Received: {self._regions.shape}"
            )

    def summarize(self, measurement: ArrayLike | None, draws: ArrayLike) -> dict[str, np.ndarray]:
        """Returns `summarize_batch` of one case, without the axis of cases anywhere."""
        measurements = np.asanyarray(measurement)[None]
        outputs = self.summarize_batch(measurements, np.asanyarray(draws)[None])
        return {name: values[0, ...] for name, values in outputs.items()}

    def summarize_batch(self, measurements: np.ndarray, draws: ArrayLike) -> dict[str, np.ndarray]:
        """Returns the float32 outputs of docs/intervals.md that apply, each with its cases first.

        Args:
            measurements: Shaped `(cases, ...)`. Only the `ood_detector` reads them.
            draws: Shaped `(cases, num_draws, *target_shape)`. They may be memory-mapped.
        """
        draws, outputs = as_real_array(fill_masked(draws), "draws"), {}
        self.check_target_shape(draws.shape[2:])
        if self._calibrator is not None and self._num_draws > 1:
            outputs["lower"], outputs["upper"] = self._calibrator.compute_interval(
                draws, self._level
            )
        if self._ood_detector is not None:
            outputs["ood_p_value"] = self._ood_detector.compute_p_values(measurements)
        if self._threshold is not None:
            outputs["exceedance_probability"] = _compute_exceedance(draws, self._threshold)
        if self._regions is not None:
            means = self._regions.compute_means(draws, self._axes)
            # The k-th lowest of P right draws exceeds the truth with probability k / (P + 1).
            levels = (1 - self._level) / 2, (1 + self._level) / 2
            lower, upper = np.quantile(means, levels, axis=1, method="weibull")
            outputs |= {"region_draws": means, "region_mean": means.mean(axis=1)}
            outputs |= {"region_lower": lower, "region_upper": upper}
            if self._threshold is not None:
                outputs["region_exceedance_probability"] = _compute_exceedance(
                    means, self._threshold
                )
        return {name: values.astype(np.float32, copy=False) for name, values in outputs.items()}

    def _list_notes(self) -> list[str]:
        notes, num_draws = [], self._num_draws
        if self._calibrator is None:
            names = "lower and upper" if self._ood_detector else "lower, upper and ood_p_value"
            notes.append(
                f"The model has no conformal calibration, so {names} are omitted. `train` "
                "calibrates a model if its data allows; in Python, call `model.calibrate`."
            )
        elif num_draws < 2:
            notes.append("lower and upper are omitted: an interval takes at least 2 draws.")
        elif limitation := self._calibrator.describe_limitation(self._level):
            notes.append(limitation)
        if self._ood_detector is None and self._calibrator is not None:
            notes.append("ood_p_value is omitted: `model.calibrate` had no training_measurements.")
        if self._ood_detector and (count := self._ood_detector.case_count) < _MIN_OOD_CASES:
            notes.append(
                f"ood_p_value is never below {1 / (count + 1):.2g}: the calibration split has "
                f"{count} case{'s' * (count > 1)}."
            )
        required_count = math.ceil(round(2 / (1 - self._level), 6)) - 1
        if self._regions is not None and num_draws < required_count:
            notes.append(
                f"The regions' {100 * self._level:g}% intervals take at least {required_count} "
                f"draws. With {num_draws} they run from the lowest draw to the highest, and hold "
                f"the truth {(num_draws - 1) / (num_draws + 1):.0%} of the time."
            )
        return notes


class _Regions:
    """Validated labels, as a sparse `(regions, values)` matrix of membership."""

    def __init__(self, labels: ArrayLike) -> None:
        labels = as_real_array(fill_masked(labels), "region_labels")
        (indices,) = np.nonzero(labels.ravel() >= 0)
        values = labels.ravel()[indices].astype(float)
        if not len(values) or not (np.isfinite(values) & (values == np.rint(values))).all():
            raise ValueError(
                "`region_labels` must hold whole numbers, and some of 0 or more. "
                f"Received: {'other values' if len(values) else 'no region'}"
            )
        self.shape = labels.shape
        self.labels, rows = np.unique(values.astype(int), return_inverse=True)
        self._membership = sparse.csr_array(
            (np.ones(len(rows)), (rows, indices)), (len(self.labels), labels.size)
        )

    def compute_means(self, draws: np.ndarray, axes: AxisSpec) -> np.ndarray:
        """Returns `(cases, draws, regions[, channels])`, leaving out values that are NaN."""
        rows, means = draws.reshape(-1, *draws.shape[2:]), []
        is_by_channel = self.shape != rows.shape[1:]
        for chunk in iterate_chunks(len(rows), rows.shape[1:]):
            values = rows[chunk]
            if is_by_channel:
                values = np.moveaxis(axes.to_canonical(values, np), -1, 1)
            columns = values.reshape(-1, math.prod(self.shape)).T
            is_valid = ~np.isnan(columns)
            with np.errstate(invalid="ignore"):
                sums = self._membership @ np.where(is_valid, columns, 0)
                means.append((sums / (self._membership @ is_valid)).T)
        by_channel = np.concatenate(means).reshape(*draws.shape[:2], -1, len(self.labels))
        return by_channel.swapaxes(2, 3) if is_by_channel else by_channel[:, :, 0]


def _compute_exceedance(draws: np.ndarray, threshold: float) -> np.ndarray:
    """Returns the fraction of `(cases, draws, ...)` above `threshold`: NaN if a draw is NaN."""
    counts = np.zeros((len(draws), *draws.shape[2:]), np.float32)
    for chunk in iterate_chunks(draws.shape[1], counts.shape):
        values = draws[:, chunk]
        counts += np.where(np.isnan(values), np.float32(np.nan), values > threshold).sum(axis=1)
    return counts / draws.shape[1]
