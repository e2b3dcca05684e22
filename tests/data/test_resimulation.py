import numpy as np
import pytest

from keras_cycle import data
from keras_cycle.operators import Mask, Radon

# Each image has its own brightness, and one marker whose position shows its pose.
IMAGES = np.random.default_rng(0).permutation(np.arange(1.0, 41))[:, None, None] * np.ones((32, 32))
IMAGES[:, 5, 10] = 100


def test_training_measures_displaced_training_targets_only():
    dataset = data.split(data.pair(IMAGES, operator=Radon(3)))
    targets = dataset.train.targets[:]
    np.testing.assert_allclose(dataset.train.measurements[:], Radon(3)(targets), rtol=1e-6)
    assert set(targets[:, 0, 0]).isdisjoint(dataset.test.targets[:][:, 0, 0])
    assert len(set(targets[:, 0, 0])) == dataset.epoch_size
    # 8 orientations, each with shifts from -2 to 2 along both axes.
    assert len(np.unique(np.argwhere(targets == 100)[:, 1:], axis=0)) == 8 * 25
    assert (dataset.validation.targets[:][:, 5, 10] == 100).all()


@pytest.mark.parametrize(("actual_noise", "is_enlarged"), [(1.0, True), (1.4, False)])
def test_given_measurements_are_kept_unless_stated_noise_explains_them(actual_noise, is_enlarged):
    measurements = Radon(3, actual_noise)(IMAGES, seed=0)
    dataset = data.split(data.pair(IMAGES, measurements, operator=Radon(3, noise=1)))
    assert (len(dataset.train) > dataset.epoch_size) == is_enlarged


def test_targets_under_a_mask_keep_their_pose():
    dataset = data.split(data.pair(IMAGES, operator=Mask(np.tri(32))))
    assert (dataset.train.targets[:][:, 5, 10] == 100).all()
