"""Frames whose code is the null space of a noise-free linear operator.

Whatever the networks output, the restored target then reproduces its measurement to rounding. The
matrix products are in full precision, since a GPU's default of 10 mantissa bits would break that.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_cycle.backend import Tensor, matmul_full_precision, serializable
from keras_cycle.layers.frames import ScaledFrame, rescale
from keras_cycle.layers.spatial import depth_to_space, space_to_depth
from keras_cycle.support import Support

# Enough bisection steps for float32's 24 bits.
_BISECTION_STEPS = 25
# Inferred bounds apply by default, so they must cost little beside the networks.
_PROJECTION_STEPS, _INFERRED_PROJECTION_STEPS = 300, 20
# A fraction of a step that rounding errors in a block's mean stay below.
_STEP_TOLERANCE = 0.05


@serializable
class DetailFrame(ScaledFrame):
    """For block means: the code is each block's cosine coefficients, without the constant one.

    For blocks of 2 x 2 these are the three Haar details. `target_fold` is the block's shape, and
    the scales in `target_scaling` are those of the details.
    """

    def code(self, measurements: Tensor, targets: Tensor) -> Tensor:
        means = self._repeat_over_block(measurements)
        details = space_to_depth(targets, self.target_fold) - means
        basis, scales = self._compute_basis()
        return matmul_full_precision(details, ops.convert_to_tensor(basis / scales))

    def restore(self, measurements: Tensor, codes: Tensor) -> Tensor:
        basis, scales = self._compute_basis()
        details = matmul_full_precision(codes, ops.convert_to_tensor((basis * scales).T))
        blocks = self._repeat_over_block(measurements) + details
        if not self.support.is_unrestricted:
            values = ops.stack(ops.split(blocks, math.prod(self.target_fold), axis=-1))
            values = project_blocks(values, measurements, self.support)
            blocks = ops.concatenate(ops.unstack(values), axis=-1)
        return depth_to_space(blocks, self.target_fold)

    def _repeat_over_block(self, values: Tensor) -> Tensor:
        return ops.concatenate([values] * math.prod(self.target_fold), axis=-1)

    def _compute_basis(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the orthonormal basis as columns, and the scale of each coefficient."""
        cosines = functools.reduce(np.kron, map(_compute_cosine_basis, self.target_fold))[:, 1:]
        scales = self.target_scaling[1]
        basis = np.kron(cosines, np.eye(len(scales))).astype("float32")
        return basis, np.tile(scales, cosines.shape[1])


def project_blocks(values: Tensor, means: Tensor, support: Support, mask: Tensor = 1.0) -> Tensor:
    """Returns the nearest blocks on the support that have these means.

    It bisects on a shift of each block. Where no block on the support has that mean, a value lies
    between two steps, or beyond an inferred bound.

    Args:
        values: Shape `(block size, ..., channels)`.
        means: Shape `(..., channels)`.
        support: The values' support.
        mask: 1 at the `values` that the means are taken over, and 0 at the others.
    """
    margin = ops.convert_to_tensor(support.step)
    expanded_means = support.expand(means, ops)
    if support.has_intervals:
        margin += ops.convert_to_tensor(support.gap_widths)
    low = expanded_means - ops.max(values, axis=0) - margin
    high = expanded_means - ops.min(values, axis=0) + margin
    # The snapped values are kept: computed again, a compiler may round them to the other side.
    lower, upper = support.snap(values + low, ops), support.snap(values + high, ops)
    for _ in range(_BISECTION_STEPS):
        shift = (low + high) / 2
        snapped = support.snap(values + shift, ops)
        is_too_high = ops.sum(mask * (snapped - means), axis=0) > 0
        low, high = ops.where(is_too_high, low, shift), ops.where(is_too_high, shift, high)
        lower, upper = (
            ops.where(is_too_high, lower, snapped),
            ops.where(is_too_high, snapped, upper),
        )
    # The values that differ between the two rise one after another, until the mean is reached.
    rises = mask * (upper - lower)
    deficits = ops.sum(mask * (means - lower), axis=0) - (ops.cumsum(rises, axis=0) - rises)
    blocks = ops.where(deficits <= _STEP_TOLERANCE * rises, lower, lower + deficits)
    blocks = ops.where(deficits > (1 - _STEP_TOLERANCE) * rises, upper, blocks)
    if support.is_inferred:
        blocks = ops.where(support.clip(means, ops) == means, blocks, means)
    return blocks


def project_into_bounds(
    points: Tensor, correct: Callable[[Tensor], Tensor], support: Support
) -> Tensor:
    """Returns the nearest points within the bounds that match a linear measurement.

    It runs accelerated gradient ascent on the dual variable, a shift in the row space. Whatever
    error remains is left in the measurement if the bounds are stated, and else in the bounds.

    Args:
        points: Targets, cases first.
        correct: Returns the smallest change that makes its argument match the measurement.
        support: Has the bounds.
    """

    def run_step(step: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        shift, previous_shift = state
        step = ops.cast(step, "float32")
        lookahead = shift + step / (step + 3) * (shift - previous_shift)
        # `correct` also projects `lookahead` onto the row space, so rounding errors cannot grow.
        return correct(support.clip(points + lookahead, ops) - lookahead), shift

    step_count = _INFERRED_PROJECTION_STEPS if support.is_inferred else _PROJECTION_STEPS
    zeros = ops.zeros_like(points)
    shift, _ = ops.fori_loop(0, step_count, run_step, (zeros, zeros))
    clipped = support.clip(points + shift, ops)
    return clipped + correct(clipped) if support.is_inferred else clipped


def _compute_cosine_basis(size: int) -> np.ndarray:
    cosines = np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, np.arange(size)))
    return cosines / np.linalg.norm(cosines, axis=0)


@serializable
class MaskFrame(ScaledFrame):
    """For a mask: the code has the target's layout, with zeros at the observed values.

    Args:
        observed: True where a value is measured, in the canonical shape of one target.
    """

    def __init__(self, observed: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.observed = np.array(observed, bool)

    def condition(self, measurements: Tensor) -> Tensor:
        scaled = ops.where(self.observed, rescale(measurements, self.target_scaling), 0.0)
        return space_to_depth(scaled, self.measurement_fold)

    def code(self, measurements: Tensor, targets: Tensor) -> Tensor:
        scaled = ops.where(self.observed, 0.0, rescale(targets, self.target_scaling))
        return space_to_depth(scaled, self.target_fold)

    def restore(self, measurements: Tensor, codes: Tensor) -> Tensor:
        return ops.where(self.observed, measurements, super().restore(measurements, codes))

    def get_free_mask(self) -> np.ndarray:
        is_hidden = ops.cast(~self.observed[None], "float32")
        return ops.convert_to_numpy(space_to_depth(is_hidden, self.target_fold))[0]

    def compute_log_det_jacobian(self, code_shape: tuple[int, ...]) -> float:
        return float((np.log(self.target_scaling[1]) * ~self.observed).sum())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"observed": self.observed.astype(int).tolist()}


@serializable
class MatrixFrame(ScaledFrame):
    """For a matrix: the code is a vector of coordinates in an orthonormal basis of its null space.

    `target_scaling` applies to those coordinates. The caller assigns `pseudoinverse` and `basis`.

    Args:
        target_shape: The canonical shape of one target.
    """

    def __init__(self, target_shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_shape = tuple(target_shape)
        target_size = math.prod(target_shape)
        row_count, code_size = self.measurement_scaling.shape[1], self.target_scaling.shape[1]
        self.pseudoinverse = self.add_weight((row_count, target_size), "zeros", trainable=False)
        self.basis = self.add_weight((target_size, code_size), "zeros", trainable=False)

    def code(self, measurements: Tensor, targets: Tensor) -> Tensor:
        flat_targets = ops.reshape(targets, (-1, self.basis.shape[0]))
        return rescale(matmul_full_precision(flat_targets, self.basis.value), self.target_scaling)

    def restore(self, measurements: Tensor, codes: Tensor) -> Tensor:
        center, scale = map(ops.convert_to_tensor, self.target_scaling)
        measured_part = matmul_full_precision(measurements, self.pseudoinverse.value)
        flat_targets = measured_part + self._expand_coordinates(codes * scale + center)

        def correct(points: Tensor) -> Tensor:
            null_part = self._expand_coordinates(matmul_full_precision(points, self.basis.value))
            return measured_part - (points - null_part)

        if self.bounds:
            support = self.support.select(range(self.basis.shape[0]))
            flat_targets = project_into_bounds(flat_targets, correct, support)
        return ops.reshape(flat_targets, (-1, *self.target_shape))

    def _expand_coordinates(self, coordinates: Tensor) -> Tensor:
        return matmul_full_precision(coordinates, ops.transpose(self.basis))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"target_shape": self.target_shape}
