import numpy as np
import pytest
from scipy import ndimage

from keras_cycle.operators import Blur, Downsample, Inpainting, Mask, parsing, serialization
from keras_cycle.operators.agreement import require_agreement

IMAGES = np.random.default_rng(0).normal(size=(3, 8, 12))
IMAGES[:, :2, :3] = np.nan


def test_block_means_use_the_valid_values():
    blocks = np.ma.masked_invalid(IMAGES).reshape(3, 4, 2, 6, 2)
    expected = blocks.mean(axis=(2, 4)).filled(np.nan)
    assert np.isnan(expected).sum() == 3
    np.testing.assert_allclose(Downsample(2)(IMAGES), expected)
    np.testing.assert_allclose(Downsample(2)(np.ma.masked_invalid(IMAGES)), expected)


def test_blur_is_a_normalised_convolution():
    sums, weights = (
        ndimage.gaussian_filter(values, 1.0, axes=(1, 2))
        for values in (np.nan_to_num(IMAGES), 1.0 * np.isfinite(IMAGES))
    )
    np.testing.assert_allclose(Blur(1.0)(IMAGES), sums / weights, atol=1e-3)


def test_mask_is_missing_only_where_it_observes_a_missing_value():
    observed = np.indices((8, 12))[1] % 2 == 0
    np.testing.assert_array_equal(Mask(observed)(IMAGES), np.where(observed, IMAGES, 0))


def test_agreement_is_checked_on_the_valid_values():
    measurements = Downsample(2)(IMAGES)
    require_agreement(Downsample(2), measurements, IMAGES)
    with pytest.raises(ValueError, match="must be what Downsample"):
        require_agreement(Downsample(2), 2 * measurements, IMAGES)


@pytest.mark.parametrize(
    ("axes", "shape", "gap_size"),
    [("X", (9,), 3), ("CYX", (2, 5, 6), 18), ("ZYXC", (2, 5, 6, 2), 36)],
)
def test_inpainting_hides_one_box_and_keeps_the_other_values(axes, shape, gap_size):
    targets = np.random.default_rng(0).normal(size=(200, *shape))
    measurements = Inpainting(3).with_axes(axes)(targets, seed=0)
    is_hidden = np.isnan(measurements)
    np.testing.assert_array_equal(measurements[~is_hidden], targets[~is_hidden])
    assert is_hidden.any(axis=0).all()
    for case in is_hidden:
        (box,) = ndimage.find_objects(case.astype(int))
        assert case.sum() == case[box].size == gap_size


def test_inpainting_is_parsed_and_stored():
    operator = parsing.parse("inpainting:3,noise=0.5").with_axes("X")
    restored = serialization.from_arrays(serialization.to_arrays(operator))
    measurements = restored(np.zeros((500, 9)), seed=0)
    assert np.isnan(measurements).sum() == 1500
    assert np.nanstd(measurements) == pytest.approx(0.5, rel=0.05)


def test_gap_that_covers_a_case_is_refused():
    with pytest.raises(ValueError, match="length 12 leaves nothing to observe"):
        Inpainting(12)(IMAGES)
