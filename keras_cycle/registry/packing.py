"""Decides from the training data what a model's packed inputs hold."""

from typing import Any

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.data import missing
from keras_cycle.data.covariates import Grid, GridName, list_covariates, resolve_covariate
from keras_cycle.data.packing import Packing, collect_static_arrays, find_measured_values
from keras_cycle.data.storage import Cases
from keras_cycle.models.inputs import check_missing_values


def plan_packing(
    measurements: Cases,
    targets: Cases,
    covariates: Any,
    measurement_axes: AxisSpec,
    axes: AxisSpec,
    case_indices: np.ndarray,
) -> tuple[Packing | None, np.ndarray | None]:
    """Returns the packing, and the canonical packed inputs of the cases at `case_indices`.

    Both are `None` for data with no covariates and no missing values. The other arguments are
    those of `build`.
    """
    measurement_shape = measurement_axes.get_canonical_shape(measurements.shape[1:])
    target_shape = axes.get_canonical_shape(targets.shape[1:])
    packing = Packing(measurement_axes, axes, measurement_shape, target_shape, [], [], False)
    grids: dict[GridName, Grid] = {
        "target": Grid(axes, np.array([target_shape[:-1]]), packing.strides or 1),
        "measurement": Grid(measurement_axes, np.array([measurement_shape[:-1]])),
    }
    resolved = [resolve_covariate(s, len(targets), grids) for s in list_covariates(covariates)]

    def is_incomplete(array: Any, indices: np.ndarray = case_indices) -> bool:
        # A lazy array may not know, as when its gaps come from an operator.
        return missing.has_missing_values(array) or bool(np.isnan(array[indices]).any())

    packing.has_target_mask = is_incomplete(targets)
    packing.incomplete_inputs = [is_incomplete(measurements)]
    for covariate in resolved:
        source = covariate.source
        channel_count = source.get_axes().get_channel_count(source.array.shape[1:])
        packing.covariates.append((covariate.grid, channel_count))
        indices = covariate.map_case_indices(case_indices)[: len(source)]
        packing.incomplete_inputs.append(is_incomplete(source.array, indices))
    if not (resolved or packing.has_target_mask or packing.incomplete_inputs[0]):
        return None, None

    check_missing_values(measurements, "measurements", are_allowed=True)
    check_missing_values(targets, "targets", are_allowed=True)
    domain = missing.find_domain(targets) if packing.has_target_mask else None
    packing.static_arrays = collect_static_arrays(resolved, domain, axes)
    inputs = packing.pack(measurements, covariates, targets, "`covariates`")[case_indices]
    inputs = np.asarray(inputs, "float32")
    inputs = measurement_axes.derive_for_rank(inputs.ndim - 1).to_canonical(inputs, np)
    if packing.has_target_mask and packing.strides:
        is_measured = find_measured_values(inputs[..., : measurement_shape[-1]], target_shape)
        is_missing = axes.to_canonical(np.isnan(targets[case_indices]), np)
        packing.is_measured_only = bool((is_measured | is_missing).all())
    return packing, inputs
