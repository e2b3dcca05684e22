"""Statistics that use more than the members: the measurement, its operator, a user's function."""

import annotationlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.complex_values import to_real_channels
from keras_cycle.diagnostics.cases import Batch, to_canonical_members
from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.statistics.deviations import (
    Deviations,
    Normalizer,
    divide_no_nan,
    find_coarsest_dtype,
    flatten_members,
)
from keras_cycle.diagnostics.statistics.fixed import Statistic, StatisticValues, average_blocks
from keras_cycle.operators import Operator

USER_FAMILY = "yours"
MISFIT = Statistic(
    "misfit to the measurement",
    "measurement",
    "the draws fit the measurement more closely than its noise allows",
    "the draws stray too far from the measurement",
)
SIMILARITY = Statistic(
    "likeness to the measurement",
    "measurement",
    "the draws follow the measurement too little",
    "the draws follow the measurement too much",
)


@dataclasses.dataclass(frozen=True)
class Measurements:
    """Every case's measurement, `(cases, ...)` in the user's layout, and the axes of one.

    Attributes:
        covariates: The sampler's further inputs, each `(cases, ...)`.
    """

    values: np.ndarray
    axes: AxisSpec
    covariates: Sequence[np.ndarray] = ()


class MisfitStatistic:
    """Applies `operator` to every member, and compares the result with the measurement.

    `pilot` and `dtype` are as for `Normalizer`.
    """

    def __init__(
        self, operator: Operator, measurements: Measurements, pilot: Batch, dtype: np.dtype
    ) -> None:
        self._operator, self._measurements = operator, measurements
        self._sums = np.zeros((3, len(measurements.values)))
        dtype = find_coarsest_dtype(measurements.values[pilot.case_indices], initial=dtype)
        predicted, _ = self._apply_operator(pilot)
        self._normalizer = Normalizer(predicted, measurements.axes, dtype, is_derived=True)

    def __call__(self, batch: Batch) -> StatisticValues:
        """Yields the misfit, `(cases, members)`, and accumulates it for `compute_scores`."""
        predicted, measured = self._apply_operator(batch)
        errors = flatten_members(predicted.members - measured)
        squares = np.vecdot(errors, errors)
        value_counts = flatten_members(~predicted.missing[:, None]).sum((1, 2))
        self._sums[:, batch.case_indices] = squares[:, 0], squares[:, 1:].mean(1), value_counts

        offset = predicted.members.mean(1, keepdims=True) - measured
        offset = to_canonical_members(offset, self._measurements.axes) / self._normalizer.scale
        values = flatten_members(self._normalizer.compute_deviations(predicted).values)
        # The squared misfit, less the term that all members share.
        yield MISFIT, np.vecdot(values, values + 2 * flatten_members(offset))

    def compute_scores(self, groups: np.ndarray) -> dict[str, Estimate]:
        """Returns the RMS misfit of the draws, and that of the targets, which is the noise."""
        target_squares, draw_squares, value_counts = self._sums
        return {
            "draw_misfit": Estimate.from_ratio(draw_squares, value_counts, groups).sqrt(),
            "target_misfit": Estimate.from_ratio(target_squares, value_counts, groups).sqrt(),
        }

    def _apply_operator(self, batch: Batch) -> tuple[Batch, np.ndarray]:
        """Returns the members' noise-free measurements, and the real ones as `(cases, 1, ...)`."""
        members = batch.members
        predicted = self._operator.measure_noise_free(members.reshape(-1, *members.shape[2:]))
        measured = self._measurements.values[batch.case_indices, None].astype(np.float64)
        if np.squeeze(predicted[0]).shape != np.squeeze(measured[0]).shape:
            raise ValueError(
                f"{self._operator!r} makes measurements of shape {predicted.shape[1:]} from these "
                f"targets. Received: measurements of shape {measured.shape[2:]}"
            )
        predicted = predicted.reshape(*members.shape[:2], *measured.shape[2:])
        is_known = np.isfinite(measured + predicted.sum(1, keepdims=True))
        if batch.missing.any():  # NaN marks each measured value that depends on a missing one.
            marked = self._operator.forward(np.where(batch.missing, np.nan, members[:, 0]))
            marked = to_real_channels(np.asarray(marked), self._measurements.axes)
            is_known &= np.isfinite(marked).reshape(measured.shape)
        return (
            Batch(batch.case_indices, np.where(is_known, predicted, 0), ~is_known[:, 0]),
            np.where(is_known, measured, 0),
        )


class UserStatistic:
    """Applies `function(targets)` or `function(measurements, targets)` to every member.

    `pilot` and `dtype` are as for `Normalizer`.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        measurements: Measurements,
        pilot: Batch,
        dtype: np.dtype,
    ) -> None:
        self._statistic = Statistic.for_level(str(name), USER_FAMILY)
        self._function, self._measurements = function, measurements.values
        self._takes_measurements = _count_required_arguments(function) > 1
        outputs = self._evaluate(pilot)
        dtype = find_coarsest_dtype(outputs.members, initial=dtype)
        self._normalizer = Normalizer(outputs, AxisSpec(""), dtype, is_derived=True)

    def __call__(self, batch: Batch) -> StatisticValues:
        deviations = self._normalizer.compute_deviations(self._evaluate(batch))
        yield self._statistic, deviations.values[..., 0]

    def _evaluate(self, batch: Batch) -> Batch:
        """Returns the function's outputs, as a batch of scalar cases."""
        case_count, member_count = batch.members.shape[:2]
        arguments = [batch.members.reshape(-1, *batch.members.shape[2:]).copy()]
        if self._takes_measurements:
            arguments.insert(0, self._measurements[np.repeat(batch.case_indices, member_count)])
        outputs = np.asarray(self._function(*arguments), np.float64)
        expected_size = case_count * member_count
        if outputs.size != expected_size or not np.isfinite(outputs).all():
            cause = "NaN or infinity" if outputs.size == expected_size else f"shape {outputs.shape}"
            raise ValueError(
                f"The statistic {self._statistic.name!r} must return one finite number for each of "
                f"the {expected_size} targets that it is given. Received: {cause}"
            )
        outputs = outputs.reshape(case_count, member_count)
        return Batch(batch.case_indices, outputs, np.zeros(case_count, bool))


def compute_similarity(
    deviations: Deviations, measurements: np.ndarray, axes: AxisSpec
) -> StatisticValues:
    """Yields each member's covariance with a measurement on the same grid, or a coarser one."""
    spatial_axes = deviations.spatial_axes
    if not spatial_axes or axes.spatial_rank != len(spatial_axes):
        return
    measured = to_canonical_members(measurements[:, None], axes)
    factors, remainders = np.divmod(deviations.exact.shape[2:-1], measured.shape[2:-1])
    if remainders.any() or measured.shape[-1] != deviations.exact.shape[-1]:
        return
    pooled = deviations.quantize(average_blocks(deviations.exact, factors.tolist()))
    is_finite = np.isfinite(measured)
    total = np.nansum(measured, spatial_axes, np.float64, keepdims=True)
    mean = divide_no_nan(total, is_finite.sum(spatial_axes, keepdims=True))
    centred = np.where(is_finite, measured - mean, 0)
    yield SIMILARITY, np.vecdot(flatten_members(pooled), flatten_members(centred))


def _count_required_arguments(function: Callable[..., Any]) -> int:
    # An annotation may name something that is imported only under TYPE_CHECKING.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in signature.parameters.values()
    )
