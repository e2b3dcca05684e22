"""Fills the gaps of canonical tensors, `(cases, *spatial, channels)`, inside a network."""

from keras import ops

from keras_cycle.backend import Tensor
from keras_cycle.operators.arrays import slice_axis

# By spatial rank. Values spread by up to `2**count - 1` samples.
_STEP_COUNTS = {0: 0, 1: 6, 2: 5, 3: 3}


def fill_gaps(values: Tensor) -> tuple[Tensor, Tensor]:
    """Extends the values at the edge of each gap into it, in steps that double in length.

    A constant fill would put an edge around each gap, far larger than the detail in a smooth field.

    >>> filled, distances = fill_gaps(ops.array([[[2.0], [float("nan")], [float("nan")]]]))
    >>> ops.convert_to_numpy(filled).ravel(), ops.convert_to_numpy(distances).ravel()
    (array([2., 2., 2.], dtype=float32), array([0., 1., 2.], dtype=float32))

    Args:
        values: NaN marks a missing value. Each channel is filled from itself.

    Returns:
        The filled values, which are 0 beyond the reach of any valid value; and the approximate
        distance to the nearest valid value, which is at least 1 in a gap.
    """
    spatial_axes = range(1, len(values.shape) - 1)
    step_count = _STEP_COUNTS[len(spatial_axes)]
    is_filled = ops.logical_not(ops.isnan(values))
    values = ops.where(is_filled, values, 0.0)
    distances = ops.zeros_like(values)
    for step in (2**index for index in range(step_count)):
        sums = ops.concatenate([values, distances, ops.cast(is_filled, values.dtype)], axis=-1)
        for axis in spatial_axes:
            sums = _add_neighbors(sums, axis, step)
        value_sums, distance_sums, counts = ops.split(sums, 3, axis=-1)
        divisors = ops.maximum(counts, 1.0)
        values = ops.where(is_filled, values, value_sums / divisors)
        distances = ops.where(is_filled, distances, (distance_sums + step * counts) / divisors)
        is_filled = counts > 0
    return values, ops.where(is_filled, distances, 2.0**step_count)


def _add_neighbors(values: Tensor, axis: int, step: int) -> Tensor:
    """Returns the sum of each value and of those `step` before and after it along `axis`."""
    padded = ops.pad(values, [(step * (index == axis),) * 2 for index in range(len(values.shape))])
    before = slice_axis(padded, axis, slice(None, -2 * step))
    after = slice_axis(padded, axis, slice(2 * step, None))
    # Not written as a sum: TensorFlow merges chained sums, and then adds in a varying order.
    return ops.sum(ops.stack([before, values, after]), axis=0)
