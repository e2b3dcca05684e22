"""The verdict for each use, the baselines, and the advice in findings."""

import numpy as np
import pytest
from scipy import ndimage, stats

from keras_cycle import ConformalCalibrator, audit
from keras_cycle.data.problems import GaussianField
from keras_cycle.operators import Downsample, Matrix

PROBLEM = GaussianField()
MEASUREMENTS, TARGETS = PROBLEM.simulate(600, seed=1)
DRAWS = PROBLEM.posterior(MEASUREMENTS, 24, seed=1)
MEANS = PROBLEM.posterior_mean(MEASUREMENTS)[:, None]


def get_verdicts(report):
    return [use.verdict for use in report.uses.values()]


def get_baseline(report, name):
    return next(baseline for baseline in report.baselines if baseline.name == name)


def test_exact_posterior_passes_every_use():
    measurements, targets = PROBLEM.simulate(1000, seed=1)
    report = audit(targets, PROBLEM.posterior(measurements, 24, seed=1), measurements)
    assert [report.verdict, *get_verdicts(report)] == ["pass"] * 5


def test_second_line_tells_a_useful_model_from_noise():
    noise = np.random.default_rng(0).normal(0, TARGETS.std(), DRAWS.shape)
    reports = [audit(TARGETS, d, MEASUREMENTS) for d in (MEANS + 0.5 * (DRAWS - MEANS), noise)]
    useful, useless = (str(report).splitlines() for report in reports)
    assert useful[0].startswith("fail") and useless[0].startswith("fail")
    assert "Mean as an estimate: pass" in useful[1] and "intervals: fail" in useful[2]
    assert "Mean as an estimate: fail. It is worse than" in useless[1]
    assert all(f.advice and f.advice in str(report) for report in reports for f in report.findings)


def test_draws_without_correlation_serve_values_and_not_sums():
    shuffled = np.random.default_rng(0).permuted(DRAWS, axis=1)
    assert get_verdicts(audit(TARGETS, shuffled, MEASUREMENTS)) == ["pass", "pass", "fail", "fail"]


def test_baselines_match_independent_values():
    estimates = MEANS[:, 0]
    report = audit(TARGETS, DRAWS, MEASUREMENTS, operator=PROBLEM.operator, baseline=estimates)
    zoom = {"zoom": (2, 2, 1), "mode": "reflect", "grid_mode": True}
    for name, expected, tolerance in [
        ("your baseline", estimates, 1e-6),
        ("cubic interpolation", [ndimage.zoom(image, **zoom) for image in MEASUREMENTS], 1e-6),
        ("the pseudoinverse", MEASUREMENTS.repeat(2, 1).repeat(2, 2), 1e-6),
        ("the average target", 0, 0.01),
        ("linear regression", estimates, 0.04),  # The posterior mean is linear.
    ]:
        baseline, error = get_baseline(report, name), np.sqrt(np.mean((expected - TARGETS) ** 2))
        assert baseline.rmse.value == pytest.approx(error, rel=tolerance)
        ratio = report.scores["rmse"].value / baseline.rmse.value
        assert baseline.error_ratio.value == pytest.approx(ratio)
    assert report.to_dict()["baselines"][0]["name"] == "your baseline"


def test_learned_baselines_do_not_see_their_own_group():
    labels, rng = np.arange(200) // 10, np.random.default_rng(0)
    targets, measurements = rng.normal(size=(2, 20, 30))[:, labels]
    report = audit(targets, rng.normal(size=(200, 4, 30)), measurements, groups=labels)
    assert report.baselines[0].rmse.value > 0.95 * targets.std()


def test_baselines_skip_missing_values_and_take_any_linear_operator():
    targets = TARGETS[:40].copy()
    targets[:, :3] = np.nan
    report = audit(targets, DRAWS[:40], Downsample(2)(targets))
    assert get_baseline(report, "cubic interpolation").rmse.value < 0.8 * TARGETS.std()
    operator = Matrix(np.random.default_rng(0).normal(size=(128, 64)))
    report = audit(TARGETS[:40], DRAWS[:40], operator(TARGETS[:40]), operator=operator)
    assert report.baselines[0].name == "the pseudoinverse" and report.uses["mean"].verdict == "fail"


def simulate_background(foreground_spread):
    """30% of each signal varies. On the rest, which is zero, the draws have a little noise."""
    members = np.random.default_rng(0).normal(size=(400, 33, 40))
    is_foreground = np.arange(40) < 12
    draws = members[:, 1:] * np.where(is_foreground, foreground_spread, 0.02)
    return members[:, 0] * is_foreground, draws, np.zeros((400, 1))


def test_easy_background_does_not_hide_a_narrow_foreground():
    report = audit(*simulate_background(0.85), axes="X")
    expected = 2 * stats.norm.cdf(0.85 * stats.norm.ppf(0.95)) - 1
    assert report.scores["coverage_90"].value > 0.94
    assert report.scores["coverage_90_most_uncertain"].value == pytest.approx(expected, abs=0.02)
    assert report.uses["intervals"].verdict in ("minor", "fail")
    assert report.to_dict()["coverage_by_spread"][0]["coverage"]["value"] == 1
    assert "too wide" not in str(report) and "Do not narrow" in str(report)


def test_right_sampler_has_its_level_at_every_spread():
    rng = np.random.default_rng(0)
    members = rng.normal(size=(1000, 20, 50)) * rng.choice([1, 1.2], (1000, 1, 50))
    strata = audit(members[:, 0], members[:, 1:], np.zeros((1000, 1))).to_dict()[
        "coverage_by_spread"
    ]
    assert [row["coverage"]["value"] for row in strata] == pytest.approx([0.9] * 4, abs=0.012)


def test_conformal_coverage_is_reported():
    draws = MEANS + 0.3 * (DRAWS - MEANS)
    calibrator = ConformalCalibrator().fit(TARGETS[:300], draws[:300])
    report = audit(TARGETS[300:], draws[300:], MEASUREMENTS[300:], calibrator=calibrator)
    lower, upper = calibrator.predict_interval(draws[300:])
    expected = ((lower <= TARGETS[300:]) & (TARGETS[300:] <= upper)).mean()
    assert report.scores["conformal_coverage_90"].value == pytest.approx(expected)
    assert f"Conformal 90% intervals hold {expected:.0%}" in report.uses["intervals"].reason


def test_few_groups_get_verdicts_by_use_and_their_assumption():
    report = audit(TARGETS, DRAWS, MEASUREMENTS, groups=np.arange(600) % 5)
    assert get_verdicts(report) == ["pass", "pass", "pass", "inconclusive"]
    assert "these 5 groups of cases, as if the cases were independent" in str(report)


def test_sampler_that_ignores_a_covariate_fails_only_when_it_is_given():
    rng = np.random.default_rng(0)
    measurements, covariate, noise = rng.normal(size=(3, 600, 1))
    arrays = covariate + noise, np.sqrt(2) * rng.normal(size=(600, 16, 1)), measurements
    assert not audit(*arrays).findings
    report = audit(
        *arrays,
        covariates=[covariate],
        encode=lambda _, targets, covariates: targets - covariates[0],
        generate=lambda _, latents, covariates: latents + covariates[0],
    )
    assert report.verdict == "fail" and not report.latent.findings
