import keras
import numpy as np
import pytest
from keras import ops
from scipy import ndimage
from sklearn.linear_model import Ridge

from keras_cycle.layers.linear_baseline import DenseBaseline, LocalBaseline
from keras_cycle.regression import compute_robust_scale, fit_ridge


def run_baseline(baseline, conditions):
    return keras.tree.map_structure(ops.convert_to_numpy, baseline(conditions.astype("float32")))


@pytest.mark.parametrize("row_count", [40, 400])
def test_ridge_equals_scikit_learn_at_some_penalty_and_predicts_its_own_error(row_count):
    rng = np.random.default_rng(0)
    slopes = rng.normal(size=(60, 3)) / 8
    regressors = rng.normal(size=(row_count + 5000, 60))
    outputs = regressors @ slopes + 5 + rng.normal(size=(row_count + 5000, 3))
    fit = fit_ridge(regressors[:row_count], outputs[:row_count])

    # The normal equations give the penalty: X'(y - Xw) = penalty * w.
    residuals = outputs - regressors @ fit.weights - fit.intercept
    penalty = np.median(regressors[:row_count].T @ residuals[:row_count] / fit.weights)
    expected = Ridge(penalty).fit(regressors[:row_count], outputs[:row_count])
    np.testing.assert_allclose(fit.weights, expected.coef_.T, atol=1e-8)
    assert fit.residual_scale.mean() == pytest.approx(residuals[row_count:].std(), rel=0.15)


def test_ridge_on_constant_regressors_predicts_the_mean():
    fit = fit_ridge(np.ones((4, 2)), np.array([[1.0], [2.0], [3.0], [6.0]]))
    assert not fit.weights.any()
    assert fit.intercept == [3.0]


def test_robust_scale_ignores_outliers_and_is_positive_for_mostly_zero_data():
    normal = np.random.default_rng(0).normal(3, 2, 10_000)
    columns = np.c_[np.r_[normal[10:], [1e9] * 10], (normal - 3) * (np.arange(10_000) < 3000)]
    median, scale = compute_robust_scale(np.c_[columns, np.ones(10_000)])
    np.testing.assert_allclose(median, [3, 0, 1], atol=0.1)
    np.testing.assert_allclose(scale, [2, 2, 1], rtol=0.05)


@pytest.mark.backend
def test_dense_baseline_nears_the_exact_posterior_of_repeated_readings():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3000, 1))
    readings = values + rng.normal(size=(3000, 300))
    baseline = DenseBaseline((1,))
    baseline.adapt(readings[:2000].astype("float32"), values[:2000])
    outputs = run_baseline(baseline, readings[2000:])
    exact_mean, exact_scale = readings[2000:].sum(axis=1, keepdims=True) / 301, 301**-0.5
    assert (outputs.mean - exact_mean).std() < 0.2 * exact_scale
    np.testing.assert_allclose(outputs.scale, exact_scale, rtol=0.1)


@pytest.mark.backend
@pytest.mark.parametrize("is_logarithmic", [False, True])
def test_dense_baseline_compresses_heavy_tails_only_where_that_helps(is_logarithmic):
    conditions = np.random.default_rng(0).lognormal(0, 3, (2000, 1)).astype("float32")
    codes = np.log1p(conditions) if is_logarithmic else conditions / 100
    baseline = DenseBaseline((1,))
    baseline.adapt(conditions, codes)
    assert (run_baseline(baseline, conditions).mean - codes).std() < 0.1 * codes.std()


@pytest.mark.backend
@pytest.mark.parametrize("shape", [(300, 40), (30, 20, 20), (6, 12, 12, 12)])
def test_local_baseline_recovers_a_filter_and_applies_it_to_any_size(shape):
    def apply_filter(fields):
        return ndimage.correlate(fields, kernel[None, ..., None], mode="nearest") + 2

    rng = np.random.default_rng(0)
    kernel = rng.normal(size=(3,) * (len(shape) - 1))
    conditions = rng.normal(size=(*shape, 1)).astype("float32")
    baseline = LocalBaseline(1)
    baseline.adapt(conditions, apply_filter(conditions))
    other_conditions = rng.normal(size=(2, 1, *[7] * (len(shape) - 2), 1))
    np.testing.assert_allclose(
        run_baseline(baseline, other_conditions).mean, apply_filter(other_conditions), atol=0.01
    )


@pytest.mark.parametrize(("noise_exponent", "expected_ratio"), [(0, 1), (1, 0.2)])
def test_local_baseline_scales_its_error_with_the_contrast_if_the_data_does(
    noise_exponent, expected_ratio
):
    rng = np.random.default_rng(0)
    amplitudes = rng.lognormal(0, 1, (200, 1, 1, 1))
    conditions = (amplitudes * rng.normal(size=(200, 12, 12, 1))).astype("float32")
    baseline = LocalBaseline(1)
    baseline.adapt(conditions, amplitudes**noise_exponent * rng.normal(size=conditions.shape))
    scales = [run_baseline(baseline, gain * 3 * conditions).scale.mean() for gain in (0.2, 1)]
    assert scales[0] / scales[1] == pytest.approx(expected_ratio, rel=0.1)
