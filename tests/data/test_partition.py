"""Which cases, and which positions, go to which split."""

import itertools

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from keras_cycle import data
from keras_cycle.operators import Blur, Downsample

NO_AUGMENTATION = data.SplitPolicy(augment=False)
THREE_SPLITS = data.SplitPolicy(augment=False, calibration_split=False)


def create_noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def split_with_indices(targets, seed=0, policy=THREE_SPLITS, **arguments):
    """Returns the dataset, and each split's case indices, which serve as the measurements."""
    pairs = data.pair(targets, np.arange(len(targets)), **arguments)
    dataset = data.split(pairs, seed, policy=policy)
    splits = filter(None, (dataset.train, dataset.validation, dataset.test, dataset.calibration))
    return dataset, [split.measurements[:].ravel().astype(int) for split in splits]


def compute_minimum_distance(index_sets):
    return min(
        abs(np.subtract.outer(first, second)).min()
        for first, second in itertools.combinations(index_sets, 2)
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(3, 300), st.integers(0, 5))
def test_every_case_is_in_one_split_with_its_own_measurement(count, seed):
    dataset, indices = split_with_indices(-np.arange(count), seed)
    assert all(map(len, indices)) and sorted(np.concatenate(indices)) == list(range(count))
    for split in (dataset.train, dataset.validation, dataset.test):
        np.testing.assert_array_equal(split.measurements[:], -split.targets[:])


@pytest.mark.parametrize("count", [3, 5, 6, 9, 200])
def test_calibration_cases_come_from_training_or_a_note_says_why_not(count):
    _, three = split_with_indices(create_noise(count, 3))
    dataset, four = split_with_indices(create_noise(count, 3), policy=NO_AUGMENTATION)
    assert [set(part) for part in four[1:3]] == [set(part) for part in three[1:]]
    assert sorted(np.concatenate(four)) == list(range(count))
    assert (dataset.calibration is None) == (count < 6) == ("too small" in dataset.notes[1])


@pytest.mark.parametrize(("count", "expected"), [(1500, 100), (5000, 250), (30_000, 500)])
def test_many_independent_cases_give_less_than_a_tenth_to_calibration(count, expected):
    _, indices = split_with_indices(create_noise(count, 3), policy=NO_AUGMENTATION)
    assert len(indices[3]) == expected and sorted(np.concatenate(indices)) == list(range(count))


@pytest.mark.parametrize("count", [150, 600])
def test_calibration_blocks_have_no_neighbors_in_training_or_validation(count):
    windows = sliding_window_view(create_noise(40_000), 128)[::16][:count]
    _, (train, validation, test, calibration) = split_with_indices(windows, policy=NO_AUGMENTATION)
    assert len(calibration) == len(test) and not set(calibration) & set(test)
    assert 16 * compute_minimum_distance([train, validation, np.append(test, calibration)]) >= 128


def test_split_depends_on_the_seed_and_not_on_the_file_order():
    first, again, other = (split_with_indices(np.arange(1000), seed)[1][2] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert 400 < first.mean() < 600


def test_independent_cases_are_split_as_in_version_0_2_0():
    order = np.random.default_rng(3).permutation(50)
    _, (train, validation, test) = split_with_indices(create_noise(50, 8, 8), seed=3)
    assert [set(validation), set(test), set(train)] == list(map(set, np.split(order, [5, 10])))


@pytest.mark.parametrize("shape", [(600, 12, 12), (600, 40)], ids=["slices", "vectors"])
def test_correlated_neighbors_are_held_out_in_spread_blocks_with_gaps(shape):
    cases = create_noise(*shape)
    for index in range(1, len(cases)):
        cases[index] += 0.85 * cases[index - 1]
    dataset, indices = split_with_indices(cases)
    assert 0.85 ** compute_minimum_distance(indices) < 0.5
    assert len(indices[0]) > 0.6 * len(cases)
    for split, held_out in zip((dataset.validation, dataset.test), indices[1:], strict=True):
        assert set(held_out * 3 // len(cases)) == {0, 1, 2}
        np.testing.assert_array_equal(np.diff(split.groups) > 0, np.diff(held_out) > 1)
    assert "near-copies" in dataset.notes[1]


@pytest.mark.parametrize("axes", [None, "X"])
@pytest.mark.parametrize("step", [8, 32, 64])
def test_overlapping_windows_share_no_samples_across_splits(step, axes):
    windows = sliding_window_view(create_noise(40_000), 128)[::step][:600]
    assert abs(np.mean(windows[1:] * windows[:-1])) < 0.05
    assert step * compute_minimum_distance(split_with_indices(windows, axes=axes)[1]) >= 128


def test_moving_frames_are_detected():
    frames = sliding_window_view(create_noise(16, 700), 16, axis=1)[:, ::3].swapaxes(0, 1)
    assert 3 * compute_minimum_distance(split_with_indices(frames)[1]) >= 16


def test_numbered_files_are_a_sequence_in_numeric_order(tmp_path):
    frames = sliding_window_view(create_noise(16, 700), 16, axis=1)[:, ::4].swapaxes(0, 1)
    for number, frame in enumerate(frames):
        image = np.dstack([frame, frame, np.full_like(frame, number / 1e3)])
        tifffile.imwrite(tmp_path / f"frame_{number}.tif", image, photometric="rgb")
    dataset = data.split(data.read_pairs(tmp_path, operator=Blur(1)), policy=NO_AUGMENTATION)
    splits = dataset.train, dataset.validation, dataset.test
    numbers = [np.rint(1e3 * split.targets[:][:, 0, 0, 2]) for split in splits]
    assert 4 * compute_minimum_distance(numbers) >= 16


def test_dependent_test_data_gets_groups():
    windows = sliding_window_view(create_noise(4000), 64)[::16]
    pairs = data.pair(windows[:140], operator=Downsample(2), axes="X", test_data=windows[150:])
    groups = data.split(pairs).test.groups
    assert (np.diff(groups) >= 0).all() and np.bincount(groups)[0] >= 4 and groups[-1] > 2


def test_sequence_too_short_for_its_gaps_says_so():
    windows = sliding_window_view(create_noise(300), 256)
    dataset, indices = split_with_indices(windows)
    assert compute_minimum_distance(indices) > 5 and "too few cases" in dataset.notes[1]


@pytest.mark.parametrize("class_count", [3, 10])
def test_class_sorted_cases_are_shuffled_and_every_split_has_every_class(class_count):
    labels = np.arange(1200) * class_count // 1200
    cases = 5 * create_noise(class_count, 8, 8)[labels] + create_noise(1200, 8, 8)
    dataset, indices = split_with_indices(cases)
    assert dataset.test.groups is None and sum(map(len, indices)) == 1200
    assert all(len(set(labels[part])) == class_count for part in indices)


@pytest.mark.parametrize("sizes", [[5] * 20, [60, 1, 2], [50, *[2] * 25]])
def test_groups_stay_within_one_split(sizes):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    dataset, indices = split_with_indices(create_noise(len(labels), 3), groups=labels)
    assert sum(len(set(labels[part])) for part in indices) == len(sizes)
    assert len(indices[0]) >= 0.8 * len(labels) and all(map(len, indices))
    np.testing.assert_array_equal(dataset.test.groups, labels[indices[2]])


def test_test_data_is_the_test_split():
    images = create_noise(23, 8, 8).astype("float32")
    dataset = data.split(data.pair(images[:20], operator=Downsample(2), test_data=images[20:]))
    np.testing.assert_array_equal(dataset.test.targets[:], images[20:])
    assert (dataset.epoch_size, len(dataset.validation), len(dataset.calibration)) == (16, 2, 2)


@pytest.mark.parametrize(
    ("axes", "shape", "operator", "minimum_distance"),
    [
        ("X", (108_000,), Downsample(4), 256),
        ("X", (600,), Downsample(2), 8),
        ("YX", (100, 700), Downsample(2), 8),
        ("YX", (60, 60), Downsample(2), 4),
        ("YX", (40, 400), Blur(2), 8),
        ("ZYX", (37, 217, 20), Downsample((4, 1, 1)), 2),
    ],
)
def test_single_case_is_split_by_position_with_gaps(axes, shape, operator, minimum_distance):
    positions = np.indices(shape)[np.argmax(shape)]
    dataset = data.split(data.pair(positions, operator=operator, axes=axes), policy=NO_AUGMENTATION)
    splits = dataset.train, dataset.validation, dataset.test
    owners = np.full(max(shape), -1)
    for index, split in enumerate(splits):
        used = np.unique(split.targets[:]).astype(int)
        assert (owners[used] == -1).all()
        owners[used] = index
    (used,) = (owners >= 0).nonzero()
    assert np.diff(used)[np.diff(owners[used]) != 0].min() > minimum_distance
    assert (owners == 0).mean() > 0.4
    if dataset.calibration is not None:
        calibration = np.unique(dataset.calibration.targets[:]).astype(int)
        assert (owners[calibration] == -1).all()
        assert (
            compute_minimum_distance([calibration, np.flatnonzero(owners == 0)[::7]])
            > minimum_distance
        )
    assert len(dataset.test.groups) == len(dataset.test)
    if len(dataset.test) > 4:
        assert len(set(dataset.test.groups)) > 1


def test_few_large_images_are_validated_by_position_in_every_training_image():
    images = np.arange(4)[:, None, None] * 1000 + np.indices((40, 400))[1]
    dataset = data.split(data.pair(images, operator=Downsample(2)), policy=NO_AUGMENTATION)
    train, validation, test = (
        np.unique(split.targets[:]) for split in (dataset.train, dataset.validation, dataset.test)
    )
    assert set(train // 1000) == set(validation // 1000) == {0, 1, 2, 3} - set(test // 1000)
    assert len(set(test // 1000)) == 1 and compute_minimum_distance([train, validation]) > 8
    calibration = np.unique(dataset.calibration.targets[:])
    assert set(calibration // 1000) == set(train // 1000)
    assert compute_minimum_distance([train, validation, calibration]) > 8


@pytest.mark.parametrize(("shape", "patch"), [((2, 8, 8), None), ((1, 300, 300), 0)])
def test_too_few_cases_that_cannot_be_split_by_position_are_refused(shape, patch):
    with pytest.raises(ValueError, match="at least 3 cases"):
        data.split(data.pair(create_noise(*shape), operator=Downsample(2)), patch=patch)
