"""Errors and size limits that all readers share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from keras_cycle.data.storage import WriteError

MAX_UNPACKED_BYTES = 4 * 2**30


class UnsupportedFileError(ValueError):
    """The file is intact, but its content is not supported."""


@contextlib.contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Converts whatever a reader raises into one `ValueError` that names `path`."""
    try:
        yield
    except UnsupportedFileError as error:
        raise ValueError(f"{path}: {error}") from error
    except MemoryError as error:
        raise ValueError(f"{path} is too large: {error}") from error
    except PermissionError, FileNotFoundError, WriteError:
        raise
    except Exception as error:  # Each codec has its own exception types.
        raise ValueError(f"{path} is truncated, damaged or in another format: {error}") from error


def check_size_limit(byte_count: int) -> None:
    """Raises `MemoryError` for an array that is too large to read whole."""
    if byte_count > MAX_UNPACKED_BYTES:
        raise MemoryError(
            f"the limit for an array read whole is {MAX_UNPACKED_BYTES / 2**30:.0f} GiB; a .npy "
            f"file streams and has none. Received: {byte_count / 2**30:.1f} GiB"
        )
