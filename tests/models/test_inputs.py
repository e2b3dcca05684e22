import keras
import numpy as np
import pytest

from keras_cycle import data
from keras_cycle.axes import AxisSpec
from keras_cycle.models.inputs import check_arrays, check_training_arrays

VALUES = np.random.default_rng(0).normal(size=(20, 6, 6))
IS_MISSING = VALUES > 0.7
FEATURES = AxisSpec("F")


@pytest.mark.parametrize("role", ["measurements", "targets"])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.where(IS_MISSING, 1e20, VALUES), r"holds the fill value 1e\+20"),
        (np.where(IS_MISSING, -999, VALUES), "holds the fill value -999"),
        (np.where(IS_MISSING, np.inf, VALUES), f"must be finite. Received: {IS_MISSING.sum()} inf"),
        (np.where(IS_MISSING, 1e20 * VALUES, VALUES), "is too large for float32"),
        (VALUES.astype("complex64"), "must hold real numbers.*complex64"),
    ],
)
def test_invalid_values_are_refused_with_their_role(role, values, cause):
    with pytest.raises(ValueError, match=f"{role} {cause}"):
        check_arrays(**{"measurements": VALUES, "targets": VALUES, role: values})


@pytest.mark.parametrize("convert", [np.ma.array, list])
def test_masked_values_become_nan(convert):
    (array,) = check_arrays(convert(np.ma.array(VALUES, mask=IS_MISSING)), None)
    np.testing.assert_array_equal(array, np.where(IS_MISSING, np.nan, VALUES))


def test_infinity_on_disk_is_refused(tmp_path):
    np.save(tmp_path / "values.npy", np.where(IS_MISSING, np.inf, VALUES))
    memory_map = np.load(tmp_path / "values.npy", mmap_mode="r")
    for values in (memory_map, data.read(tmp_path / "values.npy").array):
        with pytest.raises(ValueError, match="measurements must be finite"):
            check_arrays(values, None)


@pytest.mark.parametrize("convert", [np.ma.array, np.ndarray.tolist, keras.ops.convert_to_tensor])
def test_array_likes_become_plain_arrays(convert):
    (array,) = check_arrays(convert(VALUES), None)
    assert type(array) is np.ndarray
    np.testing.assert_allclose(array, VALUES, rtol=1e-6)


def test_lazy_arrays_stay_lazy():
    train = data.split(data.pair(VALUES, VALUES)).train
    measurements, targets = check_arrays(train.measurements, train.targets)
    assert measurements is train.measurements and targets is train.targets


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (VALUES[:2, 0], "at least 8 training cases.*Received: 2"),
        (1e20 * VALUES[:, 0], "targets is too large for float32"),
        (VALUES[:, 0, :2] * [1, 10] + [0, 1.7e9], "Column 1 of targets .* float32"),
    ],
)
def test_unlearnable_training_arrays_are_refused(targets, cause):
    with pytest.raises(ValueError, match=cause):
        check_training_arrays(VALUES[: len(targets), 0], targets, FEATURES, FEATURES)


def test_one_image_is_enough_to_train_and_its_measurement_is_checked():
    axes = AxisSpec("YX")
    check_training_arrays(VALUES[:1], VALUES[:1], axes, axes)
    with pytest.raises(ValueError, match=r"Channel 0 of measurements .* float32"):
        check_training_arrays(300_000 + 0.01 * VALUES[:1], VALUES[:1], axes, axes)
