"""The splitting rule: which cases, or which parts of cases, train, validate, test and calibrate.

Each held-out split is a tenth of the data. Independent units are shuffled. Along a sequence whose
neighbours are dependent, be it the cases or a spatial axis, evenly spread blocks are held out, and
a gap beside each is discarded. A calibration block adjoins a test block: neither affects the model.
"""

import contextlib
import dataclasses

import numpy as np

from keras_cycle.data.dependence import estimate_dependence_range
from keras_cycle.data.geometry import Geometry
from keras_cycle.data.pairs import Pairs
from keras_cycle.data.patches import Regions
from keras_cycle.data.storage import select_evenly

type _Intervals = list[range]

_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT_CASES = 2000
# Gaps may take the first fraction of a sequence, and the second to give a split `_MIN_BLOCKS`.
_GAP_FRACTION, _MAX_GAP_FRACTION = 0.1, 0.4
_MIN_BLOCKS = 3
# Fewer validation cases than this are replaced by slabs of the training cases, if those are at
# least so many patches long.
_MIN_VALIDATION_CASES = 3
_MIN_PATCHES_PER_VALIDATED_CASE = 6
# The calibration split is omitted unless training keeps this fraction of its data.
_MIN_KEPT_FRACTION = 0.7
# Of many independent cases it needs fewer than a tenth: 500 resolve a p-value of 0.002.
_CALIBRATION_FRACTION, _CALIBRATION_CASE_RANGE = 0.05, (100, 500)


@dataclasses.dataclass(frozen=True)
class Partition:
    """The regions of each split, with lines that tell the user how they were chosen.

    The regions of `test` index `pairs.test` if there is one.
    """

    train: Regions
    validation: Regions
    test: Regions
    calibration: Regions | None
    notes: list[str]


def partition_data(
    pairs: Pairs,
    geometry: Geometry,
    seed: int,
    detect_dependence: bool,
    validate_by_position: bool,
    calibration_split: bool,
) -> Partition:
    """Divides `pairs` into splits. The arguments are those of `split` and `SplitPolicy`."""
    arguments = pairs, geometry, seed, detect_dependence, validate_by_position
    partition = _create_partition(*arguments, has_calibration=False)
    if not calibration_split:
        return partition
    with contextlib.suppress(ValueError):  # The data is too small for a further split.
        calibrated = _create_partition(*arguments, has_calibration=True)
        if _count_cells(calibrated.train) >= _MIN_KEPT_FRACTION * _count_cells(partition.train):
            return calibrated
    note = "The data is too small for a calibration split: the model gets no conformal intervals."
    return dataclasses.replace(partition, notes=[*partition.notes, note])


def _count_cells(regions: Regions) -> int:
    return int(regions.sizes.prod(axis=1).sum())


def _create_partition(
    pairs: Pairs,
    geometry: Geometry,
    seed: int,
    detect_dependence: bool,
    validate_by_position: bool,
    has_calibration: bool,
) -> Partition:
    rng = np.random.default_rng(seed)
    sizes = geometry.count_cells(pairs)
    case_count = len(pairs.targets) - pairs.published_test_count
    # The held-out splits, in order: validation, the test unless it is given, and calibration.
    split_count = 1 + (not pairs.has_test_split) + has_calibration
    order, notes = pairs.targets.get_sequence_order()[:case_count], []
    if pairs.requires_split_by_position:
        splits = _split_by_position(pairs, geometry, np.arange(case_count), split_count, rng)
        notes.append("The splits are slabs of the same data, with gaps between them.")
    elif pairs.groups is not None:
        indices = _shuffle_groups(pairs.groups, split_count, rng)
        splits = [_select_cases(sizes, part, pairs.groups[part]) for part in indices]
        notes.append(f"Each of the {pairs.groups.max() + 1:,} groups lies in one split.")
    elif detect_dependence and (lag := estimate_dependence_range(pairs.targets, order)):
        splits, note = _split_sequence(sizes, order, lag, split_count, rng)
        notes.append(note)
    else:
        indices = _shuffle_groups(np.arange(case_count), split_count, rng)
        if has_calibration:
            count = int(np.clip(_CALIBRATION_FRACTION * case_count, *_CALIBRATION_CASE_RANGE))
            kept = indices[-1][select_evenly(len(indices[-1]), count)]
            indices[0], indices[-1] = np.setdiff1d(np.append(indices[0], indices[-1]), kept), kept
        splits = [_select_cases(sizes, part) for part in indices]
        if validate_by_position and _can_validate_by_position(geometry, *splits[:2]):
            test_splits = [] if pairs.has_test_split else [splits.pop(2)]
            case_indices = np.sort(np.concatenate([part.case_indices for part in splits]))
            splits = _split_by_position(pairs, geometry, case_indices, 1 + has_calibration, rng)
            splits[2:2] = test_splits
            subject = "Validation and calibration use" if has_calibration else "Validation uses"
            notes.append(f"{subject} slabs of every training case, with gaps beside them.")

    calibration = splits.pop() if has_calibration else None
    if pairs.test is not None:
        splits.append(_select_test_data(pairs.test, geometry, detect_dependence))
    elif pairs.published_test_count:
        splits.append(_select_cases(sizes, np.arange(case_count, len(sizes))))
    train, validation, test = splits
    return Partition(train, validation, test, calibration, notes)


def _select_cases(
    sizes: np.ndarray, indices: np.ndarray, groups: np.ndarray | None = None
) -> Regions:
    return Regions(indices, np.zeros_like(sizes[indices]), sizes[indices], groups)


def _select_test_data(test: Pairs, geometry: Geometry, detect_dependence: bool) -> Regions:
    order = test.targets.get_sequence_order()
    lag = estimate_dependence_range(test.targets, order) if detect_dependence else 0
    groups = np.arange(len(order)) // (2 * lag) if lag else None
    regions = _select_cases(geometry.count_cells(test), order, groups)
    return dataclasses.replace(regions, is_by_position=len(order) == 1)


def _count_held_out(count: int) -> int:
    return int(np.clip(round(_HELD_OUT_FRACTION * count), 1, _MAX_HELD_OUT_CASES))


def _shuffle_groups(
    groups: np.ndarray, split_count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Returns the case indices of the training split, then of `split_count` held-out splits.

    Args:
        groups: The group of each case, numbered from 0.
    """
    case_counts = np.bincount(groups)
    order = rng.permutation(len(case_counts))
    # The largest groups stay in training, unless too few others remain.
    held_out_count = _count_held_out(len(groups))
    order = order[np.argsort(np.maximum(case_counts[order], 2 * held_out_count), kind="stable")]
    split_indices = np.zeros(len(case_counts), int)
    for split_index in range(1, split_count + 1):
        excess = abs(np.cumsum(case_counts[order]) - held_out_count)
        group_count = 1 + excess[: len(order) - 1 - split_count + split_index].argmin()
        split_indices[order[:group_count]] = split_index
        order = order[group_count:]
    return [np.flatnonzero(split_indices[groups] == index) for index in range(split_count + 1)]


def _split_sequence(
    sizes: np.ndarray, order: np.ndarray, lag: int, split_count: int, rng: np.random.Generator
) -> tuple[list[Regions], str]:
    """Holds out blocks of cases that are dependent up to `lag`. Returns the splits and a note."""
    case_count = len(order)
    gap = min(lag, int(_MAX_GAP_FRACTION * case_count / min(split_count, 2)))
    intervals = _place_blocks(case_count, _count_held_out(case_count), 1, gap, split_count, rng)
    splits = [
        _select_cases(
            sizes,
            order[np.concatenate(blocks)],
            np.repeat(np.arange(len(blocks)), [len(block) for block in blocks]),
        )
        for blocks in intervals
    ]
    block_count = len(intervals[1])
    note = (
        f"Cases up to {lag:,} apart are near-copies, so each held-out split is {block_count:,} "
        f"contiguous block{'s' * (block_count > 1)}, with gaps of {gap:,} cases."
    )
    if gap < lag:
        note += " There are too few cases for wider gaps, so the audit may be optimistic."
    return splits, note


def _can_validate_by_position(geometry: Geometry, train: Regions, validation: Regions) -> bool:
    if geometry.patch_shape is None or len(validation.case_indices) >= _MIN_VALIDATION_CASES:
        return False
    lengths = (np.concatenate([train.sizes, validation.sizes]) / geometry.patch_shape).max(axis=1)
    return bool(lengths.min() >= _MIN_PATCHES_PER_VALIDATED_CASE)


def _split_by_position(
    pairs: Pairs,
    geometry: Geometry,
    case_indices: np.ndarray,
    split_count: int,
    rng: np.random.Generator,
) -> list[Regions]:
    """Cuts each case into slabs across the axis on which it is the most patches long."""
    assert geometry.patch_shape is not None
    case_sizes, halo = geometry.count_cells(pairs), geometry.get_halo_cells(pairs)
    slabs: list[list[tuple]] = [[] for _ in range(split_count + 1)]
    for case_index in case_indices.tolist():
        size = case_sizes[case_index]
        axis = int((size / geometry.patch_shape).argmax())
        length, side = int(size[axis]), geometry.patch_shape[axis]
        max_gap = (length - (1 + split_count) * side) // min(split_count, 2)
        if max_gap < 1:
            raise pairs.create_case_count_error()
        gap = min(max(int(halo[axis]), side // 4, 2), max_gap)
        patch_count = max(1, round(_HELD_OUT_FRACTION * length / side))
        intervals = _place_blocks(length, patch_count, side, gap, split_count, rng)
        is_cut = np.arange(len(size)) == axis
        for split_slabs, blocks in zip(slabs, intervals, strict=True):
            split_slabs += [
                (case_index, is_cut * block.start, np.where(is_cut, len(block), size))
                for block in blocks
            ]
    columns = ([np.array(column) for column in zip(*rows, strict=True)] for rows in slabs)
    return [Regions(cases, origins, sizes, None, True) for cases, origins, sizes in columns]


def _place_blocks(
    length: int, unit_count: int, unit: int, gap: int, split_count: int, rng: np.random.Generator
) -> list[_Intervals]:
    """Returns the intervals of the training split, then those of each held-out split.

    The blocks of the held-out splits alternate, each at a random position near the middle of its
    own equal part of the sequence. In a sequence too short for that, they are its two ends.

    Args:
        length: The length of the sequence.
        unit_count: The size of each held-out split, in units.
        unit: The length of a case or a patch. No interval is shorter.
        gap: The minimum distance between intervals.
        split_count: The number of held-out splits, up to 3. A third one adjoins the second.
        rng: Shifts the blocks.
    """
    has_third, split_count = split_count > 2, min(split_count, 2)
    max_blocks = length / (2 * gap * split_count)
    block_count = max(_GAP_FRACTION * max_blocks, min(_MIN_BLOCKS, _MAX_GAP_FRACTION * max_blocks))
    block_count = min(int(block_count), unit_count)
    block_length = unit * (unit_count // max(block_count, 1))
    period = length / (split_count * max(block_count, 1))
    multiples = np.array([1, 1 + has_third][-split_count:])
    margin = period - block_length * multiples.mean() - 2 * gap
    if block_count and margin >= max(2 * unit, 0.35 * period):
        lengths = block_length * np.tile(multiples, block_count)
        slack = period - lengths.mean()
        offsets = rng.uniform(0.25, 0.75, len(lengths)) * slack
        shifts = np.cumsum(lengths - lengths.mean()) - (lengths - lengths.mean())
        starts = (period * np.arange(len(lengths)) + shifts + offsets).astype(int).tolist()
    else:
        block_length = unit * unit_count
        lengths = block_length * multiples
        starts = [0, length - lengths[-1]][-split_count:]
    blocks = [range(start, start + size) for start, size in zip(starts, lengths, strict=True)]
    train_starts = [0, *(block.stop + gap for block in blocks)]
    train_stops = [*(block.start - gap for block in blocks), length]
    remainders = map(range, train_starts, train_stops, strict=True)
    train = [interval for interval in remainders if len(interval) >= unit]
    held_out = [
        [block[:block_length] for block in blocks[i::split_count]] for i in range(split_count)
    ]
    return [train, *held_out, *[[block[block_length:] for block in blocks[1::2]]] * has_third]
