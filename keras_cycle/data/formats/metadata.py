"""What a file states about its array: names, units, and where its samples lie."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

CHANNEL_DIMENSION = "channel"
DIMENSION_NAMES = {
    "T": "time",
    "C": CHANNEL_DIMENSION,
    "F": "feature",
    "Z": "z",
    "Y": "y",
    "X": "x",
}
# Attributes of a coordinate that describe its stored values, and do not hold for new ones.
_GRID_ATTRIBUTES = ("bounds", "edges", "valid_min", "valid_max", "valid_range", "actual_range")


class Coordinate(NamedTuple):
    """A coordinate variable, as a tuple that xarray accepts."""

    dimensions: tuple[str, ...]
    values: np.ndarray
    attributes: dict[str, Any]

    @property
    def is_time(self) -> bool:
        return describes_time(self.attributes)

    def equals(self, other: Coordinate | None) -> bool:
        """Returns whether `other` has the same values and attributes. NaN equals NaN."""
        return (
            other is not None
            and np.array_equal(self.values, other.values, equal_nan=self.values.dtype.kind == "f")
            and all(
                np.array_equal(v, other.attributes.get(k, ())) for k, v in self.attributes.items()
            )
        )


@dataclasses.dataclass(frozen=True)
class Metadata:
    """Describes the array of one file, with its axes in the order in which they were read.

    Attributes:
        path: The file.
        sizes: The length of each dimension, by name and in order.
        stack_rank: The number of leading dimensions that count cases.
        names: The variables or columns that were read.
        attributes: The variable's attributes, such as `units`.
        coordinates: A NetCDF file's coordinates and grid mapping.
        spacing: The distance between samples along a dimension, with its unit.
        affine: Maps a NIfTI file's voxel indices, the dimensions `i`, `j` and `k`, to space.
        space_code: The NIfTI code of that space, such as 4 for MNI 152.
        pixel_type: An image's stored type, such as `uint8` or `float`, which sets its scale.
    """

    path: Path
    sizes: dict[str, int]
    stack_rank: int = 0
    names: tuple[str, ...] = ()
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    coordinates: dict[str, Coordinate] = dataclasses.field(default_factory=dict)
    spacing: dict[str, tuple[float, str]] = dataclasses.field(default_factory=dict)
    affine: np.ndarray | None = None
    space_code: int = 0
    pixel_type: str = ""

    @property
    def stack_sizes(self) -> dict[str, int]:
        return dict(list(self.sizes.items())[: self.stack_rank])

    @property
    def case_sizes(self) -> dict[str, int]:
        return dict(list(self.sizes.items())[self.stack_rank :])

    @property
    def case_count(self) -> int:
        return math.prod(self.stack_sizes.values())

    def resample(self, factors: Mapping[str, float]) -> Self:
        """Returns the metadata of a grid with `factors[dimension]` samples for each of these.

        A sample is a cell, so the grid keeps its outer edges: at a factor of 2, the centres 0 and 1
        become -0.25, 0.25, 0.75 and 1.25.
        """
        factors = {name: factor for name, factor in factors.items() if factor != 1}
        sizes = {name: int(size * factors.get(name, 1) + 1e-6) for name, size in self.sizes.items()}
        coordinates = {}
        for name, coordinate in self.coordinates.items():
            dimensions = [dimension for dimension in coordinate.dimensions if dimension in factors]
            can_interpolate = all(self.sizes[dimension] > 1 for dimension in dimensions)
            if not dimensions or (can_interpolate and coordinate.values.dtype.kind in "fiu"):
                for dimension in dimensions:
                    positions = _to_stored_index(np.arange(sizes[dimension]), factors[dimension])
                    coordinate = _interpolate(coordinate, dimension, positions)
                coordinates[name] = coordinate
        spacing = {
            name: (step / factors.get(name, 1), unit) for name, (step, unit) in self.spacing.items()
        }
        affine = self.affine
        if affine is not None:
            voxel_factors = np.array([factors.get(name, 1) for name in "ijk"])
            index_map = np.diag([*1 / voxel_factors, 1])
            index_map[:3, 3] = _to_stored_index(np.zeros(3), voxel_factors)
            affine = affine @ index_map
        return dataclasses.replace(
            self, sizes=sizes, coordinates=coordinates, spacing=spacing, affine=affine
        )


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array in an open file.

    Attributes:
        values: Has a `shape`, and reads a block when it is indexed with a slice for each axis.
            Missing values are NaN.
        letters: The role of each axis: `T` counts cases, `Z`, `Y` and `X` are spatial, and `C`
            holds channels. An axis of unknown role is `Q` in an image stack, and `F` in an array.
        metadata: Its dimensions are in the order of `values`.
        slice_axis: The axis along which a volume is cut into images, if it is not the first.
    """

    values: Any
    letters: str
    metadata: Metadata
    slice_axis: int | None = None


def describes_time(attributes: Mapping[str, Any]) -> bool:
    """Returns whether a variable with these CF `attributes` holds times."""
    return attributes.get("axis") == "T" or " since " in str(attributes.get("units"))


def _to_stored_index(index: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    return (index + 0.5) / factor - 0.5


def _interpolate(coordinate: Coordinate, dimension: str, positions: np.ndarray) -> Coordinate:
    """Evaluates `coordinate` at fractional indices, linearly and beyond both ends."""
    from scipy.interpolate import make_interp_spline

    axis, values = coordinate.dimensions.index(dimension), coordinate.values.astype(float)
    if str(coordinate.attributes.get("units")).lower().startswith(("degrees_e", "degree_e")):
        values = np.unwrap(values, period=360, axis=axis)
    indices = np.arange(values.shape[axis])
    spline = make_interp_spline(indices, values, k=1, axis=axis, check_finite=False)
    attributes = {k: v for k, v in coordinate.attributes.items() if k not in _GRID_ATTRIBUTES}
    return Coordinate(coordinate.dimensions, spline(positions), attributes)
