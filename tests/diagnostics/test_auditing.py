import runpy
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pytest

from keras_cycle import audit
from keras_cycle.data.problems import FourArcs, GaussianField, GaussianMixture
from keras_cycle.diagnostics import scores
from keras_cycle.operators import Blur, Downsample

if TYPE_CHECKING:
    from numpy.typing import NDArray

benchmark = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "audit_faults.py"))


def sample_exactly(problem, case_count=1000, num_draws=16):
    measurements, targets = problem.simulate(case_count, seed=1)
    return targets, problem.posterior(measurements, num_draws, seed=1), measurements


def sample_with_scaled_spread(problem, factor, case_count=1000, num_draws=16):
    targets, draws, measurements = sample_exactly(problem, case_count, num_draws)
    mean = problem.posterior_mean(measurements)[:, None]
    return targets, mean + factor * (draws - mean), measurements


@pytest.fixture(scope="module")
def small_problem():
    return GaussianField((4, 4, 1))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("spread x 0.9", "too narrow"),
        ("spread x 1.1", "too wide"),
        ("shift of 0.1 sd", "run too high"),
        ("shift, sign from the measurement", "measurement"),
        ("prior", "measurement"),
        ("noise taken for 3 times its size", "measurement"),
        ("no correlation", "vary together too little"),
        ("mode of weight 0.2 dropped", "mode is dropped"),
        ("equal draws", "are equal"),
    ],
)
def test_injected_fault_fails_and_is_the_first_finding(fault, expected):
    report = audit(*benchmark["make_case"](fault, "mixture, noisy", seed=0))
    assert report.verdict == "fail"
    assert expected in str(report.findings[0])


@pytest.mark.parametrize("sampler", ["exact", "exact, clipped"])
@pytest.mark.parametrize("problem", ["mixture, noisy", "field, noise-free"])
def test_exact_posterior_passes(problem, sampler):
    report = audit(*benchmark["make_case"](sampler, problem, seed=0))
    assert (report.verdict, report.findings) == ("pass", [])
    assert report.scores["coverage_90"].value == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("problem", [FourArcs(), GaussianField(operator=Blur(1))])
def test_other_exact_posteriors_pass_with_their_operator(problem):
    assert (
        audit(*sample_exactly(problem, num_draws=24), operator=problem.operator).verdict == "pass"
    )


def test_gaussian_fit_to_the_mixture_fails_despite_its_energy_score():
    targets, draws, measurements = sample_exactly(GaussianMixture(), num_draws=32)
    inputs, outputs = (part.reshape(20_000, -1) for part in GaussianMixture().simulate(20_000, 0))
    weights = np.linalg.lstsq(inputs, outputs - outputs.mean(0))[0]
    residuals = outputs - inputs @ weights
    noise = np.random.default_rng(0).multivariate_normal(
        residuals.mean(0), np.cov(residuals.T), (1000, 32)
    )
    fitted = ((measurements.reshape(1000, -1) @ weights)[:, None] + noise).reshape(draws.shape)
    report = audit(targets, fitted, measurements)
    assert report.verdict == "fail"
    assert report.scores["energy"].value < 1.04 * scores(targets, draws)["energy"].value


def test_tolerance_separates_minor_from_fail(small_problem):
    arrays = sample_with_scaled_spread(small_problem, 0.9)
    assert audit(*arrays).verdict == "fail"
    assert audit(*arrays, tolerance=0.3).verdict == "minor"


def test_rare_outlier_cases_are_a_minor_fault(small_problem):
    targets, draws, measurements = sample_exactly(small_problem)
    draws[:15] += 2
    report = audit(targets, draws, measurements)
    assert report.verdict == "minor"
    assert "miss the truth altogether" in str(report.findings[0])


def test_repeated_draws_are_named(small_problem):
    targets, draws, measurements = sample_exactly(small_problem, 100, 4)
    report = audit(targets, draws.repeat(4, axis=1), measurements)
    assert "repeat one another" in str(report)


@pytest.mark.parametrize("factor", [1, 0.1])
def test_five_cases_are_inconclusive(small_problem, factor):
    report = audit(*sample_with_scaled_spread(small_problem, factor, case_count=5, num_draws=32))
    assert report.verdict == "inconclusive"
    assert f"about {report.cases_needed:,} cases" in report.reason


def test_cases_needed_is_the_sample_size_for_a_pass(small_problem):
    case_count = audit(*sample_exactly(small_problem, 100)).cases_needed
    assert audit(*sample_exactly(small_problem, case_count)).verdict == "pass"
    assert audit(*sample_exactly(small_problem, case_count - 20)).verdict == "inconclusive"


def test_two_draws_can_fail_but_never_pass(small_problem):
    assert "at least 4 draws" in audit(*sample_exactly(small_problem, 4000, 2)).reason
    assert audit(*sample_with_scaled_spread(small_problem, 0.7, num_draws=2)).verdict == "fail"


def test_many_draws_are_thinned(small_problem):
    report = audit(*sample_with_scaled_spread(small_problem, 0.7, case_count=50, num_draws=500))
    assert (report.verdict, report.num_draws) == ("fail", 500)


def test_draws_that_copy_the_targets_do_not_pass(small_problem):
    targets, _, measurements = sample_exactly(small_problem)
    assert audit(targets, targets[:, None].repeat(16, 1), measurements).verdict == "inconclusive"


TRANSFORMS = {
    "tiny units": lambda values: values * np.float32(1e-20),
    "huge units": lambda values: values * np.float32(1e20),
    "offset": lambda values: values + np.float32(1e4),
    "bytes": lambda values: (128 + 40 * values).round().astype(np.uint8),
    "heavy tails": lambda values: np.exp(8 * values),
    "mixed units": lambda values: values.reshape(*values.shape[:-3], 16) * 10.0 ** np.arange(-8, 8),
    "channels first": lambda values: np.moveaxis(values, -1, -3),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_detection_is_invariant_to_units_dtype_and_layout(small_problem, transform):
    for factor, has_fault in (1, False), (0.7, True):
        targets, draws, measurements = sample_with_scaled_spread(
            small_problem, factor, case_count=300
        )
        report = audit(TRANSFORMS[transform](targets), TRANSFORMS[transform](draws), measurements)
        assert bool(report.findings) == has_fault


@pytest.mark.parametrize("offset", [0, 300])
def test_matching_a_measurement_only_to_rounding_raises_no_alarm(offset):
    problem = GaussianField(operator=Downsample(2))
    targets, draws, _ = sample_exactly(problem, 300)
    targets = targets.astype(float) + offset
    report = audit(
        targets,
        draws + np.float32(offset),
        problem.operator(targets),
        operator=problem.operator,
        statistics={"total": lambda images: images.sum((1, 2, 3))},
    )
    assert not report.findings
    assert report.scores["draw_misfit"].value < 1e-4


@pytest.mark.parametrize("shape", [(4, 4, 1), (16,)])
@pytest.mark.parametrize("threshold", [0.2, 1.0])
def test_rounding_on_a_flat_background_raises_no_alarm(small_problem, shape, threshold):
    targets, draws, measurements = sample_exactly(small_problem, 500)
    targets, draws = ((part - threshold).clip(0) for part in (targets, draws))
    draws += np.random.default_rng(0).normal(0, 3e-8, draws.shape)
    assert not audit(
        targets.reshape(-1, *shape), draws.reshape(-1, 16, *shape), measurements
    ).findings


def test_operator_detects_draws_that_overfit_the_noise(small_problem):
    targets, draws, measurements = sample_exactly(small_problem, 200)
    pooled = small_problem.operator.forward(draws.reshape(-1, 4, 4, 1)).reshape(200, 16, 2, 2, 1)
    draws += (measurements[:, None] - pooled).repeat(2, 2).repeat(2, 3)
    report = audit(targets, draws, measurements, operator=small_problem.operator)
    assert "more closely than its noise allows" in str(report)
    assert report.scores["target_misfit"].value == pytest.approx(0.1, abs=0.01)


def test_masked_values_are_ignored_and_others_are_tested(small_problem):
    mask = np.random.default_rng(0).random((300, 4, 4)) < 0.6
    for factor, has_fault in (1, False), (0.7, True):
        targets, draws, measurements = (
            part + 1e4 for part in sample_with_scaled_spread(small_problem, factor, 300)
        )
        targets[mask] = np.nan
        draws.swapaxes(0, 1)[:, mask] = -999
        report = audit(targets, draws, measurements, mask=mask, operator=small_problem.operator)
        assert bool(report.findings) == has_fault


def test_wholly_missing_cases_do_not_count_towards_a_pass(small_problem):
    mask = np.ones((1000, 4, 4, 1), bool)
    mask[:50] = False
    assert "there are 50" in audit(*sample_exactly(small_problem), mask=mask).reason


@pytest.mark.parametrize("count", [1, 4, 30])
def test_copies_of_a_case_raise_no_alarm_once_grouped(small_problem, count):
    labels = np.arange(300) % count
    measurements, targets = (part[labels] for part in small_problem.simulate(count, seed=0))
    arrays = targets, small_problem.posterior(measurements, 16, seed=0), measurements
    assert audit(*arrays).verdict == "fail"
    report = audit(*arrays, groups=[f"image {label}" for label in labels])
    assert (report.verdict, report.findings) == ("inconclusive", [])


def test_groups_can_fail_when_few_and_pass_when_many(small_problem):
    assert (
        audit(
            *sample_with_scaled_spread(small_problem, 0.4, 200), groups=np.arange(200) % 8
        ).verdict
        == "fail"
    )
    assert (
        audit(*sample_exactly(small_problem, 3000), groups=np.arange(3000) % 250).verdict == "pass"
    )


def test_user_statistic_is_tested_and_named(small_problem):
    targets, draws, measurements = sample_exactly(small_problem, 300)
    draws[:, :, 0, 0] += 0.2
    statistics = {
        "corner rainfall": lambda images: images[:, 0, 0, 0],
        "far corner": lambda measured, images: images[:, 3, 3, 0] - measured[:, 1, 1, 0],
    }
    report = audit(targets, draws, measurements, statistics=statistics)
    (finding,) = [finding for finding in report.findings if finding.family == "yours"]
    assert "run too high: the truth's corner rainfall" in str(finding)
    assert "far corner" in [test.statistic.name for test in report.tests]


def test_user_statistic_may_be_annotated_with_names_imported_for_type_checking(small_problem):
    def compute_total(images: NDArray) -> NDArray:
        return images.sum((1, 2, 3))

    class Excess:
        def __call__(self, measurements: NDArray, images: NDArray[np.float64]):
            return images[:, 0, 0, 0] - measurements[:, 0, 0, 0]

    report = audit(
        *sample_exactly(small_problem, 20), statistics={"sum": compute_total, "excess": Excess()}
    )
    assert [test.statistic.name for test in report.tests if test.statistic.family == "yours"] == [
        "sum",
        "excess",
    ]


def test_few_groups_report_their_coverage_and_no_sample_size(small_problem):
    report = audit(*sample_exactly(small_problem, 160, 32), groups=np.arange(160) % 5)
    assert report.verdict == "inconclusive"
    assert f"hold the truth {report.scores['coverage_90'].value:.0%}" in report.reason
    assert "only to data like them" in report.reason
    assert "about" not in report.reason


@pytest.mark.parametrize("factor", [1e4, 3e8])
def test_diverged_sampler_is_named_and_its_encoder_is_not_called(small_problem, factor):
    targets, draws, measurements = sample_exactly(small_problem, 40)
    report = audit(targets, factor * draws, measurements, encode=pytest.fail, generate=pytest.fail)
    (finding,) = report.findings
    assert report.verdict == "fail"
    assert "the sampler has diverged" in finding.sentence


def test_read_only_mapped_files_give_the_same_report(small_problem, tmp_path):
    arrays = sample_exactly(small_problem, 60)
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", array)
    mapped = [np.load(tmp_path / f"{number}.npy", mmap_mode="r") for number in range(3)]
    assert audit(*mapped).to_dict() == audit(*arrays).to_dict()
