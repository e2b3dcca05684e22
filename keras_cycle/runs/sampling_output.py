"""Validates `sample`'s `--out`, and divides the cases among the files that it will hold."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from keras_cycle.data import grids, reading, writing
from keras_cycle.data.formats import get_format
from keras_cycle.data.formats.metadata import Metadata
from keras_cycle.data.sources import Source, get_stem
from keras_cycle.data.storage import path_exists

type OutputFormat = Literal["npz", "netcdf", "directory"]

# Such as `.h5`, but not the ending of `results.v2` or `noise_0.1`.
_FILE_EXTENSION = re.compile(r"\.(?!v\d)[a-z][a-z\d]{0,4}", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class OutputPart:
    """Consecutive cases of one size, which are written together under `name`."""

    name: str
    cases: range
    grid: Metadata


def parse_output_path(out: str | Path) -> tuple[Path, OutputFormat]:
    path = Path(out).expanduser()
    if path.is_dir() or (str(out).endswith(("/", os.sep)) and not path_exists(path)):
        return path, "directory"
    if path.suffix.lower() == ".npz":
        return path, "npz"
    if get_format(path) == "netcdf":
        return path, "netcdf"
    if path_exists(path) or _FILE_EXTENSION.fullmatch(path.suffix):
        raise ValueError(
            "--out must be a .npz file or a .nc file, or a directory for TIFF and NIfTI files; end "
            f"a new directory's name with / if it has an extension. Received: {out}"
        )
    return path, "directory"


def protect_inputs(output_path: Path, inputs: Iterable[tuple[str | Path, str]]) -> None:
    """Refuses to write over a run's held-out cases, or any of `inputs`, each with a description."""
    for source, description in inputs:
        if _is_part_of_source(output_path, source):
            raise ValueError(f"--out must not be {description}. Received: {output_path}")
    destination = output_path.resolve()
    if destination.name.lower() == "held_out.npz" and destination.with_name("run.json").exists():
        raise ValueError(f"--out must not be a run's own file. Received: {output_path}")


def plan_parts(
    source: Source, model: Any, record: Mapping[str, Any], path: Path, output_format: OutputFormat
) -> list[OutputPart]:
    """Returns one part for a file; and for a directory, one for each input file or else case.

    Args:
        source: The measurements.
        model: Gives the targets' axes and shapes.
        record: What `grids.record_metadata` returned for the training targets.
        path: The value of `--out`.
        output_format: Its format.
    """
    if output_format == "directory" and model.axes.spatial_rank < 2:
        raise ValueError(
            f"Draws of vectors and signals go to a .npz file or a .nc file. Received: --out {path}"
        )
    if output_format != "directory" and source.has_mixed_sizes:
        raise ValueError(f"Images of mixed sizes need a directory for --out. Received: {path}")
    parts, start = [], 0
    for name, measured in _describe_inputs(source, output_format):
        shape = model.compute_target_shape(tuple(source.shapes[start].tolist()))
        grid = grids.derive_target_grid(measured, source.get_axes(), model.axes, shape, record)
        parts.append(OutputPart(name, range(start, start := start + measured.case_count), grid))
    if output_format != "directory":
        grid = grids.concatenate_grids([part.grid for part in parts])
        return [OutputPart(path.stem, range(len(source)), grid)]
    if stale_names := sorted(writing.find_result_files(path).keys() - {p.name for p in parts}):
        raise ValueError(
            f"{path} holds results for other cases, which would be taken for this job's: "
            f"remove them, or choose another --out. Received: {len(stale_names)} other cases, "
            f"such as {stale_names[0]!r}"
        )
    return parts


def remove_earlier_results(directory: Path) -> None:
    """Deletes an earlier job's files, so that none is left among this job's. Links are kept."""
    for paths in writing.find_result_files(directory).values():
        for path in paths:
            if not path.is_symlink():
                path.unlink()


def _describe_inputs(source: Source, output_format: OutputFormat) -> Iterator[tuple[str, Metadata]]:
    """Yields the name and the metadata of each run of cases that has its own grid."""
    is_plain = not source.metadata or get_format(source.metadata[0].path) == "hdf5"
    if output_format == "directory" and is_plain:
        yield from ((name, grids.describe_plain_array(source.label)) for name in source.names)
    elif output_format == "npz" or not source.metadata:
        yield "", grids.describe_plain_array(source.label, len(source))
    else:
        yield from ((get_stem(metadata.path), metadata) for metadata in source.metadata)


def _is_part_of_source(path: Path, source: str | Path) -> bool:
    try:
        root = reading.parse_source_path(source)[0]
        members = reading.list_source_files(root) if path.is_file() else []
        return any(map(path.samefile, members)) or path.samefile(root)
    except OSError:  # Either one may not exist, and the training data need not be readable.
        return False
