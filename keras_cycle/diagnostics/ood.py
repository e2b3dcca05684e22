"""Conformal p-values for the hypothesis that a measurement is like those seen in training.

Reference: Bates, Candès, Lei, Romano and Sesia, "Testing for outliers with conformal p-values",
2021.
"""

import dataclasses
import itertools
import math
import statistics
from typing import Self

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.complex_values import to_real_channels
from keras_cycle.data.storage import Cases, iterate_chunks, select_evenly
from keras_cycle.diagnostics.cases import as_measurements, infer_axes

_MAX_TRAINING_CASES, _MAX_TRAINING_VALUES = 4000, 2**22
_MAX_CALIBRATION_VALUES, _MIN_CASES = 2**24, 100
_MAX_COPULA_VALUES, _RIDGE = 64, 0.01
_KNOT_LEVELS = np.array([statistics.NormalDist().cdf(z) for z in np.linspace(-3, 3, 64)])
_STORED_CASES, _NEIGHBOR_COUNT, _COMPONENT_COUNT = 256, 3, 4
_VALUE_LEVELS = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9, 1])
_NOISE_LEVELS = np.array([0.1, 0.25, 0.5, 0.9])
_RESOLUTION = 0.003  # Of a channel's standard deviation: smaller differences are not magnified.
_MAX_TILES = 64
_MIN_WORKING_VALUES = 512  # For each case, however small it is.


@dataclasses.dataclass(frozen=True)
class OODDetector:
    """Ranks a measurement's distance from the training set among held-out measurements' distances.

    The distance is the larger of two scores. One is to the nearest training cases, by quantiles of
    the values and of their second differences, which show noise. The other is the Mahalanobis
    distance under a Gaussian copula of some values. Create a detector with `fit`.

    Attributes:
        axes: The axes of one measurement.
        arrays: The fitted state, which `OODDetector(axes, arrays)` restores.
    """

    axes: AxisSpec
    arrays: dict[str, np.ndarray]

    @classmethod
    def fit(cls, training: Cases, calibration: Cases, axes: str | AxisSpec | None = None) -> Self:
        """Returns a detector for measurements like these, which may be complex or hold NaN.

        Args:
            training: Measurements that define what is ordinary, `(cases, ...)`.
            calibration: Others like them, of the same shape, which no fitting has used.
            axes: The axes of one measurement. By default they are inferred from its shape.
        """
        shape = tuple(training.shape[1:])
        if tuple(calibration.shape[1:]) != shape:
            raise ValueError(
                f"Calibration measurements must have the training shape, {shape}. "
                f"Received: {calibration.shape[1:]}"
            )
        detector = cls(infer_axes(shape) if axes is None else AxisSpec(str(axes)), {})
        count = min(_MAX_TRAINING_CASES, max(_MIN_CASES, _MAX_TRAINING_VALUES // math.prod(shape)))
        detector._fit_scores(detector._to_canonical(training[select_evenly(len(training), count)]))
        count = max(_MIN_CASES, _MAX_CALIBRATION_VALUES // math.prod(shape))
        indices = select_evenly(len(calibration), count)
        distances = [
            detector._compute_distances(detector._to_canonical(calibration[indices[chunk]]))
            for chunk in iterate_chunks(len(indices), shape)
        ]
        detector.arrays["distances"] = np.sort(np.concatenate(distances))
        return detector

    @property
    def case_count(self) -> int:
        """The number of calibration cases. No p-value is below `1 / (case_count + 1)`."""
        return len(self.arrays["distances"])

    def compute_p_values(self, measurements: Cases) -> np.ndarray:
        """Returns a p-value for each case. An ordinary one is below p with probability at most p.

        A measurement of another size is cut into tiles of the training size. It gets twice their
        median p-value, which is valid however dependent they are.
        """
        tile_shape, p_values = tuple(self.arrays["spatial_shape"]), []
        for chunk in iterate_chunks(
            len(measurements), (_MIN_WORKING_VALUES + math.prod(measurements.shape[1:]),)
        ):
            batch = self._to_canonical(measurements[chunk])
            tiles = _cut_tiles(batch, tile_shape)
            is_mirrored = bool(np.less(batch.shape[1:-1], tile_shape).any())
            distances = np.sort([self._compute_distances(t, is_mirrored) for t in tiles], axis=0)
            rank = math.ceil(len(tiles) / 2)
            nearer_counts = np.searchsorted(self.arrays["distances"], distances[-rank])
            p_values.append((1 - nearer_counts / (self.case_count + 1)) * len(tiles) / rank)
        return np.concatenate(p_values).clip(max=1)

    def _to_canonical(self, measurements: np.ndarray) -> np.ndarray:
        batch = as_measurements(to_real_channels(measurements, self.axes), len(measurements))
        return self.axes.derive_for_rank(batch.ndim - 1).to_canonical(batch, np).astype(float)

    def _fit_scores(self, batch: np.ndarray) -> None:
        """Fits both scores to most of `batch`, and puts them on one scale with the rest."""
        arrays, rng = self.arrays, np.random.default_rng(0)
        batch = rng.permutation(batch)
        batch, held_out = batch[: 1 + 3 * len(batch) // 4], batch[3 * len(batch) // 4 :]
        channels = np.ma.masked_invalid(batch.reshape(-1, batch.shape[-1]))
        arrays["spatial_shape"] = np.array(batch.shape[1:-1], int)
        arrays["offset"] = channels.mean(axis=0).filled(0)
        arrays["scale"] = np.ma.masked_equal(channels.std(axis=0), 0).filled(1)
        arrays["indices"] = rng.permutation(batch[0].size)[:_MAX_COPULA_VALUES]

        values = self._standardize(batch)
        columns = values.reshape(len(values), -1)[:, arrays["indices"]].T
        arrays["knots"] = _compute_quantiles(columns, _KNOT_LEVELS).astype(np.float32)
        normal_scores = self._compute_normal_scores(values)
        arrays["center"] = normal_scores.mean(axis=0)
        variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(normal_scores.T, ddof=0)))
        arrays["whitening"] = (directions / np.sqrt(variances + _RIDGE)).astype(np.float32)

        features, _ = self._compute_features(batch)
        arrays["feature_scales"] = features.std(axis=0) + _RESOLUTION
        arrays["features"] = (features[:_STORED_CASES] / arrays["feature_scales"]).astype(
            np.float32
        )
        arrays["score_quantiles"] = np.quantile(self._compute_scores(held_out), [0.5, 0.98], axis=0)

    def _standardize(self, batch: np.ndarray) -> np.ndarray:
        standardized = np.arcsinh((batch - self.arrays["offset"]) / self.arrays["scale"])
        return standardized.astype(np.float32)

    def _compute_normal_scores(self, values: np.ndarray) -> np.ndarray:
        """Maps some values of each case to N(0, 1) by their mid-ranks, and NaN to 0."""
        from scipy import special

        rows = values.reshape(len(values), -1)[:, self.arrays["indices"], None]
        levels = np.concatenate([[0], _KNOT_LEVELS, [1]])
        below = levels[(self.arrays["knots"] < rows).sum(axis=-1)]
        above = levels[-1 - (self.arrays["knots"] > rows).sum(axis=-1)]
        return special.ndtri((below + above) / 2)

    def _compute_features(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns `(cases, features)`, and each case's Mahalanobis distance."""
        values = self._standardize(batch)
        flat = values.reshape(len(values), -1)
        centered = self._compute_normal_scores(values) - self.arrays["center"]
        whitened = centered @ self.arrays["whitening"]
        features = [whitened[:, -_COMPONENT_COUNT:], _compute_quantiles(flat, _VALUE_LEVELS)]
        features.append(np.isnan(flat).mean(axis=1, keepdims=True))
        for axis in range(1, max(2, values.ndim - 1)):  # A vector counts as a signal.
            if values.shape[axis] > 2:
                curvatures = np.abs(np.diff(values, 2, axis)).reshape(len(values), -1)
                features.append(np.log(_compute_quantiles(curvatures, _NOISE_LEVELS) + _RESOLUTION))
        return np.hstack(features), np.linalg.norm(whitened, axis=1)

    def _compute_scores(self, batch: np.ndarray) -> np.ndarray:
        """Returns both distances of `(cases, *spatial, channels)`, as `(cases, 2)`."""
        from scipy.spatial.distance import cdist

        features, mahalanobis = self._compute_features(batch)
        distances = cdist(features / self.arrays["feature_scales"], self.arrays["features"])
        return np.column_stack([np.sort(distances)[:, :_NEIGHBOR_COUNT].mean(axis=1), mahalanobis])

    def _compute_distances(self, batch: np.ndarray, is_mirrored: bool = False) -> np.ndarray:
        """Returns the larger of each case's scores, rounded so that equal cases tie."""
        median, high = self.arrays["score_quantiles"]
        scores = (self._compute_scores(batch) - median) / (high - median + _RESOLUTION)
        # The copula would detect the symmetry of a padded case.
        return (scores[:, 0] if is_mirrored else scores.max(axis=1)).round(6).astype(np.float32)


def _compute_quantiles(rows: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Returns `(rows, levels)` without NaN, many times faster than `np.nanquantile`."""
    last_indices = (np.isfinite(rows).sum(axis=1, keepdims=True) - 1).clip(0)
    indices = np.rint(levels * last_indices).astype(int)
    return np.nan_to_num(np.take_along_axis(np.sort(rows), indices, axis=1))


def _cut_tiles(batch: np.ndarray, tile_shape: Shape) -> list[np.ndarray]:
    """Returns evenly spaced tiles of `(cases, *spatial, channels)`, mirrored if it is too small."""
    padding = [
        (0, max(0, tile - side)) for side, tile in zip(batch.shape[1:], tile_shape, strict=False)
    ]
    batch = np.pad(batch, [(0, 0), *padding, (0, 0)], "symmetric")
    max_count = round(_MAX_TILES ** (1 / max(1, len(tile_shape))))
    spans = [
        [
            slice(start, start + tile)
            for start in select_evenly(side - tile + 1, min(math.ceil(side / tile), max_count))
        ]
        for side, tile in zip(batch.shape[1:-1], tile_shape, strict=True)
    ]
    return [batch[:, *box] for box in itertools.product(*spans)]
