"""Decides which axes of a file count cases, from the roles that it states and from `--axes`."""

from typing import NamedTuple

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.data.formats.errors import UnsupportedFileError
from keras_cycle.data.formats.metadata import StoredArray

_MAX_CHANNELS = 16


class Arrangement(NamedTuple):
    """How a stored array becomes cases.

    Attributes:
        order: The stored axes, in the order in which they are read.
        stack_rank: How many of them, from the first, count cases.
        axes: The axes of one case; or `None` to resolve them as for a .npy file.
    """

    order: Shape
    stack_rank: int
    axes: AxisSpec | None


def arrange_axes(stored: StoredArray, axes: AxisSpec | None, is_only_file: bool) -> Arrangement:
    """Returns the arrangement of `stored`.

    `axes` are the targets'. A measurement may differ from them in whether it has channels, and in
    its rank, so what the file states for certain takes precedence.
    """
    if axes is not None and not axes.spatial_rank and "YX" in stored.letters:
        axes = None
    if axes is not None and axes.spatial_rank:
        axes = _match_channels(stored, axes)
    order = _order_axes(stored, axes)
    letters = "".join(stored.letters[axis] for axis in order)
    shape = tuple(stored.values.shape[axis] for axis in order)
    if axes is not None and letters not in ("YX", "YXC"):
        stack_rank = len(letters) - len(axes.letters)
        if stack_rank > 1 or (stack_rank >= 0 and not (is_only_file and "F" in letters)):
            return Arrangement(order, stack_rank, axes)

    # An unmarked (height, width, channels) array is saved as one page for each row.
    if letters in ("QYX", "QQX") and shape[2] < min(_MAX_CHANNELS + 1, *shape[:2]):
        letters = "YXC"
    case_letters = letters.lstrip("T")
    stack_rank = len(letters) - len(case_letters)
    if "Q" in case_letters or "T" in case_letters:
        raise UnsupportedFileError(
            "it is a stack whose pages could be slices, frames or channels, so state one case's "
            "axes with --axes (`axes` in Python): YX for a case in each page, ZYX for one volume, "
            f"CYX or YXC for one image; colour pages add C. Received: shape {shape}"
        )
    if "F" in case_letters or "X" not in case_letters:
        return Arrangement(order, max(1, stack_rank), None)
    return Arrangement(order, stack_rank, AxisSpec(case_letters))


def _order_axes(stored: StoredArray, axes: AxisSpec | None) -> Shape:
    """Puts time first, and the channels where `axes` has them, or else last."""
    letters = stored.letters
    order = sorted(range(len(letters)), key=lambda axis: letters[axis] != "T")
    if stored.slice_axis is not None and axes is not None and axes.spatial_rank == 2:
        order.remove(stored.slice_axis)
        order.insert(letters.count("T"), stored.slice_axis)
    if "C" in letters and not _has_pages_as_channels(letters, axes):
        order.remove(letters.index("C"))
        index = len(order)
        if axes is not None and axes.spatial_rank and axes.channel_axis == 1:
            index = max(0, index - axes.spatial_rank)
        order.insert(index, letters.index("C"))
    return tuple(order)


def _has_pages_as_channels(letters: str, axes: AxisSpec | None) -> bool:
    """Some programs mark the pages of any stack as channels, so `axes` may overrule that."""
    return letters == "CYX" and axes is not None and axes.channel_axis is None


def _match_channels(stored: StoredArray, axes: AxisSpec) -> AxisSpec:
    """Returns `axes` with channels if the file has them, and without if it cannot have them."""
    letters = stored.letters
    if "C" in letters and axes.channel_axis is None and not _has_pages_as_channels(letters, axes):
        return AxisSpec(f"{axes}C")
    # The channels of a model of complex values are their real and imaginary parts.
    if set(letters) <= set("TZYX") and (
        "T" in letters or np.iscomplexobj(stored.values[(slice(0, 1),) * len(letters)])
    ):
        return AxisSpec(axes.letters.replace("C", ""))
    return axes
