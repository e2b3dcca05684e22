"""Arrays that stay on disk, and atomic file writes."""

import contextlib
import dataclasses
import math
import multiprocessing.reduction
import os
import secrets
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal, Protocol

import numpy as np
from numpy.typing import DTypeLike

CHUNK_VALUES = 2**22
# Reading one scattered case can make megabytes around it resident.
CASES_PER_MAP = 32
_TEMPORARY_PREFIX = ".partial-"
_REPLACE_RETRY_SECONDS = (0.1, 0.2, 0.5, 1, 2, 4, 8, 15) if sys.platform == "win32" else ()


class WriteError(OSError):
    """A failed write, with the file that the user knows and the cause."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}"


@contextlib.contextmanager
def wrap_write_errors(name: str | Path) -> Iterator[None]:
    """Converts an `OSError`, which names no file or a temporary one, into a `WriteError`."""
    try:
        yield
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(name)) from error


class Cases(Protocol):
    """What `build` and `fit` need of an array: a shape, and cases by their indices."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, key: Any, /) -> np.ndarray: ...


class TemporaryArrayFile:
    """An anonymous file that is deleted with its last array, even if the process is killed.

    It is created in the nearest existing directory at or above `directory`, because the system's
    temporary directory is often held in memory. On POSIX it can be pickled for a worker process,
    which receives a duplicate of its descriptor.
    """

    def __init__(self, directory: Path | None = None) -> None:
        while directory is not None and not directory.is_dir():
            directory = directory.absolute().parent
        self._name = f"a temporary file in {directory or tempfile.gettempdir()}"
        with wrap_write_errors(self._name):
            self._own_file(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115

    def append(self, values: np.ndarray) -> DiskArray:
        """Writes `values` at the end of the file, and returns them as an array on disk."""
        offset = self.file.seek(0, os.SEEK_END)
        with wrap_write_errors(self._name):
            self.file.write(np.ascontiguousarray(values).data)
            self.file.flush()
        return DiskArray(self, values.shape, values.dtype, offset)

    def append_copy(self, array: DiskArray, dtype: DTypeLike) -> DiskArray:
        """Like `append`, for a C-ordered array on disk, which is converted to `dtype` in chunks."""
        flat = array.reshape(math.prod(array.shape))
        chunks = [self.append(flat[chunk].astype(dtype)) for chunk in iterate_chunks(len(flat), ())]
        return chunks[0].reshape(*array.shape)

    def as_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DiskArray:
        """Returns everything appended so far as one array."""
        return DiskArray(self, shape, np.dtype(dtype))

    def __getstate__(self) -> Any:
        return multiprocessing.reduction.DupFd(self.file.fileno())

    def __setstate__(self, descriptor: Any) -> None:
        self._own_file(os.fdopen(descriptor.detach(), "rb"))

    def _own_file(self, file: IO[bytes]) -> None:
        self.file = file
        weakref.finalize(self, _discard_file, file)


def _discard_file(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing would repeat a write that has already failed.
        file.close()


@dataclasses.dataclass(frozen=True)
class DiskArray:
    """A read-only array in a file. Indexing returns a copy, and `np.asarray` a memory map.

    The file is mapped anew for each read. A persistent map would keep every page that it had
    touched resident, so that a process's memory would grow with its data.
    """

    backing_file: Path | TemporaryArrayFile
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int = 0
    order: Literal["C", "F"] = "C"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, np.ndarray) and key.dtype.kind in "iu" and key.size > CASES_PER_MAP:
            starts = range(0, len(key), CASES_PER_MAP)
            parts = [np.asarray(self)[key[start : start + CASES_PER_MAP]] for start in starts]
            return np.concatenate(parts, dtype=self.dtype)
        return np.array(np.asarray(self)[key])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        # Given a `Path`, NumPy would resolve its links, which takes longer than reading a patch.
        backing_file = self.backing_file
        file = str(backing_file) if isinstance(backing_file, Path) else backing_file.file
        mapped = np.memmap(file, self.dtype, "r", self.offset, self.shape, self.order)
        return np.array(mapped, dtype, copy=copy)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def select_cases(self, start: int, stop: int) -> DiskArray:
        """Returns a range of the first axis of this C-ordered array, without reading it."""
        offset = self.offset + start * (self.nbytes // len(self))
        return dataclasses.replace(self, shape=(stop - start, *self.shape[1:]), offset=offset)

    def split_cases(self) -> list[DiskArray]:
        """Returns an array for each index of the first axis of this C-ordered array."""
        return [self.select_cases(i, i + 1).reshape(*self.shape[1:]) for i in range(len(self))]

    def reshape(self, *shape: int) -> DiskArray:
        """Returns the same values in `shape`."""
        return dataclasses.replace(self, shape=shape)


def map_arrays(arrays: Sequence[DiskArray]) -> list[np.ndarray]:
    """Returns memory maps of C-ordered `arrays` in one file, which is mapped only once."""
    end = max(array.offset + array.nbytes for array in arrays)
    buffer = np.asarray(DiskArray(arrays[0].backing_file, (end,), np.dtype(np.uint8)))
    return [np.ndarray(array.shape, array.dtype, buffer, array.offset) for array in arrays]


def iterate_chunks(
    count: int, item_shape: tuple[int, ...], max_values: int = CHUNK_VALUES
) -> Iterator[slice]:
    """Divides `count` items into slices of at most `max_values` values, or else of one item."""
    step = max(1, max_values // math.prod(item_shape))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def iterate_blocks(
    shape: tuple[int, ...], max_values: int = CHUNK_VALUES
) -> Iterator[tuple[slice, ...]]:
    """Divides an array into blocks of at most `max_values` that follow each other in C order."""
    if math.prod(shape) <= max_values:
        yield (slice(None),) * len(shape)
        return
    for rows in iterate_chunks(shape[0], shape[1:], max_values):
        yield from ((rows, *key) for key in iterate_blocks(shape[1:], max_values))


def select_evenly(length: int, count: int) -> np.ndarray:
    """Returns at most `count` distinct, evenly spaced indices below `length`."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int)


def path_exists(path: Path) -> bool:
    """Like `Path.exists`, except that it raises `PermissionError` instead of returning `False`."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


@contextlib.contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a unique temporary path, which replaces `path` if the block completes.

    Args:
        path: The file to write. If it is a symbolic link, the link's target is replaced.
        durable: Whether to flush the file to disk first, so that it also survives a power failure.
    """
    destination = Path(os.path.realpath(path))
    name = f"{_TEMPORARY_PREFIX}{path.stem[:32]}-{secrets.token_hex(8)}{path.suffix}"
    temporary = destination.with_name(name)
    try:
        with wrap_write_errors(path):
            yield temporary
            if durable:
                with temporary.open("r+b") as file:
                    os.fsync(file.fileno())
            replace_file(temporary, destination)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def replace_file(path: Path, destination: Path) -> None:
    """Renames `path`. Windows refuses while another process reads `destination`, so it retries."""
    for delay in _REPLACE_RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            path.replace(destination)
            return
        time.sleep(delay)
    path.replace(destination)


def remove_stale_temporary_files(directory: Path) -> None:
    """Deletes what killed `atomic_write` calls left. No other writer may be using `directory`."""
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        if not path.is_dir():
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def lock_directory(directory: Path, message: str) -> Iterator[None]:
    """Locks the directory itself, so that a killed process leaves no stale lock.

    Raises:
        ValueError: With `message`, if another process holds the lock.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(message) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)
