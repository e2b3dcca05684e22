import unicodedata

import numpy as np
import pytest
import tifffile
from PIL import Image

from keras_cycle import data
from keras_cycle.axes import AxisSpec
from keras_cycle.operators import Downsample, Fourier, Matrix


def create_noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@pytest.fixture
def directories(tmp_path):
    sharp, blurred = tmp_path / "sharp", tmp_path / "blurred"
    sharp.mkdir(), blurred.mkdir()
    for value, stem in enumerate(["b 10", "é", "b 2", "f"]):
        tifffile.imwrite(sharp / f"{stem}.TIF", np.full((4, 4), value, "float32"))
        picture = Image.fromarray(np.full((2, 2), value, "uint8"))
        picture.save(blurred / f"{unicodedata.normalize('NFD', stem)}.png")
    return sharp, blurred


def test_directories_pair_by_normalized_stem(directories):
    pairs = data.read_pairs(*directories)
    np.testing.assert_array_equal(pairs.targets.array[:, 0, 0], pairs.measurements.array[:, 0, 0])


@pytest.mark.parametrize("has_mixed_sizes", [False, True])
@pytest.mark.parametrize("endings", [("_hr", "_lr"), ("", "x2")])
def test_files_pair_without_their_common_endings(tmp_path, endings, has_mixed_sizes):
    # These sort differently on the two sides.
    for value, stem in enumerate(["a", "a_i", "b1", "b11"]):
        for ending, side in zip(endings, (4, 2), strict=True):
            (tmp_path / str(side)).mkdir(exist_ok=True)
            image = np.full((side, side * (1 + value * has_mixed_sizes)), value, "uint8")
            Image.fromarray(image).save(tmp_path / str(side) / f"{stem}{ending}.png")
    pairs = data.read_pairs(tmp_path / "4", f"{tmp_path}/*/*{endings[1]}.png")
    sides = pairs.targets, pairs.measurements
    targets, measurements = ([case[0, 0] for case in side.values[:]] for side in sides)
    assert targets == measurements and sorted(targets) == [0, 1, 2, 3]
    assert pairs.measurements.names[targets.index(1)] == f"a_i{endings[1]}"


def test_numbers_are_not_cut_as_part_of_a_common_ending(tmp_path):
    for value, stem in enumerate(["01_hr", "11_hr", "21_hr", "02_lr", "12_lr", "22_lr"]):
        Image.fromarray(np.full((2, 2), value, "uint8")).save(tmp_path / f"{stem}.png")
    with pytest.raises(ValueError, match=r"01_hr\.png has no match"):
        data.read_pairs(tmp_path / "*_hr.png", tmp_path / "*_lr.png")


def test_unmatched_files_are_named(directories):
    (directories[1] / "f.png").rename(directories[1] / "g.png")
    with pytest.raises(ValueError, match=r"f\.TIF has no match.*g\.png"):
        data.read_pairs(*directories)


def test_directory_is_not_paired_with_an_array(directories):
    with pytest.raises(ValueError, match="two directories"):
        data.pair(data.read(directories[0]), create_noise(4, 2, 2))


def test_file_with_infinity_is_named(directories):
    image = create_noise(4, 4)
    image[0] = np.inf
    tifffile.imwrite(directories[0] / "f.TIF", image)
    with pytest.raises(ValueError, match=r"f\.TIF must be finite\. Received: 4 infinite"):
        data.read_pairs(*directories)


@pytest.mark.parametrize(
    ("target_shape", "measurement_shape", "cause"),
    [
        ((2, 4), (2, 2), "at least 3 cases"),
        ((5, 4), (4, 2), "5 cases in targets, and 4 in measurements"),
        ((5, 4), None, "--measurements, or an --operator"),
        ((5, 1, 8, 8), (5, 2), "channels-first"),
        ((5, 3, 20, 31), (5, 2), "channels-first"),
        ((5, 2, 20, 20, 20), (5, 2), "channels-first.*CZYX"),
        ((5, 8, 8, 1), (5, 1, 4, 4), "measurements looks channels-first"),
        ((5, 4, 4, 4, 4, 1), (5, 2), "at most three spatial axes"),
        ((200, 300, 3), (200, 2), "--axes.*one colour image, give --axes YXC"),
        ((5, 32, 32, 32), (5, 2), "--axes.*ZYX for volumes"),
        ((5, 1000, 2), (5, 2), "--axes.*XC for signals"),
    ],
)
def test_invalid_shapes_are_refused_with_the_cause(target_shape, measurement_shape, cause):
    with pytest.raises(ValueError, match=cause):
        measurements = measurement_shape and create_noise(*measurement_shape)
        data.pair(create_noise(*target_shape), measurements)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((8, 8, 31), "YXC"), *[(s, None) for s in [(4, 4, 8), (10, 14, 12), (4, 12, 3), (2, 2, 3)]]],
)
def test_channels_last_is_not_taken_for_channels_first(shape, axes):
    dataset = data.split(data.pair(create_noise(5, *shape), operator=Downsample(2), axes=axes))
    assert (dataset.epoch_size, *dataset.train.targets.shape[1:]) == (3, *shape)


@pytest.mark.parametrize(
    ("axes", "target_shape", "measurement_shape", "measurement_axes", "case_count"),
    [
        ("X", (400,), (100,), "X", 1),
        ("X", (5, 400), (5, 100), "X", 5),
        ("XC", (400, 2), (100,), "X", 1),
        ("XC", (400, 2), (100, 2), "XC", 1),
        ("YXC", (60, 40, 3), (30, 20), "YX", 1),
        ("YX", (5, 8, 8), (5, 3), "F", 5),
        ("CYX", (5, 3, 8, 8), (5, 3, 4, 4), "CYX", 5),
        ("ZYX", (40, 20, 20), (10, 20, 20), "ZYX", 1),
    ],
)
def test_measurements_follow_the_axes_of_the_targets(
    axes, target_shape, measurement_shape, measurement_axes, case_count
):
    pairs = data.pair(create_noise(*target_shape), create_noise(*measurement_shape), axes=axes)
    assert (str(pairs.axes), str(pairs.measurement_axes)) == (axes, measurement_axes)
    assert len(pairs.targets) == len(pairs.measurements) == case_count


def test_operator_is_bound_and_determines_the_measurement_axes():
    pairs = data.pair(create_noise(5, 2, 8), operator=Downsample(2), axes="CX")
    assert (pairs.operator.get_strides(), str(pairs.measurement_axes)) == ((2,), "CX")
    pairs = data.pair(create_noise(5, 6, 6), operator=Matrix(np.eye(3, 36)))
    assert str(pairs.measurement_axes) == "F"


@pytest.mark.parametrize(("axes", "shape"), [("X", (6,)), ("YXC", (6, 5, 2)), ("CYX", (2, 6, 5))])
def test_complex_measurements_equal_the_operators_real_channels(axes, shape):
    targets = create_noise(9, *shape)
    operator = Fourier(np.ones(AxisSpec(axes).get_spatial_shape(shape))).with_axes(axes)
    given, simulated = (
        data.split(data.pair(targets, measurements, operator=operator, axes=axes)).test
        for measurements in (operator(targets), None)
    )
    assert given.measurements[:].size == 2 * given.targets[:].size
    np.testing.assert_allclose(given.measurements[:], simulated.measurements[:], atol=1e-5)


def test_two_single_image_files_pair_whatever_their_names(tmp_path):
    image = create_noise(200, 64)
    tifffile.imwrite(tmp_path / "sharp.tif", image)
    tifffile.imwrite(tmp_path / "coarse.tif", image[::2, ::2])
    test = data.split(data.read_pairs(tmp_path / "sharp.tif", tmp_path / "coarse.tif")).test
    np.testing.assert_array_equal(test.measurements[:], test.targets[:][:, ::2, ::2])


def test_axes_must_agree_with_those_that_a_file_names(tmp_path):
    Image.fromarray(np.arange(192, dtype="uint8").reshape(8, 8, 3)).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png names, YXC\. Received: ZYX"):
        data.read_pairs(tmp_path / "a.png", operator=Downsample(2), axes="ZYX")


def test_groups_and_test_data_add_digests_only_when_given(tmp_path):
    values, labels = create_noise(6, 4), list("aabbcc")
    (tmp_path / "groups.txt").write_text("\n".join(labels) + "\n")
    np.save(tmp_path / "groups.npy", labels)
    plain = data.pair(values, values).digests
    assert list(plain) == ["targets", "measurements"]
    from_list, *from_files = (
        data.pair(values, values, groups=groups).digests
        for groups in (labels, tmp_path / "groups.txt", str(tmp_path / "groups.npy"))
    )
    assert from_files == [from_list] * 2 and from_list.items() > plain.items()
    with_test = data.pair(values, values, test_data=-values, test_measurements=-values).digests
    assert set(with_test) - set(plain) == {"test_targets", "test_measurements"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"groups": [0, 1, 2]}, r"each of the 6 cases\. Received: shape \(3,\)"),
        ({"groups": [0, 1] * 3}, "at least 3 distinct labels"),
        ({"test_measurements": create_noise(2, 4, 4)}, "needs --test_data"),
        ({"test_data": create_noise(6, 8, 8)}, "must differ from --data"),
        ({"test_data": create_noise(2, 6, 6)}, "training cases' shape, 8 x 8. Received: 6 x 6"),
        (
            {"test_data": create_noise(2, 8, 8), "test_measurements": create_noise(2, 4, 4)},
            "only if, the training data has measurements",
        ),
    ],
)
def test_invalid_groups_and_test_data_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        data.split(data.pair(create_noise(6, 8, 8), operator=Downsample(2), **arguments), patch=0)
