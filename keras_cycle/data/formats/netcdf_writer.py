"""Writes NetCDF files: the coordinates through xarray, and then the values block by block."""

import errno
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import xarray as xr

from keras_cycle.data.formats.metadata import Coordinate, Metadata
from keras_cycle.data.storage import DiskArray, iterate_blocks


class Variable(NamedTuple):
    """Float32 values, which have as many entries as the dimensions `sizes`."""

    sizes: Mapping[str, int]
    values: DiskArray
    attributes: Mapping[str, Any]


def write_netcdf(
    path: Path, variables: Mapping[str, Variable], grid: Metadata, attributes: Mapping[str, Any]
) -> None:
    """Writes `variables` with the coordinates of `grid`, and the file's own `attributes`.

    A pixel size becomes a coordinate of the pixels' centres, and an affine a global attribute.
    """
    coordinates = {
        name: Coordinate(
            (name,), step * (np.arange(grid.sizes[name]) + 0.5 * (name != "time")), {"units": unit}
        )
        for name, (step, unit) in grid.spacing.items()
        if name in grid.sizes
    }
    coordinates |= grid.coordinates
    attributes = {**attributes, **({} if grid.affine is None else {"affine": grid.affine.ravel()})}
    dataset = xr.Dataset({name: tuple(c) for name, c in coordinates.items()}, attrs=attributes)
    auxiliary_names = set(dataset.data_vars) - {grid.attributes.get("grid_mapping")}
    try:
        encoding = {name: {"_FillValue": None} for name in coordinates}
        dataset.to_netcdf(path, engine="netcdf4", encoding=encoding)
        with netCDF4.Dataset(path, "a") as file:
            for name, variable in variables.items():
                stored = _write_variable(file, name, variable)
                if names := [
                    other
                    for other, coordinate in coordinates.items()
                    if other in auxiliary_names
                    and variable.sizes.keys() >= {*coordinate.dimensions}
                ]:
                    stored.coordinates = " ".join(names)
    except RuntimeError as error:  # The library reports a full disk as "NetCDF: HDF error".
        raise OSError(errno.EIO, f"{error}; the disk may be full") from error


def _write_variable(file: netCDF4.Dataset, name: str, variable: Variable) -> netCDF4.Variable:
    for dimension, size in variable.sizes.items():
        if dimension not in file.dimensions:
            file.createDimension(dimension, size)
    stored = file.createVariable(name, "f4", tuple(variable.sizes), fill_value=np.nan)
    stored.setncatts(variable.attributes)
    values = variable.values.reshape(*variable.sizes.values())
    for key in iterate_blocks(values.shape):
        stored[key] = values[key]
    return stored
