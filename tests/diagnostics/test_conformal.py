import numpy as np
import pytest
from scipy import stats

from keras_cycle import ConformalCalibrator
from keras_cycle.diagnostics import conformal

pytestmark = pytest.mark.filterwarnings("error")


def simulate(case_count, shape=(20,), num_draws=32, seed=0):
    """Returns targets and draws that are too wide in the background, and too narrow elsewhere."""
    rng = np.random.default_rng(seed)
    is_foreground = rng.random((case_count, 1, *shape)) < 0.3
    noise = rng.normal(size=(case_count, 1 + num_draws, *shape))
    targets = np.where(is_foreground, 3.0, 0.01) * noise[:, :1]
    return targets[:, 0], np.where(is_foreground, 1.0, 0.05) * noise[:, 1:], is_foreground[:, 0]


def find_covered(calibrator, targets, draws, level=0.9):
    lower, upper = calibrator.predict_interval(draws, level)
    assert lower.shape == upper.shape == targets.shape
    return (lower <= targets) & (targets <= upper)


@pytest.fixture(scope="module")
def calibrator():
    return ConformalCalibrator().fit(*simulate(1500)[:2])


@pytest.mark.parametrize("num_draws", [8, 20, 32, 50])
@pytest.mark.parametrize("level", [0.5, 0.683, 0.9, 0.99])
def test_foreground_and_background_each_have_the_level(calibrator, num_draws, level):
    targets, draws, is_foreground = simulate(1500, num_draws=num_draws, seed=1)
    is_covered = find_covered(calibrator, targets, draws, level)
    for selection in is_foreground, ~is_foreground:
        assert is_covered[selection].mean() == pytest.approx(level, abs=0.06 * (1 - level) + 0.012)


@pytest.mark.parametrize("num_draws", [2, 3])
def test_two_draws_are_enough(calibrator, num_draws):
    targets, draws, _ = simulate(1500, num_draws=num_draws, seed=1)
    assert find_covered(calibrator, targets, draws).mean() == pytest.approx(0.9, abs=0.015)


def test_intervals_of_a_right_skewed_sampler_are_near_its_quantiles():
    members = np.random.default_rng(0).gamma(2, size=(3000, 129, 4))
    calibrator = ConformalCalibrator().fit(members[:, 0], members[:, 1:])
    ends = np.mean(calibrator.predict_interval(members[:, 1:]), axis=(1, 2))
    np.testing.assert_allclose(ends, stats.gamma(2).ppf([0.05, 0.95]), rtol=0.05)


@pytest.mark.parametrize("count", [9, 19, 25])
def test_deterministic_sampler_gets_the_split_conformal_quantile(count):
    errors = np.random.default_rng(0).normal(size=count)
    calibrator = ConformalCalibrator().fit(errors, np.zeros((count, 4)))
    expected = np.sort(np.abs(errors))[-(-9 * (count + 1) // 10) - 1]
    ends = calibrator.predict_interval(np.full((1, 4), 5.0))
    np.testing.assert_allclose(np.ravel(ends), [5 - expected, 5 + expected], rtol=1e-6)


def test_guarantee_holds_for_few_groups_of_dependent_cases():
    rng, groups, rates = np.random.default_rng(0), np.repeat(np.arange(12), 5), []
    for _ in range(60):
        targets = np.repeat(rng.normal(size=112), 5)[:, None] + 0.1 * rng.normal(size=(560, 4))
        draws = 0.2 * rng.normal(size=(560, 2, 4))
        calibrator = ConformalCalibrator().fit(targets[:60], draws[:60], groups)
        rates.append(find_covered(calibrator, targets[60:], draws[60:]).mean())
    assert calibrator.group_count == 12 and 0.9 < np.mean(rates) < 0.97


def test_dry_values_do_not_hide_wet_ones_and_stay_dry():
    rng = np.random.default_rng(0)
    is_wet = rng.random((2000, 1, 30)) < 0.05
    members = np.rint(is_wet * rng.gamma(2, 20, (2000, 17, 30))).astype(np.float32) / 20
    targets, draws = 1.5 * members[:, 0], members[:, 1:]
    calibrator = ConformalCalibrator(bounds=(0, None)).fit(targets[:1000], draws[:1000])
    is_wet, (lower, upper) = is_wet[1000:, 0], calibrator.predict_interval(draws[1000:])
    assert 0.88 < find_covered(calibrator, targets[1000:], draws[1000:])[is_wet].mean() < 0.94
    assert lower.min() == 0 and not upper[~is_wet].any() and upper.dtype == np.float32


def test_missing_values_are_left_out_and_stay_missing():
    targets, draws, _ = simulate(200)
    expected = ConformalCalibrator().fit(targets[:, 2:], draws[..., 2:]).predict_interval(draws)
    draws[:, 3, 0] = np.nan
    masked_targets = np.ma.array(targets, mask=np.broadcast_to(np.arange(20) == 1, targets.shape))
    ends = np.array(ConformalCalibrator().fit(masked_targets, draws).predict_interval(draws))
    assert np.isnan(ends[..., 0]).all()
    np.testing.assert_array_equal(ends[..., 1:], np.array(expected)[..., 1:])


def test_subsampled_values_give_the_same_coverage(monkeypatch):
    monkeypatch.setattr(conformal, "_MAX_DRAWN_VALUES", 2**17)
    calibrator = ConformalCalibrator().fit(*simulate(400, (12, 12), 8)[:2])
    is_covered = find_covered(calibrator, *simulate(200, (12, 12), 8, seed=1)[:2])
    assert is_covered.mean() == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(("group_count", "level", "required"), [(8, 0.9, 9), (18, 0.95, 19)])
def test_too_few_independent_cases_give_intervals_and_a_warning(group_count, level, required):
    targets, draws, _ = simulate(400)
    calibrator = ConformalCalibrator().fit(targets, draws, np.arange(400) % group_count)
    with pytest.warns(UserWarning, match=f"at least {required} independent.* are {group_count}"):
        assert find_covered(calibrator, targets, draws, level).mean() == pytest.approx(level, 0.01)
    enough = ConformalCalibrator().fit(targets, draws, np.arange(400) % required)
    assert enough.describe_limitation(level) is None


def test_arrays_restore_the_intervals_and_are_small(calibrator):
    arrays, draws = calibrator.to_arrays(), simulate(5)[1]
    restored = ConformalCalibrator.from_arrays(arrays)
    np.testing.assert_array_equal(
        restored.predict_interval(draws), calibrator.predict_interval(draws)
    )
    assert sum(array.nbytes for array in arrays.values()) < 32_000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fitted: fitted.predict_interval(np.zeros((3, 1, 20))), "at least 2 draws"),
        (lambda fitted: fitted.predict_interval(np.zeros((3, 4, 20)), 90), r"\(0, 1\).*90"),
        (lambda _: ConformalCalibrator().predict_interval(np.zeros((3, 4))), "Call `fit"),
        (lambda _: ConformalCalibrator().fit(np.zeros(3), np.zeros((4, 3))), "axes are swapped"),
        (lambda _: ConformalCalibrator().fit([np.nan], [[1, 2]]), "finite values"),
    ],
)
def test_invalid_input_raises_value_error(calibrator, call, message):
    with pytest.raises(ValueError, match=message):
        call(calibrator)
