"""`Source`: one side of the data, in its own dtype, units and layout."""

import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.data.formats.metadata import Metadata
from keras_cycle.data.storage import CASES_PER_MAP, DiskArray, map_arrays
from keras_cycle.operators.arrays import unmask_array

FASHION_MNIST = "fashion-mnist"
# Patches of a source up to this size are cut from a copy in memory.
_MAX_RESIDENT_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Source:
    """Cases in their own dtype and units.

    Attributes:
        label: Names the source in messages.
        values: One array with the cases first; or, for cases of mixed sizes, one array each.
        files: The file of each case, if each has its own.
        test_case_count: The number of trailing cases that are a published test split.
        is_idx: Whether the cases came in MNIST's format.
        axes: The axes of one case, if the files name them or `pair` has resolved them.
        metadata: Describes each file that was decoded, in the order of the cases.
    """

    label: str
    values: np.ndarray | DiskArray | list[DiskArray]
    files: Sequence[Path] = ()
    test_case_count: int = 0
    is_idx: bool = False
    axes: AxisSpec | None = None
    metadata: Sequence[Metadata] = ()

    def __len__(self) -> int:
        return len(self.values)

    @property
    def has_mixed_sizes(self) -> bool:
        return isinstance(self.values, list)

    @property
    def dtype(self) -> np.dtype:
        return self.values[0].dtype if isinstance(self.values, list) else self.values.dtype

    @property
    def array(self) -> np.ndarray | DiskArray:
        """The cases as one array, shaped `(cases, *case_shape)`."""
        if isinstance(self.values, list):
            raise ValueError(f"The images in {self.label} must have one size. Received: several")
        return self.values

    @functools.cached_property
    def shapes(self) -> np.ndarray:
        """The shape of each case, shaped `(cases, case_rank)`."""
        if isinstance(self.values, list):
            return np.array([case.shape for case in self.values])
        return np.broadcast_to(self.values.shape[1:], (len(self), len(self.values.shape) - 1))

    @functools.cached_property
    def names(self) -> list[str]:
        """Each case's file stem, or else its zero-padded index."""
        if self.files:
            return [get_stem(file) for file in self.files]
        return [f"{index:0{len(str(len(self) - 1))}}" for index in range(len(self))]

    @property
    def units(self) -> str | None:
        """The units of the values, if the files state them."""
        units = self.metadata[0].attributes.get("units", "") if self.metadata else ""
        return str(units).strip() or None

    @property
    def variable_names(self) -> tuple[str, ...]:
        """The variables or columns that were read, if the files name them."""
        return self.metadata[0].names if self.metadata else ()

    def get_axes(self) -> AxisSpec:
        """Returns `axes`, or else the default for the rank of a case."""
        return self.axes or AxisSpec.from_rank(self.shapes.shape[1])

    def get_spatial_shapes(self) -> np.ndarray:
        """Returns the spatial shape of each case, shaped `(cases, spatial_rank)`."""
        return self.shapes[:, [axis - 1 for axis in self.get_axes().spatial_axes]]

    def get_sequence_order(self) -> np.ndarray:
        """Returns the case indices, ordered so that a file `slice_9` precedes `slice_10`."""
        if not self.files:
            return np.arange(len(self))
        return np.argsort([re.sub(r"\d+", lambda m: m[0].zfill(32), n) for n in self.names])

    def describe_case(self, index: int) -> str:
        """Returns a name for the case at `index`, for use in messages."""
        return str(self.files[index]) if self.files else f"case {index} of {self.label}"

    def read_cases(self, cases: range) -> np.ndarray:
        """Returns consecutive cases of one size as a batch."""
        if isinstance(self.values, list):
            return np.stack([self.values[index][:] for index in cases])
        return self.values[cases.start : cases.stop]

    def read_boxes(
        self, case_indices: np.ndarray, origins: np.ndarray, box_shape: np.ndarray
    ) -> np.ndarray:
        """Returns a batch of boxes with all their channels, in the source's layout.

        Args:
            case_indices: The case of each box, shaped `(boxes,)`.
            origins: The first sample of each box, shaped `(boxes, spatial_rank)`.
            box_shape: The spatial shape of a box.
        """
        axes = self.get_axes()
        channels = (slice(None),) * (axes.channel_axis == 1)
        shape = axes.replace_spatial(self.shapes[0], box_shape.tolist())
        boxes = np.empty((len(origins), *shape), self.dtype)
        cases = self._iterate_cases(case_indices.tolist())
        rows = zip(cases, origins.tolist(), (origins + box_shape).tolist(), strict=True)
        for row, (case, starts, stops) in enumerate(rows):
            boxes[row] = case[*channels, *map(slice, starts, stops, strict=True)]
        return boxes

    def _iterate_cases(self, indices: list[int]) -> Iterator[np.ndarray]:
        """Yields views of the cases at `indices`. Several share a map, which is slow to create."""
        if self._resident_values is not None:
            yield from (self._resident_values[index] for index in indices)
            return
        for chunk in itertools.batched(indices, CASES_PER_MAP, strict=False):
            if isinstance(self.values, list):
                yield from map_arrays([self.values[index] for index in chunk])
            else:
                yield from map(np.asarray(self.values).__getitem__, chunk)

    @functools.cached_property
    def _resident_values(self) -> Any:
        """The values in memory, or `None` if they are too large."""
        if self.shapes.prod(axis=1).sum() * self.dtype.itemsize > _MAX_RESIDENT_BYTES:
            return None
        values = self.values
        return [case[:] for case in values] if isinstance(values, list) else values[:]


def from_array(values: Any, label: str, test_case_count: int = 0, is_idx: bool = False) -> Source:
    """Wraps an array that has its cases first. A 1-D array becomes cases of one feature.

    Masked values become NaN.

    Raises:
        ValueError: If the array is empty, or is not numeric.
    """
    if not isinstance(values, DiskArray):
        values = unmask_array(values)
    if not np.can_cast(values.dtype, np.complex128, "same_kind"):
        raise ValueError(f"{label} must hold real numbers. Received: {values.dtype}")
    if not values.shape or 0 in values.shape:
        raise ValueError(f"{label} is empty: it holds no cases. Received: shape {values.shape}")
    if len(values.shape) == 1:
        values = values.reshape(len(values), 1)
    return Source(label, values, test_case_count=test_case_count, is_idx=is_idx)


def format_shape(shape: Iterable[int]) -> str:
    """Returns `shape` as text, such as "28 x 28"."""
    return " x ".join(map(str, shape))


def get_stem(path: Path) -> str:
    """Returns the stem of `path`. macOS and Linux encode an accent with different code points."""
    stem = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
    return unicodedata.normalize("NFC", stem)
