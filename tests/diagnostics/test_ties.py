"""The audit of data whose spread is close to its dtype's rounding."""

import numpy as np
import pytest

from keras_cycle import audit

# The dtype, the level, the variation across cases, and the posterior's standard deviation.
SCENARIOS = [
    ("float16", 290, 1, 0.5),
    ("float16", -3000, 20, 6),
    ("float32", 3e5, 1, 0.1),
    ("float32", 1.7e9, 1e3, 500),
    ("float64", 0, 1e6, 0.3),
    ("float64", 1e9, 1e12, 2),
]


def simulate(dtype, level, variation, std, spread_factor, shape=(4, 4), case_count=200):
    rng = np.random.default_rng(0)
    means = level + variation * rng.uniform(-0.5, 0.5, (case_count, *shape))
    targets = means + std * rng.normal(size=means.shape)
    draws = means[:, None] + spread_factor * std * rng.normal(size=(case_count, 32, *shape))
    return targets.astype(dtype), draws.astype(dtype), means


@pytest.mark.parametrize("shape", [(4, 4), (10,)])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_half_the_spread_fails_with_the_right_coverage(scenario, shape):
    report = audit(*simulate(*scenario, 0.5, shape))
    assert report.verdict == "fail"
    assert "too narrow" in str(report.findings[0])
    # 62% before rounding to the dtype, which adds up to two points.
    assert report.scores["coverage_90"].value == pytest.approx(0.62, abs=0.03)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_exact_sampler_has_no_findings_whichever_array_is_rounded(scenario):
    targets, draws, measurements = simulate("float64", *scenario[1:], 1)
    rounded_draws = draws.astype(scenario[0])
    for target_dtype in {scenario[0], "float64"}:
        report = audit(targets.astype(target_dtype), rounded_draws, measurements)
        assert not report.findings
        assert report.scores["coverage_90"].value == pytest.approx(0.9, abs=0.02)


def test_coarse_channel_beside_fine_ones_is_tested():
    fine, coarse = simulate("float32", 0, 1, 1, 1), simulate("float32", 3e5, 1, 0.1, 0.5)
    arrays = (
        np.stack([first, second[::-1]], -1) for first, second in zip(fine, coarse, strict=True)
    )
    assert audit(*arrays).verdict == "fail"


def test_channel_fixed_by_the_measurement_to_float32_accuracy_raises_no_alarm():
    targets, draws, measurements = simulate("float64", 0, 1, 1, 1, (3,))
    draws[..., 0] = targets[:, None, 0] + 2e-7 * draws[..., 1]
    assert not audit(targets, draws, measurements).findings


@pytest.mark.parametrize("spread_factor", [0.5, 1])
@pytest.mark.parametrize("scenario", [("float16", 290, 1, 0.2), ("float32", 3e5, 1, 0.03)], ids=str)
def test_dominant_ties_are_reported_and_give_neither_pass_nor_minor(scenario, spread_factor):
    report = audit(*simulate(*scenario, spread_factor, case_count=1000), tolerance=0.49)
    assert report.verdict in ("inconclusive", "fail")
    assert "Ties dominate" in report.reason or "to rounding" in report.reason
