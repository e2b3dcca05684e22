"""NumPy's .npy and .npz files. Nothing in a file is ever unpickled."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from keras_cycle.data.formats.errors import (
    UnsupportedFileError,
    check_size_limit,
    wrap_read_errors,
)
from keras_cycle.data.storage import DiskArray, atomic_write, iterate_chunks


def read_npy(path: Path) -> DiskArray:
    """Opens a .npy file without reading its values."""
    with wrap_read_errors(path), _refuse_pickles(path):
        mapped = np.lib.format.open_memmap(path, "r")
    order: Literal["C", "F"] = "C" if mapped.flags.c_contiguous else "F"
    return DiskArray(path.absolute(), mapped.shape, mapped.dtype, mapped.offset, order)


def is_npz(path: Path) -> bool:
    """Returns whether `path` is an archive of arrays, whatever its name, such as `ecg.dat`."""
    return (
        path.suffix.lower() != ".npy" and zipfile.is_zipfile(path) and bool(list_npz_arrays(path))
    )


def list_npz_arrays(path: Path) -> list[str]:
    """Returns the names of the arrays in a .npz file."""
    with wrap_read_errors(path), _refuse_pickles(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npz(path: Path, name: str) -> np.ndarray:
    """Reads the array `name` of a .npz file."""
    with wrap_read_errors(path), _refuse_pickles(path), zipfile.ZipFile(path) as archive:
        check_size_limit(archive.getinfo(f"{name}.npy").file_size)
        with archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)


def write_npz(path: Path, arrays: Mapping[str, np.ndarray | DiskArray]) -> None:
    """Writes C-ordered `arrays` in chunks. `np.savez` would make each one resident."""
    with atomic_write(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(member, header)
                flat = array.reshape(math.prod(array.shape))
                for chunk in iterate_chunks(len(flat), ()):
                    member.write(flat[chunk].tobytes())


@contextlib.contextmanager
def _refuse_pickles(path: Path) -> Iterator[None]:
    """Names the cause if reading fails because the file holds pickled objects."""
    try:
        yield
    except (ValueError, zipfile.BadZipFile) as error:
        with path.open("rb") as file:
            is_pickle = file.read(1) == b"\x80"
        if not is_pickle and "object" not in str(error).lower():
            raise
        raise UnsupportedFileError(
            "pickled Python objects are never loaded, because they can run code. Save an array "
            "of numbers, or a directory of images if their sizes differ."
        ) from error
