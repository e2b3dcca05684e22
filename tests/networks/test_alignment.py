import keras
import numpy as np
import pytest

from keras_cycle.networks.alignment import align_condition

pytestmark = pytest.mark.backend


def create_model(condition_shape, shape):
    inputs = keras.Input(condition_shape)
    return keras.Model(inputs, align_condition(inputs, shape))


@pytest.mark.parametrize(
    ("condition_shape", "shape", "reference"),
    [
        ((15, 256, 1), (60, 256, 1), lambda x: x.repeat(4, axis=1)),
        ((12, 2), (4, 1), lambda x: x.reshape(2, 4, 6)),
        ((2, 3, 4, 1), (4, 3, 2, 1), lambda x: x.reshape(2, 2, 3, 2, 2).repeat(2, axis=1)),
        ((2, 3, 2), (5,), lambda x: x.reshape(2, 12)),
    ],
)
def test_integer_factors_align_without_weights(condition_shape, shape, reference):
    inputs = np.random.default_rng(0).normal(size=(2, *condition_shape)).astype("float32")
    model = create_model(condition_shape, shape)
    assert not model.weights
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(model(inputs)), reference(inputs))


@pytest.mark.parametrize(
    ("condition_shape", "shape", "parameter_count"),
    [
        ((6,), (7, 7, 2), (6 + 1) * 7 * 7 * 4),
        ((91, 14, 1), (32, 32, 4), 91 * 14 * 256 + (256 + 1) * 32 * 32 * 4),
        ((10,), (500, 301, 1), (10 + 1) * 72 * 43 * 4),
    ],
)
def test_learned_projection_has_bounded_size(condition_shape, shape, parameter_count):
    model = create_model(condition_shape, shape)
    assert model.count_params() == parameter_count
    assert tuple(model(np.ones((1, *condition_shape))).shape) == (1, *shape[:-1], 4)


@pytest.mark.parametrize(
    ("condition_shape", "shape", "message"),
    [
        ((182, 60, 1), (64, 64, 4), r"filtered back-projection.*\(182, 60, 1\)"),
        ((7,), (None, None, 1), "same grid"),
    ],
)
def test_unalignable_shapes_raise_value_error(condition_shape, shape, message):
    with pytest.raises(ValueError, match=message):
        create_model(condition_shape, shape)
