"""A coarse-to-fine order in which to draw the positions of a grid, in a few groups."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from keras_cycle.axes import Shape


class Interlacing(NamedTuple):
    """Flat indices into a grid of `count` positions. The index `count` stands for no position.

    Attributes:
        groups: Shape `(groups, size)`: each group's positions, padded to one size.
        neighbors: Shape `(count, offsets)`: each position's neighbours, if their group is earlier.
        ranks: Shape `(count,)`: each position's index in the flattened `groups`.
    """

    groups: np.ndarray
    neighbors: np.ndarray
    ranks: np.ndarray


def compute_period(spatial_rank: int, group_count: int) -> int:
    """Returns the distance after which the order repeats along each axis."""
    return 2 ** math.ceil(math.log2(group_count) / spatial_rank) if spatial_rank else 1


def list_offsets(spatial_rank: int, group_count: int) -> list[Shape]:
    """Returns the offsets of a position's neighbours: a ring for each level of the order."""
    radius = 3 if spatial_rank == 1 else 1
    steps = itertools.product(range(-radius, radius + 1), repeat=spatial_rank)
    ring = [step for step in steps if 1 <= np.count_nonzero(step) <= 2]
    level_count = compute_period(spatial_rank, group_count).bit_length() - 1
    return sorted(
        {tuple(2**level * n for n in step) for level in range(level_count) for step in ring}
    )


@functools.lru_cache(maxsize=32)
def create_interlacing(spatial_shape: Shape, group_count: int) -> Interlacing:
    """Returns the order of a Bayer dither matrix, for any number of axes.

    Each group lies midway between the earlier ones, so its positions depend on each other little.

    >>> create_interlacing((4,), 4).groups.ravel().tolist()
    [0, 2, 1, 3]

    Args:
        spatial_shape: The grid's shape. A vector's is `()`, which has one position.
        group_count: A power of two. A small grid has fewer groups.
    """
    rank, count = len(spatial_shape), math.prod(spatial_shape)
    coordinates = np.indices(spatial_shape).reshape(rank, count)
    labels = np.zeros(count, int)
    for bit in range(round(math.log2(group_count)) if rank else 0):
        level, axis = divmod(bit, rank)
        parities = coordinates >> level & 1
        labels = 2 * labels + (parities[axis - 1] if axis else parities.sum(axis=0) % 2)

    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    groups = np.full((len(members), max(map(len, members))), count, "int32")
    for row, positions in zip(groups, members, strict=True):
        row[: len(positions)] = positions

    offsets = list_offsets(rank, group_count)
    neighbors = np.full((count, len(offsets)), count, "int32")
    for column, offset in zip(neighbors.T, offsets, strict=True):
        shifted = coordinates.T + offset
        is_inside = ((shifted >= 0) & (shifted < spatial_shape)).all(axis=1)
        indices = np.ravel_multi_index(tuple(shifted.T), spatial_shape, mode="clip")
        column[:] = np.where(is_inside & (labels[indices] < labels), indices, count)
    return Interlacing(groups, neighbors, np.argsort(groups, axis=None)[:count].astype("int32"))
