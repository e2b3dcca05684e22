"""A linear operator and its regularised inverse, in a form that a saved model can hold.

Targets and measurements are canonical tensors, `(cases, *spatial, channels)`, in the data's units.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.backend import Tensor, matmul_full_precision, serializable
from keras_cycle.operators import LinearOperator, serialization
from keras_cycle.operators.arrays import multiply_sparse
from keras_cycle.regression import decompose_gram_matrix

# Steps of conjugate gradients, where there is no exact inverse. A training step runs `invert` once,
# and `project` several times.
_INVERSION_STEPS, _PROJECTION_STEPS = 16, 4


class RegularizedInverse(keras.Layer):
    """An operator `A`, and `A+ = (A^T A + penalty I)^-1 A^T`.

    Args:
        target_shape: The canonical shape of one target.
        measurement_shape: That of one measurement.
    """

    def __init__(
        self, target_shape: Sequence[int], measurement_shape: Sequence[int], **kwargs: Any
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.target_shape, self.measurement_shape = tuple(target_shape), tuple(measurement_shape)
        self.built = True

    def measure(self, targets: Tensor) -> Tensor:
        """Returns `A x`."""
        raise NotImplementedError

    def invert(self, measurements: Tensor, penalty: Tensor) -> Tensor:
        """Returns `A+ y`."""
        raise NotImplementedError

    def project(self, targets: Tensor, penalty: Tensor) -> Tensor:
        """Returns `A+ A x`: the part of `x` that its measurement determines."""
        raise NotImplementedError

    def clone(self) -> Self:
        """Returns a copy with weights of its own, so that two parts of a model share no layer."""
        clone = self.from_config(self.get_config() | {"name": None})
        clone.set_weights(self.get_weights())
        return clone

    def get_config(self) -> dict[str, Any]:
        shapes = {"target_shape": self.target_shape, "measurement_shape": self.measurement_shape}
        return super().get_config() | shapes


@serializable
class OperatorInverse(RegularizedInverse):
    """Runs a built-in operator in `keras.ops`.

    Args:
        stages: The operator, bound to its axes, as from `operators.serialization.serialize`.
    """

    def __init__(self, stages: list[dict[str, Any]], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._operator = serialization.deserialize(stages)
        self._axes: AxisSpec = self._operator.axis_spec
        target = self._axes.from_canonical(np.zeros((1, *self.target_shape)), np)
        self._operator_shape = target.shape[1:]
        rank = self._operator.measure_noise_free(target).ndim - 1
        self._measurement_axes = self._axes.derive_for_rank(rank)

    def measure(self, targets: Tensor) -> Tensor:
        measurements = self._measurement_axes.to_canonical(self._forward(targets), ops)
        return _reshape_cases(measurements, self.measurement_shape)

    def invert(self, measurements: Tensor, penalty: Tensor) -> Tensor:
        if len(self.measurement_shape) > 1:
            measurements = self._measurement_axes.from_canonical(measurements, ops)
        return self._solve(measurements, penalty, _INVERSION_STEPS)

    def project(self, targets: Tensor, penalty: Tensor) -> Tensor:
        return self._solve(self._forward(targets), penalty, _PROJECTION_STEPS)

    def _forward(self, targets: Tensor) -> Tensor:
        return self._operator.forward(self._axes.from_canonical(targets, ops), ops)

    def _solve(self, measurements: Tensor, penalty: Tensor, steps: int) -> Tensor:
        targets = self._operator.apply_regularized_inverse(
            measurements, self._operator_shape, penalty, ops, steps
        )
        return self._axes.to_canonical(targets, ops)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"stages": serialization.serialize(self._operator)}


@serializable
class MatrixInverse(RegularizedInverse):
    """Holds any linear operator as its singular value decomposition.

    Args:
        rank: The number of singular values.
    """

    def __init__(self, rank: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.left_vectors, self.right_vectors, self.singular_values = (
            self.add_weight(shape, "zeros", trainable=False)
            for shape in (
                (math.prod(self.measurement_shape), rank),
                (math.prod(self.target_shape), rank),
                (rank,),
            )
        )

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, target_shape: Shape, measurement_shape: Shape) -> Self:
        """Decomposes `matrix`, which maps a flattened target to its flattened measurement."""
        eigenvalues, right_vectors = decompose_gram_matrix(matrix[matrix.any(axis=1)])
        layer, singular_values = (
            cls(len(eigenvalues), target_shape, measurement_shape),
            np.sqrt(eigenvalues),
        )
        layer.set_weights(
            [matrix @ right_vectors / singular_values, right_vectors, singular_values]
        )
        return layer

    def measure(self, targets: Tensor) -> Tensor:
        coordinates = _compute_coordinates(targets, self.right_vectors) * self.singular_values
        return _expand_coordinates(coordinates, self.left_vectors, self.measurement_shape)

    def invert(self, measurements: Tensor, penalty: Tensor) -> Tensor:
        return self._shrink(_compute_coordinates(measurements, self.left_vectors), penalty)

    def project(self, targets: Tensor, penalty: Tensor) -> Tensor:
        coordinates = _compute_coordinates(targets, self.right_vectors) * self.singular_values
        return self._shrink(coordinates, penalty)

    def _shrink(self, coordinates: Tensor, penalty: Tensor) -> Tensor:
        """Returns `A+ y` for the coordinates of `y` along the left singular vectors."""
        gains = self.singular_values / (ops.square(self.singular_values) + penalty)
        return _expand_coordinates(coordinates * gains, self.right_vectors, self.target_shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"rank": self.singular_values.shape[0]}


@serializable
class SparseInverse(RegularizedInverse):
    """Holds a sparse matrix as weights, which a compiled graph does not copy at each use.

    Args:
        entry_count: The number of the matrix's nonzero entries.
    """

    def __init__(self, entry_count: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.row_indices, self.column_indices, self.entries = (
            self.add_weight((entry_count,), "zeros", dtype, trainable=False)
            for dtype in ("int32", "int32", "float32")
        )

    @classmethod
    def from_matrix(cls, matrix: Any, target_shape: Shape, measurement_shape: Shape) -> Self:
        """Stores a SciPy COO `matrix`, which maps a flattened target to its measurement."""
        layer = cls(matrix.nnz, target_shape, measurement_shape)
        layer.set_weights([matrix.row, matrix.col, matrix.data])
        return layer

    def measure(self, targets: Tensor) -> Tensor:
        return _SparseOperator(self).forward(targets)

    def invert(self, measurements: Tensor, penalty: Tensor, steps: int | None = None) -> Tensor:
        return _SparseOperator(self).apply_regularized_inverse(
            measurements, self.target_shape, penalty, ops, steps or _INVERSION_STEPS
        )

    def project(self, targets: Tensor, penalty: Tensor) -> Tensor:
        return self.invert(self.measure(targets), penalty, _PROJECTION_STEPS)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"entry_count": self.entries.shape[0]}


class _SparseOperator(LinearOperator):
    """Gives the matrix of a `SparseInverse` the conjugate gradients of `LinearOperator`."""

    def __init__(self, layer: SparseInverse) -> None:
        self.layer = layer

    def forward(self, targets: Tensor, xp: Any = ops) -> Tensor:
        layer = self.layer
        return self._multiply(
            layer.row_indices, layer.column_indices, targets, layer.measurement_shape
        )

    def apply_adjoint(self, measurements: Tensor, target_shape: Shape, xp: Any = ops) -> Tensor:
        layer = self.layer
        return self._multiply(layer.column_indices, layer.row_indices, measurements, target_shape)

    def _multiply(
        self, rows: Tensor, columns: Tensor, cases: Tensor, output_shape: Shape
    ) -> Tensor:
        vectors = ops.transpose(_reshape_cases(cases, (math.prod(cases.shape[1:]),)))
        entries = rows, columns, self.layer.entries
        products = multiply_sparse(entries, vectors, math.prod(output_shape), ops)
        return _reshape_cases(ops.transpose(products), output_shape)


def _reshape_cases(values: Tensor, case_shape: Shape) -> Tensor:
    return ops.reshape(values, (-1, *case_shape))


def _compute_coordinates(values: Tensor, basis: keras.Variable) -> Tensor:
    return matmul_full_precision(_reshape_cases(values, basis.shape[:1]), basis.value)


def _expand_coordinates(coordinates: Tensor, basis: keras.Variable, case_shape: Shape) -> Tensor:
    return _reshape_cases(matmul_full_precision(coordinates, ops.transpose(basis)), case_shape)
