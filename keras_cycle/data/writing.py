"""Writes `sample`'s results: one .npz or NetCDF file, or a directory in the inputs' format."""

import dataclasses
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.data.formats import arrays, get_format
from keras_cycle.data.formats.metadata import Coordinate, Metadata
from keras_cycle.data.results import QUANTILE_LEVELS
from keras_cycle.data.storage import DiskArray

_QUANTILE_NAMES = tuple(f"q{round(100 * level):02}" for level in QUANTILE_LEVELS)
_FIELD_NAMES = ("draws", "mean", "std", "lower", "upper", "exceedance_probability")
_RESULT_FILE_NAME = re.compile(
    rf"(?P<name>.+)_(?:(?P<kind>{'|'.join([*_FIELD_NAMES, *_QUANTILE_NAMES])})\.(?:tif|nii\.gz)"
    r"|(?P<netcdf>results\.nc)|summary\.json|preview\.png)"
)
# The axis that follows the cases in some results.
_EXTRA_DIMENSIONS = {"draws": "draw", "region_draws": "draw", "quantiles": "quantile"}


@dataclasses.dataclass(frozen=True)
class Results:
    """The draws and summaries of consecutive cases.

    Attributes:
        arrays: Each result by its name, with the cases first.
        grid: The dimensions, coordinates and units of the targets.
        axes: The axes of one target.
        case_names: A file stem or an index for each case.
        settings: What the results depend on, such as `confidence_level`, and any `notes`.
        regions: The label of each region, if there are any.
    """

    arrays: Mapping[str, DiskArray]
    grid: Metadata
    axes: AxisSpec
    case_names: list[str]
    settings: Mapping[str, Any]
    regions: np.ndarray | None = None

    def get_sizes(self, name: str) -> dict[str, int]:
        """Returns the dimensions of the result `name`, with its cases as the inputs have them."""
        dimensions = [_EXTRA_DIMENSIONS[name]] if name in _EXTRA_DIMENSIONS else []
        target_dimensions = list(self.grid.case_sizes)
        if name.startswith("region_"):
            dimensions += ["region", target_dimensions[(self.axes.channel_axis or 1) - 1]]
        else:
            dimensions += target_dimensions
        shape = self.arrays[name].shape[1:]
        return self.grid.stack_sizes | dict(zip(dimensions, shape, strict=False))


def write_npz(path: Path, results: Results) -> None:
    """Writes every result, with `quantile_levels`, the cases' `names` and the settings."""
    extras = {"quantile_levels": QUANTILE_LEVELS, "names": results.case_names, **results.settings}
    extras |= {} if results.regions is None else {"region": results.regions}
    arrays.write_npz(path, {**results.arrays, **{k: np.array(v) for k, v in extras.items()}})


def write_netcdf(path: Path, results: Results) -> None:
    """Writes every result as a variable on the targets' grid."""
    from keras_cycle.data.formats import netcdf_writer

    grid = results.grid
    coordinates = {"quantile": Coordinate(("quantile",), np.array(QUANTILE_LEVELS), {})}
    if results.regions is not None:
        coordinates["region"] = Coordinate(("region",), results.regions, {})
    are_indices = all(
        name.isdecimal() and int(name) == i for i, name in enumerate(results.case_names)
    )
    if grid.stack_rank == 1 and not are_indices:
        coordinates["names"] = Coordinate((*grid.stack_sizes,), np.array(results.case_names), {})
    variables = {
        name: netcdf_writer.Variable(
            results.get_sizes(name), values, _describe_variable(name, grid)
        )
        for name, values in results.arrays.items()
    }
    grid = dataclasses.replace(grid, coordinates=grid.coordinates | coordinates)
    settings = {k: "\n".join(v) if isinstance(v, list) else v for k, v in results.settings.items()}
    netcdf_writer.write_netcdf(path, variables, grid, settings)


def write_directory(directory: Path, name: str, results: Results) -> None:
    """Writes the results of one input under `name`, as NetCDF or NIfTI if it was, else as TIFF."""
    if get_format(results.grid.path) == "netcdf":
        return write_netcdf(directory / f"{name}_results.nc", results)
    for kind, values, sizes in _iterate_fields(results):
        if results.grid.affine is not None:
            from keras_cycle.data.formats.nifti import write_nifti

            write_nifti(directory / f"{name}_{kind}.nii.gz", values, sizes, results.grid)
        else:
            from keras_cycle.data.formats.imagej import write_tiff

            path = directory / f"{name}_{kind}.tif"
            write_tiff(path, values, sizes, results.axes, results.grid.spacing)
    summary = dict(results.settings)
    summary |= {} if results.regions is None else {"region": results.regions.tolist()}
    for kind in sorted(results.arrays.keys() - {*_FIELD_NAMES, "quantiles"}):
        table = results.arrays[kind][:].reshape((*results.get_sizes(kind).values(),))
        summary[kind] = np.where(np.isnan(table), None, table).tolist()  # type: ignore[call-overload]
    (directory / f"{name}_summary.json").write_text(json.dumps(summary, indent=2) + "\n")


def find_result_files(directory: Path) -> dict[str, list[Path]]:
    """Returns the files that an earlier job wrote into `directory`, by the name of their input."""
    files: dict[str, list[Path]] = {}
    names = set()
    for path in directory.glob("*_*"):
        if match := _RESULT_FILE_NAME.fullmatch(unicodedata.normalize("NFC", path.name)):
            files.setdefault(match["name"], []).append(path)
            # A user's own file may be called `a_mean.tif`, but hardly one of these.
            if match["netcdf"] or match["kind"] in ("draws", *_QUANTILE_NAMES):
                names.add(match["name"])
    return {name: files[name] for name in names}


def _iterate_fields(results: Results) -> Iterator[tuple[str, np.ndarray, dict[str, int]]]:
    """Yields the name, memory map and dimensions of each result that lies on the targets' grid."""
    for name in results.arrays.keys() & _FIELD_NAMES:
        sizes = results.get_sizes(name)
        yield name, np.asarray(results.arrays[name].reshape(*sizes.values())), sizes
    sizes = results.get_sizes("mean")
    for index, name in enumerate(_QUANTILE_NAMES):
        values = np.asarray(results.arrays["quantiles"])[:, index]
        yield name, values.reshape(*sizes.values()), sizes


def _describe_variable(name: str, grid: Metadata) -> dict[str, Any]:
    attributes = dict(grid.attributes)
    if name.startswith("region_") or name == "ood_p_value":
        attributes.pop("grid_mapping", None)
    if name not in ("draws", "mean"):
        attributes.pop("standard_name", None)
    if "long_name" in attributes:
        attributes["long_name"] = f"{attributes['long_name']}: {name}"
    if name.endswith(("probability", "p_value")):
        attributes["units"] = "1"
    return attributes
