"""Classical estimates of the targets, against which the draws' mean is compared."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from keras_cycle.axes import AxisSpec
from keras_cycle.diagnostics.cases import Cases
from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.statistics.informed import Measurements
from keras_cycle.operators import LinearOperator, Operator
from keras_cycle.regression import fit_ridge

_MAX_VALUES, _CASE_COUNT_RANGE = 2**20, (10, 2000)
_MAX_INVERTED_VALUES = 2**20  # The pseudoinverse may be iterative.
_MAX_REGRESSED_VALUES, _MIN_REGRESSED_CASES = 1024, 30
_FOLD_COUNT = 4


@dataclasses.dataclass(frozen=True)
class Baseline:
    """One classical estimate's accuracy.

    Attributes:
        name: Such as "cubic interpolation".
        rmse: Its root mean squared error.
        error_ratio: The error of the draws' mean over that error, on the same cases.
    """

    name: str
    rmse: Estimate
    error_ratio: Estimate


def compare_baselines(
    cases: Cases,
    measurements: Measurements,
    operator: Operator | None,
    user_estimates: np.ndarray | None,
) -> list[Baseline]:
    """Returns each baseline that applies, the most accurate first.

    Args:
        cases: At most 2,000 of them are compared.
        measurements: Their measurements.
        operator: Adds its pseudoinverse, if it is linear.
        user_estimates: A further estimate of every target.
    """
    indices = cases.select_evenly(int(np.clip(_MAX_VALUES // cases.size, *_CASE_COUNT_RANGE)))
    targets = np.where(cases.missing[indices], np.nan, cases.targets[indices].astype(float))
    measured = Measurements(measurements.values[indices].astype(float), measurements.axes)
    estimates = dict(
        _compute_estimates(targets, measured, cases.axes, operator, cases.groups[indices])
    )
    if user_estimates is not None:
        estimates["your baseline"] = user_estimates[indices]

    def sum_squared_errors(values: np.ndarray) -> np.ndarray:
        squares = np.where(np.isnan(targets), 0, np.square(values - targets))
        return squares.reshape(len(targets), -1).sum(axis=1)

    errors = sum_squared_errors(np.stack([cases.draws[i].mean(0, float) for i in indices]))
    counts = np.isfinite(targets).reshape(len(targets), -1).sum(axis=1)
    baselines = [
        Baseline(
            name,
            Estimate.from_ratio(baseline_errors, counts, cases.clusters[indices]).sqrt(),
            Estimate.from_ratio(errors, baseline_errors, cases.clusters[indices]).sqrt(),
        )
        for name, values in estimates.items()
        if np.isfinite(baseline_errors := sum_squared_errors(values)).all()
    ]
    return sorted(baselines, key=lambda baseline: baseline.rmse.value)


def _compute_estimates(
    targets: np.ndarray,
    measurements: Measurements,
    axes: AxisSpec,
    operator: Operator | None,
    groups: np.ndarray,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields named estimates of `targets`. What is learned comes from other groups' targets."""
    labels = np.unique(groups, return_inverse=True)[1]
    folds = (labels if labels.max() else np.arange(len(labels))) % _FOLD_COUNT
    if folds.any():
        yield "the average target", _predict_out_of_fold(targets, folds, None)
    if len(targets) >= _MIN_REGRESSED_CASES and targets[0].size <= _MAX_REGRESSED_VALUES:
        regressors = measurements.values.reshape(len(targets), -1)[:, :_MAX_REGRESSED_VALUES]
        yield "linear regression", _predict_out_of_fold(targets, folds, _standardize(regressors))

    fields = measurements.axes.to_canonical(measurements.values, np)
    *shape, channel_count = axes.get_canonical_shape(targets.shape[1:])
    is_field = len(shape) == fields.ndim - 2 > 0 and fields.shape[-1] >= channel_count
    if is_field and np.less_equal(fields.shape[1:-1], shape).all():
        resized = np.stack([_interpolate(field[..., :channel_count], shape) for field in fields])
        is_resized = fields.shape[1:-1] != tuple(shape) or np.isnan(fields).any()
        name = "cubic interpolation" if is_resized else "the measurement itself"
        yield name, axes.from_canonical(resized, np)
    if (
        isinstance(operator, LinearOperator)
        and operator.is_linear
        and targets.size <= _MAX_INVERTED_VALUES
    ):
        values = np.nan_to_num(measurements.values)
        values = values.reshape(
            -1, *operator.measure_noise_free(np.zeros_like(targets[:1])).shape[1:]
        )
        yield "the pseudoinverse", operator.apply_pseudoinverse(values, targets.shape[1:])


def _predict_out_of_fold(
    targets: np.ndarray, folds: np.ndarray, regressors: np.ndarray | None
) -> np.ndarray:
    """Predicts each fold from the others: by ridge regression, or else by their mean."""
    rows = np.ma.masked_invalid(targets.reshape(len(targets), -1))
    predictions = np.empty(rows.shape)
    for fold in np.unique(folds):
        training = rows[folds != fold]
        predictions[folds == fold] = means = training.mean(axis=0).filled(training.mean())
        if regressors is not None and len(training) > 1:
            fit = fit_ridge(regressors[folds != fold], training.filled(means))
            predictions[folds == fold] = regressors[folds == fold] @ fit.weights + fit.intercept
    return predictions.reshape(targets.shape)


def _standardize(rows: np.ndarray) -> np.ndarray:
    """Gives each column zero mean and unit variance, with zero where a value is missing."""
    masked = np.ma.masked_invalid(rows)
    return ((masked - masked.mean(axis=0)) / masked.std(axis=0)).filled(0)


def _interpolate(field: np.ndarray, spatial_shape: list[int]) -> np.ndarray:
    """Resizes `(*spatial, channels)` by cubic splines, with the nearest value in place of NaN."""
    channels = []
    for channel in np.moveaxis(field, -1, 0):
        if (is_missing := np.isnan(channel)).any():
            nearest = ndimage.distance_transform_edt(is_missing, None, False, True)
            channel = np.nan_to_num(channel[*nearest])  # Nothing is near in an empty channel.
        factors = np.divide(spatial_shape, channel.shape)
        channels.append(ndimage.zoom(channel, factors, order=3, mode="reflect", grid_mode=True))
    return np.stack(channels, axis=-1)
