"""From a recipe and data to a compiled model."""

import contextlib
import math
import os
import random
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.backend.keras_internals import list_layers
from keras_cycle.complex_values import is_complex, to_real_channels
from keras_cycle.data.storage import select_evenly
from keras_cycle.models import CycleModel
from keras_cycle.models.inputs import check_arrays, check_training_arrays, to_array
from keras_cycle.models.sampling.limits import MeasurementLimits
from keras_cycle.models.training.batches import check_pairs, read_cases
from keras_cycle.names import require_known
from keras_cycle.operators import Operator
from keras_cycle.registry.finding import find
from keras_cycle.registry.packing import plan_packing
from keras_cycle.registry.recipe import Recipe
from keras_cycle.registry.task import Task
from keras_cycle.support import infer_support

_PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")
# How much of the data is read for its shapes, its scaling and the linear baseline.
_MAX_SAMPLED_CASES = 8192
_MAX_SAMPLED_VALUES = 2**22


def build(
    recipe: str | os.PathLike | type[Recipe],
    measurements: Any,
    targets: Any = None,
    *,
    operator: Operator | None = None,
    covariates: Any = (),
    axes: str | AxisSpec | None = None,
    preset: str = "small",
    bounds: Sequence[Any] | None = None,
    quantization_step: Any = None,
    atoms: Sequence[float] | None = None,
    patches: bool = False,
    backbone: keras.Model | None = None,
    seed: int | None = None,
    precision: str | None = None,
    slice_size: int | None = None,
    **settings: Any,
) -> CycleModel:
    """Builds and compiles a recipe's model for this data.

    Args:
        recipe: A recipe's name, the path of a Python file that defines one, or its class.
        measurements: Training measurements, cases first; `None` for a model of the targets alone;
            or, with no `targets`, a dataset of pairs or a simulator, as for `CycleModel.fit`.
        targets: Their targets. The scaling is taken from both, and kept inside the model.
        operator: What made the measurements, if that is known.
        covariates: Further inputs: an array or a list of them. Each is a field on the targets' or
            the measurements' grid, or a vector; one for each case, or one for all, which is
            stored in the model. In all the arrays, NaN or a mask marks missing values.
        axes: The axes of one target, such as `X` for a signal or `ZYX` for a volume; see
            `AxisSpec`. By default, its rank gives `F`, `YX` or `YXC`. The measurements follow it.
        preset: `tiny` (for tests), `small` (minutes on a CPU) or `paper` (for a GPU).
        bounds: The minimum and the maximum value of a target: each `None`, a number, or one for
            each channel. Draws keep within them. The calibrated recipes infer them by default.
        quantization_step: The spacing of the targets' values, or 0. By default it is inferred.
        atoms: Values that the targets take exactly, with positive probability. Likewise.
        patches: Whether the cases are patches of larger inputs. If the recipe allows, the model
            then samples inputs of any size.
        backbone: A pretrained Keras model whose features a calibrated recipe's conditioner adds to
            its own. It takes measurements in their own units, with a last axis of channels.
        seed: Fixes the first weights, the shuffling and the noise in training.
        precision: `float32`, `mixed_bfloat16` or `mixed_float16`. By default, Keras's policy.
        slice_size: As for `CycleModel`.
        **settings: The recipe's settings, over the preset's.

    Returns:
        A built and compiled model, whose `fit` defaults to the recipe's `batch_size`, and to
        `epochs` if that setting was given.
    """
    recipe_class = find(recipe)
    if targets is None:
        measurements, targets = read_cases(measurements, _MAX_SAMPLED_CASES, _MAX_SAMPLED_VALUES)
    if is_complex(measurements := to_array(measurements)):
        target_axes = AxisSpec.resolve(axes, np.shape(targets)[1:], "the targets")
        measurements = to_real_channels(measurements, target_axes)
    measurements, targets = check_pairs(measurements, targets)
    axes = AxisSpec.resolve(axes, targets.shape[1:], "the targets")
    measurement_axes = _resolve_measurement_axes(axes, measurements, targets, operator)
    canonical_shapes = (
        measurement_axes.get_canonical_shape(measurements.shape[1:]),
        axes.get_canonical_shape(targets.shape[1:]),
    )
    data_defaults = recipe_class.choose_defaults(preset, *canonical_shapes)
    configured = recipe_class.configure(preset, **data_defaults | settings)

    count = min(_MAX_SAMPLED_CASES, max(16, _MAX_SAMPLED_VALUES // math.prod(targets.shape[1:])))
    case_indices = select_evenly(len(targets), count)
    sampled_measurements, sampled_targets = check_arrays(
        measurements[case_indices], targets[case_indices]
    )
    check_training_arrays(sampled_measurements, sampled_targets, measurement_axes, axes)
    canonical_targets = axes.to_canonical(np.asarray(sampled_targets, "float32"), np)
    support = infer_support(canonical_targets, bounds, quantization_step, atoms)
    packing, packed_inputs = plan_packing(
        measurements, targets, covariates, measurement_axes, axes, case_indices
    )
    task = Task(
        measurement_axes.to_canonical(np.asarray(sampled_measurements, "float32"), np),
        canonical_targets,
        operator,
        preset,
        None if bounds is None else support.bounds,
        patches and configured.any_size,
        axes,
        support,
        packing,
        packed_inputs,
        backbone=backbone,
    )
    is_shift_invariant = operator is None or operator.with_axes(axes).get_strides()
    if task.patches and not (task.strides and is_shift_invariant):
        raise ValueError(
            "`patches` needs targets that are a whole factor larger than their measurements, and a "
            f"shift-invariant operator. Received: {targets.shape[1:]} and {measurements.shape[1:]}"
        )
    with _use_seed(seed), _use_precision(precision):
        model = configured.build(task)
        if packing and not model.frame.packing:
            raise ValueError(
                "Covariates and missing values need a recipe whose frame comes from its `Task`, or "
                f"passes through `task.wrap_frame`. Received: {recipe_class.name}"
            )
        if backbone is not None and backbone not in list_layers(model.table):
            raise ValueError(
                "A `backbone` needs a calibrated recipe, or one that calls "
                f"`task.attach_backbone`. Received: {recipe_class.name}"
            )
        model.axes, model.measurement_axes, model.any_size = axes, measurement_axes, task.patches
        model.batch_size = configured.batch_size
        model.epochs = configured.epochs if "epochs" in settings else None
        model.slice_size = model.slice_size if slice_size is None else slice_size
        model.measurement_range = tuple(float(f(task.measurements)) for f in (np.nanmin, np.nanmax))
        model.measurement_limits = MeasurementLimits.estimate(task.measurements)
        model.build((None, *measurements.shape[1:]), (None, *targets.shape[1:]))
    return model


def _resolve_measurement_axes(
    axes: AxisSpec, measurements: Any, targets: Any, operator: Operator | None
) -> AxisSpec:
    """A flat measurement of a signal is a signal only if the two grids can line up."""
    derived = axes.derive_for_rank(len(measurements.shape) - 1)
    if derived != AxisSpec("X"):
        return derived
    lengths = (measurements.shape[1], *axes.get_spatial_shape(targets.shape[1:]))
    is_matrix_product = operator is not None and operator.get_matrix() is not None
    return AxisSpec("F") if is_matrix_product or max(lengths) % min(lengths) else derived


@contextlib.contextmanager
def _use_seed(seed: int | None) -> Iterator[None]:
    """Keras takes its default seeds from Python's generator, which is the user's to keep."""
    if seed is None:
        yield
        return
    state = random.getstate()
    random.seed(int(seed))
    try:
        yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def _use_precision(precision: str | None) -> Iterator[None]:
    """Layers keep the policy that they were made under, so the user's can be put back."""
    if precision is not None:
        require_known("precision", precision, _PRECISIONS)
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision or previous_policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)
