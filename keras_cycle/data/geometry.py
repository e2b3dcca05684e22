"""How targets align with their measurements, and the shape of a patch.

Positions and sizes are counted in *cells*. A cell is one measurement sample, together with the
block of target samples that it covers.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from keras_cycle.axes import Shape
from keras_cycle.data.pairs import Pairs
from keras_cycle.data.sources import format_shape

# By spatial rank: the cells in a default patch, and the longest side of a case that stays whole,
# as a multiple of an image's.
_PATCH_CELL_COUNTS = {1: 256, 2: 256, 3: 512}
_WHOLE_SIDE_FACTORS = {1: 16.0, 2: 1.0, 3: 0.5}
# Where a cell is one pixel, as in denoising, a patch has as many pixels as under a factor of 2.
_SAME_GRID_PATCH_SIZE = 1024
_MIN_PATCH_SIDE = 4
# A case that is split by position is at least this many patches long.
_MIN_PATCHES_PER_SPLIT_AXIS = 5


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The grid of cells on which cases are cropped.

    Attributes:
        strides: Pooled target samples per cell, for each spatial axis.
        patch_shape: The cells in a patch along each spatial axis, or `None` for whole cases.
    """

    strides: Shape
    patch_shape: Shape | None

    def count_cells(self, pairs: Pairs) -> np.ndarray:
        """Returns the size of each case in whole cells, shaped `(cases, spatial_rank)`."""
        sizes = pairs.targets.get_spatial_shapes() // self.get_target_scales(pairs)
        if self.patch_shape is None or pairs.measurements is None:
            return sizes
        return np.minimum(sizes, pairs.measurements.get_spatial_shapes())

    def get_target_scales(self, pairs: Pairs) -> np.ndarray:
        """Returns the stored target samples per cell, for each spatial axis."""
        return np.array(self.strides, int) * pairs.pool

    def get_halo_cells(self, pairs: Pairs) -> np.ndarray:
        """Returns how many cells beyond a patch affect its measurement, for each spatial axis."""
        assert self.patch_shape is not None
        halo_size = 0 if pairs.operator is None else pairs.operator.halo_size
        if halo_size is None:  # The operator does not state it.
            return np.full(len(self.strides), 2 * max(self.patch_shape))
        return -(-np.asarray(halo_size) // np.array(self.strides))


def plan_geometry(
    pairs: Pairs, patch: int | Sequence[int] | None, largest_whole: int, anisotropic: bool
) -> Geometry:
    """Chooses between whole cases and patches. The arguments are those of `split`."""
    unit_strides = (1,) * pairs.axes.spatial_rank
    strides = _find_strides(pairs, anisotropic)
    if patch == 0 or strides is None:
        _require_whole_cases(pairs, patch)
        patch_shape = None
    else:
        patch_shape = _choose_patch_shape(pairs, strides, patch, largest_whole, anisotropic)
    # Whole pairs are not cropped, because later measurements will have the same shape.
    if strides is None or (patch_shape is None and pairs.operator is None):
        strides = unit_strides
    geometry = Geometry(strides, patch_shape)
    for subset in pairs.list_subsets():
        _require_minimum_size(subset, geometry, patch_shape or unit_strides)
    if patch_shape is None and pairs.test is not None:
        _require_equal_shapes(pairs, pairs.test)
    return geometry


def _find_strides(pairs: Pairs, anisotropic: bool) -> Shape | None:
    """Returns the target samples per measurement sample, or `None` if patches do not align."""
    targets, measurements, operator = pairs.targets, pairs.measurements, pairs.operator
    rank = pairs.axes.spatial_rank
    if not rank or (operator is not None and operator.get_strides() is None):
        return None
    if measurements is None:
        return None if operator is None else operator.get_strides()
    if pairs.measurement_axes.spatial_rank != rank:
        return None
    target_sizes = targets.get_spatial_shapes() // pairs.pool
    measurement_sizes = measurements.get_spatial_shapes()
    ratios = np.median(target_sizes / measurement_sizes, axis=0 if anisotropic else None)
    strides = np.broadcast_to(np.maximum(1, np.rint(ratios)).astype(int), rank)
    # A size that the stride does not divide may have been rounded either way.
    is_misaligned = (abs(target_sizes - strides * measurement_sizes) >= strides).any(axis=1)
    if not is_misaligned.any():
        return tuple(strides.tolist())
    if targets.has_mixed_sizes or measurements.has_mixed_sizes:
        index = int(is_misaligned.argmax())
        raise ValueError(
            "Every target must be the same whole multiple of its measurement's size. Received: "
            f"{format_shape(target_sizes[index])} for {targets.describe_case(index)}, and "
            f"{format_shape(measurement_sizes[index])} for {measurements.describe_case(index)}"
        )
    return None


def _choose_patch_shape(
    pairs: Pairs,
    strides: Shape,
    patch: int | Sequence[int] | None,
    largest_whole: int,
    anisotropic: bool,
) -> Shape | None:
    rank = len(strides)
    if patch is not None:
        sides = np.atleast_1d(patch)
        if len(sides) not in (1, rank) or (sides < 1).any() or (sides % strides).any():
            multiple = math.lcm(*strides) if len(sides) == 1 else format_shape(strides)
            raise ValueError(
                f"`patch` must be a positive multiple of {multiple}. Received: {patch}"
            )
        return tuple((sides // strides).tolist())

    grid = Geometry(strides, patch_shape=(1,) * rank)
    sizes = np.concatenate([grid.count_cells(subset) for subset in pairs.list_subsets()])
    limits = sizes.min(axis=0) if anisotropic else np.full(rank, sizes.min())
    if pairs.requires_split_by_position:
        limits[limits.argmax()] //= _MIN_PATCHES_PER_SPLIT_AXIS
    cell_count = _SAME_GRID_PATCH_SIZE if strides == (1, 1) else _PATCH_CELL_COUNTS[rank]
    patch_shape = _fit_patch_shape(limits, cell_count) if anisotropic else np.minimum(limits, 16)
    if pairs.operator is not None:
        minimum_shape = -(-pairs.operator.min_patch_size // np.array(strides))
        patch_shape = np.maximum(patch_shape, np.minimum(minimum_shape, limits))
    if not pairs.requires_split_by_position and (sizes == sizes[0]).all():
        is_small = (sizes * strides).max() <= largest_whole * _WHOLE_SIDE_FACTORS[rank]
        is_thin = limits.min() < (_MIN_PATCH_SIDE if anisotropic else 16)
        is_small = is_small or (patch_shape == sizes[0]).all()
        if (is_small or is_thin) and not _find_mixed_sizes(pairs):
            return None
    return tuple(np.maximum(patch_shape, _MIN_PATCH_SIDE).tolist())


def _fit_patch_shape(limits: np.ndarray, cell_count: int) -> np.ndarray:
    """Returns the default patch: a cube, stretched along its other axes where `limits` cut it.

    >>> _fit_patch_shape(np.array([9, 216]), 256).tolist()
    [9, 29]
    """
    sides = np.ones_like(limits)
    for remaining_rank, axis in zip(range(len(limits), 0, -1), np.argsort(limits), strict=True):
        side = (cell_count / sides.prod()) ** (1 / remaining_rank)
        sides[axis] = np.clip(math.ceil(round(side, 6)), 1, max(1, limits[axis]))
    return sides


def _find_mixed_sizes(pairs: Pairs) -> list[str]:
    """Returns the labels of the sources whose cases differ in size."""
    subsets = pairs.list_subsets()
    sources = [source for subset in subsets for source in (subset.targets, subset.measurements)]
    return [source.label for source in sources if source is not None and source.has_mixed_sizes]


def _require_whole_cases(pairs: Pairs, patch: int | Sequence[int] | None) -> None:
    if pairs.requires_split_by_position:
        raise pairs.create_case_count_error()
    if (labels := _find_mixed_sizes(pairs)) or patch:
        raise ValueError(
            "Patches need spatial axes and shift-invariant measurements, such as downsampling or "
            "blur; without patches all cases must have one size. Received: "
            + (f"mixed sizes in {labels[0]}" if labels else f"--patch {patch}")
        )


def _require_minimum_size(pairs: Pairs, geometry: Geometry, minimum_cells: Shape) -> None:
    is_too_small = (geometry.count_cells(pairs) < minimum_cells).any(axis=1)
    if is_too_small.any():
        index = int(is_too_small.argmax())
        minimum_shape = format_shape(minimum_cells * geometry.get_target_scales(pairs))
        raise ValueError(
            f"Every case must hold a {'patch' if geometry.patch_shape else 'block'} of "
            f"{minimum_shape} samples. Received: "
            f"{format_shape(pairs.targets.get_spatial_shapes()[index])} for "
            f"{pairs.targets.describe_case(index)}"
        )


def _require_equal_shapes(pairs: Pairs, test: Pairs) -> None:
    for source, other in ((pairs.targets, test.targets), (pairs.measurements, test.measurements)):
        if source is not None and other is not None and (source.shapes[0] != other.shapes[0]).any():
            raise ValueError(
                f"Test cases must have the training cases' shape, {format_shape(source.shapes[0])}"
                f". Received: {format_shape(other.shapes[0])} in {other.label}"
            )
