import itertools

import numpy as np
import pytest
from scipy import ndimage

from keras_cycle import data
from keras_cycle.axes import AxisSpec
from keras_cycle.data.augmentation import Transform
from keras_cycle.operators import Downsample, Mask, Operator


class Decimate(Operator):
    stride, halo_size = 2, 0

    def forward(self, targets):
        return targets[:, ::2, ::2]


def create_fields(*shape, sigma=(0, 1, 1)):
    fields = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), sigma)
    return fields.astype("float32")


def split_augmented(*sources, **arguments):
    return data.split(data.pair(*sources, **arguments), policy=data.SplitPolicy())


def count_orientations(dataset):
    notes = [note for note in dataset.notes if "orientations" in note]
    return int(notes[0].split()[2]) if notes else 1


def test_composed_transform_equals_applying_both():
    batch, axes = np.arange(48).reshape(1, 2, 2, 3, 4), AxisSpec("CZYX")
    transforms = (
        Transform((1, 2, 0), (True, False, False)),
        Transform((0, 2, 1), (False, True, False)),
    )
    for second, first in itertools.permutations(transforms):
        expected = second.apply(first.apply(batch, axes), axes)
        np.testing.assert_array_equal(second.compose(first).apply(batch, axes), expected)


def test_few_isotropic_images_gain_dense_patches_in_all_orientations():
    dataset = split_augmented(create_fields(3, 160, 160), operator=Downsample(2))
    train = dataset.train
    assert count_orientations(dataset) == 8
    assert dataset.epoch_size == 81 and 2**14 < len(train) <= 2**16
    indices = np.random.default_rng(0).choice(len(train), 200, replace=False)
    targets = train.targets[indices]
    assert len(np.unique(targets, axis=0)) == 200
    np.testing.assert_array_equal(targets[:9], [train.targets[index] for index in indices[:9]])
    np.testing.assert_allclose(train.measurements[indices], Downsample(2)(targets), atol=1e-6)


def test_small_set_of_whole_images_gains_each_orientation_once():
    dataset = split_augmented(create_fields(200, 16, 16), operator=Downsample(2))
    assert len(np.unique(dataset.train.targets[:], axis=0)) == 8 * dataset.epoch_size == 8 * 140


def test_anisotropic_texture_is_flipped_but_not_transposed():
    fields = create_fields(3, 160, 160, sigma=(0, 0.3, 2))
    assert count_orientations(split_augmented(fields, operator=Downsample(2))) == 4


def test_operator_that_does_not_commute_with_flips_allows_only_the_transpose():
    dataset = split_augmented(create_fields(3, 160, 160), operator=Decimate())
    batch = dataset.train.take(50)
    assert count_orientations(dataset) == 2
    np.testing.assert_array_equal(batch.measurements, batch.targets[:, ::2, ::2])


def test_shifted_pairs_are_not_flipped():
    fields = create_fields(3, 160, 160)
    assert count_orientations(split_augmented(fields, fields[:, ::2, ::2])) == 2


@pytest.mark.parametrize(("is_reversible", "expected"), [(True, 2), (False, 1)])
def test_signal_is_reversed_only_if_its_statistics_are_reversible(is_reversible, expected):
    spikes = np.random.default_rng(0).random(60_000) < 0.02
    decay = 0.8 ** np.arange(30)
    signal = np.convolve(spikes, np.r_[decay[:0:-1], decay] if is_reversible else decay, "same")
    dataset = split_augmented(signal, operator=Downsample(4), axes="X")
    assert count_orientations(dataset) == expected


def test_whole_images_with_a_typical_layout_keep_it():
    images = create_fields(200, 16, 16) + np.linspace(0, 1, 16)[:, None]
    dataset = split_augmented(images, operator=Downsample(2))
    targets = dataset.train.targets[:]
    assert count_orientations(dataset) == 2
    assert (targets[:, 8:].mean(axis=(1, 2)) > targets[:, :8].mean(axis=(1, 2))).all()


def test_measurements_that_are_not_local_are_not_augmented():
    images = create_fields(200, 16, 16)
    assert len(split_augmented(images, operator=Mask(np.tri(16))).train) == 140
    assert len(split_augmented(images, np.fft.fft2(images).real).train) == 140
