"""Writes float32 TIFFs as ImageJ hyperstacks: pages ordered by frame, slice and channel."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from keras_cycle.axes import AxisSpec


def write_tiff(
    path: Path,
    values: np.ndarray,
    sizes: Mapping[str, int],
    axes: AxisSpec,
    spacing: Mapping[str, tuple[float, str]],
) -> None:
    """Writes an array of images or volumes page by page.

    Args:
        path: The file to write.
        values: Its last axes are `axes`. Those before them, such as draws, become frames; but
            in a stack of images, a `z` axis or the last of several becomes the slices.
        sizes: The name and length of each axis of `values`.
        axes: The axes of one image or volume.
        spacing: The distance between samples, with its unit, by the name of an axis.
    """
    names = list(sizes)
    stack_rank = len(names) - len(axes.letters)
    dimensions = {
        letter: [name] for letter, name in zip(str(axes), names[stack_rank:], strict=True)
    }
    frames = sorted(names[:stack_rank], key=lambda name: name == "z")
    if "Z" not in dimensions and (len(frames) > 1 or "z" in frames):
        dimensions["Z"] = [frames.pop()]
    dimensions["T"] = frames
    groups = [dimensions.get(letter, []) for letter in "TZCYX"]
    values = values.transpose([names.index(name) for group in groups for name in group])
    time, depth, _, height, width = (
        spacing.get(group[0]) if len(group) == 1 else None for group in groups
    )

    metadata: dict[str, Any] = {"axes": "TZCYX"}
    if height and width:
        metadata["unit"] = _escape_unit(width[1])
    if depth:
        metadata["spacing"] = depth[0]
    if time:
        metadata |= {"finterval": time[0], "tunit": _escape_unit(time[1])}
    tifffile.imwrite(
        path,
        (values[index] for index in np.ndindex(values.shape[:-2])),
        shape=tuple(math.prod(sizes[name] for name in group) for group in groups),
        dtype=np.float32,
        imagej=True,
        resolution=(1 / width[0], 1 / height[0]) if height and width else None,
        metadata=metadata,
    )


def _escape_unit(unit: str) -> str:
    """ImageJ's description is ASCII, with Java's escapes for other characters."""
    return "".join(c if " " <= c <= "~" else f"\\u{ord(c):04X}" for c in unit) or "pixel"
