"""Covariates: further inputs, each a field on the targets' or measurements' grid, or a vector."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.data.pairing import sort_like
from keras_cycle.data.reading import read
from keras_cycle.data.sources import Source, format_shape, from_array
from keras_cycle.data.storage import DiskArray
from keras_cycle.data.views import View

type GridName = Literal["target", "measurement", "vector"]
type Paths = str | Path | Sequence[str | Path] | None


class Grid(NamedTuple):
    """The samples on which a covariate field may lie.

    Attributes:
        axes: The axes of one target or measurement.
        sizes: The spatial shape of each case, or of all, shaped `(cases or 1, spatial_rank)`.
        strides: A field's side must differ from `sizes` by less than this.
    """

    axes: AxisSpec
    sizes: np.ndarray
    strides: Sequence[int] | int = 1


@dataclasses.dataclass(frozen=True)
class Covariate:
    """A covariate whose layout is resolved.

    Attributes:
        source: Its values and axes. A static covariate has one case.
        grid: Which grid it lies on.
        is_static: Whether one serves all cases.
    """

    source: Source
    grid: GridName
    is_static: bool

    def map_case_indices(self, indices: np.ndarray) -> np.ndarray:
        """Returns the index into `source` for each of the data's cases at `indices`."""
        return np.zeros_like(indices) if self.is_static else indices

    def match_cases(self, reference: Source) -> Covariate:
        """Returns this covariate with its files in the order of those of `reference`."""
        source = self.source if self.is_static else sort_like(self.source, reference)
        return dataclasses.replace(self, source=source)

    def read_cases(self, cases: range) -> Source:
        """Returns the values for `cases` of the data, which have one size, in memory."""
        values = self.source.read_cases(range(1) if self.is_static else cases)
        return Source(self.source.label, values, axes=self.source.axes)


def list_paths(paths: Paths) -> list[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths or ())


def read_covariates(
    paths: Paths, scratch: Path | None, axes: str | AxisSpec | None
) -> list[Source]:
    """Opens one path or several, as `read` does. `axes` are those of the targets."""
    volume_axes = "ZYX" if "Z" in str(axes).upper() else None  # A TIFF stack is then one case.
    return [read(path, "covariates", scratch, volume_axes) for path in list_paths(paths)]


def list_covariates(covariates: Any) -> list[Source]:
    """Returns a source for each array of a list or tuple, or for a single array."""
    if not isinstance(covariates, list | tuple):
        covariates = [] if covariates is None else [covariates]

    def to_source(values: Any, label: str) -> Source:
        if isinstance(values, Source):
            return values
        return Source(label, values) if isinstance(values, View) else from_array(values, label)  # type: ignore[arg-type]

    return [to_source(values, f"covariates[{index}]") for index, values in enumerate(covariates)]


def resolve_covariate(source: Source, case_count: int, grids: Mapping[GridName, Grid]) -> Covariate:
    """Infers from its shape where `source` lies, and whether it is static.

    Args:
        source: A field or a vector for each case, or one field, with or without an axis of cases.
        case_count: The number of cases in the data.
        grids: The candidates, in order of preference.

    Raises:
        ValueError: If the shape fits no grid, and is not that of vectors.
    """
    grids = {name: grid for name, grid in grids.items() if grid.axes.spatial_rank}
    has_cases = len(source) in (1, case_count)
    is_flat = source.shapes[0].tolist() == [1]  # `from_array` gave a 1-D array a second axis.
    readings = [source] * has_cases
    # One number for each case is not a signal, even if the two lengths are equal.
    if isinstance(source.values, np.ndarray | DiskArray) and not (is_flat and has_cases):
        values = source.values.reshape(1, *source.values.shape[: 1 if is_flat else None])
        readings.append(Source(source.label, values))
    for reading, (name, grid) in itertools.product(readings, grids.items()):
        field = dataclasses.replace(reading, axes=_derive_axes(reading, grid))
        # Nor is an axis of the cases' length spatial, if that would take another for channels.
        is_misread = has_cases and reading is not source and "C" in str(field.axes)
        if not is_misread and _lies_on_grid(field, grid):
            return Covariate(field, name, len(field) < case_count)
    if (has_cases and source.shapes.shape[1] == 1) or (is_flat and case_count == 1):
        vectors = dataclasses.replace(readings[0], axes=AxisSpec("F"))
        return Covariate(vectors, "vector", len(vectors) < case_count)
    fields = "".join(
        f"a field of {format_shape(grid.sizes[0])} on the {name}s' grid, "
        for name, grid in grids.items()
    )
    raise ValueError(
        f"A covariate must be {fields}{'or ' * bool(fields)}a vector: one for each of the "
        f"{case_count:,} cases, or one for all (first axis 1). Received: shape "
        f"{format_shape((len(source), *source.shapes[0]))} in {source.label}"
    )


def insert_static_covariates(
    given: Sequence[Source], static: Sequence[Source | None], argument: str
) -> list[Source]:
    """Returns all the covariates, where `given` may omit those that are stored.

    Args:
        given: All covariates, or only those that are not static, in the order of training.
        static: For each covariate, its stored values if it is static.
        argument: Names `given` in the error message.
    """
    if len(given) == len(static):
        return list(given)
    required_count = sum(source is None for source in static)
    if len(given) != required_count:
        alternative = f", or {len(static)} with the static ones" * (required_count < len(static))
        raise ValueError(
            f"{argument} must give the covariates of training, in the same order: "
            f"{required_count}{alternative}. Received: {len(given)}"
        )
    remaining = iter(given)
    return [next(remaining) if source is None else source for source in static]


def require_no_covariates(covariates: Any, argument: str) -> None:
    """Raises `ValueError` if there are any `covariates`."""
    insert_static_covariates(list_covariates(covariates), [], argument)


def _derive_axes(source: Source, grid: Grid) -> AxisSpec | None:
    rank = source.shapes.shape[1]
    return source.axes or (grid.axes.derive_for_rank(rank) if rank <= 4 else None)


def _lies_on_grid(field: Source, grid: Grid) -> bool:
    if field.axes is None or field.axes.spatial_rank != grid.axes.spatial_rank:
        return False
    return bool((abs(field.get_spatial_shapes() - grid.sizes) < grid.strides).all())
