"""Any linear measurement, given as a matrix."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.axes import Shape
from keras_cycle.operators.arrays import Array, Namespace, cast_like
from keras_cycle.operators.linear import LinearOperator

# Of the largest singular value. Smaller ones are below the rounding errors of float32 data.
_SINGULAR_VALUE_CUTOFF = 1e-6


class Matrix(LinearOperator):
    """Multiplies each target, flattened in C order, by a matrix.

    >>> Matrix([[1, 1, 0], [0, 0, 2]])([[1.0, 2.0, 3.0]])
    array([[3., 6.]])

    Args:
        matrix: One row for each measured value, one column for each value of a target.
        noise: Standard deviation of the Gaussian noise added to each measured value.
        poisson_gain: As for `Operator`.
    """

    def __init__(self, matrix: ArrayLike, noise: float = 0.0, poisson_gain: float = 0.0) -> None:
        super().__init__(noise, poisson_gain)
        matrix = np.asarray(matrix)
        if matrix.ndim != 2 or np.iscomplexobj(matrix) or not np.isfinite(matrix).all():
            raise ValueError(
                "`matrix` must have two axes and real, finite values. "
                f"Received: {matrix.dtype} of shape {matrix.shape}"
            )
        self.matrix = matrix.astype(np.float64)

    def forward(self, targets: Array, xp: Namespace = np) -> Array:
        target_size = math.prod(targets.shape[1:])
        if target_size != self.matrix.shape[1]:
            raise ValueError(
                f"The matrix must have a column for each of a target's {target_size} values. "
                f"Received: {self.matrix.shape[1]} columns"
            )
        return _multiply(self.matrix, targets, self.matrix.shape[:1], xp)

    def apply_adjoint(self, measurements: Array, target_shape: Shape, xp: Namespace = np) -> Array:
        return _multiply(self.matrix.T, measurements, target_shape, xp)

    def apply_pseudoinverse(
        self, measurements: Array, target_shape: Shape, xp: Namespace = np
    ) -> Array:
        """Multiplies by the Moore-Penrose inverse, which is computed on first use."""
        return _multiply(self._pseudoinverse, measurements, target_shape, xp)

    @functools.cached_property
    def _pseudoinverse(self) -> np.ndarray:
        return np.linalg.pinv(self.matrix, rtol=_SINGULAR_VALUE_CUTOFF)

    def get_matrix(self) -> np.ndarray:
        return self.matrix

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"matrix": self.matrix.tolist()}

    def __repr__(self) -> str:
        return f"Matrix({self.matrix.shape[0]} x {self.matrix.shape[1]}, {self._format_noise()})"


def _multiply(matrix: np.ndarray, cases: Array, output_shape: Shape, xp: Namespace) -> Array:
    """Returns `matrix` times each flattened case, as `(cases, *output_shape)` in their dtype."""
    products = xp.matmul(xp.reshape(cases, (-1, matrix.shape[1])), matrix.T)
    return cast_like(xp.reshape(products, (-1, *output_shape)), cases, xp)
