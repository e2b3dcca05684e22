import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_cycle.operators import Blur, Downsample, Mask, Matrix, Operator

seeded = settings(max_examples=40, deadline=None, derandomize=True)
dtypes = st.sampled_from(["uint8", "uint16", ">u2", "int16", "float16", "float32", "float64"])
channels = st.sampled_from([(), (1,), (3,), (5,)])


class Saturate(Operator):
    """Written as in version 0.2.0's manual, with an `__init__` that skips the base class's."""

    stride = 1

    def __init__(self):
        self.axes = "an attribute of the user's"

    def forward(self, targets):
        return np.minimum(targets, 4095)


class Spectrum(Operator):
    def forward(self, targets):
        return np.fft.fft(targets)


def create_images(shape, dtype):
    maximum = np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 60000
    return np.random.default_rng(0).uniform(0.5 * maximum, maximum, shape).astype(dtype)


@seeded
@given(st.integers(2, 5), st.integers(1, 4), st.integers(1, 4), channels, dtypes)
def test_downsample_computes_block_mean_without_overflow(factor, rows, columns, channel, dtype):
    targets = create_images((2, rows * factor, columns * factor, *channel), dtype)
    blocks = targets.astype(float).reshape(2, rows, factor, columns, factor, *channel)
    np.testing.assert_allclose(Downsample(factor)(targets), blocks.mean(axis=(2, 4)), rtol=1e-6)


@seeded
@given(st.floats(1e-6, 1e6), st.sampled_from(["downsample", "blur", "mask", "matrix"]), channels)
def test_measurements_scale_with_targets(unit, name, channel):
    targets = create_images((2, 6, 4, *channel), "float64")
    operator = {
        "downsample": Downsample(2),
        "blur": Blur(1.0),
        "mask": Mask(np.tri(6, 4)),
        "matrix": Matrix(np.tri(3, targets[0].size)),
    }[name]
    np.testing.assert_allclose(operator(unit * targets), unit * operator(targets), rtol=1e-12)


def test_blur_impulse_response_is_gaussian_within_case_and_channel():
    targets = np.zeros((2, 21, 21, 2))
    targets[0, 10, 10, 0] = 1
    profile = np.exp(-0.5 * (np.arange(-10, 11) / 1.5) ** 2) / (1.5 * np.sqrt(2 * np.pi))
    blurred = Blur(1.5)(targets)
    np.testing.assert_allclose(blurred[0, ..., 0], np.outer(profile, profile), atol=1e-5)
    assert not blurred[1].any() and not blurred[..., 1].any()


def test_matrix_flattens_in_c_order():
    targets = np.arange(12.0).reshape(1, 2, 3, 2)
    np.testing.assert_array_equal(Matrix(np.eye(12)[[1, 6]])(targets), [[1, 6]])


def test_noise_is_scaled_seeded_and_masked():
    operator, targets = Mask([1, 0], noise=3.0), np.full((20000, 2), 100.0)
    measurements = operator(targets, seed=1)
    assert measurements[:, 0].std() == pytest.approx(3.0, rel=0.02)
    assert not measurements[:, 1].any()
    np.testing.assert_array_equal(measurements, operator(targets, seed=1))
    assert (measurements != operator(targets, seed=2)).any()


def test_with_axes_binds_a_copy():
    operator = Saturate()
    bound = operator.with_axes("ZYX")
    assert (operator.get_strides(), bound.get_strides()) == ((1, 1), (1, 1, 1))
    assert (bound.axes, bound.halo_size) == (operator.axes, None)
    np.testing.assert_array_equal(bound([[[[1, 5000]]]]), [[[[1, 4095]]]])


def test_bound_operator_accepts_explicit_single_channel():
    assert Downsample(2).with_axes("X")(np.ones((3, 4, 1))).shape == (3, 2, 1)


@pytest.mark.parametrize(
    ("operator", "strides", "halo_size", "block_shape"),
    [
        (Downsample(3).with_axes("CX"), (3,), 0, (3,)),
        (Downsample((4, 1, 1)), (4, 1, 1), 0, (4, 1, 1)),
        (Blur(1.5).with_axes("ZYX"), (1, 1, 1), 6, None),
        (Mask([1, 0]), None, None, None),
        (Matrix(np.eye(2)), None, None, None),
    ],
)
def test_operator_reports_its_geometry(operator, strides, halo_size, block_shape):
    assert operator.get_strides() == strides
    assert operator.halo_size == halo_size
    assert operator.get_block_shape() == block_shape


def test_blur_halo_is_the_support_of_its_impulse_response():
    operator = Blur(1.5).with_axes("X")
    assert np.count_nonzero(operator(np.eye(31)[[15]])) == 2 * operator.halo_size + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: Downsample(1), "2 or more"),
        (lambda: Downsample(2, noise=-1), "standard deviation"),
        (lambda: Downsample(2)(np.ones((1, 5, 4))), "5 x 4"),
        (lambda: Blur(1)(np.ones((3, 4))), "--axes X"),
        (lambda: Downsample(2)(np.ones((3, 4))), "--axes X"),
        (lambda: Downsample((2, 1)).with_axes("ZYX").get_strides(), "each of the 3 spatial"),
        (lambda: Blur(1).with_axes("X")(np.ones((3, 4, 5))), "one letter for each axis"),
        (lambda: Blur(float("nan")), "positive"),
        (lambda: Mask([0.5, 1]), "only True and False"),
        (lambda: Mask([1, 0])(np.ones((2, 3))), "shape of one target"),
        (lambda: Matrix([[np.inf]]), "finite"),
        (lambda: Matrix(np.eye(2))(np.ones((1, 3))), "2 columns"),
    ],
)
def test_invalid_arguments_raise_value_error(function, message):
    with pytest.raises(ValueError, match=message):
        function()


def test_complex_output_of_a_user_operator_becomes_real_channels():
    signals = np.random.default_rng(0).normal(size=(3, 4))
    operator, expected = Spectrum().with_axes("X"), np.fft.fft(signals)
    np.testing.assert_array_equal(operator(signals), expected)
    channels = operator.measure_noise_free(signals)
    np.testing.assert_array_equal(channels, np.stack([expected.real, expected.imag], axis=-1))
