import functools
import warnings

import numpy as np
import pytest

from keras_cycle.data import results, storage


def store(values):
    return storage.TemporaryArrayFile().append(values)


@pytest.mark.parametrize("shape", [(2,), (9, 5), (4, 6, 3)])
def test_chunked_summaries_equal_numpy_and_keep_nan(tmp_path, monkeypatch, shape):
    iterate_chunks = functools.partial(storage.iterate_chunks, max_values=100)
    monkeypatch.setattr(results, "iterate_chunks", iterate_chunks)
    draws = np.random.default_rng(0).normal(40_000, 30, (3, 7, *shape)).astype("float32")
    draws[1, :, 0] = np.nan
    with warnings.catch_warnings(action="error"):
        saved = results.summarize_draws(store(draws), lambda s: {"first": draws[s, 0]}, tmp_path)
    exact = draws.astype(float)
    np.testing.assert_array_equal(saved["first"][:], draws[:, 0], strict=True)
    np.testing.assert_allclose(saved["mean"], exact.mean(axis=1), rtol=1e-6)
    np.testing.assert_allclose(saved["std"], exact.std(axis=1), rtol=1e-6)
    quantiles = np.quantile(exact, results.QUANTILE_LEVELS, axis=1, method="weibull")
    np.testing.assert_allclose(saved["quantiles"], quantiles.swapaxes(0, 1), rtol=1e-6)


@pytest.mark.parametrize("draw_count", [19, 32, 100])
@pytest.mark.parametrize("distribution", ["normal", "exponential", "uniform"])
def test_outer_quantiles_of_an_exact_sampler_cover_90_percent(distribution, draw_count):
    values = getattr(np.random.default_rng(0), distribution)(size=(1, draw_count + 1, 40_000))
    truth, draws = values[0, 0], values[:, 1:].astype("float32")
    lower, _, upper = results.compute_summaries(store(draws), slice(0, 1))["quantiles"][0]
    assert 0.89 < ((lower <= truth) & (truth <= upper)).mean() < 0.91


def test_too_few_draws_warn_with_the_actual_coverage():
    with pytest.warns(UserWarning, match="at least 19 draws. With 9 .* 80% of the time"):
        results.warn_if_too_few_draws(9)
    with warnings.catch_warnings(action="error"):
        results.warn_if_too_few_draws(19)
