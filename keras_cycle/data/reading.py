"""Opens everything that `--data` and `--measurements` can name."""

import collections
import errno
import glob
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.data.decoding import decode_array, decode_files, require_content
from keras_cycle.data.formats import IMAGE_FORMATS, arrays, get_format, idx
from keras_cycle.data.formats.errors import wrap_read_errors
from keras_cycle.data.formats.selection import ReadOptions
from keras_cycle.data.sources import FASHION_MNIST, Source, from_array, get_stem
from keras_cycle.data.storage import DiskArray, path_exists

_DECODED_FORMATS = "PNG, JPEG, TIFF, NetCDF, NIfTI, HDF5, CSV"


def read(
    source: str | Path,
    role: str = "targets",
    scratch: Path | None = None,
    axes: str | AxisSpec | None = None,
    default_names: Sequence[str] = (),
) -> Source:
    """Opens a file, a directory, the files that match a pattern, or `fashion-mnist`.

    The formats are .npy, .npz, IDX, PNG, JPEG, TIFF, NetCDF, NIfTI, HDF5 and CSV.

    Args:
        source: The path. `PATH:NAME` selects one array, variable or column of several, and
            `PATH:NAME,NAME` selects NetCDF variables as channels, or CSV columns.
        role: The array to take from a file with several, if nothing else selects one.
        scratch: The directory whose disk holds decoded values. By default, the system's temporary
            directory.
        axes: The axes of one case, which tell whether a stack is cases or one volume.
        default_names: The variables or columns to take if `source` selects none.
    """
    require_existing_source(source, role)
    label, (path, selector) = str(source), parse_source_path(source)
    if source == FASHION_MNIST and not path.exists():
        images, test_case_count = idx.load_fashion_mnist()
        return from_array(images, label, test_case_count, is_idx=True)
    if path.is_file() and not get_format(path):
        return from_array(read_array(source, role), label, is_idx=idx.is_idx(path))
    paths = _list_files(path)
    if idx_paths := list(filter(idx.holds_cases, paths)):
        values, test_case_count = idx.read_idx_files(idx_paths)
        return from_array(values, label, test_case_count, is_idx=True)
    if not (paths := _select_main_format(paths)):
        raise ValueError(
            f"{path} holds no {_DECODED_FORMATS} or IDX files (subdirectories are not read)."
        )
    axes = None if axes is None else AxisSpec(str(axes))
    return decode_files(label, paths, axes, ReadOptions(selector, default_names or [role], scratch))


def read_array(source: str | Path, role: str) -> np.ndarray | DiskArray:
    """Opens one file's array as it is, of any shape and dtype. The arguments are as for `read`."""
    require_existing_source(source, role)
    path, name = parse_source_path(source)
    if not path.is_file():
        raise ValueError(f"The {role} must be one array file. Received: {path}")
    if get_format(path):
        return decode_array(path, ReadOptions(name, [role]))
    require_content(path)
    is_npz = path.suffix.lower() == ".npz" or arrays.is_npz(path)
    if name and not is_npz:
        raise ValueError(f"{path} has no variables to select. Received: {name!r}")
    if path.suffix.lower() == ".npy":
        return arrays.read_npy(path)
    if idx.is_idx(path):
        return idx.read_idx(path)
    if not is_npz:
        raise ValueError(
            f"The {role} must be a .npy, .npz, {_DECODED_FORMATS} or IDX file, or a directory; "
            f"pickles are never loaded. Received: {path}"
        )
    names = arrays.list_npz_arrays(path)
    name = name or (names[0] if len(names) == 1 else role)
    if name not in names:
        raise ValueError(
            f"{path} has no array named {name!r}; select one as {path}:NAME. "
            f"Received: {', '.join(names) or 'no arrays'}"
        )
    return arrays.read_npz(path, name)


def read_labels(source: str | Path) -> np.ndarray:
    """Reads group labels from an array file, a named CSV column, or the lines of a .txt file."""
    require_existing_source(source, "groups")
    path, name = parse_source_path(source)
    if name and get_format(path) == "tables":
        from keras_cycle.data.formats.tables import read_text_column

        with wrap_read_errors(path):
            return read_text_column(path, ReadOptions(name))
    if path.suffix.lower() != ".txt":
        return np.asarray(read_array(source, "groups"))
    with wrap_read_errors(path):
        return np.array([line.strip() for line in path.read_text("utf-8-sig").strip().splitlines()])


def require_existing_source(source: str | Path, role: str) -> None:
    """Raises `ValueError` if `source` does not exist, and `PermissionError` if it is hidden."""
    if source != FASHION_MNIST and not (source and _exists(parse_source_path(source)[0])):
        raise ValueError(f"Cannot read the {role}: {source or repr(source)} does not exist.")


def parse_source_path(source: str | Path) -> tuple[Path, str | None]:
    """Returns the path or pattern that `source` names, and the `NAME` of `PATH:NAME` if any."""
    text = str(source)
    for end in [len(text), *(index for index in range(len(text) - 1, 0, -1) if text[index] == ":")]:
        if _exists(path := Path(text[:end]).expanduser()):
            return path, text[end + 1 :] or None
    return Path(source).expanduser(), None


def list_source_files(path: Path) -> list[Path]:
    """Returns the file at `path`, or those of a directory or a pattern that `read` decodes."""
    return [path] if path.is_file() else _select_main_format(_list_files(path))


def _list_files(path: Path) -> list[Path]:
    """Returns a file itself, or the visible files of a directory or a pattern, sorted by stem."""
    if path.is_file():
        return [path]
    entries = path.iterdir() if path.is_dir() else map(Path, glob.iglob(str(path)))  # noqa: PTH207
    paths = [entry for entry in entries if not entry.name.startswith(".") and not entry.is_dir()]
    return sorted(paths, key=lambda entry: (get_stem(entry), entry.name))


def holds_pairs(source: str | Path) -> bool:
    """Returns whether `source` is a .npz file with both `targets` and `measurements`."""
    path = Path(source).expanduser()
    is_npz = path.suffix.lower() == ".npz" and path.is_file() and path.stat().st_size > 0
    return is_npz and {"targets", "measurements"} <= set(arrays.list_npz_arrays(path))


def _exists(path: Path) -> bool:
    """Returns whether `path` exists, or is a pattern that matches a file."""
    try:
        return path_exists(path) or bool(_list_files(path))
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:  # As with a long list of column names.
            return False
        raise


def _select_main_format(paths: list[Path]) -> list[Path]:
    """Returns the files of the most frequent format. All images count as one; tables come last."""
    groups = collections.defaultdict(list)
    for path in paths:
        if file_format := get_format(path):
            groups["images" if file_format in IMAGE_FORMATS else file_format].append(path)
    tables = groups.pop("tables", [])
    return max(groups.values(), key=len, default=tables)
