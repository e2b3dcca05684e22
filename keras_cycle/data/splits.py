"""Builds the splits as lazy arrays of cases or patches."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from keras_cycle.axes import Shape
from keras_cycle.data.augmentation import are_covariates_scalar, find_valid_transforms
from keras_cycle.data.geometry import Geometry, plan_geometry
from keras_cycle.data.local_regression import Batch, LocalRegression
from keras_cycle.data.packing import DOMAIN
from keras_cycle.data.pairs import Pairs
from keras_cycle.data.partition import Partition, partition_data
from keras_cycle.data.resimulation import resimulate
from keras_cycle.data.sources import format_shape
from keras_cycle.data.split_builder import MAX_AUGMENTED_CASES, Split, SplitBuilder

LARGEST_WHOLE_SIDE = 64
_CORRELATION_CASES = 64
_REGRESSION_CELLS = 2**15


@dataclasses.dataclass(frozen=True)
class SplitPolicy:
    """The optional steps of `split`. With all of them off, it splits as version 0.2.0 did.

    Attributes:
        detect_dependence: Hold out contiguous blocks if neighbouring cases are near-copies.
        validate_by_position: With few large cases, validate on slabs of every training case.
        anisotropic_patches: Allow patches, and strides inferred from pairs, to differ by axis.
        measure_with_halo: Cut patches from the whole case's measurement, instead of measuring
            each patch alone.
        augment: Enlarge a small training split by denser patches, flips and rotations.
        calibration_split: Hold out cases for conformal intervals, if the data is large enough.
    """

    detect_dependence: bool = True
    validate_by_position: bool = True
    anisotropic_patches: bool = True
    measure_with_halo: bool = True
    augment: bool = True
    calibration_split: bool = True


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The splits.

    Attributes:
        patch: The side of a target patch; its spatial shape if the sides differ; or `None` for
            whole cases.
        notes: Lines that tell the user what was done to the data.
        epoch_size: The number of training cases that count as one epoch: the whole cases, or the
            patches that overlap by half. Augmentation makes `train` longer than this.
        calibration: The cases for `model.calibrate`, or `None` if the data is too small.
        static_arrays: The static covariates and the mask of the values that exist in some target,
            both for whole cases. `train` stores them in the model.
    """

    train: Split
    validation: Split
    test: Split
    patch: int | Shape | None
    notes: list[str]
    epoch_size: int
    calibration: Split | None = None
    static_arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


def split(
    pairs: Pairs,
    seed: int = 0,
    patch: int | Sequence[int] | None = None,
    largest_whole: int = LARGEST_WHOLE_SIDE,
    policy: SplitPolicy | None = None,
) -> Dataset:
    """Holds out a tenth of the data each for validation, calibration and the test.

    Test data that `pairs` already has, such as published test files, is the test split.

    Args:
        pairs: From `read_pairs` or `pair`.
        seed: Fixes the splits and the operator's noise.
        patch: The side of a target patch, or one for each spatial axis; 0 keeps cases whole. By
            default, cases become patches if their sizes are mixed or they are large.
        largest_whole: The longest side of an image that is not large. The limit is 16 times this
            for a signal, and half of it for a volume.
        policy: Switches off optional steps.

    Returns:
        The splits, whose arrays keep the layout of `pairs.axes` and `pairs.measurement_axes`.
    """
    policy = policy or SplitPolicy()
    geometry = plan_geometry(pairs, patch, largest_whole, policy.anisotropic_patches)
    partition = partition_data(
        pairs,
        geometry,
        seed,
        policy.detect_dependence,
        policy.validate_by_position,
        policy.calibration_split,
    )
    builder = SplitBuilder(pairs, geometry, policy.measure_with_halo)
    test_builder = dataclasses.replace(builder, pairs=pairs.test or pairs)
    validation = builder.build_held_out(partition.validation, (seed, 1))
    test = test_builder.build_held_out(partition.test, (seed, 2))
    regions = partition.calibration
    calibration = None if regions is None else builder.build_held_out(regions, (seed, 3))

    steps = None if geometry.patch_shape is None else np.maximum(geometry.patch_shape, 2) // 2
    train = builder.build_training(partition.train, (seed, 0), steps)
    builder.require_agreement(train)
    if pairs.test is not None:
        test_builder.require_agreement(test)

    epoch_size, notes = len(train), []
    are_patches, is_aligned = steps is not None, _is_aligned(pairs, train)
    batches = [_read_batch(pairs, cases) for cases in (train, validation)] if is_aligned else []
    if are_patches and pairs.operator is None and not LocalRegression(*batches).is_local:
        notes.append(
            "The targets are poorly predicted by the measurements near them. If they depend on "
            "the whole measurement, as in tomography, use --patch 0."
        )
    if policy.augment and is_aligned and 2 * epoch_size <= MAX_AUGMENTED_CASES:
        transforms = find_valid_transforms(pairs, batches[0], batches[1], are_patches)
        if pairs.covariates:
            cases = train.take(_CORRELATION_CASES)
            if not are_covariates_scalar(pairs, cases.targets[:], [c[:] for c in cases.covariates]):
                transforms = transforms[:1]
        if steps is not None:
            max_count = MAX_AUGMENTED_CASES // len(transforms)
            steps = builder.reduce_steps(partition.train, steps, max_count)
        train = builder.build_training(partition.train, (seed, 0), steps, transforms)
        if len(transforms) > 1:
            notes.append(
                f"Training uses {len(transforms)} orientations, which validation supports."
            )
    elif policy.augment and (enlarged := resimulate(pairs, train, (seed, 0))) is not None:
        train = enlarged
        notes.append("Training flips, rotates and shifts the targets, and measures them again.")

    notes = [*_describe_splits(pairs, geometry, partition, train), *notes]
    sides = pairs.axes.get_spatial_shape(train.targets.shape[1:])
    patch_size = (sides[0] if len(set(sides)) == 1 else sides) if are_patches else None
    static_arrays = builder.collect_static_arrays()
    notes += _describe_side_inputs(pairs, static_arrays.get(DOMAIN))
    return Dataset(
        train, validation, test, patch_size, notes, epoch_size, calibration, static_arrays
    )


def _is_aligned(pairs: Pairs, cases: Split) -> bool:
    """Returns whether each measurement sample of `cases` covers a whole block of the target."""
    measurement_shape = pairs.measurement_axes.get_spatial_shape(cases.measurements.shape[1:])
    target_shape = pairs.axes.get_spatial_shape(cases.targets.shape[1:])
    return (
        len(measurement_shape) == len(target_shape) > 0
        and not np.mod(target_shape, measurement_shape).any()
        and (pairs.operator is None or pairs.operator.get_strides() is not None)
    )


def _read_batch(pairs: Pairs, cases: Split) -> Batch:
    """Reads enough of `cases` for a `LocalRegression`."""
    cell_count = math.prod(pairs.measurement_axes.get_spatial_shape(cases.measurements.shape[1:]))
    subset = cases.take(max(1, _REGRESSION_CELLS // cell_count))
    return Batch(
        pairs.measurement_axes.to_canonical(subset.measurements, np),
        pairs.axes.to_canonical(subset.targets, np),
    )


def _describe_side_inputs(pairs: Pairs, domain: np.ndarray | None) -> list[str]:
    notes = [
        f"Covariate {entry.source.label} is "
        + ("a vector" if entry.grid == "vector" else f"a field on the {entry.grid}s' grid")
        + (", the same for all cases." if entry.is_static else " for each case.")
        for entry in pairs.covariates
    ]
    if "targets" in pairs.incomplete_sources:
        notes.append("Missing target values are left out of training and of the audit.")
    if domain is not None:
        notes.append(
            f"{1 - domain.mean():.1%} of the values exist in no target; draws are NaN there."
        )
    return notes


def _describe_splits(
    pairs: Pairs, geometry: Geometry, partition: Partition, train: Split
) -> list[str]:
    source, pool = pairs.targets, pairs.pool
    regions = {
        "training": partition.train,
        "validation": partition.validation,
        "calibration": partition.calibration,
        "test": partition.test,
    }
    counts = ", ".join(
        f"{len(np.unique(part.case_indices)):,} {name}" for name, part in regions.items() if part
    )
    summary = f"{len(source):,} case{'s' * (len(source) > 1)} of {source.dtype.name}"
    summary += f" in {source.label}" + f": {counts}" * (not pairs.requires_split_by_position)
    notes = [f"{summary}.", *partition.notes]
    if pairs.test is not None:
        notes.append(f"The test split is {pairs.test.targets.label}.")
    if pool > 1:
        notes.append(f"Targets are pooled by {pool} (--pool {pool}); --pool 1 keeps their size.")
    stored_shape = source.get_spatial_shapes()[0]
    if geometry.patch_shape is not None:
        hint = "; --patch 0 keeps cases of one size whole" * (not pairs.requires_split_by_position)
        notes.append(f"Training on {len(train):,} patches{hint}.")
    elif (stored_shape % geometry.get_target_scales(pairs)).any():
        notes.append(f"Cases of {format_shape(stored_shape)} lose an edge that fills no block.")
    measurement_shape, target_shape = train.measurements.shape[1:], train.targets.shape[1:]
    notes.append(
        f"Measurements are {format_shape(measurement_shape)}, targets "
        f"{format_shape(target_shape)} (axes {pairs.axes})."
    )
    return notes
