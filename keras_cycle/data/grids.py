"""Derives the dimensions, coordinates and units of `sample`'s outputs from its inputs."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.data.formats.metadata import DIMENSION_NAMES, Coordinate, Metadata
from keras_cycle.data.sources import Source

_MAX_RECORDED_COORDINATES = 4096


def record_metadata(source: Source | None, pool: int = 1) -> dict[str, Any]:
    """Returns what all the cases of a training source share, in a form that JSON can hold."""
    if source is None or not source.metadata:
        return {}
    first = source.metadata[0]
    shared = {
        name: coordinate
        for name, coordinate in first.coordinates.items()
        if set(coordinate.dimensions) <= first.case_sizes.keys()
        and (coordinate.dimensions or name == first.attributes.get("grid_mapping"))
        and coordinate.values.size <= _MAX_RECORDED_COORDINATES
        and coordinate.values.dtype.kind in "fiuUO"
        and all(coordinate.equals(other.coordinates.get(name)) for other in source.metadata)
    }
    has_one_spacing = all(other.spacing == first.spacing for other in source.metadata)
    factors = dict.fromkeys(_list_spatial_dimensions(first, source.get_axes()), 1 / pool)
    pooled = dataclasses.replace(first, coordinates=shared).resample(factors)
    record = {
        "names": pooled.names,
        "attributes": pooled.attributes,
        "sizes": pooled.case_sizes,
        "coordinates": pooled.coordinates,
        "spacing": pooled.spacing if has_one_spacing else {},
    }
    return json.loads(json.dumps(record, default=lambda value: value.tolist()))


def derive_target_grid(
    measured: Metadata,
    measurement_axes: AxisSpec,
    axes: AxisSpec,
    target_shape: Shape,
    record: Mapping[str, Any],
) -> Metadata:
    """Returns the metadata of the targets of a file of measurements.

    If each measured sample covers a whole block of the target, the measurements' grid is refined.
    What that leaves open, such as the grid behind a sinogram or the names of features, comes from
    the training targets.

    Args:
        measured: Describes the measurements.
        measurement_axes: The axes of one measurement.
        axes: The axes of one target.
        target_shape: The shape of one target.
        record: What `record_metadata` returned for the training targets.
    """
    names = list(record.get("sizes", ()))
    if len(names) != len(target_shape) or set(names) & measured.stack_sizes.keys():
        names = [DIMENSION_NAMES[letter] for letter in axes.letters]
    coarse_names = _list_spatial_dimensions(measured, measurement_axes)
    coarse_shape = [measured.sizes[name] for name in coarse_names]
    fine_shape = axes.get_spatial_shape(target_shape)
    is_aligned = (
        len(coarse_shape) == len(fine_shape) > 0 and not np.mod(fine_shape, coarse_shape).any()
    )
    if is_aligned:
        names = list(axes.replace_spatial(names, coarse_names))
        factors = np.floor_divide(fine_shape, coarse_shape).tolist()
        grid = measured.resample(dict(zip(coarse_names, factors, strict=True)))
    else:
        coarse_names = []
        grid = dataclasses.replace(measured, attributes={}, spacing={}, affine=None)
    sizes = dict(zip(names, target_shape, strict=True))
    # A training coordinate holds only if its dimension is not the measurements', and has its size.
    recorded = {n for n, size in record.get("sizes", {}).items() if sizes.get(n) == size}
    recorded -= set(coarse_names)
    coordinates = {
        name: Coordinate(tuple(dimensions), np.array(values), attributes)
        for name, (dimensions, values, attributes) in record.get("coordinates", {}).items()
        if recorded.issuperset(dimensions) and (dimensions or not is_aligned)
    }
    kept = {*measured.stack_sizes, *coarse_names}
    coordinates |= {n: c for n, c in grid.coordinates.items() if kept.issuperset(c.dimensions)}
    spacing = {n: tuple(s) for n, s in record.get("spacing", {}).items() if n in recorded}
    spacing |= {n: s for n, s in measured.spacing.items() if n in measured.stack_sizes}
    attributes = dict(record.get("attributes") or grid.attributes)
    if is_aligned or attributes.get("grid_mapping") not in coordinates:
        attributes.pop("grid_mapping", None)
    if (grid_mapping := grid.attributes.get("grid_mapping")) in coordinates:
        attributes["grid_mapping"] = grid_mapping
    return dataclasses.replace(
        grid,
        sizes=measured.stack_sizes | sizes,
        attributes=attributes,
        coordinates=coordinates,
        spacing=spacing | grid.spacing,
    )


def describe_plain_array(label: str, case_count: int | None = None) -> Metadata:
    """Returns the metadata of one case, or of `case_count` cases, about which nothing is known."""
    sizes = {} if case_count is None else {"case": case_count}
    return Metadata(Path(label), sizes, stack_rank=len(sizes))


def concatenate_grids(grids: Sequence[Metadata]) -> Metadata:
    """Returns the metadata of one array that holds the cases of all `grids`.

    Files of one case each are stacked along their scalar time if they have one.

    Raises:
        ValueError: If the cases do not lie on one grid.
    """
    first = grids[0]
    if len(grids) == 1:
        return first
    times = [name for name, c in first.coordinates.items() if not c.dimensions and c.is_time]
    times.sort(key=lambda name: first.coordinates[name].attributes.get("standard_name") != "time")
    dimension = next(iter([*first.stack_sizes, *times]), "case")
    for grid in grids:
        if not _is_same_grid(first, grid, dimension):
            raise ValueError(
                "Files on different grids need a directory for --out, so that each keeps its "
                f"coordinates. Received: {first.path} and {grid.path}"
            )
    coordinates = dict(first.coordinates)
    for name, coordinate in first.coordinates.items():
        parts = [grid.coordinates[name] for grid in grids]
        dimensions = coordinate.dimensions or (dimension,)
        is_constant = all(map(coordinate.equals, parts)) and name != dimension
        if dimension in coordinate.dimensions or not is_constant:
            values = [
                _convert_times(part, coordinate)
                if part.dimensions
                else np.full(grid.sizes.get(dimension, 1), _convert_times(part, coordinate))
                for part, grid in zip(parts, grids, strict=True)
            ]
            values_axis = dimensions.index(dimension)
            coordinates[name] = Coordinate(
                dimensions, np.concatenate(values, values_axis), coordinate.attributes
            )
    length = sum(grid.sizes.get(dimension, 1) for grid in grids)
    sizes = {dimension: length} | first.sizes | {dimension: length}
    return dataclasses.replace(
        first, sizes=sizes, stack_rank=max(1, first.stack_rank), coordinates=coordinates
    )


def _is_same_grid(first: Metadata, other: Metadata, dimension: str) -> bool:
    """Returns whether two grids differ only along `dimension`, and in scalar coordinates."""
    return (
        [*(first.sizes | {dimension: 0}).items()] == [*(other.sizes | {dimension: 0}).items()]
        and first.spacing == other.spacing
        and np.array_equal(first.affine, other.affine)  # type: ignore[arg-type]
        and first.coordinates.keys() == other.coordinates.keys()
        and all(
            coordinate.equals(other.coordinates[name])
            for name, coordinate in first.coordinates.items()
            if (coordinate.dimensions and dimension not in coordinate.dimensions)
            or name == first.attributes.get("grid_mapping")
        )
    )


def _convert_times(coordinate: Coordinate, reference: Coordinate) -> np.ndarray:
    """Returns the values in the units of `reference`. Files often count from their own date."""
    units, reference_units = (c.attributes.get("units") for c in (coordinate, reference))
    if units == reference_units or not coordinate.is_time:
        return coordinate.values
    import netCDF4

    calendar = coordinate.attributes.get("calendar", "standard")
    dates = netCDF4.num2date(coordinate.values, str(units), calendar)
    return np.asarray(netCDF4.date2num(dates, str(reference_units), calendar))


def _list_spatial_dimensions(metadata: Metadata, axes: AxisSpec) -> list[str]:
    """Returns their names, or none if the file's dimensions do not correspond to `axes`."""
    names = list(metadata.case_sizes)
    if len(names) == len(axes.letters):
        return [names[axis - 1] for axis in axes.spatial_axes]
    # Complex values gain an axis of channels that their file does not have.
    return names if len(names) == axes.spatial_rank else []
