"""Reads HDF5 datasets, which have their cases first, as .npy files do."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from keras_cycle.data.formats.errors import UnsupportedFileError
from keras_cycle.data.formats.metadata import Metadata, StoredArray
from keras_cycle.data.formats.pixels import mark_missing
from keras_cycle.data.formats.selection import ReadOptions, require_one_candidate

_NO_DATA_ATTRIBUTES = ("_FillValue", "missing_value")


@contextlib.contextmanager
def open_array(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Opens one dataset, which is named by its path in the file."""
    options = dataclasses.replace(options, selector=(options.selector or "").lstrip("/") or None)
    with h5py.File(path, "r") as file:
        members: list[str] = []
        file.visit(members.append)
        available = [name for name in members if getattr(file[name], "shape", None)]
        names = options.select_names(available, "dataset") or available
        if options.selector and len(names) > 1:
            raise UnsupportedFileError(f"select one dataset. Received: {options.selector}")
        dataset = file[require_one_candidate(names, "dataset")[0]]
        sizes = {axis.label or f"dim_{i}": dataset.shape[i] for i, axis in enumerate(dataset.dims)}
        units = dataset.attrs.get("units")
        attributes = {} if units is None else {"units": str(np.asarray(units).astype(str).flat[0])}
        metadata = Metadata(path, sizes, names=tuple(names), attributes=attributes)
        yield StoredArray(_DecodedDataset(dataset, dataset.shape), "F" * dataset.ndim, metadata)


@dataclasses.dataclass(frozen=True)
class _DecodedDataset:
    """Applies the CF attributes for missing and packed values."""

    dataset: h5py.Dataset
    shape: tuple[int, ...]

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        values, attributes = self.dataset[key], self.dataset.attrs
        for name in attributes.keys() & _NO_DATA_ATTRIBUTES:
            no_data = np.asarray(attributes[name]).astype(values.dtype)
            values = mark_missing(values, np.isin(values, no_data))
        if attributes.keys() & {"scale_factor", "add_offset"}:
            scale, offset = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)
            return values.astype(float) * scale + offset
        return values
