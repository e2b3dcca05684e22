"""The distribution of each value at one position, given the earlier values at that position.

A position of a code holds a block of the target: its slots are ordered by offset in the block, and
then by channel. A vector is a single block. Tensors here have shape `(rows, slots)`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_cycle.backend import Tensor, matmul_full_precision
from keras_cycle.layers.block_mean_frame import BlockMeanFrame
from keras_cycle.layers.frames import Frame
from keras_cycle.layers.logistic_mixture import FeasibleRange, Interval, LogisticMixture
from keras_cycle.layers.null_space import MatrixFrame
from keras_cycle.layers.packed_frame import PackedFrame
from keras_cycle.support import ChannelSupport, Support

_EPSILON = float(np.finfo("float32").eps)
_LOG_SCALE_RANGE = (-9.0, 5.0)
# Brings `_compute_arcsinh(distance / resolution)` to about unit size.
_LOG_FEATURE_GAIN = 1 / 3


class Blocks(NamedTuple):
    """What is known of each slot before any value is drawn.

    Attributes:
        mean, scale: The conditioner's estimate.
        free: 1 if the slot is modelled, and otherwise 0.
        level: The measured mean of the block's free slots in that channel, or 0.
    """

    mean: Tensor
    scale: Tensor
    free: Tensor
    level: Tensor


class Slots(NamedTuple):
    """What the earlier slots imply for a slot. Its mixture is relative to `center` and `unit`."""

    limits: FeasibleRange
    center: Tensor
    unit: Tensor


@dataclasses.dataclass(frozen=True)
class BlockModel:
    """The constraints on a block, and the inputs of the networks that read it.

    Args:
        support: The support of each channel, in the data's units.
        scaling: Each channel's centre and scale, which give the code's units.
        slot_count: The number of values in a block, over all channels.
        has_known_means: Whether each channel's mean over the block is measured.
        resolution: The smallest difference, in the code's units, that the features distinguish.
    """

    support: Support
    scaling: Any
    slot_count: int
    has_known_means: bool
    resolution: float

    @classmethod
    def from_frame(cls, frame: Frame, slot_count: int, resolution: float) -> Self:
        """Returns the model of the codes of `frame`, which has a `target_scaling`."""
        frame = frame.frame if isinstance(frame, PackedFrame) else frame
        # Coordinates in a matrix's null space can take any value.
        support = Support([ChannelSupport()]) if isinstance(frame, MatrixFrame) else frame.support
        has_known_means = isinstance(frame, BlockMeanFrame)
        return cls(support, frame.target_scaling, slot_count, has_known_means, resolution)

    @functools.cached_property
    def slot_support(self) -> Support:
        """The support of each slot, in the code's units."""
        return self.support.rescale(*np.array(self.scaling)).select(range(self.slot_count))

    @property
    def channel_count(self) -> int:
        return len(self.scaling[0])

    @property
    def drawn_count(self) -> int:
        """The number of slots that are drawn. Known means fix the others."""
        return self.slot_count - self.channel_count * self.has_known_means

    def get_input_widths(self) -> tuple[int, int]:
        """Returns the length of the last axis of `embed_values`, and of the head's second input."""
        ones = ops.ones((1, self.slot_count))
        blocks = Blocks(ones, ones, ones, ones)
        inputs = self._create_head_inputs(
            blocks, ones, self.describe_slots(blocks, ones), lambda t: t
        )
        return self.embed_values(blocks, ones).shape[-1], inputs.shape[-1]

    def embed_values(self, blocks: Blocks, values: Tensor) -> Tensor:
        """Returns features of the values, shaped `(rows, features * slots)`."""
        residuals = (self.slot_support.expand(values, ops) - blocks.mean) / blocks.scale
        features = [_compute_arcsinh(residuals), *self._compute_level_features(blocks, values)]
        return ops.concatenate([feature * blocks.free for feature in features], axis=-1)

    def describe_slots(self, blocks: Blocks, values: Tensor) -> Slots:
        """Returns each slot's limits. They depend on the `values` of earlier slots only."""
        support = self.slot_support
        offsets = np.abs(np.resize(np.divide(*self.scaling), self.slot_count)).astype("float32")
        term_count = self.slot_count // self.channel_count if self.has_known_means else 1
        magnitude = ops.abs(blocks.level) + ops.convert_to_tensor(offsets + 1)
        limits = FeasibleRange.from_support(support, values, 2 * term_count * _EPSILON * magnitude)
        center = blocks.mean
        if self.has_known_means:
            limits, center = self._apply_known_means(blocks, values, limits)
        lower, upper = (ops.where(blocks.free > 0, end, 0.0) for end in limits[:2])
        width = upper - lower + ops.convert_to_tensor(support.step) + limits.tolerance
        center = ops.clip(center, support.expand(lower, ops), support.expand(upper, ops))
        return Slots(
            limits._replace(lower=lower, upper=upper), center, ops.minimum(blocks.scale, width)
        )

    def predict_mixtures(
        self,
        head: keras.Model,
        hidden: Tensor,
        blocks: Blocks,
        values: Tensor,
        slots: Slots,
        select: Callable[[Tensor], Tensor],
    ) -> LogisticMixture:
        """Returns the mixtures of the slots that `select` takes from the last axis of a tensor.

        Args:
            head: The network of `hidden` and a slot's inputs.
            hidden: The selected slots' context, shaped `(rows, selected, width)`.
            blocks, values, slots: For all slots.
            select: As above.
        """
        inputs = hidden, self._create_head_inputs(blocks, values, slots, select)
        outputs = head([ops.reshape(tensor, (-1, tensor.shape[-1])) for tensor in inputs])
        outputs = ops.reshape(ops.transpose(outputs), (outputs.shape[-1], -1, hidden.shape[1]))
        logits, shifts, log_scales = ops.split(outputs, 3)
        unit = select(slots.unit)
        log_scales = ops.clip(log_scales, *_LOG_SCALE_RANGE) + ops.log(unit)
        return LogisticMixture(logits, select(slots.center) + unit * shifts, log_scales)

    def snap(self, continuous_values: Tensor, limits: FeasibleRange) -> Tensor:
        values = self.slot_support.snap(continuous_values, ops)
        # TensorFlow's `clip` does not broadcast the values to the shape of the limits.
        return ops.minimum(ops.maximum(values, limits.lower), limits.upper)

    def to_codes(self, values: Tensor, limits: FeasibleRange) -> Tensor:
        """Returns codes that a frame restores to `values`, with no rounding error at a bound."""
        support, margin = self.slot_support, limits.tolerance
        low, high = map(ops.convert_to_tensor, (support.low, support.high))
        codes = support.expand(values, ops, margin)
        codes = ops.where(ops.abs(values - low) <= margin, codes - 2 * margin, codes)
        return ops.where(ops.abs(values - high) <= margin, codes + 2 * margin, codes)

    def compute_unit_correction(self, blocks: Blocks, cells: Interval) -> Tensor:
        """Returns what a log probability needs, beside a frame's Jacobian, to be in data units."""
        is_continuous = ops.cast(cells.lower == cells.upper, "float32")
        log_scales = np.log(np.resize(self.scaling[1], self.slot_count)).astype("float32")
        correction = (blocks.free - is_continuous) * ops.convert_to_tensor(log_scales)
        if not self.has_known_means:
            return correction
        # Orthonormal coordinates of a plane of fixed sum stretch k of its k + 1 by sqrt(k + 1).
        counts = self._sum_slots(is_continuous, np.less) + 1
        return correction - is_continuous * ops.log1p(1 / counts) / 2

    def _apply_known_means(
        self, blocks: Blocks, values: Tensor, limits: FeasibleRange
    ) -> tuple[FeasibleRange, Tensor]:
        """Narrows each slot's limits to those from which the later slots can reach the mean."""
        count = ops.maximum(self._sum_slots(blocks.free, np.greater_equal), 1.0)
        surplus = self._sum_slots((values - blocks.level) * blocks.free, np.less)
        average = blocks.level - surplus / count
        is_outside = (blocks.level < limits.lower) | (blocks.level > limits.upper)
        is_fixed = (count == 1) | is_outside
        later_count = ops.maximum(count - 1, 1.0)
        lower = average - later_count * (limits.upper - average)
        upper = average + later_count * (average - limits.lower)
        fixed_value = ops.where(
            is_outside, blocks.level, ops.clip(average, limits.lower, limits.upper)
        )
        narrowed = FeasibleRange(
            ops.where(is_fixed, fixed_value, ops.clip(lower, limits.lower, limits.upper)),
            ops.where(is_fixed, fixed_value, ops.clip(upper, limits.lower, limits.upper)),
            ops.where(lower > limits.lower, limits.is_upper_atom, limits.is_lower_atom),
            ops.where(upper < limits.upper, limits.is_lower_atom, limits.is_upper_atom),
            limits.tolerance,
        )
        detail = blocks.mean - self._sum_slots(blocks.mean * blocks.free, np.greater_equal) / count
        return narrowed, self.slot_support.expand(average, ops) + detail

    def _sum_slots(self, values: Tensor, relation: np.ufunc) -> Tensor:
        """Sums, for each slot `s`, its channel's slots `t` with `relation(t, s)`."""
        indices = np.arange(self.slot_count)
        is_same_channel = (indices[:, None] - indices) % self.channel_count == 0
        matrix = (relation(indices[:, None], indices) & is_same_channel).astype("float32")
        return matmul_full_precision(values, ops.convert_to_tensor(matrix))

    def _compute_level_features(self, blocks: Blocks, values: Tensor) -> list[Tensor]:
        """Returns the values, and their distances from the levels at which data is often flat."""
        support = self.slot_support
        resolution = ops.convert_to_tensor(np.maximum(2 * support.step, self.resolution))
        levels = [blocks.level] * self.has_known_means
        for limits, is_atom in [
            (support.low, support.is_low_atom),
            (support.high, support.is_high_atom),
        ]:
            if (is_relevant := is_atom & np.isfinite(limits)).any():
                levels.append(ops.convert_to_tensor(np.where(is_relevant, limits, 0)))
        distances = [
            _LOG_FEATURE_GAIN * _compute_arcsinh((values - level) / resolution) for level in levels
        ]
        return [_compute_arcsinh(values), *distances]

    def _create_head_inputs(
        self, blocks: Blocks, values: Tensor, slots: Slots, select: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Returns the earlier slots' features and the slot's own, `(rows, selected, features)`."""
        embedded = self.embed_values(blocks, values)
        is_earlier = np.triu(np.ones((self.slot_count,) * 2, "float32"), 1)
        is_earlier = np.tile(is_earlier, (embedded.shape[-1] // self.slot_count, 1))
        earlier = ops.expand_dims(embedded, -2) * ops.transpose(
            select(ops.convert_to_tensor(is_earlier))
        )
        own = [
            _LOG_FEATURE_GAIN * ops.log(blocks.scale / self.resolution) - 1,
            _LOG_FEATURE_GAIN * ops.log(ops.maximum(slots.unit / blocks.scale, 1e-3)),
            _compute_arcsinh((slots.center - blocks.mean) / blocks.scale),
            *self._compute_level_features(blocks, slots.center),
        ]
        return ops.concatenate([earlier, ops.stack([select(one) for one in own], axis=-1)], axis=-1)

    def get_config(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        scaling = np.array(self.scaling).tolist()
        return fields | {"support": self.support.get_config(), "scaling": scaling}

    @classmethod
    def deserialize(cls, config: Mapping[str, Any] | Self) -> Self:
        """Inverts `get_config`. A `BlockModel` is returned as it is."""
        if not isinstance(config, Mapping):
            return config
        return cls(**{**config, "support": Support.deserialize(config["support"])})


def _compute_arcsinh(values: Tensor) -> Tensor:
    """Returns `arcsinh`, in a form that XLA computes several times faster on a CPU."""
    return ops.sign(values) * ops.log(ops.abs(values) + ops.sqrt(1 + ops.square(values)))
