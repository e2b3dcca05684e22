"""The base class of linear operators."""

import abc

import numpy as np

from keras_cycle.axes import Shape
from keras_cycle.operators.arrays import Array, Namespace
from keras_cycle.operators.missing import apply_to_valid_values
from keras_cycle.operators.operator import Operator

_CONJUGATE_GRADIENT_STEPS = 50
# Of the initial gradient's norm. Further steps would amplify float32 rounding errors.
_CONJUGATE_GRADIENT_TOLERANCE = 1e-6


class LinearOperator(Operator):
    """A linear operator `A`, with its adjoint and its pseudoinverse.

    Each method is written against the namespace `xp`: `numpy` for data, or `keras.ops` for tensors
    inside a network. A subclass implements `forward` and `apply_adjoint`.

    Attributes:
        has_closed_form_inverse: Whether `apply_regularized_inverse` is exact, and costs about as
            much as `forward`.
    """

    has_closed_form_inverse = False

    @property
    def is_linear(self) -> bool:
        return True

    @abc.abstractmethod
    def forward(self, targets: Array, xp: Namespace = np) -> Array:
        """Returns `A x` for each of the floating-point `targets`, `(cases, *target_shape)`."""

    @abc.abstractmethod
    def apply_adjoint(self, measurements: Array, target_shape: Shape, xp: Namespace = np) -> Array:
        """Returns `A^T y` for each of the `measurements`, with shape `(cases, *target_shape)`."""

    def _forward_array(self, targets: np.ndarray) -> np.ndarray:
        has_missing_values = np.isnan(targets).any()
        return (
            apply_to_valid_values(self.forward, targets)
            if has_missing_values
            else self.forward(targets)
        )

    def apply_pseudoinverse(
        self, measurements: Array, target_shape: Shape, xp: Namespace = np
    ) -> Array:
        """Returns the least-squares solution of minimum norm for each of the `measurements`.

        Returns:
            Shape `(cases, *target_shape)`.
        """
        return self.apply_regularized_inverse(measurements, target_shape, 0.0, xp)

    def apply_regularized_inverse(
        self,
        measurements: Array,
        target_shape: Shape,
        penalty: Array,
        xp: Namespace = np,
        steps: int = _CONJUGATE_GRADIENT_STEPS,
    ) -> Array:
        """Returns the `x` that minimises `|A x - y|^2 + penalty |x|^2`, for each measurement `y`.

        This default runs `steps` steps of conjugate gradients on the normal equations (CGLS),
        which only approximates the solution of an ill-conditioned problem.

        Returns:
            Shape `(cases, *target_shape)`.
        """
        residual = measurements
        direction = self.apply_adjoint(residual, target_shape, xp)
        solution = xp.zeros_like(direction)
        gradient_norm = _compute_squared_norms(direction, xp)
        tolerance = _CONJUGATE_GRADIENT_TOLERANCE**2 * gradient_norm
        for _ in range(steps):
            is_active = gradient_norm > tolerance
            projected = self.forward(direction, xp)
            curvature = _compute_squared_norms(projected, xp)
            curvature = curvature + penalty * _compute_squared_norms(direction, xp)
            step = _divide_where(is_active, gradient_norm, curvature, xp)
            solution = solution + _scale_cases(direction, step, xp)
            residual = residual - _scale_cases(projected, step, xp)
            gradient = self.apply_adjoint(residual, target_shape, xp) - penalty * solution
            previous_norm, gradient_norm = gradient_norm, _compute_squared_norms(gradient, xp)
            momentum = _divide_where(is_active, gradient_norm, previous_norm, xp)
            direction = gradient + _scale_cases(direction, momentum, xp)
        return solution


def _compute_squared_norms(values: Array, xp: Namespace) -> Array:
    return xp.sum(xp.square(xp.abs(values)), axis=tuple(range(1, len(values.shape))))


def _scale_cases(values: Array, scales: Array, xp: Namespace) -> Array:
    return values * xp.reshape(scales, (-1,) + (1,) * (len(values.shape) - 1))


def _divide_where(condition: Array, numerator: Array, denominator: Array, xp: Namespace) -> Array:
    """Returns the quotient where `condition` holds, and 0 with a finite gradient elsewhere."""
    return xp.where(condition, numerator, 0.0) / xp.where(condition, denominator, 1.0)
