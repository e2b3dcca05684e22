import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from keras_cycle.diagnostics import Estimate, scores
from keras_cycle.diagnostics.ranks import Ranks


@pytest.mark.parametrize("shape", [(), (1,), (5,), (3, 4, 2), (2, 1, 2, 1, 2)])
def test_scores_match_their_definitions(shape):
    members = np.random.default_rng(0).normal(1e6, 1, size=(40, 7, *shape))
    result = scores(members[:, 0], members[:, 1:])

    members = members.reshape(40, 7, -1)
    targets, draws = members[:, :1], members[:, 1:]
    pairs = draws[:, :, None] - draws[:, None]
    crps = np.abs(draws - targets).mean((1, 2)) - np.abs(pairs).mean(-1).sum((1, 2)) / 60
    energy = np.linalg.norm(draws - targets, axis=-1).mean(1)
    energy -= np.linalg.norm(pairs, axis=-1).sum((1, 2)) / 60
    squared_error = np.square(draws.mean(1) - targets[:, 0]).mean()
    distances = np.linalg.norm(members - members.mean(1, keepdims=True), axis=-1)
    ranks = (distances[:, 1:] < distances[:, :1]).sum(1)
    expected = {
        "crps": crps.mean(),
        "energy": energy.mean(),
        "rmse": np.sqrt(squared_error),
        "spread_skill": np.sqrt(draws.var(1, ddof=1).mean() * 7 / 6 / squared_error),
        "rank_gap": max(abs((ranks <= rank).mean() - (rank + 1) / 7) for rank in range(7)),
        "diversity": np.sqrt(np.square(pairs).mean((0, 3)).sum() / 30),
    }
    assert {name: score.value for name, score in result.items()} == pytest.approx(expected)
    assert result["crps"].standard_error == pytest.approx(stats.sem(crps))


@pytest.mark.parametrize("num_draws", [2, 300])
def test_scores_are_unbiased_for_any_number_of_draws(num_draws):
    members = np.random.default_rng(0).normal(size=(40_000 // num_draws + 500, 1 + num_draws))
    result = scores(members[:, 0], members[:, 1:])
    for name in "crps", "energy":
        assert abs(result[name].value - 1 / np.sqrt(np.pi)) < 3 * result[name].standard_error


def test_missing_values_are_excluded():
    members = np.random.default_rng(0).normal(size=(30, 5, 4))
    expected = scores(members[1:, 0, :3], members[1:, 1:, :3])
    members[..., 3] = members[0] = np.nan
    result = scores(np.ma.masked_invalid(members[:, 0]), members[:, 1:])
    for name, estimate in expected.items():
        assert result[name].value == pytest.approx(estimate.value)


def test_copies_in_a_group_do_not_shrink_the_error():
    values = np.random.default_rng(0).normal(size=20)
    grouped = Estimate.from_mean(values.repeat(5), np.arange(20).repeat(5))
    assert grouped.standard_error == pytest.approx(stats.sem(values))


def test_tied_target_takes_each_rank_equally():
    ranks = Ranks.from_values(np.array([[1, 0, 1, 2], [5, 5, 5, 5]]), np.arange(2))
    np.testing.assert_allclose(ranks.compute_cdf_excess(), [0, -0.125, 0, 0.125, 0], atol=1e-12)


def test_scores_imports_only_numpy_and_audit_imports_no_backend():
    script = """
import sys
import keras_cycle as kc
kc.diagnostics.scores([0, 1], [[0, 1, 2], [1, 2, 3]])
assert not {"sklearn", "matplotlib", "scipy"} & set(sys.modules)
kc.audit([0, 1], [[0, 1, 2], [1, 2, 3]], [0, 1])
assert not {"keras", "tensorflow", "jax", "torch", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
