import numpy as np
import pytest

from keras_cycle import data
from keras_cycle.data import missing
from keras_cycle.data.packing import DOMAIN
from keras_cycle.operators import Downsample, Inpainting

RNG = np.random.default_rng(0)
IS_LAND = np.indices((32, 96))[1] < 41
MAPS = np.where(IS_LAND, np.nan, RNG.normal(290, 1, (20, 32, 96))).astype("float32")


@pytest.mark.parametrize(
    ("targets", "fill_value"),
    [
        (np.ma.array(np.nan_to_num(MAPS), mask=np.isnan(MAPS)), None),
        (-np.negative(MAPS, dtype=float), None),
        (np.nan_to_num(MAPS, nan=1e20), 1e20),
        (np.nan_to_num(MAPS.astype(float), nan=-999.9), -999.9),
    ],
    ids=["masked", "float64", "huge fill value", "inexact fill value"],
)
def test_every_marker_gives_the_same_data(targets, fill_value):
    pairs = data.pair(targets, operator=Downsample(2), fill_value=fill_value)
    assert pairs.digests == data.pair(MAPS, operator=Downsample(2)).digests
    assert pairs.value_range == (np.nanmin(MAPS), np.nanmax(MAPS))


def test_empty_patches_are_dropped_and_the_domain_is_kept():
    dataset = data.split(data.pair(MAPS, operator=Downsample(2)))
    assert len(dataset.test) == len(dataset.test.groups) == 2 * 2
    for cases in (dataset.train, dataset.test):
        assert cases.targets.has_missing_values and cases.measurements.has_missing_values
        batch = cases.take(200)
        assert np.isfinite(batch.targets).any(axis=(1, 2)).all()
        np.testing.assert_allclose(batch.measurements, Downsample(2)(batch.targets), rtol=1e-6)
    np.testing.assert_array_equal(dataset.static_arrays[DOMAIN][0, ..., 0], ~IS_LAND)


def test_chance_overlap_of_gaps_is_not_a_domain():
    clouds = np.where(RNG.random((3, 32, 96)) < 0.4, np.nan, 1.0)
    assert np.isnan(clouds).all(axis=0).any()
    assert missing.find_domain(clouds) is None


def test_serial_dependence_is_found_despite_land():
    sequence = np.where(IS_LAND[:8, 30:50], np.nan, RNG.normal(size=(200, 8, 20)).cumsum(axis=0))
    notes = data.split(data.pair(sequence, operator=Downsample(2))).notes
    assert any("near-copies" in note for note in notes)


def test_inpainting_gets_wide_patches_new_gaps_and_no_flips():
    ramps = np.arange(20_000) % 50 + RNG.normal(size=20_000)
    dataset = data.split(data.pair(ramps, operator=Inpainting(200), axes="X"))
    assert dataset.patch == 400
    assert not any("orientations" in note for note in dataset.notes)
    first, second = (np.isnan(dataset.train.measurements[[0, other]][0]) for other in (1, 2))
    assert first.sum() == second.sum() == 200 and (first != second).any()


def test_whole_cases_are_not_flipped_across_their_coast():
    noise = np.random.default_rng(0).normal(size=(300, 16, 16))
    maps = np.where(IS_LAND[:16, 36:52], np.nan, noise)
    train = data.split(data.pair(maps, operator=Downsample(2))).train
    assert len(train) > len(maps)
    assert (np.isnan(train.targets[:]) == IS_LAND[:16, 36:52]).all()
