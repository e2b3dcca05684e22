"""Parallel-beam projections: the measurement of computed tomography."""

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.operators.arrays import Array, Namespace, cast_like, multiply_sparse
from keras_cycle.operators.linear import LinearOperator

if TYPE_CHECKING:
    from scipy import sparse


class Radon(LinearOperator):
    """Sums each channel of an image along parallel rays, at angles spread evenly over 180 degrees.

    A sinogram is `(detectors, angles)`, as from `skimage.transform.radon(image, angles,
    circle=False, preserve_range=True)`. There are `ceil(sqrt(2) * max(sides))` detectors.

    >>> Radon(14)(np.ones((1, 64, 64))).shape
    (1, 91, 14)

    Args:
        angle_count: The number of projections.
        noise: Standard deviation of the Gaussian noise added to each sum.
        poisson_gain: As for `Operator`.
    """

    def __init__(self, angle_count: int, noise: float = 0.0, poisson_gain: float = 0.0) -> None:
        super().__init__(noise, poisson_gain)
        if not isinstance(angle_count, int | np.integer) or angle_count < 1:
            raise ValueError(
                f"`angle_count` must be an integer, 1 or more. Received: {angle_count}"
            )
        self.angle_count = int(angle_count)

    def forward(self, targets: Array, xp: Namespace = np) -> Array:
        axes, _, matrix = self._get_geometry(targets.shape[1:])
        sinogram_shape = matrix.shape[0] // self.angle_count, self.angle_count
        return _multiply_channels(matrix, targets, axes, sinogram_shape, xp)

    def apply_adjoint(self, measurements: Array, target_shape: Shape, xp: Namespace = np) -> Array:
        """Returns the unfiltered back-projection."""
        axes, sides, matrix = self._get_geometry(target_shape)
        return _multiply_channels(matrix.T, measurements, axes, sides, xp)

    def get_sparse_matrix(self, target_shape: Shape) -> sparse.coo_array:
        from scipy import sparse

        axes, _, matrix = self._get_geometry(target_shape)
        return sparse.kron(matrix, sparse.eye_array(axes.get_channel_count(target_shape)), "coo")

    def _get_geometry(self, target_shape: Shape) -> tuple[AxisSpec, Shape, sparse.csr_array]:
        """Returns the axes and the sides of one target, and the matrix for one of its channels."""
        axes = self.get_axes(target_shape)
        if axes.spatial_rank != 2:
            raise ValueError(
                "Radon needs images; give the slices of a volume as cases. "
                f"Received: cases of shape {tuple(target_shape)} with axes {axes}"
            )
        sides = axes.get_spatial_shape(target_shape)
        return axes, sides, _create_projection_matrix(*sides, self.angle_count)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"angle_count": self.angle_count}

    def __repr__(self) -> str:
        return f"Radon({self.angle_count}, {self._format_noise()})"


@functools.lru_cache(maxsize=2)
def _create_projection_matrix(height: int, width: int, angle_count: int) -> sparse.csr_array:
    """Samples each ray at unit steps, by bilinear interpolation."""
    from scipy import sparse

    detector_count = math.ceil(math.sqrt(2) * max(height, width))
    depths, detectors = np.indices((detector_count, detector_count))
    along, across = depths - detector_count // 2, detectors - detector_count // 2
    projections = []
    for angle in np.pi / angle_count * np.arange(angle_count):
        rows = np.cos(angle) * along - np.sin(angle) * across + height // 2
        columns = np.sin(angle) * along + np.cos(angle) * across + width // 2
        projection = sparse.csr_array((detector_count, height * width))
        for row_offset, column_offset in itertools.product((0, 1), repeat=2):
            row, column = np.floor(rows) + row_offset, np.floor(columns) + column_offset
            weights = (1 - abs(rows - row)) * (1 - abs(columns - column))
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            indices = detectors[is_inside], (row * width + column)[is_inside].astype(int)
            projection += sparse.csr_array((weights[is_inside], indices), projection.shape)
        projections.append(projection)
    detector_major_order = np.arange(angle_count * detector_count).reshape(angle_count, -1).T
    return sparse.vstack(projections, format="csr")[detector_major_order.ravel()]


def _multiply_channels(
    matrix: sparse.sparray, values: Array, axes: AxisSpec, output_sides: Shape, xp: Namespace
) -> Array:
    """Multiplies each channel of each case, flattened, by the sparse `matrix`."""
    canonical = axes.to_canonical(values, xp)
    columns = xp.reshape(xp.transpose(canonical, (1, 2, 0, 3)), (matrix.shape[1], -1))
    if xp is np:
        products = cast_like(matrix @ columns, values, np)
    else:
        coo = matrix.tocoo()
        entries = coo.row, coo.col, cast_like(coo.data, values, xp)
        products = multiply_sparse(entries, columns, matrix.shape[0], xp)
    products = xp.reshape(products, (*output_sides, -1, canonical.shape[-1]))
    return axes.from_canonical(xp.transpose(products, (2, 0, 1, 3)), xp)
