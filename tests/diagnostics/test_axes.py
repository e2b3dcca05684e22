"""The audit of signals, images and volumes, in any layout."""

import numpy as np
import pytest

from keras_cycle import AxisSpec, audit
from keras_cycle.diagnostics import scores
from keras_cycle.operators import Downsample


def simulate(shape, case_count=120, smoothed_axis=None):
    """Returns targets, draws and measurements. The targets' errors are correlated along an axis."""
    rng = np.random.default_rng(0)
    measurements = rng.normal(size=(case_count, *shape))
    errors = rng.normal(size=(9, case_count, *shape))
    if smoothed_axis is not None:
        errors[0] = (errors[0] + np.roll(errors[0], 1, smoothed_axis)) / np.sqrt(2)
    members = measurements + errors
    return members[0], members[1:].swapaxes(0, 1), measurements


def get_gaps(report):
    return {test.statistic.name: test.gap.value for test in report.tests}


@pytest.mark.parametrize(
    ("axes", "shape", "spatial_index", "element"),
    [
        ("X", (48,), 0, "sample"),
        ("XC", (24, 6), 0, "sample"),
        ("CYX", (6, 5, 8), 1, "pixel"),
        ("ZYX", (6, 4, 4), 0, "voxel"),
        ("CZYX", (2, 4, 4, 6), 2, "voxel"),
    ],
)
def test_missing_correlation_is_attributed_to_its_spatial_axis(axes, shape, spatial_index, element):
    spatial_axes = AxisSpec(axes).spatial_axes
    report = audit(*simulate(shape, smoothed_axis=spatial_axes[spatial_index]), axes=axes)
    correlations = {
        test.statistic.name: test.established
        for test in report.tests
        if test.statistic.name.startswith("correlation along")
    }
    assert correlations == {
        f"correlation along axis {index}": index == spatial_index
        for index in range(len(spatial_axes))
    }
    assert f"neighbouring {element}s vary together too little" in str(report).lower()
    assert {f"share of error at the 2-{element} scale", "likeness to the measurement"} <= {
        *get_gaps(report)
    }
    assert report.to_dict()["axes"] == axes
    assert not audit(*simulate(shape), axes=AxisSpec(axes)).findings


@pytest.mark.parametrize(
    ("axes", "shape"), [("XC", (8, 6)), ("YXC", (4, 4, 6)), ("ZYXC", (4,) * 4)]
)
def test_channels_first_gives_the_gaps_of_channels_last(axes, shape):
    targets, draws, _ = simulate(shape, 40)
    operator = Downsample(2, noise=0.1)
    arrays = targets, draws, operator.with_axes(axes)(targets, seed=0)
    mask = np.zeros(shape[:-1], bool)
    mask.flat[0] = True
    expected = audit(*arrays, axes=axes, operator=operator, mask=mask)

    arrays = [np.moveaxis(array, -1, -len(shape)) for array in arrays]
    report = audit(*arrays, operator=operator.with_axes(f"C{axes[:-1]}"), mask=mask)
    learned = ("score by", "amount of", "whitened", "share of error in the leading")
    for name, gap in get_gaps(expected).items():
        # The learned statistics embed the measurement in the order of its memory.
        assert name.startswith(learned) or get_gaps(report)[name] == pytest.approx(gap)
    assert report.scores["target_misfit"].value == pytest.approx(0.1, rel=0.1)
    assert report.scores["crps"].value == pytest.approx(expected.scores["crps"].value)


def test_operator_is_bound_to_the_stated_axes():
    targets, draws, _ = simulate((8, 4, 4), 20)
    measurements = targets.reshape(20, 2, 4, 4, 4).mean(2)
    report = audit(targets, draws, measurements, axes="ZYX", operator=Downsample((4, 1, 1)))
    assert report.scores["target_misfit"].value == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("mask_shape", [(5,), (1, 5), (30, 5), (30, 1, 5)])
def test_mask_without_channels_applies_to_every_channel(mask_shape):
    targets, draws, _ = simulate((3, 5), 30)
    mask = np.zeros(mask_shape, bool)
    mask[..., 0] = True
    expected = scores(targets[..., 1:], draws[..., 1:])["crps"].value
    assert scores(targets, draws, axes="CX", mask=mask)["crps"].value == pytest.approx(expected)
