"""Checks that given measurements are what an operator makes of their targets."""

import numpy as np

from keras_cycle.axes import Shape
from keras_cycle.operators.operator import Operator

_NOISE_TOLERANCE = 1.5  # Times the operator's noise.
_RELATIVE_TOLERANCE = 0.01  # Of the measurements' standard deviation.
# Integers may have been rounded or truncated, but that explains only a part of their spread.
_ROUNDING_TOLERANCE = 0.75
_MAX_ROUNDING_FRACTION = 0.25


def describe_swapped_axes(expected_shape: Shape, received_shape: Shape) -> str:
    """Returns a clause for an error message, if the two shapes differ only in their order."""
    if sorted(expected_shape) != sorted(received_shape):
        return ""
    return ", whose axes are swapped: transpose each measurement"


def require_same_shape(
    operator: Operator, expected: np.ndarray, measurements: np.ndarray, label: str = "those given"
) -> None:
    """Refuses `measurements` whose shape is not that of the operator's `expected` ones."""
    shapes = expected.shape, measurements.shape
    if shapes[0] != shapes[1] and shapes[0] != (*shapes[1], 1) and shapes[1] != (*shapes[0], 1):
        expected_text, received_text = (" x ".join(map(str, shape[1:])) for shape in shapes)
        raise ValueError(
            f"{operator} makes measurements of {expected_text}. "
            f"Received: {received_text} in {label}"
            + describe_swapped_axes(shapes[0][1:], shapes[1][1:])
        )


def require_agreement(
    operator: Operator, measurements: np.ndarray, targets: np.ndarray, label: str = "those given"
) -> None:
    """Refuses measurements that differ from the operator's by more than noise and rounding.

    A model that relies on a wrong operator would give wrong draws, with no other symptom.

    Args:
        operator: The operator that is stated to have made the measurements.
        measurements: Some of the measurements, cases first.
        targets: Their floating-point targets.
        label: Names the measurements in the error message.

    Raises:
        ValueError: If the shapes differ, or the root mean square error exceeds the tolerance.
    """
    expected = operator.measure_noise_free(targets)
    require_same_shape(operator, expected, measurements, label)
    residuals = measurements.reshape(expected.shape) - expected
    if operator.get_strides() and operator.halo_size != 0:
        # The border of a measured patch depends on samples outside the target patch.
        axes = operator.get_axes(targets.shape[1:]).derive_for_rank(residuals.ndim - 1)
        sides = axes.get_spatial_shape(residuals.shape[1:])
        interior = axes.index_spatial([slice(side // 3, side - side // 3) for side in sides])
        residuals = residuals[:, *interior]
    residuals, measurements = (values[~np.isnan(values)] for values in (residuals, measurements))
    if not residuals.size:
        return
    error = float(np.sqrt(np.square(residuals, dtype=float).mean()))
    spread = float(measurements.std(dtype=float))
    noise = float(np.sqrt(np.nanmean(operator.compute_noise_variance(expected))))
    tolerance = _NOISE_TOLERANCE * noise + _RELATIVE_TOLERANCE * spread
    if (measurements == np.rint(measurements)).all():
        tolerance += min(_ROUNDING_TOLERANCE, _MAX_ROUNDING_FRACTION * spread)
    if error > tolerance:
        raise ValueError(
            f"The measurements must be what {operator} makes of the targets: state their noise, "
            f"or leave the operator out to learn from pairs. Received: a gap of {error:.3g} "
            f"(root mean square) in {label}"
        )
