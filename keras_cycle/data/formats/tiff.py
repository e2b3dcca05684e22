"""TIFF files: images, stacks and volumes, read as a viewer shows them."""

import contextlib
import dataclasses
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import PHOTOMETRIC

from keras_cycle.axes import Shape
from keras_cycle.data.formats import pixels
from keras_cycle.data.formats.errors import UnsupportedFileError
from keras_cycle.data.formats.metadata import StoredArray
from keras_cycle.data.formats.selection import ReadOptions
from keras_cycle.data.storage import DiskArray, TemporaryArrayFile

_MAX_RESIDENT_VALUES = 2**24
_RESOLUTION_UNITS = {tifffile.RESUNIT.INCH: "inch", tifffile.RESUNIT.CENTIMETER: "cm"}
_OME_SPACING_FIELDS = {
    **{name: (f"PhysicalSize{name.upper()}", "µm") for name in "zyx"},
    "time": ("TimeIncrement", "s"),
}


@contextlib.contextmanager
def open_array(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Opens the file's main image or stack, with its pixel size."""
    with tifffile.TiffFile(path) as tiff:
        _require_complete(tiff)
        series = _select_series(tiff)
        page = series.keyframe
        shape, letters = _squeeze_axes(series.shape, series.axes)
        orientation = page.tags.valueof(pixels.ORIENTATION_TAG, 1)
        needs_conversion = (
            page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
            or bool(page.extrasamples or orientation != 1 or "GDAL_NODATA" in page.tags)
            or len(tiff.series) > 1
        )
        is_streamed = series.size > max(page.size, _MAX_RESIDENT_VALUES) and not needs_conversion
        pixels.check_image_size(
            (page.imagelength, page.imagewidth), page.shape if is_streamed else series.shape
        )
        values: np.ndarray | DiskArray
        if is_streamed:
            values = _stream_pages(path, series, tiff.byteorder, options.scratch).reshape(*shape)
        else:
            values, letters = _convert_image(series.asarray().reshape(shape), letters, page, tiff)
        spacing = _read_spacing(page, tiff)
    if orientation >= 5 and "x" in spacing:  # Rows and columns were exchanged.
        spacing["y"], spacing["x"] = spacing["x"], spacing["y"]
    metadata = pixels.describe_image(path, letters, values.shape, series.dtype)
    yield StoredArray(values, letters, dataclasses.replace(metadata, spacing=spacing))


def _stream_pages(path: Path, series: Any, byte_order: str, scratch: Path | None) -> DiskArray:
    """Returns a stack in place if it is uncompressed, and otherwise decodes it page by page."""
    if series.dataoffset is not None:
        dtype = series.dtype.newbyteorder(byte_order)
        return DiskArray(path.absolute(), series.shape, dtype, series.dataoffset)
    file = TemporaryArrayFile(scratch)
    for page in series:
        file.append(page.asarray())
    return file.as_array(series.shape, series.dtype)


def _convert_image(
    image: np.ndarray, letters: str, page: Any, tiff: tifffile.TiffFile
) -> tuple[np.ndarray, str]:
    """Returns the image that a viewer shows, with NaN for missing pixels, and its axes."""
    channel_axis, other_letters = letters.find("C"), letters.replace("C", "")
    stored = np.moveaxis(image if "C" in letters else image[..., None], channel_axis, -1)
    image = _convert_colors(stored, page, tiff.is_imagej)
    if "GDAL_NODATA" in page.tags:
        image = pixels.mark_missing(image, stored[..., : image.shape[-1]] == page.nodata)
    for series in tiff.series:
        if series.keyframe.is_mask and not series.keyframe.is_reduced:
            image = pixels.mark_missing(image, series.asarray()[..., None] == 0)
    if "YX" in other_letters:
        orientation = page.tags.valueof(pixels.ORIENTATION_TAG)
        image = pixels.apply_orientation(image, orientation, other_letters.index("YX"))
    if image.shape[-1] == 1:
        return image[..., 0], other_letters
    return np.moveaxis(image, -1, channel_axis), letters


def _read_spacing(page: Any, tiff: tifffile.TiffFile) -> dict[str, tuple[float, str]]:
    """Returns the pixel size and frame interval, from OME's or ImageJ's metadata or the tags."""
    if tiff.is_ome:
        image = tifffile.xml2dict(tiff.ome_metadata or "")["OME"]["Image"]
        fields = (image[0] if isinstance(image, list) else image)["Pixels"]
        return {
            name: (float(fields[key]), fields.get(f"{key}Unit", default_unit))
            for name, (key, default_unit) in _OME_SPACING_FIELDS.items()
            if key in fields
        }
    imagej = tiff.imagej_metadata or {}
    unit = str(imagej.get("unit", _RESOLUTION_UNITS.get(page.resolutionunit, "")))
    unit = re.sub(r"\\u([\da-fA-F]{4})", lambda match: chr(int(match[1], 16)), unit)
    spacing = {}
    if "XResolution" in page.tags and all(page.resolution) and (unit or page.resolution != (1, 1)):
        spacing = {"x": (1 / page.resolution[0], unit), "y": (1 / page.resolution[1], unit)}
    # ImageJ omits a spacing of 1.
    if imagej and (spacing or "spacing" in imagej):
        spacing["z"] = float(imagej.get("spacing", 1)), unit
    if "finterval" in imagej:
        spacing["time"] = float(imagej["finterval"]), imagej.get("tunit", "sec")
    return spacing


def _require_complete(tiff: tifffile.TiffFile) -> None:
    """tifffile pads missing data with zeros and skips missing pages, and only logs either."""
    file = tiff.filehandle
    for page in tiff.pages:
        ends = np.add(page.dataoffsets, page.databytecounts)
        if not len(ends) or ends.max() > file.size:
            raise ValueError(f"the data of page {page.index} ends after byte {file.size:,}")
    file.seek(tiff.pages.next_page_offset or 0)
    (next_offset,) = struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))
    if next_offset >= file.size - tiff.tiff.tagnosize:
        raise ValueError(f"its pages continue after byte {file.size:,}")
    # A large ImageJ file has one page, and only its description counts the images.
    image_count = (tiff.imagej_metadata or {}).get("images", 1)
    if sum(series.size for series in tiff.series) < image_count * tiff.pages.first.size:
        raise ValueError(f"it holds fewer than the {image_count} images that it declares")
    # An OME file keeps its description at the end.
    if "ImageDescription" not in tiff.pages.first.tags and _lists_description(tiff):
        raise ValueError(f"its description ends after byte {file.size:,}")


def _lists_description(tiff: tifffile.TiffFile) -> bool:
    """Returns whether the first page has an entry for ImageDescription, readable or not."""
    file, layout = tiff.filehandle, tiff.tiff
    file.seek(tiff.pages.first.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    entries = np.frombuffer(file.read(tag_count * layout.tagsize), f"{layout.byteorder}u2")
    return tifffile.TIFF.TAGS["ImageDescription"] in entries[:: layout.tagsize // 2]


def _select_series(tiff: tifffile.TiffFile) -> Any:
    """Returns the file's main image, passing over thumbnails and masks."""
    candidates = [series for series in tiff.series if not series.keyframe.is_mask]
    series, *others = [s for s in candidates if not s.keyframe.is_reduced] or candidates
    if any(other.shape == series.shape for other in others):
        raise UnsupportedFileError(
            f"a file must hold one image or one stack. Received: {1 + len(others)} images"
        )
    return series


def _squeeze_axes(shape: Shape, tifffile_axes: str) -> tuple[Shape, str]:
    """Drops axes of length 1 other than `Y` and `X`, and translates tifffile's letters."""
    axes = zip(tifffile_axes.replace("S", "C"), shape, strict=True)
    kept = [(letter, size) for letter, size in axes if size > 1 or letter in "YX"]
    letters = "".join(letter if letter in "TZYXC" else "Q" for letter, _ in kept)
    letters = letters.replace("C", "Q", max(0, letters.count("C") - 1))
    return tuple(size for _, size in kept), letters


def _convert_colors(image: np.ndarray, page: Any, is_imagej: bool) -> np.ndarray:
    """Returns grey levels in which black is lowest, or RGB, without an opaque alpha channel."""
    # ImageJ's palettes only colour the display of values that have a meaning.
    if page.photometric == PHOTOMETRIC.PALETTE and not is_imagej:
        raise UnsupportedFileError("its pixels index a palette. Save it as a grey or RGB image.")
    if len(page.extrasamples) == 1 and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED:
        image = pixels.drop_opaque_alpha(image)
    full_scale = {"u": 2**page.bitspersample - 1, "i": -1}.get(image.dtype.kind, 1)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return ~image if image.dtype == bool else full_scale - image
    if page.photometric == PHOTOMETRIC.SEPARATED and image.shape[-1] == 4:
        transmittance = 1 - image / full_scale
        rgb = full_scale * transmittance[..., :3] * transmittance[..., 3:]
        return (rgb if image.dtype.kind == "f" else rgb.round()).astype(image.dtype)
    # tifffile itself converts the YCbCr of JPEG compression.
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression != tifffile.COMPRESSION.JPEG:
        if image.dtype != np.uint8:
            raise UnsupportedFileError(f"YCbCr must have 8 bits. Received: {image.dtype}")
        picture = Image.frombytes("YCbCr", (image.size // 3, 1), image.tobytes())
        return np.asarray(picture.convert("RGB")).reshape(image.shape)
    return image
