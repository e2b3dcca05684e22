import numpy as np
import pytest
import tifffile

from keras_cycle import data
from keras_cycle.operators import Downsample

RNG = np.random.default_rng(0)
MAPS = RNG.normal(size=(12, 12, 16)).astype("float32")


def create_noise(*shape):
    return RNG.normal(size=shape).astype("float32")


@pytest.mark.parametrize(
    ("shape", "grid", "axes", "is_static"),
    [
        ((12, 12, 16), "target", "YX", False),
        ((12, 6, 8, 3), "measurement", "YXC", False),
        ((12, 16), "target", "YX", True),
        ((6, 8, 2), "measurement", "YXC", True),
        ((1, 6, 8), "measurement", "YX", True),
        ((12,), "vector", "F", False),
        ((12, 5), "vector", "F", False),
    ],
)
def test_layout_follows_from_the_shape(shape, grid, axes, is_static):
    (entry,) = data.pair(MAPS, operator=Downsample(2), covariates=create_noise(*shape)).covariates
    assert (entry.grid, str(entry.source.axes), entry.is_static) == (grid, axes, is_static)


@pytest.mark.parametrize("shape", [(11,), (11, 12, 16), (12, 16, 12), (13, 16)])
def test_covariate_that_fits_nothing_is_refused(shape):
    with pytest.raises(ValueError, match="must be a field of 12 x 16 on the targets' grid, a fi"):
        data.pair(MAPS, operator=Downsample(2), covariates=create_noise(*shape))


@pytest.mark.parametrize("patch", [0, 8])
def test_covariates_are_cut_with_their_targets(patch):
    pattern, offsets = create_noise(12, 16), np.arange(12, dtype="float32")
    targets = pattern + offsets[:, None, None]
    covariates = [2 * targets, pattern, Downsample(2)(targets), offsets]
    dataset = data.split(
        data.pair(targets, operator=Downsample(2), covariates=covariates), 0, patch
    )
    for cases in (dataset.train.take(50), dataset.test.take(50)):
        doubled, static, coarse, vectors = cases.covariates
        np.testing.assert_array_equal(doubled, 2 * cases.targets)
        np.testing.assert_array_equal(static + vectors[..., None], cases.targets)
        np.testing.assert_array_equal(coarse, cases.measurements)
    assert list(dataset.static_arrays) == ["1"]


def test_test_data_needs_its_own_covariates_but_shares_static_ones():
    arguments = {"covariates": [MAPS[0], np.arange(12)], "test_data": create_noise(3, 12, 16)}
    with pytest.raises(ValueError, match=r"--test_covariates .*: 1, or 2 with the static ones"):
        data.pair(MAPS, operator=Downsample(2), **arguments)
    pairs = data.pair(MAPS, operator=Downsample(2), test_covariates=np.ones(3), **arguments)
    static, vectors = data.split(pairs).test.take(3).covariates
    np.testing.assert_array_equal(static, [MAPS[0]] * 3)
    np.testing.assert_array_equal(vectors, np.ones((3, 1)))


@pytest.mark.parametrize(("weight", "is_flipped"), [(3.0, True), (0.1, False)])
def test_flips_need_a_covariate_that_follows_the_targets(weight, is_flipped):
    targets = create_noise(60, 40, 80)
    covariate = weight * targets + create_noise(60, 40, 80)
    dataset = data.split(data.pair(targets, operator=Downsample(2), covariates=covariate), patch=32)
    assert any("orientations" in note for note in dataset.notes) == is_flipped
    cases = dataset.train.take(100)
    assert np.std(cases.covariates[0] - weight * cases.targets) == pytest.approx(1, rel=0.02)


def test_directory_of_mixed_sizes_pairs_by_stem(tmp_path):
    for index in range(6):
        image = create_noise(20 + 2 * index, 24)
        for directory, name, factor in (("maps", f"{index}_hr", 1), ("extra", f"{index}_z", 2)):
            (tmp_path / directory).mkdir(exist_ok=True)
            tifffile.imwrite(tmp_path / directory / f"{name}.tif", factor * image)
    pairs = data.read_pairs(
        tmp_path / "maps", operator=Downsample(2), covariates=tmp_path / "extra"
    )
    cases = data.split(pairs).train.take(20)
    np.testing.assert_array_equal(cases.covariates[0], 2 * cases.targets)
