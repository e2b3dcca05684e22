"""Validates the audit's input, and reads it in batches so that it may be memory-mapped.

A case's *members* are its target followed by its draws.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.axes import AxisSpec, Shape

_VALUES_PER_BATCH = 2**19  # A batch and its temporaries stay in the processor's cache.
_MAX_COMPARED_DRAWS = 128  # Comparing draws in pairs is quadratic, and more add little power.
_MAX_INFERRED_CHANNELS = 4
MIN_GROUPS_FOR_ERRORS = 10


@dataclasses.dataclass(frozen=True)
class Batch:
    """Some cases, in memory and in the user's layout.

    Attributes:
        case_indices: The index of each case in the audit's input.
        members: Float64, `(cases, 1 + draws, *case_shape)`. Missing values are zero in all.
        missing: True where a value is missing, `(cases, *case_shape)`.
    """

    case_indices: np.ndarray
    members: np.ndarray
    missing: np.ndarray

    def thin_draws(self) -> Self:
        """Returns the batch with its targets and at most 128 evenly spaced draws."""
        member_count = self.members.shape[1]
        if member_count <= 1 + _MAX_COMPARED_DRAWS:
            return self
        member_indices = select_evenly(member_count, 1 + _MAX_COMPARED_DRAWS)
        return dataclasses.replace(self, members=self.members[:, member_indices])


class Cases:
    """Validated targets with their draws. The arguments are those of `audit`.

    Attributes:
        shape: The shape of one target.
        groups: Each case's group, numbered from zero. Without labels, each is its own group.
        clusters: What the verdicts by use treat as independent: `groups`, or else, with too few of
            those for a standard error, the cases.
        usable_indices: The cases that have at least one value that is not missing.
    """

    def __init__(
        self,
        targets: ArrayLike,
        draws: ArrayLike,
        mask: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        axes: str | AxisSpec | None = None,
    ) -> None:
        self.targets, self.draws = as_real_array(targets, "targets"), as_real_array(draws, "draws")
        validate_shapes(self.targets.shape, self.draws.shape)
        self.shape = self.targets.shape[1:]
        self.size = math.prod(self.shape)
        self.num_draws = self.draws.shape[1]
        if axes is not None:
            self.axes = AxisSpec.resolve(axes, self.shape, "`targets`")
        if mask is None and isinstance(targets, np.ma.MaskedArray):
            mask = np.ma.getmaskarray(targets)
        self.missing = self._broadcast_mask(False if mask is None else mask)
        if (is_nan := np.isnan(self.targets)).any():
            self.missing = self.missing | is_nan
        self.has_mask = bool(self.missing.any())
        if self.missing.all():
            raise ValueError(
                "`targets` must hold some values: NaN, or True in `mask`, marks a missing one. "
                "Received: all are missing"
            )
        self.groups = encode_groups(groups, len(self))
        self.clusters = (
            self.groups if self.groups.max() + 1 >= MIN_GROUPS_FOR_ERRORS else np.arange(len(self))
        )
        self.usable_indices = np.flatnonzero(~self.missing.all(tuple(range(1, self.missing.ndim))))
        if len(self) == self.num_draws:
            self._validate_axis_order()

    def __len__(self) -> int:
        return len(self.targets)

    @functools.cached_property
    def axes(self) -> AxisSpec:
        """The stated axes, or else those inferred on first use: scores alone need none."""
        return infer_axes(self.shape)

    def read_batch(self, case_indices: np.ndarray) -> Batch:
        """Returns the cases at `case_indices`, or raises `ValueError` if one is not finite."""
        members = np.empty((len(case_indices), 1 + self.num_draws, *self.shape))
        members[:, 0], members[:, 1:] = self.targets[case_indices], self.draws[case_indices]
        missing = self.missing[case_indices]
        if self.has_mask:
            np.copyto(members, 0, where=missing[:, None])
        if not np.isfinite(members).all():
            row, member = np.argwhere(~np.isfinite(members))[0, :2]
            raise ValueError(
                f"`{'draws' if member else 'targets'}` must be finite, except where the target is "
                f"missing. Received: {members[row, member][~np.isfinite(members[row, member])][0]} "
                f"in case {case_indices[row]}"
            )
        return Batch(case_indices, members, missing)

    def iterate_batches(self, case_indices: np.ndarray) -> Iterator[Batch]:
        """Yields the cases at `case_indices`, a few at a time."""
        member_count = 1 + self.num_draws
        values_per_member = max(self.size, min(member_count, _MAX_COMPARED_DRAWS))
        batch_size = max(1, _VALUES_PER_BATCH // (member_count * values_per_member))
        for start in range(0, len(case_indices), batch_size):
            yield self.read_batch(case_indices[start : start + batch_size])

    def select_evenly(self, max_count: int) -> np.ndarray:
        """Returns the indices of at most `max_count` evenly spaced usable cases."""
        return self.usable_indices[select_evenly(len(self.usable_indices), max_count)]

    def _broadcast_mask(self, values: ArrayLike) -> np.ndarray:
        """Expands a mask for one target or for all, with or without channels, to all targets."""
        mask, shape = np.asarray(values), self.targets.shape
        if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
            raise ValueError(
                "`mask` must be True or 1 where a value is missing. Received: other values"
            )
        mask = mask.astype(bool, copy=False)
        if mask.shape in (shape, self.shape, ()):
            return np.broadcast_to(mask, shape)
        if self.axes.spatial_rank:
            spatial_shape = self.axes.get_spatial_shape(self.shape)
            one_channel_shape = self.axes.replace_spatial([1] * len(self.shape), spatial_shape)
            for prefix in (len(self),), ():
                if mask.shape in ((*prefix, *spatial_shape), (*prefix, *one_channel_shape)):
                    return np.broadcast_to(mask.reshape(*prefix, *one_channel_shape), shape)
        raise ValueError(
            f"`mask` must have the shape of one target, {self.shape}, or of all, {shape}. "
            f"Received: {mask.shape}"
        )

    def _validate_axis_order(self) -> None:
        """With as many draws as cases, only the values can show that those axes are swapped."""
        indices = select_evenly(len(self), 16)
        targets = self.targets[indices].astype(float)
        draws = self.draws[np.ix_(indices, indices)].astype(float)
        case_axes = tuple(range(2, draws.ndim))
        errors = np.nansum(np.abs(draws - targets[:, None]), case_axes).sum(1)
        swapped_errors = np.nansum(np.abs(draws - targets[None]), case_axes).sum(0)
        if len(indices) >= 8 and (swapped_errors < 0.9 * errors).mean() > 0.8:
            raise ValueError(
                "`draws` must have cases first, then draws. Received: values that fit the targets "
                "better with those axes swapped; pass draws.swapaxes(0, 1)"
            )


def infer_axes(case_shape: Shape) -> AxisSpec:
    """Returns the likeliest axes of a case whose axes were not stated.

    Unlike `AxisSpec.resolve` it refuses no ambiguous shape: the tests are exact in any layout.
    Channels come last, or first if there are at most four.
    """
    match case_shape:
        case (length, channels) if channels <= _MAX_INFERRED_CHANNELS and length > 4 * channels:
            return AxisSpec("XC")
        case (channels, length) if channels <= _MAX_INFERRED_CHANNELS and length > 4 * channels:
            return AxisSpec("CX")
        case (channels, *sides) if len(sides) in (2, 3):
            if channels <= _MAX_INFERRED_CHANNELS < min(sides):
                return AxisSpec("C" + "ZYX"[-len(sides) :])
    return AxisSpec.from_rank(len(case_shape))


def to_canonical_members(members: np.ndarray, axes: AxisSpec) -> np.ndarray:
    """Views `(cases, members, *case_shape)` as `(cases, members, *spatial, channels)`."""
    canonical = axes.to_canonical(members.reshape(-1, *members.shape[2:]), np)
    return canonical.reshape(*members.shape[:2], *canonical.shape[1:])


def select_evenly(count: int, max_count: int) -> np.ndarray:
    """Returns at most `max_count` evenly spaced indices below `count`, and at least one."""
    return np.linspace(0, count - 1, min(count, max(max_count, 1))).astype(int)


def as_real_array(values: ArrayLike, name: str) -> np.ndarray:
    """Returns `values` as a non-empty array of real numbers, without copying."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"`{name}` must convert to a NumPy array. Received: {cause}") from error
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ValueError(f"`{name}` must hold real numbers. Received: dtype {array.dtype}")
    if not array.ndim or not array.size:
        raise ValueError(f"`{name}` must hold at least one case. Received: shape {array.shape}")
    return array


def fill_masked(values: ArrayLike) -> ArrayLike:
    """Returns a masked array with NaN for its masked values, and anything else unchanged."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    return np.where(values.mask, np.float32(np.nan), values.data)


def as_measurements(values: ArrayLike, case_count: int, name: str = "measurements") -> np.ndarray:
    """Returns `values` as `case_count` measurements, with NaN where missing."""
    measurements = as_real_array(fill_masked(values), name)
    if len(measurements) != case_count:
        raise ValueError(
            f"`{name}` must have one entry for each of the {case_count} targets, cases "
            f"first. Received: shape {measurements.shape}"
        )
    if (is_infinite := np.isinf(measurements)).any():
        raise ValueError(
            f"`{name}` must be finite, or NaN where they are missing. "
            f"Received: infinity in case {np.argwhere(is_infinite)[0, 0]}"
        )
    return measurements


def validate_shapes(targets_shape: Shape, draws_shape: Shape) -> None:
    case_count, case_shape = targets_shape[0], targets_shape[1:]
    if len(draws_shape) > 1 and (draws_shape[0], *draws_shape[2:]) == targets_shape:
        if draws_shape[1] < 2:
            raise ValueError("`draws` must hold at least 2 draws per case. Received: one draw")
        return
    if draws_shape == targets_shape:
        cause = "it has no axis of draws, and one draw per case is too few"
    elif draws_shape[1:] == targets_shape:
        cause = "its first two axes are swapped; pass draws.swapaxes(0, 1)"
    elif draws_shape[:-1] == targets_shape:
        cause = "its draws are on the last axis; pass np.moveaxis(draws, -1, 1)"
    elif (case_count, *case_shape[1:]) == draws_shape:
        cause = "`targets` and `draws` seem to be swapped"
    elif draws_shape[0] != case_count:
        cause = "the numbers of cases differ"
    elif sorted(draws_shape[2:]) == sorted(case_shape):
        cause = "the axes of a draw are swapped, as with channels first against channels last"
    else:
        cause = "a draw and a target differ in shape"
    expected = ", ".join(map(str, (case_count, "draws", *case_shape)))
    raise ValueError(
        f"`draws` must have shape ({expected}) to match `targets`. Received: {draws_shape}: {cause}"
    )


def encode_groups(labels: ArrayLike | None, case_count: int) -> np.ndarray:
    if labels is None:
        return np.arange(case_count)
    labels = np.asarray(labels)
    if labels.shape != (case_count,):
        raise ValueError(
            f"`groups` must hold one label for each of the {case_count} cases. "
            f"Received: shape {labels.shape}"
        )
    return np.unique(labels.astype(str), return_inverse=True)[1]
