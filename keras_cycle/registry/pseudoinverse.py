"""Decides whether a problem's operator can run inside its model, and in which form."""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_cycle.axes import Shape
from keras_cycle.data.storage import iterate_chunks, select_evenly
from keras_cycle.layers.regularized_inverse import (
    MatrixInverse,
    OperatorInverse,
    RegularizedInverse,
    SparseInverse,
)
from keras_cycle.operators import Operator, serialization
from keras_cycle.operators.agreement import require_agreement, require_same_shape

# Up to this many values in a target, a regression on the whole measurement is the better start.
_MAX_REGRESSION_SIZE = 256
# Larger matrices take too long to decompose, and too much space in a checkpoint.
_MAX_MATRIX_SIZE, _MAX_MATRIX_RANK = 3 * 2**24, 4096
# The fit reads this many target values, within a range of cases.
_SAMPLED_VALUES, _SAMPLED_CASE_RANGE = 2**17, (4, 64)
_LINEARITY_TOLERANCE = 1e-4
# Of the measurements' standard deviation. Less would let the inverse amplify rounding errors.
_MIN_RELATIVE_NOISE = 1e-4
# Of the ratio of noise to signal variance, which is the penalty for a white Gaussian prior.
_PENALTY_FRACTION = 0.25


class InverseFit(NamedTuple):
    """The arguments of a `PseudoinverseFrame`, and the `errors` of its start on some targets."""

    inverse: RegularizedInverse
    penalty: float
    errors: np.ndarray


def select_cases(targets: np.ndarray) -> np.ndarray:
    """Returns the indices of few enough cases for an iterative inverse to be quick on them."""
    count = int(np.clip(_SAMPLED_VALUES // targets[0].size, *_SAMPLED_CASE_RANGE))
    return select_evenly(len(targets), count)


def fit_inverse(
    operator: Operator, measurements: np.ndarray, targets: np.ndarray
) -> InverseFit | None:
    """Returns the inverse of a linear operator, or `None` if the problem does not suit it.

    Args:
        operator: It is bound to the axes of the user's targets.
        measurements: Some training measurements, `(cases, *spatial, channels)`.
        targets: Their targets, in the same layout.
    """
    rows = select_cases(targets)
    measurements, targets = measurements[rows], targets[rows]
    user_targets = _to_user_layout(operator, targets)
    # Block means and masks already lie on the target's grid, and have exact frames of their own.
    is_local = operator.get_block_shape() or operator.get_mask(user_targets.shape[1:]) is not None
    is_small = targets[0].size <= _MAX_REGRESSION_SIZE
    is_small = is_small and (operator.has_noise or operator.get_matrix() is not None)
    if targets.ndim == 2 or is_local or is_small:
        return None
    if (inverse := _create_inverse(operator, targets, measurements.shape[1:])) is None:
        return None

    expected = operator.measure_noise_free(user_targets)
    axes = operator.get_axes(user_targets.shape[1:]).derive_for_rank(expected.ndim - 1)
    given = measurements if measurements.ndim == 2 else axes.from_canonical(measurements, np)
    require_same_shape(operator, expected, given)
    if not operator.has_noise:  # Otherwise the residuals give the noise, whatever its model.
        require_agreement(operator, given, user_targets)
    residuals = given.reshape(expected.shape) - expected
    noise_variance = max(
        np.square(residuals).mean(), _MIN_RELATIVE_NOISE**2 * measurements.var(dtype=float)
    )
    signal_variance = targets.reshape(-1, targets.shape[-1]).var(axis=0).mean()
    penalty = float(_PENALTY_FRACTION * noise_variance / signal_variance)
    center = np.full_like(targets[:1], targets.reshape(-1, targets.shape[-1]).mean(axis=0))
    offsets = ops.convert_to_tensor(measurements) - inverse.measure(ops.convert_to_tensor(center))
    estimates = center + ops.convert_to_numpy(inverse.invert(offsets, penalty))
    return InverseFit(inverse, penalty, targets - estimates)


def _create_inverse(
    operator: Operator, targets: np.ndarray, measurement_shape: Shape
) -> RegularizedInverse | None:
    """Prefers a closed form, then a stored matrix, then conjugate gradients."""
    stages, shapes = serialization.serialize(operator), (targets.shape[1:], measurement_shape)
    has_closed_form = stages and getattr(operator, "has_closed_form_inverse", False)
    if not has_closed_form and (matrix := _probe_matrix(operator, targets)) is not None:
        return MatrixInverse.from_matrix(matrix, *shapes)
    sparse_matrix = operator.get_sparse_matrix(_to_user_layout(operator, targets).shape[1:])
    if sparse_matrix is not None:
        return SparseInverse.from_matrix(sparse_matrix, *shapes)
    return OperatorInverse(stages, *shapes) if stages else None


def _probe_matrix(operator: Operator, targets: np.ndarray) -> np.ndarray | None:
    """Returns the operator's matrix, or `None` if it is too large or the operator is not linear."""
    targets = targets.astype(float)
    measured, size = _measure_flat(operator, targets), targets[0].size

    def is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
        return abs(actual - expected).max() <= _LINEARITY_TOLERANCE * abs(measured).max()

    row_count = np.count_nonzero(measured.any(axis=0))
    if measured.shape[1] * size > _MAX_MATRIX_SIZE or min(row_count, size) > _MAX_MATRIX_RANK:
        return None
    # This test is cheap, and stays within the domain of most nonlinear operators.
    if not is_close(_measure_flat(operator, targets.mean(0, keepdims=True)), measured.mean(0)):
        return None
    matrix = np.empty((measured.shape[1], size))
    for columns in iterate_chunks(size, (size,)):
        impulses = np.eye(columns.stop - columns.start, size, columns.start)
        matrix[:, columns] = _measure_flat(operator, impulses.reshape(-1, *targets.shape[1:])).T
    return matrix if is_close(targets.reshape(-1, size) @ matrix.T, measured) else None


def _measure_flat(operator: Operator, targets: np.ndarray) -> np.ndarray:
    """Returns the canonical measurement of each canonical target, flattened."""
    user_targets = _to_user_layout(operator, targets)
    measurements = operator.measure_noise_free(user_targets)
    axes = operator.get_axes(user_targets.shape[1:]).derive_for_rank(measurements.ndim - 1)
    return axes.to_canonical(measurements, np).reshape(len(targets), -1)


def _to_user_layout(operator: Operator, targets: np.ndarray) -> np.ndarray:
    assert operator.axis_spec is not None
    return operator.axis_spec.from_canonical(targets, np)
