"""PNG, JPEG and TIFF files read as the picture that a viewer shows."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from keras_cycle import data

pytestmark = pytest.mark.filterwarnings("ignore:<tifffile.TiffWriter.write> data with shape")


def create_noise(shape, dtype="uint16"):
    return np.random.default_rng(0).integers(1, np.iinfo(dtype).max, shape, dtype)


def read_image(path, **arguments):
    return data.read(path, **arguments).array[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def write_with_thumbnail(path, image):
    tifffile.imwrite(path, image[::2, ::2], subfiletype=1, metadata=None)
    tifffile.imwrite(path, image, append=True, metadata=None)


def write_with_mask(path, image, is_valid=True):
    with tifffile.TiffWriter(path) as writer:
        writer.write(image, metadata=None)
        mask = np.broadcast_to(is_valid, image.shape[:2])
        writer.write(mask, subfiletype=4, photometric="mask", metadata=None)


TIFF_WRITERS = {
    "lzw big-endian": lambda path, image: tifffile.imwrite(
        path, image, compression="lzw", byteorder=">"
    ),
    "tiled": lambda path, image: tifffile.imwrite(path, image, tile=(16, 16), compression="zlib"),
    "planar": lambda path, image: tifffile.imwrite(
        path, image.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
    "imagej": lambda path, image: tifffile.imwrite(
        path, image.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}
    ),
    "ome": lambda path, image: tifffile.imwrite(
        path, image.transpose(2, 0, 1), ome=True, photometric="minisblack", metadata={"axes": "CYX"}
    ),
    "bigtiff": lambda path, image: tifffile.imwrite(path, image, bigtiff=True),
    "stack of one": lambda path, image: tifffile.imwrite(path, image[None], photometric="rgb"),
    "opaque alpha": lambda path, image: tifffile.imwrite(
        path, np.dstack([image, np.full(image.shape[:2], 65535, "u2")])
    ),
    "thumbnail first": write_with_thumbnail,
    "internal mask": write_with_mask,
}


@pytest.mark.parametrize("variant", TIFF_WRITERS)
def test_every_tiff_variant_reads_as_the_same_image(path, variant):
    image = create_noise((9, 8, 3))
    TIFF_WRITERS[variant](path, image)
    np.testing.assert_array_equal(read_image(path), image, strict=True)
    np.testing.assert_array_equal(read_image(path, axes="CYX"), image.transpose(2, 0, 1))


@pytest.mark.parametrize("fraction", [0.2, 0.5, 0.8, 0.97])
@pytest.mark.parametrize("variant", ["lzw big-endian", "tiled", "planar", "imagej", "ome"])
def test_truncated_tiff_is_refused(path, variant, fraction):
    TIFF_WRITERS[variant](path, create_noise((40, 40, 3)))
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match=r"a\.tif is truncated"):
        data.read(path)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_min_is_white_tiff_is_inverted(path, dtype):
    image = create_noise((9, 8), dtype)
    tifffile.imwrite(path, image, photometric="miniswhite")
    np.testing.assert_array_equal(read_image(path), np.iinfo(dtype).max - image, strict=True)


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr"])
def test_tiff_in_another_color_space_is_converted_to_rgb(path, mode):
    picture = Image.frombytes(mode, (8, 9), create_noise((9, 8, 4), "uint8").tobytes())
    picture.save(path)
    np.testing.assert_allclose(read_image(path).astype(int), picture.convert("RGB"), atol=1)


def test_jpeg_compressed_tiff_is_not_converted_twice(path):
    image = np.full((16, 16, 3), (200, 30, 90), "uint8")
    tifffile.imwrite(path, image, compression="jpeg")
    np.testing.assert_allclose(read_image(path).astype(int), image, atol=2)


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_png_reads_as_rgb(tmp_path, mode):
    picture = Image.fromarray(create_noise((9, 8, 3), "uint8")).convert(mode)
    picture.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), picture.convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.JPG"])
def test_orientation_tag_is_applied(tmp_path, name, orientation):
    picture = Image.fromarray(np.add.outer(np.arange(16) * 8, np.arange(24) * 4).astype("uint8"))
    picture.getexif()[274] = orientation
    options = {"quality": 98} if name == "a.JPG" else {}
    picture.save(tmp_path / name, exif=picture.getexif(), **options)
    actual, expected = read_image(tmp_path).astype(int), ImageOps.exif_transpose(picture)
    np.testing.assert_allclose(actual, expected, atol=2 if options else 0)


@pytest.mark.parametrize(("dtype", "no_data"), [("uint8", 0), ("float32", -3.5)])
def test_gdal_no_data_pixels_are_nan(path, dtype, no_data):
    image, tags = create_noise((9, 8), "uint8").astype(dtype), [(42113, "s", 0, str(no_data))]
    tifffile.imwrite(path, image, extratags=tags)
    np.testing.assert_array_equal(read_image(path), image)
    image[0] = no_data
    tifffile.imwrite(path, image, extratags=tags)
    np.testing.assert_array_equal(read_image(path), np.where(image == no_data, np.nan, image))


def test_pixels_under_an_internal_mask_are_nan_beside_a_complete_image(path):
    image, is_valid = create_noise((9, 8)), np.arange(8) > 1
    write_with_mask(path, image, is_valid=is_valid)
    tifffile.imwrite(path.with_stem("b"), image)
    expected = [np.where(is_valid, image, np.nan), image]
    np.testing.assert_array_equal(data.read(path.parent).array[:], expected)


def test_unmarked_stack_needs_axes_and_follows_them(path):
    stack = create_noise((100, 64, 48))
    tifffile.imwrite(path, stack)
    with pytest.raises(ValueError, match=r"--axes.*YX for a case in each page, ZYX for one volume"):
        data.read(path)
    np.testing.assert_array_equal(data.read(path, axes="YX").array[:], stack)
    for axes in ("ZYX", "YXC", "CYX"):
        np.testing.assert_array_equal(data.read(path, axes=axes).array[:], stack[None])


@pytest.mark.parametrize(
    ("file_axes", "axes", "expected_axes", "expected_shape"),
    [
        ("ZYX", None, "ZYX", (1, 5, 9, 8)),
        ("ZYX", "YX", "YX", (5, 9, 8)),
        ("TYX", None, "YX", (5, 9, 8)),
        ("CYX", "ZYX", "ZYX", (1, 5, 9, 8)),
        ("ZCYX", None, "ZYXC", (1, 2, 9, 8, 5)),
        ("ZCYX", "CZYX", "CZYX", (1, 5, 2, 9, 8)),
        ("TCYX", None, "YXC", (2, 9, 8, 5)),
    ],
)
def test_stack_that_names_its_axes_needs_no_flag(
    path, file_axes, axes, expected_axes, expected_shape
):
    stack = create_noise((2, 5, 9, 8)[-len(file_axes) :])
    tifffile.imwrite(path, stack, imagej=True, metadata={"axes": file_axes})
    source = data.read(path, axes=axes)
    assert (str(source.axes), source.array.shape) == (expected_axes, expected_shape)


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_oversized_png_is_refused_from_its_header(tmp_path, side):
    png = bytearray(imagecodecs.png_encode(np.zeros((1, 1), "uint8")))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    with pytest.raises(ValueError, match="limit for one image is 160,000,000 pixels"):
        data.read(tmp_path)


def test_oversized_tiff_is_refused_from_its_header(path):
    tifffile.imwrite(path, shape=(13_000, 13_000), dtype="uint8")
    with pytest.raises(ValueError, match=r"limit.*13000 x 13000"):
        data.read(path)
