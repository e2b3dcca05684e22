"""NIfTI volumes, in nibabel's order of axes: the voxel indices `i`, `j` and `k`, and then time."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from keras_cycle.data.formats.metadata import CHANNEL_DIMENSION, Metadata, StoredArray
from keras_cycle.data.formats.selection import ReadOptions

_DIMENSIONS = ("i", "j", "k", "time", CHANNEL_DIMENSION)
_LETTERS = "ZYXTC"
# A compressed file is decompressed anew for each block, so a smaller one is read at once.
_MAX_RESIDENT_VALUES = 2**26


@contextlib.contextmanager
def open_array(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Opens a volume or a series of them, with the header's intensity scaling applied."""
    image: Any = nibabel.load(path, mmap=False, keep_file_open=True)
    header, shape = image.header, image.shape
    if len(shape) > len(_DIMENSIONS):
        raise ValueError(f"it has {len(shape)} dimensions")
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    space_unit, time_unit = (unit.replace("unknown", "") for unit in header.get_xyzt_units())
    units = (space_unit, space_unit, space_unit, time_unit)
    zooms = zip(_DIMENSIONS, header.get_zooms(), units, strict=False)
    metadata = Metadata(
        path,
        {_DIMENSIONS[axis]: shape[axis] for axis in axes},
        spacing={name: (float(zoom), unit) for name, zoom, unit in zooms},
        affine=image.affine,
        space_code=int(header["sform_code"] or header["qform_code"]),
    )
    values = image.dataobj.reshape((*metadata.sizes.values(),))
    if math.prod(shape) <= _MAX_RESIDENT_VALUES:
        values = np.asanyarray(values)
    spatial_rank = sum(axis < 3 for axis in axes)
    letters = "ZYX"[3 - spatial_rank :] + "".join(_LETTERS[axis] for axis in axes if axis >= 3)
    yield StoredArray(values, letters, metadata, slice_axis=2 if spatial_rank == 3 else None)


def write_nifti(
    path: Path, values: np.ndarray, sizes: Mapping[str, int], metadata: Metadata
) -> None:
    """Writes float32 `values` on the grid of `metadata`.

    Args:
        path: The file to write.
        values: An array with the dimensions `sizes`. Those other than `i`, `j` and `k` follow
            them in the file, in their order.
        sizes: The length of each dimension.
        metadata: Has an affine.
    """
    order = [list(sizes).index(name) for name in "ijk" if name in sizes]
    order += [axis for axis in range(len(sizes)) if axis not in order]
    volume = values.transpose(order)
    volume = np.expand_dims(volume, tuple(i for i, name in enumerate("ijk") if name not in sizes))
    image = nibabel.Nifti1Image(volume, metadata.affine)
    image.set_qform(metadata.affine, metadata.space_code or "aligned")
    image.set_sform(metadata.affine, metadata.space_code or "aligned")
    time_step, time_unit = metadata.spacing.get("time", (1.0, ""))
    if next((name for name in sizes if name not in ("i", "j", "k")), None) == "time":
        image.header["pixdim"][4] = time_step
    else:
        time_unit = ""
    image.header.set_xyzt_units(metadata.spacing["i"][1] or None, time_unit or None)
    nibabel.save(image, path)
