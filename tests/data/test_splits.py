"""The contents of the splits: patches, pooling, measurements and noise."""

import math
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from keras_cycle import data
from keras_cycle.axes import AxisSpec
from keras_cycle.data import sources
from keras_cycle.operators import Blur, Downsample, Mask, Operator

NO_AUGMENTATION = data.SplitPolicy(augment=False)


class Difference(Operator):
    """A shift-invariant operator that does not state its halo."""

    stride = 1

    def forward(self, targets):
        return targets - np.pad(targets, ((0, 0), (3, 0), (0, 0)))[:, :-3]


def create_noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def read_as_directory(images):
    with tempfile.TemporaryDirectory() as directory:
        for index, image in enumerate(images):
            photometric = "rgb" if image.ndim == 3 else None
            tifffile.imwrite(Path(directory, f"{index}.tif"), image, photometric=photometric)
        return data.read(directory)


def create_coordinate_image(index, height, width):
    """Returns an image whose channels hold `index`, the row and the column."""
    rows, columns = np.indices((height, width))
    return np.dstack([np.full_like(rows, index), rows, columns]).astype("uint16")


def compute_block_means(batch, factors):
    """Averages `(cases, *spatial, channels)` over blocks, dropping any incomplete ones."""
    axes = tuple(range(1, len(factors) + 1))
    blocks = sliding_window_view(batch, factors, axes)[:, *(slice(0, None, f) for f in factors)]
    return blocks.mean(axis=tuple(range(-len(factors), 0)))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(20, 110), st.integers(20, 110)), min_size=2, max_size=4),
    st.integers(2, 4),
    st.booleans(),
)
def test_patches_align_cover_the_training_images_and_do_not_leak(sizes, factor, is_paired):
    sizes, factors = [(131, 77), *sizes], (factor, factor)
    images = [create_coordinate_image(index, *size) for index, size in enumerate(sizes)]
    if is_paired:
        means = (compute_block_means(image[None], factors)[0] for image in images)
        pairs = data.pair(read_as_directory(images), read_as_directory(means))
    else:
        pairs = data.pair(read_as_directory(images), operator=Downsample(factor))
    dataset = data.split(pairs, policy=data.SplitPolicy(validate_by_position=False, augment=False))
    patch_shape, owners = np.broadcast_to(dataset.patch, 2), []
    for split in filter(
        None, (dataset.train, dataset.validation, dataset.test, dataset.calibration)
    ):
        targets = split.targets[:]
        assert targets.shape == split.targets.shape == (len(split), *patch_shape, 3)
        expected = compute_block_means(targets, factors)
        np.testing.assert_allclose(split.measurements[:], expected, rtol=1e-6)
        owners.append(set(targets[:, 0, 0, 0].astype(int)))
        addresses = np.ravel_multi_index(targets.reshape(-1, 3).astype(int).T, (5, 140, 140))
        if split is dataset.train:
            pixel_count = sum(np.prod(np.array(sizes[i]) // factor * factor) for i in owners[0])
            assert len(np.unique(addresses)) == pixel_count
        else:
            assert len(np.unique(addresses)) == len(addresses)
            np.testing.assert_array_equal(split.groups, targets[:, 0, 0, 0])
    assert sorted(index for owner in owners for index in owner) == list(range(len(images)))


@pytest.mark.parametrize("is_paired", [False, True])
@pytest.mark.parametrize(
    ("letters", "shape", "factors"),
    [
        ("X", (5003,), (4,)),
        ("XC", (3001, 2), (2,)),
        ("CX", (2, 3001), (2,)),
        ("YXC", (18, 432, 2), (2, 2)),
        ("YX", (61, 256), (4, 1)),
        ("CYX", (3, 71, 90), (2, 2)),
        ("ZYX", (41, 20, 19), (4, 1, 1)),
        ("CZYX", (2, 21, 40, 19), (2, 2, 2)),
    ],
)
def test_default_patches_align_at_every_rank_and_layout(letters, shape, factors, is_paired):
    axes, cases = AxisSpec(letters), create_noise(3, *shape)

    def measure(batch):
        return axes.from_canonical(compute_block_means(axes.to_canonical(batch, np), factors), np)

    arguments = {"measurements": measure(cases)} if is_paired else {"operator": Downsample(factors)}
    dataset = data.split(data.pair(cases, axes=axes, **arguments), policy=data.SplitPolicy())
    for split in (dataset.train.take(40), dataset.test.take(40)):
        np.testing.assert_allclose(split.measurements, measure(split.targets), atol=1e-6)
        assert 256 <= math.prod(axes.get_spatial_shape(split.measurements.shape[1:])) <= 512
    repeated = data.split(data.pair(cases, axes=axes, **arguments), patch=dataset.patch)
    assert repeated.test.targets.shape == dataset.test.targets.shape


@pytest.mark.parametrize("patch", [0, 4])
@pytest.mark.parametrize(("letters", "shape"), [("CX", (2, 43)), ("ZYX", (9, 13, 8))])
def test_pooling_and_cropping_follow_the_axes(letters, shape, patch):
    axes, cases = AxisSpec(letters), create_noise(3, *shape)
    pairs = data.pair(cases, operator=Downsample(2), pool=2, axes=axes)
    first = axes.to_canonical(data.split(pairs, patch=patch).test.targets[:1], np)[0]
    pooled = compute_block_means(axes.to_canonical(cases, np), (2,) * axes.spatial_rank)
    sides = [patch or side // 2 * 2 for side in pooled.shape[1:-1]]
    assert any(np.allclose(first, case[*map(slice, sides)], atol=1e-6) for case in pooled)


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize("operator", [Blur(2), Difference()], ids=["blur", "unknown halo"])
def test_measurement_patches_are_cut_from_the_whole_measurement(operator, is_resident, monkeypatch):
    if not is_resident:
        monkeypatch.setattr(sources, "_MAX_RESIDENT_BYTES", 0)
    images = [create_noise(*shape) for shape in [(100, 90), (20, 130), (70, 25), (99, 101)]]
    measurements = read_as_directory(operator(image[None])[0] for image in images)
    computed, expected = (
        data.split(data.pair(read_as_directory(images), **arguments), policy=NO_AUGMENTATION)
        for arguments in ({"operator": operator}, {"measurements": measurements})
    )
    for name in ("train", "validation", "test"):
        actual = getattr(computed, name).measurements[:]
        np.testing.assert_allclose(actual, getattr(expected, name).measurements[:], atol=1e-6)


def test_patches_of_a_large_file_equal_those_cut_in_memory(tmp_path, monkeypatch):
    def read_patches():
        pairs = data.read_pairs(tmp_path / "a.npy", operator=Downsample(2), axes="CYX")
        return data.split(pairs, policy=NO_AUGMENTATION).train.targets[:]

    np.save(tmp_path / "a.npy", create_noise(6, 2, 70, 90))
    expected = read_patches()
    monkeypatch.setattr(sources, "_MAX_RESIDENT_BYTES", 0)
    np.testing.assert_array_equal(read_patches(), expected)


def test_policy_of_version_0_2_0_keeps_its_patches_and_measurements():
    policy = data.SplitPolicy(*[False] * 6)
    blurred = data.split(data.pair(create_noise(4, 20, 200), operator=Blur(2)), policy=policy)
    assert (blurred.patch, len(blurred.train), len(blurred.validation)) == (16, 2 * 2 * 24, 12)
    np.testing.assert_array_equal(blurred.train.measurements[:], Blur(2)(blurred.train.targets[:]))
    thin = data.pair(create_noise(4, 18, 432), operator=Downsample(2))
    assert data.split(thin, policy=policy).patch is None


@pytest.mark.parametrize(
    ("size", "operator", "patch", "shape"),
    [
        ((64, 64), Downsample(2), None, (64, 64)),
        ((27, 31), Downsample(2), None, (26, 30)),
        ((65, 90), Downsample(2), None, (32, 32)),
        ((65, 90), Downsample(2), 0, (64, 90)),
        ((40, 40), Downsample(2), 12, (12, 12)),
        ((80, 80), Blur(1), None, (32, 32)),
        ((80, 80), Mask(np.tri(80)), None, (80, 80)),
        ((1024,), Downsample(2), None, (1024,)),
        ((32, 32, 32), Downsample(2), None, (32, 32, 32)),
    ],
)
def test_only_large_cases_with_a_shift_invariant_operator_are_cut(size, operator, patch, shape):
    pairs = data.pair(create_noise(4, *size), operator=operator, axes="ZYX"[-len(size) :])
    assert data.split(pairs, 0, patch, policy=NO_AUGMENTATION).train.targets[[0, 1]].shape == (
        (2, *shape)
    )


@pytest.mark.parametrize("is_local", [True, False])
def test_patches_of_pairs_that_are_not_local_get_a_note(is_local):
    images = create_noise(4, 80, 80)
    measurements = images + 0.1 * images[::-1] if is_local else np.fft.fft2(images).real
    notes = data.split(data.pair(images, measurements), policy=NO_AUGMENTATION).notes
    assert any("tomography" in note for note in notes) != is_local


def test_small_pairs_of_odd_sizes_are_not_cropped():
    train = data.split(data.pair(create_noise(4, 27, 27), create_noise(4, 14, 14))).train
    assert (train.targets.shape, train.measurements.shape) == ((2, 27, 27), (2, 14, 14))


def test_noise_repeats_for_a_batch_and_differs_between_batches_and_splits():
    dataset = data.split(data.pair(create_noise(30, 8, 8), operator=Downsample(2, noise=1)))

    def extract_noise(split, indices):
        return split.measurements[indices] - Downsample(2)(split.targets[indices])

    first = extract_noise(dataset.train, [0, 1])
    np.testing.assert_array_equal(first, extract_noise(dataset.train, [0, 1]))
    assert abs(first[0] - extract_noise(dataset.train, [0, 2])[0]).mean() > 0.5
    assert abs(first - extract_noise(dataset.test, [0, 1])).mean() > 0.5
    assert dataset.train.targets.is_deterministic
    assert not dataset.train.measurements.is_deterministic


def test_split_of_decoded_images_can_be_pickled():
    pairs = data.pair(read_as_directory(create_noise(3, 70, 70)), operator=Blur(1, noise=0.1))
    measurements = data.split(pairs).train.measurements
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(measurements))[:3], measurements[:3])


def test_given_measurements_must_agree_with_a_given_operator():
    targets = (1000 + 100 * create_noise(20, 8, 8)).astype("uint16")
    exact = Downsample(2)(targets)

    def split(measurements, operator):
        return data.split(data.pair(targets, measurements, operator=operator, axes="YX"))

    split(exact.astype("uint16"), Downsample(2))
    split(exact + 20 * create_noise(20, 4, 4), Downsample(2, noise=20))
    with pytest.raises(ValueError, match="state their noise"):
        split(exact + 20 * create_noise(20, 4, 4), Downsample(2))
    with pytest.raises(ValueError, match="state their noise"):
        split(targets[:, ::2, ::2], Downsample(2))
    with pytest.raises(ValueError, match=r"measurements of 2 x 2\. Received: 4 x 4"):
        split(exact, Downsample(4))


def test_sizes_that_cannot_be_cut_name_the_file():
    images = [create_coordinate_image(index, 40 + 2 * index, 40) for index in range(3)]
    targets = read_as_directory(images)
    misaligned = read_as_directory([images[0][::2, ::2], images[1][::2, ::2], images[2][:9, :9]])
    with pytest.raises(ValueError, match=r"whole multiple.*2\.tif"):
        data.split(data.pair(targets, misaligned))
    with_small_image = read_as_directory([*images, create_coordinate_image(3, 6, 6)])
    with pytest.raises(ValueError, match=r"hold a patch of 8 x 8 samples.*6 x 6 for .*3\.tif"):
        data.split(data.pair(with_small_image, operator=Downsample(2)))
    with pytest.raises(ValueError, match="mixed sizes"):
        data.split(data.pair(targets, operator=Mask(np.tri(40))))
