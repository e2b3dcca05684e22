"""Brings a condition of any shape onto a target's grid, so that one network can take both."""

import itertools
import math

import keras
from keras import KerasTensor

from keras_cycle.axes import Shape
from keras_cycle.layers.spatial import crop_spatial, flatten, repeat_spatial, space_to_depth

_PROJECTED_CHANNELS = 4
# A learned projection has at most this rank, and fills a grid of at most this many positions.
_MAX_RANK = 256
_MAX_POSITIONS = 4096
# If both sides have more values than this, a map of that rank loses most of the measurement.
_MAX_SHARED_VALUES = 16 * _MAX_RANK
_MAX_CONDITION_VALUES = 2**16


def align_condition(condition: KerasTensor, shape: tuple) -> KerasTensor:
    """Returns `condition` on the spatial grid of `shape`.

    Sides that differ by an integer factor along every axis are repeated, or moved into the
    channels. For other shapes, the map from one grid to the other is learned.

    >>> align_condition(keras.Input((15, 256, 1)), (60, 256, 1)).shape
    (None, 60, 256, 1)

    Args:
        condition: Shape `(cases, *spatial, channels)`, with 0 to 3 spatial axes.
        shape: The `(*spatial, channels)` of one target.

    Returns:
        Shape `(cases, *shape[:-1], any number of channels)`.

    Raises:
        ValueError: If the shapes do not line up, and are too large for a learned map.
    """
    sides, condition_sides = tuple(shape[:-1]), tuple(condition.shape[1:-1])
    if not sides:
        return flatten(condition)
    if condition_sides == sides:
        return condition
    if None in (*sides, *condition_sides):
        raise ValueError(
            "A network for targets of any size needs a condition on the same grid. "
            f"Received: shapes {condition.shape[1:]} and {shape}"
        )
    if len(condition_sides) == len(sides):
        pairs = list(zip(condition_sides, sides, strict=True))
        if all(max(pair) % min(pair) == 0 for pair in pairs):
            condition = space_to_depth(condition, [max(1, old // new) for old, new in pairs])
            return repeat_spatial(condition, [max(1, new // old) for old, new in pairs])
    return _project_to_grid(condition, shape)


def _project_to_grid(condition: KerasTensor, shape: Shape) -> KerasTensor:
    """Applies a learned linear map of bounded rank, to a grid of bounded size."""
    sides, condition_size = shape[:-1], math.prod(condition.shape[1:])
    if (
        min(condition_size, math.prod(shape)) > _MAX_SHARED_VALUES
        or condition_size > _MAX_CONDITION_VALUES
    ):
        raise ValueError(
            "The measurement's sides must be integer multiples or divisors of the target's: these "
            "shapes are too large to learn how they correspond. Bring each measurement onto the "
            "target's grid first, by interpolation or by a classical reconstruction such as "
            "filtered back-projection, and train on those pairs. Received: network inputs of "
            f"shape {condition.shape[1:]} for outputs of shape {shape}"
        )
    factor = next(f for f in itertools.count(1) if math.prod(_coarsen(sides, f)) <= _MAX_POSITIONS)
    grid_shape = (*_coarsen(sides, factor), _PROJECTED_CHANNELS)
    features = flatten(condition)
    if min(condition_size, math.prod(grid_shape)) > _MAX_RANK:
        features = keras.layers.Dense(_MAX_RANK, use_bias=False)(features)
    grid = keras.layers.Reshape(grid_shape)(keras.layers.Dense(math.prod(grid_shape))(features))
    return crop_spatial(repeat_spatial(grid, [factor] * len(sides)), sides)


def _coarsen(sides: Shape, factor: int) -> Shape:
    return tuple(math.ceil(side / factor) for side in sides)
