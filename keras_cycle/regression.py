"""Ridge regression and robust scaling, in NumPy."""

from typing import NamedTuple

import numpy as np

# Relative to the mean eigenvalue of the regressors' Gram matrix.
_PENALTIES = np.logspace(-7, 4, 45)
# The eigendecomposition takes about a second at this size, and grows with its cube.
_MAX_GRAM_SIZE = 2048
_IMPUTATION_STEPS = 5
_MEDIAN_DEVIATION_OF_NORMAL = 0.6745


class RidgeFit(NamedTuple):
    """Predicts `regressors @ weights + intercept`.

    Attributes:
        weights: Shaped `(regressors, outputs)`.
        intercept: Shaped `(outputs,)`.
        residual_scale: Each output's expected root mean squared error on new rows.
    """

    weights: np.ndarray
    intercept: np.ndarray
    residual_scale: np.ndarray


def fit_ridge(regressors: np.ndarray, outputs: np.ndarray) -> RidgeFit:
    """Fits a ridge regression whose penalty minimises the generalised cross-validation error.

    >>> x = np.arange(20.0)[:, None]
    >>> fit_ridge(x, 3 * x + 1).weights.round(3)
    array([[3.]])

    Args:
        regressors: Shaped `(rows, regressors)`, with columns of comparable scale.
        outputs: Shaped `(rows, outputs)`. NaN marks a missing value.

    Reference: Golub, Heath and Wahba, "Generalized cross-validation as a method for choosing a
    good ridge parameter", 1979.
    """
    if np.isnan(outputs).any():
        return _fit_incomplete_outputs(regressors, outputs)
    is_varying = np.ptp(regressors, axis=0) > 0
    rows = np.arange(len(outputs))
    if min(len(rows), int(is_varying.sum())) > _MAX_GRAM_SIZE:
        rows = np.linspace(0, len(rows) - 1, _MAX_GRAM_SIZE, dtype=int)
    x, y = regressors[rows][:, is_varying].astype(float), outputs[rows].astype(float)
    x_mean, y_mean = x.mean(axis=0), y.mean(axis=0)
    x, y = x - x_mean, y - y_mean

    eigenvalues, directions = decompose_gram_matrix(x)
    coefficients = directions.T @ (x.T @ y) / eigenvalues[:, None]
    explained = np.square(coefficients) * eigenvalues[:, None]
    penalties = _PENALTIES * eigenvalues.sum() / max(len(eigenvalues), 1)
    gains = eigenvalues / (eigenvalues + penalties[:, None])
    unexplained = np.maximum(np.square(y).sum(axis=0) - explained.sum(axis=0), 0)
    squared_errors = unexplained + np.square(1 - gains) @ explained
    degrees_of_freedom = len(y) - 1 - gains.sum(axis=1, keepdims=True)
    # A fit that nearly interpolates leaves too few residuals to estimate its error from.
    is_reliable = degrees_of_freedom >= min(len(y) / 4, degrees_of_freedom.max())
    errors = len(y) * squared_errors / np.maximum(degrees_of_freedom, 1) ** 2
    best = np.where(is_reliable, errors, np.inf).sum(axis=1).argmin()

    varying_weights = directions @ (gains[best, :, None] * coefficients)
    weights = np.zeros((len(is_varying), y.shape[1]))
    weights[is_varying] = varying_weights
    return RidgeFit(weights, y_mean - x_mean @ varying_weights, np.sqrt(errors[best]))


def _fit_incomplete_outputs(regressors: np.ndarray, outputs: np.ndarray) -> RidgeFit:
    """Alternates a fit with the imputation of missing outputs by its predictions (EM)."""
    rows = ~np.isnan(outputs).all(axis=1)
    regressors, outputs = regressors[rows], outputs[rows]
    is_valid = ~np.isnan(outputs)
    valid_fractions = is_valid.mean(axis=0)
    predictions = compute_moments(outputs)[0]
    for _ in range(_IMPUTATION_STEPS if (valid_fractions % 1).any() else 1):
        fit = fit_ridge(regressors, np.where(is_valid, outputs, predictions))
        predictions = regressors @ fit.weights + fit.intercept
    # Imputed values have almost no residual.
    corrections = np.sqrt(np.where(valid_fractions > 0, valid_fractions, 1))
    return fit._replace(residual_scale=fit.residual_scale / corrections)


def decompose_gram_matrix(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nonzero eigenvalues of `x.T @ x`, and their eigenvectors as columns."""
    is_wide = x.shape[1] > len(x)
    eigenvalues, vectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    is_nonzero = eigenvalues > 1e-12 * eigenvalues.max(initial=0)
    eigenvalues, vectors = eigenvalues[is_nonzero], vectors[:, is_nonzero]
    return eigenvalues, x.T @ vectors / np.sqrt(eigenvalues) if is_wide else vectors


def compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and the standard deviation of each channel, the last axis, without NaN.

    Both are 0 for a channel with no valid value.
    """
    columns = values.reshape(-1, values.shape[-1]).astype(float)
    columns[:, np.isnan(columns).all(axis=0)] = 0
    return np.nanmean(columns, axis=0), np.nanstd(columns, axis=0)


def compute_robust_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the median and the robust standard deviation of each column of `(rows, columns)`.

    Values equal to the median are left out of the second, so that it is positive for data that is
    mostly zero. A constant column gets 1.
    """
    median = np.median(values, axis=0)
    deviations = np.ma.masked_equal(np.abs(values - median), 0)
    scale = np.ma.median(deviations, axis=0) / _MEDIAN_DEVIATION_OF_NORMAL
    return median, np.ma.filled(scale, 1.0)
