"""PNG and JPEG files, read upright and at their stored bit depth."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from keras_cycle.data.formats import pixels
from keras_cycle.data.formats.metadata import StoredArray
from keras_cycle.data.formats.selection import ReadOptions


@contextlib.contextmanager
def open_array(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Decodes an image, whose axes are `YX` if it is grey, and otherwise `YXC`."""
    with _open_image(path) as picture:
        shape = picture.height, picture.width
        pixels.check_image_size(shape, shape)
        if picture.format == "PNG" and picture.mode != "1":
            image = imagecodecs.png_decode(path.read_bytes())  # Pillow cuts colour to 8 bits.
            if image.shape[2:] in ((2,), (4,)):
                image = pixels.drop_opaque_alpha(image)
        else:
            image = np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture)
        image = pixels.apply_orientation(image, picture.getexif().get(pixels.ORIENTATION_TAG))
    image = image[..., 0] if image.shape[2:] == (1,) else image
    letters = "YXC"[: image.ndim]
    yield StoredArray(
        image, letters, pixels.describe_image(path, letters, image.shape, image.dtype)
    )


def _open_image(path: Path) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path, formats=("PNG", "JPEG"))
    except Image.DecompressionBombError as error:
        raise pixels.create_size_error("a larger image") from error
