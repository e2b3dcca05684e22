"""IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_cycle.data.formats.errors import check_size_limit, wrap_read_errors

# Where Debian's package `dataset-fashion-mnist` installs its files.
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
_FILE_NAME = re.compile(r"([-.]idx\d-\w+|-ubyte|\.idx)(\.gz)?$", re.IGNORECASE)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: Path) -> bool:
    """Returns whether `path` is named like an IDX file, such as `train-images-idx3-ubyte.gz`."""
    return _FILE_NAME.search(path.name) is not None


def holds_cases(path: Path) -> bool:
    """Returns whether `path` is named like an IDX file of cases, as opposed to labels."""
    # Many programs leave an unrelated `.idx` file beside images.
    return is_idx(path) and path.suffix.lower() != ".idx" and "label" not in path.name.lower()


def read_idx(path: Path) -> np.ndarray:
    """Reads an IDX file, gzipped or not."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with wrap_read_errors(path), open_file(path, "rb") as file:
        zero, type_code, rank = struct.unpack(">HBB", file.read(4))
        if zero or type_code not in _DTYPES:
            raise ValueError("it has no IDX header")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        dtype = np.dtype(_DTYPES[type_code])
        byte_count = math.prod(shape) * dtype.itemsize
        check_size_limit(byte_count)
        return np.frombuffer(file.read(byte_count + 1), dtype).reshape(shape)


def read_idx_files(paths: Sequence[Path]) -> tuple[np.ndarray, int]:
    """Returns the cases of all `paths` with those of test files last, and the count of those."""
    # A file that was unpacked beside its archive counts once.
    unique_paths = {re.sub(r"\.gz$|\W", "", path.name.lower()): path for path in paths}
    train: list[np.ndarray] = []
    test: list[np.ndarray] = []
    for name, path in unique_paths.items():
        (test if "t10k" in name or "test" in name else train).append(read_idx(path))
    if len(shapes := {part.shape[1:] for part in train + test}) > 1:
        raise ValueError(
            f"The IDX files in {paths[0].parent} must hold one shape. Received: {shapes}"
        )
    return np.concatenate(train + test), sum(map(len, test)) if train else 0


def load_fashion_mnist() -> tuple[np.ndarray, int]:
    """Reads the installed copy, or else downloads one. Returns what `read_idx_files` does."""
    paths = sorted(FASHION_MNIST_DIRECTORY.glob("*-images-idx3-ubyte.gz"))
    if len(paths) == 2:
        return read_idx_files(paths)
    import keras  # Starts a backend, which no other source needs.

    try:
        (train, _), (test, _) = keras.datasets.fashion_mnist.load_data()
    except Exception as error:  # Keras reports a failed download as a plain Exception.
        raise ValueError(
            "Fashion-MNIST could not be downloaded; with no network, install Debian's "
            f"dataset-fashion-mnist, or name a directory of its IDX files. Received: {error}"
        ) from error
    return np.concatenate([train, test]), len(test)
