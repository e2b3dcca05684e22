"""Cuts a large input into overlapping windows of one size."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

# By spatial rank, in measurement samples. The halo is dropped at each inner edge of a window, and
# lies beyond the effective receptive field of the local networks.
HALO_SIZES = {1: 32, 2: 16, 3: 8}
WINDOW_SIZES = {1: (256, 1024, 4096), 2: (64, 96, 160), 3: (32, 48, 64)}


class Tile(NamedTuple):
    """A `window` to compute, and the `core` of it to keep. The cores cover the input once."""

    window: tuple[slice, ...]
    core: tuple[slice, ...]

    @property
    def core_in_window(self) -> tuple[slice, ...]:
        return tuple(
            slice(core.start - window.start, core.stop - window.start)
            for core, window in zip(self.core, self.window, strict=True)
        )

    def scale(self, strides: Sequence[int]) -> Tile:
        """Returns the same tile on a grid that is `strides` times finer."""

        def scale_box(box: tuple[slice, ...]) -> tuple[slice, ...]:
            pairs = zip(box, strides, strict=True)
            return tuple(slice(span.start * stride, span.stop * stride) for span, stride in pairs)

        return Tile(*map(scale_box, self))


def create_tiles(
    spatial_shape: Sequence[int], standard_sizes: bool = False, period: int = 2
) -> list[Tile]:
    """Returns tiles whose windows have one shape, so that one compiled function serves them all.

    Args:
        spatial_shape: The input's shape.
        standard_sizes: Whether windows come in a few fixed sizes, which inputs of many shapes can
            share. Otherwise they have the size that wastes the least computation on this input.
        period: Every window starts at a multiple of this, so that a checkerboard or an
            interlacing has the same phase in all of them.
    """
    window_sizes, halo_size = WINDOW_SIZES[len(spatial_shape)], HALO_SIZES[len(spatial_shape)]
    spans = []
    for side in spatial_shape:
        if standard_sizes:
            window_size = max((size for size in window_sizes if size <= side), default=side)
            window_size -= (window_size - side) % period
        else:
            window_size = _choose_window_size(side, window_sizes[-1], halo_size, period)
        spans.append(split_axis(side, window_size, halo_size, period))
    return [Tile(*zip(*pairs, strict=True)) for pairs in itertools.product(*spans)]


def _choose_window_size(side: int, max_size: int, halo_size: int, period: int) -> int:
    if side <= max_size:
        return side
    inner_length = side - 2 * halo_size
    count = math.ceil(inner_length / (max_size - 2 * halo_size))
    window_size = period * math.ceil((inner_length / count + 2 * halo_size) / period)
    return window_size + side % period


def split_axis(
    side: int, window_size: int, halo_size: int, period: int
) -> list[tuple[slice, slice]]:
    """Returns the `(window, core)` of each tile along one axis."""
    last_start, step = side - window_size, (window_size - 2 * halo_size) // period * period
    starts = [*range(0, last_start, step), last_start] if last_start else [0]
    cuts = [0, *(start + halo_size for start in starts[1:]), side]
    return [
        (slice(start, start + window_size), slice(*core))
        for start, core in zip(starts, itertools.pairwise(cuts), strict=True)
    ]
