"""Decodes files into a `Source`, once and in bounded memory.

The values go to a temporary file, because a batch of patches touches many compressed blocks.
"""

import contextlib
import dataclasses
import importlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.data.file_axes import arrange_axes
from keras_cycle.data.formats import IMAGE_FORMATS, get_format
from keras_cycle.data.formats.errors import UnsupportedFileError, wrap_read_errors
from keras_cycle.data.formats.metadata import Metadata, StoredArray
from keras_cycle.data.formats.selection import ReadOptions
from keras_cycle.data.sources import Source, from_array, get_stem
from keras_cycle.data.storage import DiskArray, TemporaryArrayFile, iterate_blocks

_BLOCK_VALUES = 2**23


@dataclasses.dataclass(frozen=True)
class _DecodedFile:
    """The cases of one file, shaped `(cases, *case_shape)`, and their axes if it names them."""

    cases: DiskArray
    axes: AxisSpec | None
    metadata: Metadata


def decode_files(
    label: str, paths: Sequence[Path], axes: AxisSpec | None, options: ReadOptions
) -> Source:
    """Returns the cases of all `paths`, in order. `axes` are those of one case, if stated."""
    for previous, path in itertools.pairwise(paths):
        if get_stem(path) == get_stem(previous):
            raise ValueError(f"Each file needs a unique file stem. Received: {previous} and {path}")
    file = TemporaryArrayFile(options.scratch)
    parts: list[_DecodedFile] = []
    for path in paths:
        parts.append(_decode_file(path, file, options, axes, is_only_file=len(paths) == 1))
        _require_same_kind(parts[0], parts[-1])
    arrays = _merge_dtypes([part.cases for part in parts], file)
    case_count, case_axes = sum(map(len, arrays)), parts[0].axes
    if len({array.shape[1:] for array in arrays}) > 1:
        source = Source(label, [case for array in arrays for case in array.split_cases()])
    else:
        shape = (case_count, *arrays[0].shape[1:])
        source = from_array(arrays[0].reshape(*shape), label)
    has_file_per_case = case_count == len(paths) and (case_axes is not None or len(paths) > 1)
    return dataclasses.replace(
        source,
        files=paths if has_file_per_case else (),
        axes=case_axes,
        metadata=[part.metadata for part in parts],
    )


def decode_array(path: Path, options: ReadOptions) -> DiskArray:
    """Returns the array of one file, with its axes as they are stored."""
    with _open_array(path, options) as stored:
        order = tuple(range(len(stored.letters)))
        return _copy_values(stored, order, TemporaryArrayFile(options.scratch))


def require_content(path: Path) -> None:
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")


@contextlib.contextmanager
def _open_array(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    require_content(path)
    file_format = get_format(path)
    if options.selector and file_format in (*IMAGE_FORMATS, "nifti"):
        raise ValueError(f"{path} has no variables to select. Received: {options.selector!r}")
    module = importlib.import_module(f"keras_cycle.data.formats.{file_format}")
    with wrap_read_errors(path), module.open_array(path, options) as stored:
        yield stored


def _decode_file(
    path: Path,
    file: TemporaryArrayFile,
    options: ReadOptions,
    axes: AxisSpec | None,
    is_only_file: bool,
) -> _DecodedFile:
    with _open_array(path, options) as stored:
        order, stack_rank, case_axes = arrange_axes(stored, axes, is_only_file)
        values = _copy_values(stored, order, file)
    from_array(values, str(path))  # Refuses an array that is empty, or not of numbers.
    dimensions = list(stored.metadata.sizes.items())
    sizes = dict(dimensions[axis] for axis in order)
    metadata = dataclasses.replace(stored.metadata, sizes=sizes, stack_rank=stack_rank)
    cases = values.reshape(metadata.case_count, *values.shape[stack_rank:])
    return _DecodedFile(cases, case_axes, metadata)


def _copy_values(stored: StoredArray, order: Shape, file: TemporaryArrayFile) -> DiskArray:
    """Appends the values to `file`, with their axes in `order` and in native byte order."""
    shape = tuple(stored.values.shape[axis] for axis in order)
    if 0 in shape:
        raise UnsupportedFileError(f"it holds no values. Received: shape {shape}")
    blocks = []
    for key in iterate_blocks(shape, _BLOCK_VALUES):
        block = np.asarray(stored.values[tuple(key[axis] for axis in np.argsort(order))])
        if block.dtype.kind not in "biufc":
            raise UnsupportedFileError(f"it must hold numbers. Received: {block.dtype}")
        block = block.astype(block.dtype.newbyteorder("="), copy=False)
        blocks.append(file.append(block.transpose(order)))
    return _merge_dtypes(blocks, file)[0].reshape(*shape)


def _merge_dtypes(arrays: list[DiskArray], file: TemporaryArrayFile) -> list[DiskArray]:
    """Returns `arrays` in one dtype and adjacent in `file`. They are rewritten if they are not."""
    dtype = np.result_type(*{array.dtype for array in arrays})
    is_adjacent = all(a.offset + a.nbytes == b.offset for a, b in itertools.pairwise(arrays))
    if is_adjacent and all(array.dtype == dtype for array in arrays):
        return arrays
    return [file.append_copy(array, dtype) for array in arrays]


def _require_same_kind(first: _DecodedFile, other: _DecodedFile) -> None:
    """Refuses two files whose values do not mean the same."""
    first_kind, other_kind = map(_describe_kind, (first, other))
    if first_kind != other_kind:
        raise ValueError(
            "The files in a directory must share their axes, channels, units and bit depth, so "
            f"that values mean the same in each. Received: {first.metadata.path} with "
            f"{first_kind}, and {other.metadata.path} with {other_kind}"
        )


def _describe_kind(part: _DecodedFile) -> str:
    metadata, shape = part.metadata, part.cases.shape[1:]
    details = [metadata.pixel_type, ", ".join(metadata.names), metadata.attributes.get("units")]
    contents = " ".join(filter(None, details)) or "values"
    if part.axes is None:
        return f"cases of shape {shape} of {contents}"
    count = part.axes.get_channel_count(shape)
    return f"{count} channel{'s' * (count > 1)} of {contents} ({part.axes})"
