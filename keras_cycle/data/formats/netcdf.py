"""Reads NetCDF variables, whose axes take their roles from the CF conventions."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

from keras_cycle.data.formats.errors import UnsupportedFileError
from keras_cycle.data.formats.metadata import (
    CHANNEL_DIMENSION,
    Coordinate,
    Metadata,
    StoredArray,
    describes_time,
)
from keras_cycle.data.formats.selection import ReadOptions, require_one_candidate

_CASE_NAME = re.compile(r"t|(.*_)?times?(_.*|\d*)|(case|sample|member|realization|date|month)s?")
_CHANNEL_NAME = re.compile(r"(channel|band)s?")
_SPATIAL_NAME = re.compile(
    r"[ng]?[xyz]c?|[xr]?(lat|lon)|latitude|longitude|depth|height|altitude|[pz]?lev(el)?|"
    r"north(ing)?|east(ing)?|south_north|west_east"
)
_KEPT_ATTRIBUTES = ("units", "long_name", "standard_name", "grid_mapping")


@contextlib.contextmanager
def open_array(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Opens one variable, or several as channels. `GROUP/NAME` selects within a group."""
    group, _, selector = (options.selector or "").rpartition("/")
    options = dataclasses.replace(options, selector=selector or None)
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        dataset = xr.open_dataset(
            path, engine="netcdf4", group=group or None, decode_times=False, cache=False
        )
    with dataset:
        _require_complete(path, dataset)
        names = options.select_names(list(map(str, dataset.data_vars)), "variable")
        names = names or require_one_candidate(_list_fields(dataset), "variable")
        variables = [_squeeze_levels(dataset[name]) for name in names]
        first = variables[0]
        if any(variable.dims != first.dims for variable in variables):
            raise UnsupportedFileError(
                "variables that are read as channels must have the same dimensions. Received: "
                + ", ".join(f"{variable.name}{variable.dims}" for variable in variables)
            )
        sizes = {str(name): size for name, size in first.sizes.items()}
        letters = _assign_letters(first)
        if len(names) > 1:
            sizes, letters = sizes | {CHANNEL_DIMENSION: len(names)}, f"{letters}C"
        attributes = {
            key: first.attrs[key]
            for key in _KEPT_ATTRIBUTES
            if {variable.attrs.get(key) for variable in variables} - {None}
            == {first.attrs.get(key)}
        }
        coordinates = _collect_coordinates(dataset, first)
        if len(names) > 1:
            coordinates[CHANNEL_DIMENSION] = Coordinate((CHANNEL_DIMENSION,), np.array(names), {})
        metadata = Metadata(path, sizes, 0, tuple(names), attributes, coordinates)
        yield StoredArray(_Channels(variables, (*sizes.values(),)), letters, metadata)


@dataclasses.dataclass(frozen=True)
class _Channels:
    """One variable, or several along a last axis."""

    variables: list[xr.DataArray]
    shape: tuple[int, ...]

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        if len(self.variables) == 1:
            return _read_block(self.variables[0], key)
        return np.stack([_read_block(v, key[:-1]) for v in self.variables[key[-1]]], axis=-1)


def _read_block(variable: xr.DataArray, key: tuple[slice, ...]) -> np.ndarray:
    """Also masks what xarray does not: values outside the valid range, and unwritten ones."""
    values, attributes, encoding = variable.variable[key].values, variable.attrs, variable.encoding
    limits = attributes.get("valid_range", [attributes.get(f"valid_{e}") for e in ("min", "max")])
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    is_missing = np.zeros(values.shape, bool)
    for limit, sign in zip(limits, (-1, 1), strict=True):
        if not isinstance(limit, np.number) or "_Unsigned" in encoding:
            continue
        if encoding["dtype"].kind in "iu" and isinstance(limit, np.integer):  # In packed units.
            is_missing |= sign * (np.round((values - offset) / scale) - float(limit)) > 0
        else:
            is_missing |= sign * (values - limit) > 0
    if values.dtype.kind == "f":
        is_missing |= values == values.dtype.type(netCDF4.default_fillvals["f8"])
    return np.where(is_missing, np.nan, values) if is_missing.any() else values


def _require_complete(path: Path, dataset: xr.Dataset) -> None:
    """The library reads zeros beyond the end of a file in the classic format."""
    with path.open("rb") as file:
        is_classic = file.read(3) == b"CDF"
    byte_count = sum(v.size * v.encoding["dtype"].itemsize for v in dataset.variables.values())
    if is_classic and not 0 < byte_count <= path.stat().st_size:
        raise ValueError(f"it declares {byte_count:,} bytes of values")


def _list_fields(dataset: xr.Dataset) -> list[str]:
    """Returns the numeric variables of the highest rank, other than the bounds of cells."""
    bounds = {v.attrs.get(k) for v in dataset.variables.values() for k in ("bounds", "climatology")}
    ranks = {
        str(name): variable.ndim
        for name, variable in dataset.data_vars.items()
        if name not in bounds and variable.dtype.kind in "biuf" and variable.ndim
    }
    return [name for name, rank in ranks.items() if rank == max(ranks.values())]


def _squeeze_levels(variable: xr.DataArray) -> xr.DataArray:
    """Drops a single level above a map, such as the depth of a sea-surface field."""
    leading = variable.dims[:-2]
    return variable.squeeze(
        [d for d in leading if variable.sizes[d] == 1 and _get_role(variable, str(d)) != "T"]
    )


def _assign_letters(variable: xr.DataArray) -> str:
    """Returns the role of each dimension. The spatial ones are `ZYX` in their stored order."""
    roles = [_get_role(variable, str(dimension)) for dimension in variable.dims]
    spatial_letters = iter("FFFFZYX"[7 - roles.count("X") :])
    return "".join(next(spatial_letters) if role == "X" else role for role in roles)


def _get_role(variable: xr.DataArray, dimension: str) -> str:
    """Returns `T` for cases, `C` for channels, `X` for space, and otherwise `F`."""
    name, attributes = dimension.lower(), variable[dimension].attrs
    if describes_time(attributes) or _CASE_NAME.fullmatch(name):
        return "T"
    if _CHANNEL_NAME.fullmatch(name):
        return "C"
    is_spatial = (
        _SPATIAL_NAME.fullmatch(name)
        or {"axis", "positive"} & attributes.keys()
        or any(
            str(coordinate.attrs.get("units")).startswith("degree")
            for coordinate in variable.coords.values()
            # On a curvilinear grid, latitudes and longitudes have two dimensions.
            if coordinate.name == dimension
            or (dimension in coordinate.dims and coordinate.ndim > 1)
        )
        or str(attributes.get("standard_name")).startswith("projection_")
    )
    return "X" if is_spatial else "F"


def _collect_coordinates(dataset: xr.Dataset, variable: xr.DataArray) -> dict[str, Coordinate]:
    """Returns the coordinates of `variable`, its grid mapping, and the file's scalar times."""
    selected = {str(name): coordinate for name, coordinate in variable.coords.items()}
    for name, other in dataset.data_vars.items():
        if name == variable.attrs.get("grid_mapping") or (
            not other.ndim and describes_time(other.attrs)
        ):
            selected[str(name)] = other
    return {
        name: Coordinate(
            tuple(map(str, coordinate.dims)),
            coordinate.values,
            # These refer to variables that are not copied, or to the stored grid.
            {k: v for k, v in coordinate.attrs.items() if k not in ("bounds", "GeoTransform")},
        )
        for name, coordinate in selected.items()
    }
