import numpy as np
import pytest
from scipy import ndimage, stats

from keras_cycle.diagnostics import ConformalCalibrator, OODDetector, Summarizer

pytestmark = pytest.mark.filterwarnings("error")

DRAWS = np.random.default_rng(0).normal(size=(6, 19, 2, 4, 5))
LABELS = np.random.default_rng(1).choice([-1, 0, 3, 7], (4, 5))


def test_region_means_match_scipy_for_each_channel_and_skip_missing_values():
    draws = DRAWS.copy()
    draws[..., 0, :] = np.nan
    summarizer = Summarizer(19, "CYX", region_labels=LABELS, exceedance_threshold=0.2)
    outputs = summarizer.summarize(None, draws[2])
    expected = np.array(
        [[ndimage.mean(image[1:], LABELS[1:], [0, 3, 7]) for image in draw] for draw in draws[2]]
    ).swapaxes(1, 2)
    assert summarizer.region_labels.tolist() == [0, 3, 7]
    for name, values in {
        "region_draws": expected,
        "region_mean": expected.mean(0),
        "region_lower": expected.min(0),  # The extremes of 19 draws hold the truth 90% of the time.
        "region_upper": expected.max(0),
        "region_exceedance_probability": (expected > 0.2).mean(0),
        "exceedance_probability": np.where(np.isnan(draws[2, 0]), np.nan, (draws[2] > 0.2).mean(0)),
    }.items():
        np.testing.assert_allclose(outputs.pop(name), values, atol=1e-6)
    assert not outputs


def test_region_intervals_and_exceedance_of_a_right_sampler_match_closed_forms():
    members = np.random.default_rng(0).normal(size=(4000, 33, 4))
    summarizer = Summarizer(32, "F", region_labels=[1, 1, 1, 1], exceedance_threshold=0.5)
    outputs, truth = summarizer.summarize_batch(None, members[:, 1:]), members[:, :1].mean(-1)
    is_covered = (outputs["region_lower"] <= truth) & (truth <= outputs["region_upper"])
    assert is_covered.mean() == pytest.approx(0.9, abs=0.015)
    assert outputs["exceedance_probability"].mean() == pytest.approx(stats.norm.sf(0.5), abs=0.005)
    probability = outputs["region_exceedance_probability"].mean()
    assert probability == pytest.approx(stats.norm.sf(1), abs=0.005)


def test_notes_say_why_outputs_are_omitted_or_have_no_guarantee():
    calibrator = ConformalCalibrator().fit(DRAWS[:, 0], DRAWS[:, 1:])
    detector = OODDetector.fit(DRAWS[:, 0], DRAWS[:, 1], "CYX")

    def summarize(num_draws, *arguments, **options):
        summarizer = Summarizer(num_draws, "CYX", *arguments, **options)
        return set(summarizer.summarize(DRAWS[0, 0], DRAWS[0, :num_draws])), str(summarizer.notes)

    names, notes = summarize(19)
    assert not names and "lower, upper and ood_p_value are omitted" in notes
    names, notes = summarize(1, calibrator, detector)
    assert names == {"ood_p_value"} and "at least 2 draws" in notes and "below 0.14" in notes
    names, notes = summarize(5, calibrator, detector, region_labels=LABELS)
    assert {"lower", "upper"} < names and "at least 9 independent" in notes
    assert "at least 19 draws" in notes and "67% of the time" in notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidence_level": 1}, "`confidence_level`"),
        ({"exceedance_threshold": np.nan}, "`exceedance_threshold` must be finite"),
        ({"region_labels": LABELS + 0.5}, "whole numbers"),
        ({"region_labels": LABELS - 9}, "no region"),
        ({"region_labels": LABELS.T}, r"shape \(4, 5\) or \(2, 4, 5\). Received: \(5, 4\)"),
    ],
)
def test_invalid_options_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        Summarizer(19, "CYX", **options).check_target_shape(DRAWS.shape[2:])
