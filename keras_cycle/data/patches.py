"""Patches of signals, images and volumes. Positions and sizes are in cells: see geometry.py."""

import copy
import dataclasses
from typing import Self

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.data.sources import Source
from keras_cycle.data.views import BatchFunction, View

# Held-out patches within a cube of this many patches a side form one group.
_PATCHES_PER_GROUP_SIDE = 4


@dataclasses.dataclass(frozen=True)
class Regions:
    """The boxes that make up one split. Each is a whole case, or a slab of one.

    Attributes:
        case_indices: The case of each region, shaped `(regions,)`.
        origins: The first cell of each region, shaped `(regions, spatial_rank)`.
        sizes: The size of each region, shaped as `origins`.
        groups: Labels that dependent regions share, or `None` if no labels are known.
        is_by_position: Whether the regions are slabs, whose patches are grouped by position.
    """

    case_indices: np.ndarray
    origins: np.ndarray
    sizes: np.ndarray
    groups: np.ndarray | None = None
    is_by_position: bool = False


class PatchGrid:
    """Evenly spaced patches in `regions`, numbered region by region in row-major order.

    Args:
        regions: Where the patches lie.
        patch_shape: The size of a patch.
        max_steps: The largest distance between neighbouring patches along each axis. The patches
            then cover each region. By default, no two patches overlap.
    """

    def __init__(
        self, regions: Regions, patch_shape: Shape, max_steps: np.ndarray | None = None
    ) -> None:
        self.regions, self.patch_shape = regions, patch_shape
        self._spans = regions.sizes - patch_shape
        intervals = (
            self._spans // patch_shape if max_steps is None else -(-self._spans // max_steps)
        )
        self._counts = intervals + 1
        self._first_indices = np.concatenate([[0], np.cumsum(self._counts.prod(axis=1))])
        self._selected_indices: np.ndarray | None = None

    def __len__(self) -> int:
        indices = self._selected_indices
        return int(self._first_indices[-1]) if indices is None else len(indices)

    def select(self, indices: np.ndarray) -> Self:
        """Returns a grid of only those patches of the full grid that are at `indices`."""
        grid = copy.copy(self)
        grid._selected_indices = indices
        return grid

    def locate_patches(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each patch's case, `(patches,)`, and first cell, `(patches, spatial_rank)`."""
        owners, coordinates = self._unravel_indices(indices)
        offsets = coordinates * self._spans[owners] // np.maximum(self._counts[owners] - 1, 1)
        return self.regions.case_indices[owners], self.regions.origins[owners] + offsets

    def compute_groups(self) -> np.ndarray:
        """Returns a label for each patch, which patches that depend on each other share."""
        regions = self.regions
        owners, coordinates = self._unravel_indices(np.arange(len(self)))
        if regions.is_by_position:
            keys = np.column_stack([owners, coordinates // _PATCHES_PER_GROUP_SIDE])
            return np.unique(keys, axis=0, return_inverse=True)[1]
        return (regions.case_indices if regions.groups is None else regions.groups)[owners]

    def _unravel_indices(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each patch's region, and its coordinates in that region's grid."""
        indices = indices if self._selected_indices is None else self._selected_indices[indices]
        owners = np.searchsorted(self._first_indices, indices, side="right") - 1
        remainders, counts = indices - self._first_indices[owners], self._counts[owners]
        coordinates = np.empty_like(counts)
        for axis in reversed(range(counts.shape[1])):
            remainders, coordinates[:, axis] = np.divmod(remainders, counts[:, axis])
        return owners, coordinates


class Patches(View):
    """The patches of `grid` in `source`, which has `scales` samples per cell along each axis.

    A source of one case, such as a static covariate, serves all the cases of `grid`.
    """

    def __init__(self, source: Source, grid: PatchGrid, scales: np.ndarray | int = 1) -> None:
        self.source, self.grid, self.scales = source, grid, scales
        self.shape = (len(grid), *self.read_cases(np.arange(1)).shape[1:])

    def read_cases(self, indices: np.ndarray) -> np.ndarray:
        case_indices, corners = self.grid.locate_patches(indices)
        box_shape = np.multiply(self.grid.patch_shape, self.scales)
        case_indices = case_indices % len(self.source)
        return self.source.read_boxes(case_indices, corners * self.scales, box_shape)


class MeasuredPatches(View):
    """Patches of each whole case's measurement, computed from target patches with a halo.

    At a case's border the window is shifted inwards, so that `measure` applies its own boundary
    condition there and nowhere else.

    Args:
        targets: The target patches, as stored.
        measure: Maps a batch of stored target windows to noise-free measurements.
        measurement_axes: The axes of one measurement.
        case_sizes: The size of every case of the source, shaped `(cases, spatial_rank)`.
        halo: How far beyond a patch the targets affect its measurement, for each spatial axis.
    """

    def __init__(
        self,
        targets: Patches,
        measure: BatchFunction,
        measurement_axes: AxisSpec,
        case_sizes: np.ndarray,
        halo: np.ndarray,
    ) -> None:
        self.targets, self.measure, self.measurement_axes = targets, measure, measurement_axes
        self.case_sizes, self.halo = case_sizes, halo
        self.shape = (len(targets), *self.read_cases(np.arange(1)).shape[1:])

    def read_cases(self, indices: np.ndarray) -> np.ndarray:
        source, grid, scales = self.targets.source, self.targets.grid, self.targets.scales
        case_indices, corners = grid.locate_patches(indices)
        case_sizes = self.case_sizes[case_indices]
        window_shapes = np.minimum(grid.patch_shape + 2 * self.halo, case_sizes)
        origins = np.clip(corners - self.halo, 0, case_sizes - window_shapes)
        patches = {}
        for window_shape in set(map(tuple, window_shapes.tolist())):
            (rows,) = (window_shapes == window_shape).all(axis=1).nonzero()
            windows = source.read_boxes(
                case_indices[rows], origins[rows] * scales, np.multiply(window_shape, scales)
            )
            measurements = self.measure(windows.astype(self.dtype, copy=False))
            starts = (corners - origins)[rows]
            boxes = zip(starts.tolist(), (starts + grid.patch_shape).tolist(), strict=True)
            for row, measurement, box in zip(rows, measurements, boxes, strict=True):
                slices = [*map(slice, *box, strict=True)]
                patches[row] = measurement[self.measurement_axes.index_spatial(slices)]
        return np.stack([patches[row] for row in range(len(indices))])
