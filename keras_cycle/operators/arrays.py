"""Array operations that NumPy and `keras.ops` share, for operators that serve both.

As in the array API standard, `xp` is the namespace: `numpy` for data, `keras.ops` in a network.
"""

from types import ModuleType
from typing import Any

import numpy as np

type Array = Any  # A NumPy array or a backend's tensor, cases first.
type Namespace = ModuleType


def cast_like(values: Array, reference: Array, xp: Namespace) -> Array:
    """Returns `values` in the namespace `xp`, with the dtype of `reference`."""
    return xp.array(values, dtype=reference.dtype)


def unmask_array(values: Any) -> np.ndarray:
    """Like `np.asarray`, but with NaN for masked values, whose content that would expose."""
    values = np.ma.asanyarray(values) if isinstance(values, list | tuple) else values
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        values = np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    return np.asarray(values)


def slice_axis(values: Array, axis: int, index: slice) -> Array:
    """Returns `values`, indexed by `index` along `axis`."""
    return values[(slice(None),) * axis + (index,)]


def multiply_along_axis(values: Array, matrix: Array, axis: int, xp: Namespace) -> Array:
    """Returns `matrix @ vector` for each vector of `values` along `axis`."""
    product = xp.matmul(xp.moveaxis(values, axis, -1), cast_like(matrix.T, values, xp))
    return xp.moveaxis(product, -1, axis)


def multiply_sparse(
    entries: tuple[Array, Array, Array], vectors: Array, row_count: int, xp: Namespace
) -> Array:
    """Returns a sparse matrix times `vectors`, in `keras.ops`.

    Args:
        entries: The row indices, the column indices and the values of the matrix's entries.
        vectors: One in each column.
        row_count: The number of the matrix's rows.
    """
    rows, columns, values = map(xp.convert_to_tensor, entries)
    return xp.segment_sum(xp.take(vectors, columns, axis=0) * values[:, None], rows, row_count)
