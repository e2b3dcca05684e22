"""The set of values that a target can take: its bounds, its atoms and its quantization step.

Methods take an array namespace `xp`, NumPy or `keras.ops`, and values whose last axis is the
channels, or the entries of a vector.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

_MAX_DESCRIBED_RUNS = 4


@dataclasses.dataclass(frozen=True)
class ChannelSupport:
    """The possible values of one channel.

    Attributes:
        low: The minimum, or minus infinity.
        high: The maximum, or infinity.
        atoms: Values of positive probability, such as a black background. A bound may be one.
        step: The spacing of quantized values, or 0. Each of those has positive probability.
        origin: Any one of the quantized values.
    """

    low: float = -math.inf
    high: float = math.inf
    atoms: tuple[float, ...] = ()
    step: float = 0.0
    origin: float = 0.0

    @property
    def interior_atoms(self) -> list[float]:
        return [] if self.step else sorted(a for a in self.atoms if self.low < a < self.high)

    def rescale(self, center: float, scale: float) -> Self:
        """Returns the support of `(value - center) / scale`."""
        low, high, origin, *atoms = (
            float((value - center) / scale)
            for value in (self.low, self.high, self.origin, *self.atoms)
        )
        return type(self)(low, high, tuple(atoms), float(self.step / scale), origin)

    def __str__(self) -> str:
        limits = {
            (True, True): f"from {self.low:g} to {self.high:g}",
            (True, False): f"at least {self.low:g}",
            (False, True): f"at most {self.high:g}",
            (False, False): "unbounded",
        }[math.isfinite(self.low), math.isfinite(self.high)]
        parts = [limits, *([f"in steps of {self.step:g}"] if self.step else [])]
        if self.atoms:
            parts.append(f"often exactly {' or '.join(f'{atom:g}' for atom in self.atoms)}")
        return ", ".join(parts)


class Support:
    """The possible values of each channel.

    A smooth density has no atoms and no steps. A model therefore draws a continuous value, which
    `snap` maps onto the support, and each possible value owns the interval that is mapped to it.
    An interior atom gets its interval from `expand`, which opens a gap around it.

    >>> support = Support([ChannelSupport(0, 255, atoms=(0,), step=1)])
    >>> print(support)
    from 0 to 255, in steps of 1, often exactly 0
    >>> support.snap(np.array([[-3.2], [7.6]]), np).ravel().tolist()
    [0.0, 8.0]

    Args:
        channels: The support of each channel. A single one serves for all.
        gap_widths: The width of an interior atom's interval, for each channel.
        is_inferred: Whether the bounds come from data. They then yield to a noise-free measurement
            that contradicts them, where stated bounds do not.

    Attributes:
        low, high, step, origin: Each channel's field, as a float32 array.
        is_low_atom, is_high_atom: Whether each channel's bound has positive probability.
    """

    def __init__(
        self, channels: Sequence[ChannelSupport], gap_widths: Any = 1.0, is_inferred: bool = False
    ) -> None:
        self.is_inferred = is_inferred
        self.channels = tuple(channels)
        self.gap_widths = np.broadcast_to(gap_widths, len(channels)).astype("float32")
        self.low, self.high, self.step, self.origin = (
            np.array([getattr(channel, name) for channel in channels], "float32")
            for name in ("low", "high", "step", "origin")
        )
        self.is_low_atom = np.array([c.step > 0 or c.low in c.atoms for c in channels])
        self.is_high_atom = np.array([c.step > 0 or c.high in c.atoms for c in channels])

    @classmethod
    def from_bounds(cls, bounds: Sequence[Any], step: float = 0.0) -> Self:
        """Returns a support whose bounds are atoms, as those of clipped values are.

        Args:
            bounds: The minimum and the maximum, each `None`, a number, or one for each channel.
            step: The quantization step, counted from the minimum or else from 0.
        """
        limits = [
            side * math.inf if b is None else b for side, b in zip((-1, 1), bounds, strict=True)
        ]
        lows, highs, _ = np.broadcast_arrays(*limits, [0])
        channels = []
        for low, high in zip(map(float, lows), map(float, highs), strict=True):
            atoms, origin = (
                tuple(filter(math.isfinite, (low, high))),
                low if step and math.isfinite(low) else 0.0,
            )
            channels.append(ChannelSupport(low, high, atoms, step, origin))
        return cls(channels)

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The minimum and the maximum: each `None`, a number, or a list by channel."""

        def to_bound(values: list[float]) -> Any:
            if len(set(values)) > 1:
                return values
            return values[0] if math.isfinite(values[0]) else None

        return to_bound([c.low for c in self.channels]), to_bound([c.high for c in self.channels])

    @property
    def is_unrestricted(self) -> bool:
        return all(channel == ChannelSupport(origin=channel.origin) for channel in self.channels)

    @property
    def has_intervals(self) -> bool:
        """Whether `snap` maps an interval within the bounds to a single value."""
        return any(channel.step or channel.interior_atoms for channel in self.channels)

    @property
    def has_open_bounds(self) -> bool:
        """Whether some bound is an edge of the density, and has no probability of its own."""
        is_open = np.isfinite([self.low, self.high]) & ~np.array(
            [self.is_low_atom, self.is_high_atom]
        )
        return bool(is_open.any())

    def keep_bounds(self) -> Self:
        """Returns the support without its steps and interior atoms."""
        channels = [
            ChannelSupport(c.low, c.high, tuple(a for a in c.atoms if a in (c.low, c.high)))
            for c in self.channels
        ]
        return type(self)(channels, is_inferred=self.is_inferred)

    def rescale(self, centers: np.ndarray, scales: np.ndarray) -> Self:
        """Returns the support of `(values - centers) / scales`."""
        own_channels = self.select(range(len(centers))).channels
        triples = zip(own_channels, centers.tolist(), scales.tolist(), strict=True)
        channels = [channel.rescale(center, scale) for channel, center, scale in triples]
        return type(self)(channels, self.gap_widths / scales, self.is_inferred)

    def select(self, channel_indices: Sequence[int] | np.ndarray) -> Self:
        """Returns the support of these channels, which may repeat."""
        indices = np.asarray(channel_indices) % len(self.channels)
        return type(self)(
            [self.channels[i] for i in indices], self.gap_widths[indices], self.is_inferred
        )

    def expand(self, values: Any, xp: Any, tolerance: Any = 0.0) -> Any:
        """Moves values apart at each interior atom, which becomes the centre of a gap."""
        outputs = values
        for atoms, _, half in self._list_gaps(xp):
            is_atom = xp.abs(values - atoms) <= tolerance
            outputs = xp.where(is_atom, outputs, outputs + xp.sign(values - atoms) * half)
        return outputs

    def contract(self, values: Any, xp: Any) -> Any:
        """Inverts `expand`: each value in a gap becomes its atom."""
        outputs = values
        gaps = self._list_gaps(xp)
        for _, centers, half in gaps:
            outputs = outputs - xp.minimum(xp.maximum(values - centers, -half), half)
        for atoms, centers, half in gaps:  # Subtraction alone would miss the atom by rounding.
            outputs = xp.where(xp.abs(values - centers) < half, atoms, outputs)
        return outputs

    def compute_half_widths(self, values: Any, xp: Any, tolerance: Any = 0.0) -> Any:
        """Returns half the width of each value's step or gap, and 0 for a continuous value."""
        widths = xp.zeros_like(values) + _to_tensor(self.step / 2, xp)
        for atoms, _, half in self._list_gaps(xp):
            widths = widths + xp.where(xp.abs(values - atoms) <= tolerance, half, 0.0)
        return widths

    def quantize(self, values: Any, xp: Any) -> Any:
        """Rounds the channels that have a step."""
        if not self.step.any():
            return values
        step, origin = (
            _to_tensor(np.where(self.step, self.step, 1), xp),
            _to_tensor(self.origin, xp),
        )
        rounded = origin + step * xp.round((values - origin) / step)
        return rounded if self.step.all() else xp.where(self.step > 0, rounded, values)

    def clip(self, values: Any, xp: Any) -> Any:
        if np.isfinite(self.low).any():
            values = xp.maximum(values, _to_tensor(self.low, xp))
        return (
            xp.minimum(values, _to_tensor(self.high, xp))
            if np.isfinite(self.high).any()
            else values
        )

    def snap(self, values: Any, xp: Any) -> Any:
        """Maps continuous values onto the support. The map is monotonic."""
        return self.clip(self.quantize(self.contract(values, xp), xp), xp)

    def _list_gaps(self, xp: Any) -> list[tuple[Any, Any, Any]]:
        """Returns the atom, its expanded position and the half width of each channel's n-th gap."""
        rows = itertools.zip_longest(*(c.interior_atoms for c in self.channels), fillvalue=math.nan)
        padded = np.array(list(rows), "float32").reshape(-1, len(self.channels))
        atoms, halves = np.nan_to_num(padded), np.where(np.isnan(padded), 0, self.gap_widths / 2)
        centers = atoms + (np.sign(atoms[:, None] - atoms) * halves).sum(axis=1)
        return [
            (_to_tensor(atom, xp), _to_tensor(center, xp), _to_tensor(half, xp))
            for atom, center, half in zip(atoms, centers, halves, strict=True)
        ]

    def __str__(self) -> str:
        runs = [(text, len(list(run))) for text, run in itertools.groupby(map(str, self.channels))]
        if len(runs) == 1:
            return runs[0][0]
        parts, start = [], 0
        for text, length in runs[:_MAX_DESCRIBED_RUNS]:
            indices = f"{start}" if length == 1 else f"{start} to {start + length - 1}"
            parts.append(f"[{indices}] {text}")
            start += length
        return "; ".join(parts + ["..."] * (len(runs) > _MAX_DESCRIBED_RUNS))

    def get_config(self) -> dict[str, Any]:
        """Returns strict JSON, in which an infinite bound is omitted."""
        channels = [
            {key: value for key, value in vars(channel).items() if np.isfinite(value).all()}
            for channel in self.channels
        ]
        return {
            "channels": channels,
            "gap_widths": self.gap_widths.tolist(),
            "is_inferred": self.is_inferred,
        }

    @classmethod
    def deserialize(cls, config: Mapping[str, Any] | Self) -> Self:
        """Inverts `get_config`. A `Support` is returned as it is."""
        if not isinstance(config, Mapping):
            return config
        channels = [
            ChannelSupport(**{**fields, "atoms": tuple(fields["atoms"])})
            for fields in config["channels"]
        ]
        return cls(channels, config["gap_widths"], config["is_inferred"])


def _to_tensor(values: np.ndarray, xp: Any) -> Any:
    values = values.astype("float32")
    return values if xp is np else xp.convert_to_tensor(values)
