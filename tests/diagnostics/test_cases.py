import numpy as np
import pytest

from keras_cycle import audit
from keras_cycle.data.problems import GaussianField
from keras_cycle.diagnostics import scores
from keras_cycle.diagnostics.cases import infer_axes
from keras_cycle.operators import Downsample, Operator

MEASUREMENTS, TARGETS = GaussianField((4, 6, 1)).simulate(12, seed=0)
DRAWS = GaussianField((4, 6, 1)).posterior(MEASUREMENTS, 12, seed=0)


def corrupt(array, value=np.nan):
    array = array.copy()
    array[7].flat[0] = value
    return array


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"draws": DRAWS[:, :1]}, "one draw"),
        ({"draws": DRAWS[:, 0]}, "no axis of draws"),
        ({"draws": DRAWS[:, :5].swapaxes(0, 1)}, "first two axes are swapped"),
        ({"draws": DRAWS.swapaxes(0, 1)}, "those axes swapped"),
        ({"draws": np.moveaxis(DRAWS[:, :5], 1, -1)}, "on the last axis"),
        ({"draws": np.moveaxis(DRAWS, -1, 2)}, "channels first"),
        ({"draws": DRAWS[:9, :5]}, "numbers of cases differ"),
        ({"draws": DRAWS[:, :, :2]}, "differ in shape"),
        ({"draws": TARGETS, "targets": DRAWS[:, :5]}, "`targets` and `draws` seem to be swapped"),
        ({"draws": corrupt(DRAWS, np.inf)}, "`draws` must be finite.*case 7"),
        ({"targets": corrupt(TARGETS, np.inf)}, "`targets` must be finite.*case 7"),
        (
            {"targets": corrupt(TARGETS), "mask": ~np.isnan(corrupt(TARGETS))},
            "True in `mask`, marks a missing one",
        ),
        ({"draws": corrupt(DRAWS)}, "`draws` must be finite.*nan in case 7"),
        ({"targets": TARGETS + 0j}, "real numbers"),
        ({"targets": TARGETS[:0]}, "at least one case"),
        ({"targets": [[1], [1, 2]]}, "convert to a NumPy array"),
        ({"measurements": None}, "`measurements` must hold real numbers"),
        ({"measurements": MEASUREMENTS[:5]}, "each of the 12 targets"),
        ({"measurements": corrupt(MEASUREMENTS, np.inf)}, "`measurements` must be finite.*case 7"),
        ({"mask": np.eye(3)}, "shape of one target"),
        ({"mask": np.ones((4, 6))}, "all are missing"),
        ({"mask": TARGETS}, "True or 1"),
        ({"axes": "YX"}, r"one letter for each axis.*YX for cases of shape \(4, 6, 1\)"),
        ({"axes": "TYX"}, "`axes` must be one of"),
        ({"groups": [1, 2]}, "one label for each"),
        ({"operator": Downsample(2), "measurements": TARGETS}, "makes measurements of shape"),
        ({"operator": np.mean}, "must be a keras_cycle.operators.Operator"),
        ({"statistics": {"total": np.sum}}, "'total' must return one finite number"),
        ({"statistics": [np.sum]}, "map names to functions"),
        ({"encode": np.add}, "both `encode` and `generate`"),
        ({"baseline": MEASUREMENTS}, r"`baseline` must be finite, with shape \(12, 4, 6, 1\)"),
        ({"covariates": [TARGETS[:5]]}, "`covariates` must have one entry for each"),
        ({"tolerance": 10}, "`tolerance` must be in"),
    ],
)
def test_invalid_input_raises_one_line_value_error(overrides, message):
    with pytest.raises(ValueError, match=message) as error:
        audit(**{"targets": TARGETS, "draws": DRAWS, "measurements": MEASUREMENTS} | overrides)
    assert "\n" not in str(error.value)


def test_nan_targets_equal_a_mask_and_nan_measurements_are_accepted():
    mask = np.random.default_rng(0).random(TARGETS.shape) < 0.2
    targets, draws = np.where(mask, np.nan, TARGETS), np.where(mask[:, None], np.nan, DRAWS)
    report = audit(targets, draws, corrupt(MEASUREMENTS), operator=Downsample(2))
    expected_rmse = np.sqrt(np.square(DRAWS.mean(1) - TARGETS)[~mask].mean())
    assert report.scores["rmse"].value == pytest.approx(expected_rmse)
    assert report.missing_fraction == mask.mean()
    assert scores(targets, draws) == scores(TARGETS, DRAWS, mask=mask)


def test_misfit_of_complex_measurements_covers_both_parts(tmp_path):
    class Spectrum(Operator):
        def forward(self, targets):
            return np.fft.fft2(targets, axes=(1, 2), norm="ortho")

    measurements = Spectrum().forward(TARGETS) + 0.3j
    report = audit(TARGETS, DRAWS, measurements, operator=Spectrum())
    assert report.scores["target_misfit"].value == pytest.approx(0.3 / np.sqrt(2), rel=1e-4)
    assert report.save(tmp_path).exists()


def test_as_many_draws_as_cases_is_accepted():
    assert audit(TARGETS, DRAWS, MEASUREMENTS).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((), (1,)),
        ((9,), (9,)),
        ((8, 4), (8, 4, 1)),
        ((100, 2), (100, 2)),
        ((2, 100), (100, 2)),
        ((8, 9, 3), (8, 9, 3)),
        ((3, 8, 9), (8, 9, 3)),
        ((2, 7, 8, 9), (7, 8, 9, 2)),
    ],
)
def test_infer_axes_finds_the_channels(shape, expected):
    assert infer_axes(shape).get_canonical_shape(shape) == expected
