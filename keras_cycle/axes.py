"""Which axes of a case are spatial, and which one holds the channels.

An `AxisSpec` is resolved once, where data enters, and saved with the model. Networks see the
*canonical* layout `(cases, *spatial, channels)`, in which a feature vector has no spatial axis.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

type Shape = tuple[int, ...]

_LAYOUTS = ("F", "X", "XC", "CX", "YX", "YXC", "CYX", "ZYX", "ZYXC", "CZYX")
_DEFAULT_LAYOUTS = ("", "F", "YX", "YXC", "ZYXC")
# A last axis this short may hold the channels of a signal, and a longer one may be spatial.
_MAX_SIGNAL_CHANNELS = 4
_MAX_IMAGE_CHANNELS = 16


@dataclasses.dataclass(frozen=True)
class AxisSpec:
    """The axes of one case, in tifffile's letters.

    `Z`, `Y` and `X` are spatial, `C` holds the channels, and `F` is a plain feature vector.

    >>> axes = AxisSpec("CYX")
    >>> axes.spatial_rank, axes.get_canonical_shape((3, 20, 30))
    (2, (20, 30, 3))

    Args:
        letters: `F`, `X`, `XC`, `CX`, `YX`, `YXC`, `CYX`, `ZYX`, `ZYXC` or `CZYX`, in either case.
            `S`, tifffile's letter for colour samples, means `C`. A scalar case has no letters.
    """

    letters: str

    def __post_init__(self) -> None:
        letters = self.letters.upper().replace("S", "C")
        if letters not in (*_LAYOUTS, ""):
            raise ValueError(
                f"`axes` must be one of {', '.join(_LAYOUTS)}. Received: {self.letters!r}"
            )
        object.__setattr__(self, "letters", letters)

    def __str__(self) -> str:
        return self.letters

    @classmethod
    def from_rank(cls, rank: int) -> Self:
        """Returns the default for a case of `rank` axes: a scalar, `F`, `YX`, `YXC` or `ZYXC`."""
        if rank >= len(_DEFAULT_LAYOUTS):
            raise ValueError(
                "A case can have at most three spatial axes and one channel axis. "
                f"Received: {rank} axes"
            )
        return cls(_DEFAULT_LAYOUTS[rank])

    @classmethod
    def resolve(cls, axes: str | Self | None, case_shape: Sequence[int], label: str) -> Self:
        """Returns `axes`, checked against `case_shape`, or the default for that shape.

        Args:
            axes: What the user or the file stated, if anything.
            case_shape: The shape of one case.
            label: Names the data in error messages.

        Raises:
            ValueError: If `axes` has another rank, or is `None` and the shape is ambiguous.
        """
        case_shape = tuple(map(int, case_shape))
        if axes is not None:
            resolved = cls(str(axes))
            if len(resolved.letters) != len(case_shape):
                raise ValueError(
                    f"`axes` needs one letter for each axis of a case, not counting the axis of "
                    f"cases. Received: {resolved} for cases of shape {case_shape} in {label}"
                )
            return resolved
        if len(case_shape) == 2 and case_shape[-1] <= _MAX_SIGNAL_CHANNELS:
            choices = "XC for signals with channels, YX for images"
        elif len(case_shape) == 3 and case_shape[-1] > _MAX_IMAGE_CHANNELS:
            choices = "ZYX for volumes, CYX for channels-first images, YXC for channels-last images"
        else:
            return cls.from_rank(len(case_shape))
        raise ValueError(
            f"The axes of {label} are ambiguous, so state them with --axes (`axes` in Python): "
            f"{choices}. Received: cases of shape {case_shape}"
        )

    def derive_for_rank(self, rank: int) -> AxisSpec:
        """Returns the axes of a related array, such as a measurement, with `rank` axes a case.

        It keeps these spatial axes if it can, with or without channels. Otherwise it has the
        default for its rank.
        """
        spatial_letters = self.letters.replace("C", "") if self.spatial_rank else None
        if rank == len(self.letters):
            return self
        if spatial_letters and rank - len(spatial_letters) in (0, 1):
            return AxisSpec(f"{spatial_letters}C"[:rank])
        return self.from_rank(rank)

    @property
    def spatial_axes(self) -> Shape:
        """The indices of the spatial axes in a batch, whose axis 0 counts the cases."""
        return tuple(index for index, letter in enumerate(self.letters, 1) if letter in "ZYX")

    @property
    def spatial_rank(self) -> int:
        return len(self.spatial_axes)

    @property
    def channel_axis(self) -> int | None:
        """The index of the channels or features in a batch, or `None` if there is no such axis."""
        return next((i for i, letter in enumerate(self.letters, 1) if letter in "CF"), None)

    def get_spatial_shape(self, case_shape: Sequence[int]) -> Shape:
        return tuple(case_shape[axis - 1] for axis in self.spatial_axes)

    def get_channel_count(self, case_shape: Sequence[int]) -> int:
        return 1 if self.channel_axis is None else case_shape[self.channel_axis - 1]

    def get_canonical_shape(self, case_shape: Sequence[int]) -> Shape:
        """Returns `(*spatial, channels)` for one case."""
        return (*self.get_spatial_shape(case_shape), self.get_channel_count(case_shape))

    def replace_spatial[Entry](
        self, entries: Sequence[Entry], spatial_entries: Sequence[Entry]
    ) -> tuple[Entry, ...]:
        """Returns `entries`, one for each axis of a case, with the spatial ones replaced.

        >>> AxisSpec("CYX").replace_spatial((3, 20, 30), (10, 15))
        (3, 10, 15)
        """
        replacements = dict(zip(self.spatial_axes, spatial_entries, strict=True))
        return tuple(replacements.get(axis, entry) for axis, entry in enumerate(entries, 1))

    def index_spatial(self, spatial_slices: Sequence[slice]) -> tuple[slice, ...]:
        """Returns the index that cuts this box, with all its channels, out of one case."""
        return self.replace_spatial([slice(None)] * len(self.letters), spatial_slices)

    def to_canonical(self, batch: Any, xp: Any) -> Any:
        """Returns `batch` as `(cases, *spatial, channels)`. `xp` is `numpy` or `keras.ops`."""
        if self.channel_axis is None:
            return xp.expand_dims(batch, -1)
        is_last = self.channel_axis == len(self.letters)
        return batch if is_last else xp.moveaxis(batch, self.channel_axis, -1)

    def from_canonical(self, batch: Any, xp: Any) -> Any:
        """Inverts `to_canonical`."""
        if self.channel_axis is None:
            return batch[..., 0]
        is_last = self.channel_axis == len(self.letters)
        return batch if is_last else xp.moveaxis(batch, -1, self.channel_axis)
