"""Packs a case's measurement, covariates and target mask into one array on the measurement's grid.

Batches, tiles and tables then handle one input, whatever the problem has.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.data import checks, missing
from keras_cycle.data.covariates import (
    Covariate,
    Grid,
    GridName,
    insert_static_covariates,
    list_covariates,
    resolve_covariate,
)
from keras_cycle.data.sources import Source, format_shape
from keras_cycle.data.storage import Cases
from keras_cycle.data.views import View

DOMAIN = "domain"


@dataclasses.dataclass
class Packing:
    """The channels of a packed input: the measurement, each covariate, and then the target mask.

    Attributes:
        measurement_axes: The axes of one measurement.
        axes: The axes of one target.
        measurement_shape: The canonical shape of one training measurement.
        target_shape: The canonical shape of one training target.
        covariates: The grid and the channel count of each covariate.
        incomplete_inputs: Whether the measurement, and then each covariate, may hold NaN.
        has_target_mask: Whether targets may hold NaN. The mask is 1 where a target exists.
        is_measured_only: Whether targets exist only where their measurement does.
        static_arrays: Each static covariate by its index, and under `DOMAIN` the mask of the
            values that exist in some target. All are canonical, with one case.
    """

    measurement_axes: AxisSpec
    axes: AxisSpec
    measurement_shape: Shape
    target_shape: Shape
    covariates: list[tuple[GridName, int]]
    incomplete_inputs: list[bool]
    has_target_mask: bool
    is_measured_only: bool = False
    static_arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def strides(self) -> Shape | None:
        """Target samples per measurement sample along each spatial axis, if the grids line up."""
        coarse_shape, fine_shape = self.measurement_shape[:-1], self.target_shape[:-1]
        if len(coarse_shape) != len(fine_shape):
            return None
        strides = tuple(map(divmod, fine_shape, coarse_shape, strict=True))
        return None if any(remainder for _, remainder in strides) else tuple(s for s, _ in strides)

    @property
    def has_blocks(self) -> bool:
        """Whether each measurement sample covers a block of several target samples."""
        return math.prod(self.strides or ()) > 1

    def list_fields(self) -> list[tuple[int, bool]]:
        """Returns the channel count of each field before the mask, and whether it may hold NaN."""
        fields = [(self.measurement_shape[-1], self.incomplete_inputs[0])]
        pairs = zip(self.covariates, self.incomplete_inputs[1:], strict=True)
        for (grid, count), is_incomplete in pairs:
            if grid != "target":
                fields.append((count, is_incomplete))
            elif self.has_blocks:
                fields += [(count, is_incomplete), (self._count_folded(count), False)]
            else:
                fields.append((self._count_folded(count), is_incomplete))
        return fields

    @property
    def channel_count(self) -> int:
        mask_count = self.has_target_mask * self._count_folded(self.target_shape[-1])
        return sum(count for count, _ in self.list_fields()) + mask_count

    def _count_folded(self, channel_count: int) -> int:
        """Returns the channels that a field on the target's grid takes on the measurement's."""
        value_count = channel_count * math.prod(self.target_shape[:-1])
        return -(-value_count // math.prod(self.measurement_shape[:-1]))

    def is_packed(self, case_shape: Shape) -> bool:
        """Returns whether cases of this shape have the further channels of packed inputs."""
        axes = self.measurement_axes.derive_for_rank(len(case_shape))
        channel_count = axes.get_channel_count(case_shape)
        return self.measurement_shape[-1] < channel_count == self.channel_count

    def pack(
        self, measurements: Cases, covariates: Any, targets: Cases | None, argument: str
    ) -> Cases:
        """Implements `Posterior.pack_inputs`. `argument` names `covariates` in error messages."""
        axes = self.measurement_axes.derive_for_rank(len(measurements.shape) - 1)
        sizes = np.array([axes.get_spatial_shape(measurements.shape[1:])], int)
        resolved = self.resolve_covariates(covariates, len(measurements), sizes, argument)
        if not (resolved or self.has_target_mask):
            return measurements
        target_sides = tuple(self._compute_target_sizes(sizes)[0].tolist())
        return _PackedInputs(self, measurements, resolved, targets, target_sides)

    def resolve_covariates(
        self, covariates: Any, case_count: int, sizes: np.ndarray, argument: str
    ) -> list[Covariate]:
        """Returns all the covariates, checked against those of training.

        Args:
            covariates: Arrays or sources, which may omit the static ones.
            case_count: The number of measurements.
            sizes: The spatial shape of each measurement, or of all.
            argument: Names `covariates` in error messages.
        """
        grids: dict[GridName, Grid] = {
            "target": Grid(self.axes, self._compute_target_sizes(sizes), self.strides or 1),
            "measurement": Grid(self.measurement_axes, sizes),
        }
        static = [self._get_static_source(index) for index in range(len(self.covariates))]
        sources = insert_static_covariates(list_covariates(covariates), static, argument)
        return [
            self._resolve_covariate(index, source, case_count, grids)
            for index, source in enumerate(sources)
        ]

    def _compute_target_sizes(self, sizes: np.ndarray) -> np.ndarray:
        return sizes * self.strides if self.strides else np.array([self.target_shape[:-1]], int)

    def _get_static_source(self, index: int) -> Source | None:
        if (values := self.static_arrays.get(str(index))) is None:
            return None
        axes = AxisSpec("ZYXC"[1 - values.ndim :] if values.ndim > 2 else "F")
        label = f"the model's static covariate {index}, which --covariates can replace"
        return Source(label, values, axes=axes)

    def _resolve_covariate(
        self, index: int, source: Source, case_count: int, grids: dict[GridName, Grid]
    ) -> Covariate:
        grid, channel_count = self.covariates[index]
        candidates = {grid: grids[grid]} if grid in grids else {}
        covariate = resolve_covariate(source, case_count, candidates)
        case_shape = covariate.source.shapes[0].tolist()
        received_count = covariate.source.get_axes().get_channel_count(case_shape)
        if (covariate.grid, received_count) != (grid, channel_count):
            expected = f"a vector of {channel_count} value(s)"
            if candidates:
                sides = format_shape(grids[grid].sizes[0])
                expected = f"a field of {sides} with {channel_count} channel(s)"
            raise ValueError(
                f"As in training, covariate {index} must be {expected}. "
                f"Received: cases of {format_shape(case_shape)} in {source.label}"
            )
        if not isinstance(source.values, View):
            checks.scan_source(covariate.source)
        if not self.incomplete_inputs[1 + index]:
            missing.require_complete(source.values, source.label)
        return covariate

    def get_config(self) -> dict[str, Any]:
        """Returns every field but `static_arrays`, as JSON-serialisable values."""
        config = {name: value for name, value in vars(self).items() if name != "static_arrays"}
        return config | {"axes": str(self.axes), "measurement_axes": str(self.measurement_axes)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        axes = {name: AxisSpec(config[name]) for name in ("axes", "measurement_axes")}
        shapes = {name: tuple(config[name]) for name in ("measurement_shape", "target_shape")}
        arguments: dict[str, Any] = {**config, **axes, **shapes}
        return cls(**arguments)


class _PackedInputs(View):
    """Packed inputs in the measurements' layout, with an axis of channels."""

    def __init__(
        self,
        packing: Packing,
        measurements: Cases,
        covariates: Sequence[Covariate],
        targets: Cases | None,
        target_sides: Shape,
    ) -> None:
        self.packing, self.measurements, self.covariates = packing, measurements, covariates
        self.targets, self.target_sides = targets, target_sides
        self.is_deterministic = getattr(measurements, "is_deterministic", True)
        self.shape = (len(measurements), *self.read_cases(np.arange(1)).shape[1:])

    def read_cases(self, indices: np.ndarray) -> np.ndarray:
        packing, batch = self.packing, np.asarray(self.measurements[indices], self.dtype)
        measurements = packing.measurement_axes.derive_for_rank(batch.ndim - 1).to_canonical(
            batch, np
        )
        grid_shape, parts = measurements.shape[:-1], [measurements]
        for covariate in self.covariates:
            values = _read_canonical(covariate.source, covariate.map_case_indices(indices))
            if covariate.grid == "target":
                values = self._fold(values, grid_shape)
                if packing.has_blocks:
                    values = _separate_details(values, math.prod(packing.strides or ()))
            elif covariate.grid == "vector":
                values = np.expand_dims(values, tuple(range(1, len(grid_shape))))
            parts.append(np.broadcast_to(values, (*grid_shape, values.shape[-1])))
        if packing.has_target_mask:
            parts.append(self._fold(self._read_target_mask(indices, measurements), grid_shape))
        packed = np.concatenate(parts, axis=-1, dtype=self.dtype)
        return packing.measurement_axes.derive_for_rank(len(grid_shape)).from_canonical(packed, np)

    def _read_target_mask(self, indices: np.ndarray, measurements: np.ndarray) -> np.ndarray:
        """Returns True where each target exists, in the canonical layout."""
        packing = self.packing
        if self.targets is not None:
            is_valid = ~np.isnan(self.targets[indices])
            return packing.axes.derive_for_rank(is_valid.ndim - 1).to_canonical(is_valid, np)
        mask = np.ones((len(indices), *self.target_sides, packing.target_shape[-1]), bool)
        domain = packing.static_arrays.get(DOMAIN)
        if domain is not None:
            differences = np.subtract(domain.shape[1:-1], self.target_sides)
            if (abs(differences) < (packing.strides or 1)).all():
                mask &= _resize(domain, self.target_sides)
        if packing.is_measured_only:
            mask &= find_measured_values(measurements, mask.shape[1:])
        return mask

    def _fold(self, values: np.ndarray, grid_shape: Shape) -> np.ndarray:
        """Moves values on the target's grid into the channels of the measurement's grid."""
        values, strides = _resize(values, self.target_sides), self.packing.strides
        if strides is None:  # The order is arbitrary, as a network learns how the grids correspond.
            flat = values.reshape(len(values), -1)
            padding = -flat.shape[1] % math.prod(grid_shape[1:])
            return np.pad(flat, [(0, 0), (0, padding)]).reshape(*grid_shape, -1)
        sides = np.ravel([grid_shape[1:], strides], "F").astype(int)
        blocks = values.reshape(len(values), *sides, -1)
        offset_axes = range(2, 2 * len(strides) + 1, 2)
        blocks = np.moveaxis(blocks, offset_axes, range(len(grid_shape), blocks.ndim - 1))
        return blocks.reshape(*grid_shape, -1)


def collect_static_arrays(
    covariates: Sequence[Covariate], domain: np.ndarray | None, axes: AxisSpec
) -> dict[str, np.ndarray]:
    """Returns `Packing.static_arrays`. `domain` is laid out as one target, which has `axes`."""
    arrays = {
        str(index): _read_canonical(covariate.source, np.arange(1))
        for index, covariate in enumerate(covariates)
        if covariate.is_static
    }
    return arrays if domain is None else arrays | {DOMAIN: axes.to_canonical(domain[None], np)}


def find_measured_values(measurements: np.ndarray, target_shape: Shape) -> np.ndarray:
    """Returns True where the measurement over a target's value is valid, for aligned grids.

    Both are canonical. With unequal channel counts, any valid channel counts.
    """
    is_valid = ~np.isnan(measurements)
    if is_valid.shape[-1] != target_shape[-1]:
        is_valid = is_valid.any(axis=-1, keepdims=True)
    for axis, side in enumerate(target_shape[:-1], 1):
        is_valid = is_valid.repeat(side // is_valid.shape[axis], axis)
    return is_valid


def _separate_details(folded: np.ndarray, block_size: int) -> np.ndarray:
    """Returns the mean of each block's valid values, and then the deviations from it.

    In a smooth field the deviations are tiny, so a network needs them on a scale of their own.
    """
    blocks = folded.reshape(*folded.shape[:-1], block_size, -1)
    counts = np.sum(~np.isnan(blocks), axis=-2, dtype=blocks.dtype)
    means = np.nansum(blocks, axis=-2) / np.where(counts > 0, counts, np.nan)
    details = np.nan_to_num(blocks - means[..., None, :]).reshape(folded.shape)
    return np.concatenate([means, details], axis=-1)


def _read_canonical(source: Source, indices: np.ndarray) -> np.ndarray:
    return source.get_axes().to_canonical(np.asarray(source.array[indices], "float32"), np)


def _resize(values: np.ndarray, sides: Shape) -> np.ndarray:
    """Crops or repeats the last samples of each spatial axis, which fill no whole block."""
    for axis, side in enumerate(sides, 1):
        if values.shape[axis] != side:
            values = values.take(np.arange(side), axis, mode="clip")
    return values
