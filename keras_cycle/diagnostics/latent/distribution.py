"""How far a set of latents is from standard normal and independent of the measurement."""

import math

import numpy as np
from scipy import stats
from sklearn.linear_model import RidgeCV

from keras_cycle.diagnostics.cases import select_evenly
from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.statistics.deviations import divide_no_nan
from keras_cycle.diagnostics.statistics.features import RobustEmbedding, subsample_values

_MAX_DIMENSIONS = 256  # A larger latent is subsampled to this many.


def compute_moment_scores(latents: np.ndarray) -> dict[str, Estimate]:
    """Returns the `mean`, `spread` and batch `kl` of `latents`, `(cases, dimensions)`."""
    means, stds = latents.mean(0), latents.std(0)
    with np.errstate(divide="ignore"):
        divergence = np.mean((means**2 + stds**2 - 1) / 2 - np.log(stds))
    squares = np.square(latents - means)
    variances = squares.mean(1) * len(latents) / (len(latents) - 1)
    # Each case's first-order effect on the divergence.
    influences = (latents * means + squares * (1 - divide_no_nan(1, stds**2)) / 2).mean(1)
    return {
        "mean": Estimate.from_mean(latents.mean(1)),
        "spread": Estimate.from_mean(variances).sqrt(),
        "kl": Estimate(float(divergence), Estimate.from_mean(influences).standard_error),
    }


def compute_dependence_scores(latents: np.ndarray, measurements: np.ndarray) -> dict[str, Estimate]:
    """Returns what the batch KL misses: correlation, shape, and dependence on `measurements`."""
    latents = latents[:, select_evenly(latents.shape[1], _MAX_DIMENSIONS)]
    standardized = divide_no_nan(latents - latents.mean(0), latents.std(0))
    return {
        "correlation": _estimate_correlation(standardized),
        "skewness": Estimate.from_mean((standardized**3).mean(1)),
        "excess_kurtosis": Estimate.from_mean((standardized**4).mean(1) - 3),
        "normality_gap": _estimate_normality_gap(standardized),
        "predictability": _estimate_predictability(standardized, measurements),
    }


def _estimate_correlation(standardized: np.ndarray) -> Estimate:
    """Returns the root of the mean, over dimensions, of the sum of squared correlations.

    It is 0 for independent dimensions, and 1 if each has one exact copy. Multiplying the
    correlations of two halves of the cases leaves no bias from their noise.
    """
    first_half, second_half = standardized[::2], standardized[1::2]
    correlations = first_half.T @ first_half / len(first_half)
    np.fill_diagonal(correlations, 0)
    square = Estimate.from_mean(((second_half @ correlations) * second_half).mean(1))
    root = math.sqrt(max(square.value, 0))
    return Estimate(root, math.sqrt(root**2 + square.standard_error) - root)


def _estimate_normality_gap(standardized: np.ndarray) -> Estimate:
    """Returns the Kolmogorov distance of all the values from a standard normal distribution."""
    result = stats.ks_1samp(standardized.ravel(), stats.norm.cdf, method="asymp")
    cdf = Estimate.from_mean((standardized <= result.statistic_location).mean(1))
    return Estimate(float(result.statistic), cdf.standard_error)


def _estimate_predictability(standardized: np.ndarray, measurements: np.ndarray) -> Estimate:
    """Returns the held-out R² of a ridge regression of the latents on the measurements."""
    rows = subsample_values(measurements.reshape(len(measurements), -1)).astype(np.float64)
    regressors = RobustEmbedding(rows)(rows)
    regressors = np.hstack([regressors, np.abs(regressors[:, :4])])
    training, held_out = standardized[::2], standardized[1::2]
    ridge = RidgeCV(np.logspace(-2, 5, 8)).fit(regressors[::2], training)
    errors = held_out - ridge.predict(regressors[1::2]).reshape(held_out.shape)
    variance = np.square(held_out - training.mean(0)).sum(1)
    return Estimate.from_ratio(variance - np.square(errors).sum(1), variance)
