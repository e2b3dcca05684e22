"""Low-dimensional features of members and of cases, as input to the learned statistics."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from sklearn.utils.extmath import randomized_svd

from keras_cycle.diagnostics.cases import select_evenly
from keras_cycle.diagnostics.statistics.deviations import Deviations, divide_no_nan, flatten_members
from keras_cycle.diagnostics.statistics.fixed import TOTAL, Statistic

_MAX_VALUES = 1024  # Larger targets and measurements are subsampled to this many values.
_MAX_COMPONENTS = 64
_MAX_ROWS = 1500  # Enough to find that many principal components.
_VARIANCE_FLOOR = 1e-4  # Of the mean variance: whitening magnifies no weaker component further.


@dataclasses.dataclass(frozen=True)
class Features:
    """The features of a batch of cases.

    Attributes:
        errors: Subsampled deviations over their case's spread, `(cases, members, values)`.
        summaries: The fixed statistics, standardised within each case, with the total first:
            `(cases, members, statistics)`.
        measurements: Subsampled measurements and covariates, `(cases, values)`.
        centres: Subsampled centres, `(cases, values)`.
        log_spreads: The logarithm of each case's spread, `(cases, 1)`.
    """

    errors: np.ndarray
    summaries: np.ndarray
    measurements: np.ndarray
    centres: np.ndarray
    log_spreads: np.ndarray

    @classmethod
    def from_deviations(
        cls,
        deviations: Deviations,
        fixed_values: Mapping[Statistic, np.ndarray],
        inputs: Sequence[np.ndarray],
    ) -> Self:
        """Extracts a batch's features, given its fixed statistics and the sampler's inputs."""
        spreads = np.sqrt(deviations.variance.mean(1))[:, None]
        others = (values for statistic, values in fixed_values.items() if statistic != TOTAL)
        summaries = np.stack([fixed_values[TOTAL], *others], -1)
        summaries -= summaries.mean(1, keepdims=True)
        errors = subsample_values(flatten_members(deviations.values))
        return cls(
            errors * divide_no_nan(1, spreads[..., None]),
            divide_no_nan(summaries, summaries.std(1, keepdims=True)).astype(np.float32),
            np.hstack(
                [subsample_values(part.reshape(len(part), -1)) for part in inputs], dtype=float
            ),
            subsample_values(flatten_members(deviations.centre)[:, 0]).astype(np.float64),
            np.log(spreads + 1e-3, dtype=np.float64),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        fields = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*map(np.concatenate, fields))

    def take_members(self, count: int) -> Self:
        """Returns a copy with the first `count` members of each case."""
        errors, summaries = self.errors[:, :count].copy(), self.summaries[:, :count].copy()
        return dataclasses.replace(self, errors=errors, summaries=summaries)


class PrincipalComponents:
    """The leading principal components of `rows`, `(rows, values)`, which are already centred."""

    def __init__(self, rows: np.ndarray, max_count: int = _MAX_COMPONENTS) -> None:
        rows = rows[select_evenly(len(rows), _MAX_ROWS)]
        count = min(max_count, *rows.shape)
        _, singular_values, self._directions = randomized_svd(rows, count, n_iter=1, random_state=0)
        variances = singular_values**2 / len(rows)
        self.stds = np.sqrt(variances + _VARIANCE_FLOOR * variances.mean())

    def project(self, values: np.ndarray) -> np.ndarray:
        """Maps `(..., values)` to `(..., components)`."""
        coefficients = values.reshape(-1, values.shape[-1]) @ self._directions.T
        return coefficients.reshape(*values.shape[:-1], -1)


class RobustEmbedding:
    """Principal components of `rows`, which may have any units, outliers and NaN."""

    def __init__(self, rows: np.ndarray, max_count: int = _MAX_COMPONENTS) -> None:
        is_finite = np.isfinite(rows)
        imputed = np.where(is_finite, rows, divide_no_nan(np.nansum(rows, 0), is_finite.sum(0)))
        self._median = np.median(imputed, axis=0)
        self._scale = np.abs(imputed - self._median).mean(0)
        scaled = self._scale_robustly(rows)
        self._mean = scaled.mean(0)
        self._components = PrincipalComponents(scaled - self._mean, max_count)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Returns `(rows, components)`. The first has unit variance, and the others less."""
        coefficients = self._components.project(self._scale_robustly(rows) - self._mean)
        return divide_no_nan(coefficients, self._components.stds[:1])

    def _scale_robustly(self, rows: np.ndarray) -> np.ndarray:
        return np.arcsinh(np.nan_to_num(divide_no_nan(rows - self._median, 3 * self._scale)))


class CaseEmbedding:
    """Embeds what is known of a case without telling its target from its draws."""

    def __init__(self, features: Features) -> None:
        self._embed_measurements = RobustEmbedding(features.measurements)
        self._embed_centres = RobustEmbedding(features.centres, max_count=8)
        self._embed_spreads = RobustEmbedding(features.log_spreads)

    def __call__(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """Returns a few leading coordinates and many regressors, each with a row per case."""
        measurements = self._embed_measurements(features.measurements)
        centres = self._embed_centres(features.centres)
        spreads = self._embed_spreads(features.log_spreads)
        leading = np.hstack([measurements[:, :4], centres[:, :2], spreads])
        # A cosine basis along the leading coordinates lets a linear model fit a curve.
        angles = (np.tanh(0.8 * measurements[:, :3, None]) + 1) * np.pi / 2 * np.arange(2, 7)
        cosines = 0.4 * np.cos(angles).reshape(len(angles), -1)
        return leading, np.hstack([measurements, 0.5 * centres, spreads, cosines])


def subsample_values(values: np.ndarray) -> np.ndarray:
    """Returns at most 1,024 entries of the last axis, at the same indices on every call."""
    count = values.shape[-1]
    if count <= _MAX_VALUES:
        return values
    # Evenly spaced indices would alias with textures.
    return values[..., np.sort(np.random.default_rng(0).choice(count, _MAX_VALUES, replace=False))]
