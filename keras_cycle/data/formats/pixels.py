"""Steps that all image formats share: size limits, orientation and alpha channels."""

import math
from pathlib import Path

import numpy as np

from keras_cycle.data.formats.errors import UnsupportedFileError
from keras_cycle.data.formats.metadata import DIMENSION_NAMES, Metadata

MAX_PIXELS = 160_000_000
MAX_VALUES = 4 * MAX_PIXELS
ORIENTATION_TAG = 274
# By value of the Orientation tag: whether to transpose, then to flip the rows and the columns.
_ORIENTATIONS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def describe_image(path: Path, letters: str, shape: tuple[int, ...], dtype: np.dtype) -> Metadata:
    """Returns the metadata of an image or a stack, which is stored in `dtype`."""
    names = [DIMENSION_NAMES.get(letter, f"dim_{axis}") for axis, letter in enumerate(letters)]
    pixel_type = "float" if dtype.kind == "f" else dtype.name
    return Metadata(path, dict(zip(names, shape, strict=True)), pixel_type=pixel_type)


def check_image_size(plane_shape: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Refuses an image of `shape`, whose planes have `plane_shape`, before it is decoded."""
    if math.prod(plane_shape) > MAX_PIXELS or math.prod(shape) > MAX_VALUES:
        raise create_size_error(" x ".join(map(str, shape)))


def create_size_error(received: str) -> UnsupportedFileError:
    return UnsupportedFileError(
        f"the limit for one image is {MAX_PIXELS:,} pixels and {MAX_VALUES:,} values. "
        f"Received: {received}"
    )


def apply_orientation(image: np.ndarray, orientation: int | None, row_axis: int = 0) -> np.ndarray:
    """Returns `image` upright, given its Orientation tag. Its columns follow `row_axis`."""
    transpose, *flips = _ORIENTATIONS.get(orientation or 1, (False, False, False))
    if transpose:
        image = image.swapaxes(row_axis, row_axis + 1)
    return np.flip(image, tuple(row_axis + index for index, flip in enumerate(flips) if flip))


def drop_opaque_alpha(image: np.ndarray) -> np.ndarray:
    """Removes the last channel, an alpha channel, if it is opaque everywhere."""
    opaque = np.iinfo(image.dtype).max if image.dtype.kind == "u" else 1
    return image[..., :-1] if (image[..., -1] == opaque).all() else image


def mark_missing(image: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Returns `image` with NaN where `is_missing`, in a float dtype that holds its values."""
    if not is_missing.any():
        return image
    return np.where(is_missing, np.nan, image.astype(np.promote_types(image.dtype, np.float32)))
