"""Each linear operator against its dense matrix, which NumPy or SciPy builds independently."""

import json
import math
from typing import NamedTuple

import numpy as np
import pytest
from scipy import ndimage, stats
from skimage import transform

from keras_cycle.complex_values import to_real_channels
from keras_cycle.operators import (
    Blur,
    Compose,
    Downsample,
    Fourier,
    LinearOperator,
    Mask,
    Matrix,
    PSFBlur,
    Radon,
    serialization,
)

RNG = np.random.default_rng(0)
OBSERVED = RNG.random((4, 3, 2)) < 0.5
PSF = RNG.random((4, 3)) + 20 * np.pad([[1]], [(2, 1), (1, 1)])
MATRIX = RNG.normal(size=(5, 12))[[0, 1, 2, 3, 4, 0]]  # Rank deficient.


class Difference(LinearOperator):
    """Relies on the default pseudoinverse."""

    def forward(self, targets, xp=np):
        return targets[:, 1:] - targets[:, :-1]

    def apply_adjoint(self, measurements, target_shape, xp=np):
        return -self.forward(xp.pad(measurements, [(0, 0), (1, 1)]), xp)


class Example(NamedTuple):
    operator: LinearOperator
    target_shape: tuple
    reference: object

    def create_matrix(self):
        size = math.prod(self.target_shape)
        return self.reference(np.eye(size).reshape(size, *self.target_shape)).reshape(size, -1).T


def blur(sigma, *axes):
    return lambda x: ndimage.gaussian_filter(x, sigma, axes=axes)


def convolve(psf, *axes):
    return lambda x: ndimage.convolve(x, psf / psf.sum(), axes=axes)


def transform_centered(x, *axes):
    return np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(x, axes), axes=axes, norm="ortho"), axes)


def fourier(mask, *axes):
    """Returns the real and imaginary parts along a new last axis."""
    return lambda x: (mask * transform_centered(x, *axes))[..., None].copy().view(float)


def radon(images, angle_count):
    angles = np.linspace(0, 180, angle_count, endpoint=False)
    return np.stack([transform.radon(x, angles, circle=False, preserve_range=True) for x in images])


EXAMPLES = {
    "fourier-X": Example(Fourier([0, 1, 1, 1, 1]), (5,), fourier([0, 1, 1, 1, 1], 1)),
    "fourier-YX": Example(Fourier(OBSERVED[..., 0]), (4, 3), fourier(OBSERVED[..., 0], 1, 2)),
    "fourier-CZYX": Example(
        Fourier(OBSERVED).with_axes("CZYX"),
        (2, 4, 3, 2),
        lambda x: np.moveaxis(fourier(OBSERVED, 2, 3, 4)(x), -1, 2).reshape(-1, 4, 4, 3, 2),
    ),
    "radon-CYX": Example(
        Radon(2).with_axes("CYX"), (2, 4, 4), lambda x: np.stack([radon(c, 2) for c in x])
    ),
    "psf-YXC": Example(PSFBlur(PSF), (5, 4, 2), convolve(PSF, 1, 2)),
    "psf-CX": Example(PSFBlur(PSF[:, 1]).with_axes("CX"), (2, 6), convolve(PSF[:, 1], 2)),
    "compose": Example(
        Compose(Blur(0.6), Downsample(2)).with_axes("X"),
        (8,),
        lambda x: blur(0.6, 1)(x).reshape(-1, 4, 2).mean(2),
    ),
    "downsample-X": Example(
        Downsample(3).with_axes("X"), (6,), lambda x: x.reshape(-1, 2, 3).mean(2)
    ),
    "downsample-CYX": Example(
        Downsample(2).with_axes("CYX"),
        (3, 2, 4),
        lambda x: x.reshape(-1, 3, 1, 2, 2, 2).mean((3, 5)),
    ),
    "downsample-ZYX": Example(
        Downsample((4, 1, 2)), (4, 3, 4), lambda x: x.reshape(-1, 1, 4, 3, 2, 2).mean((2, 5))
    ),
    "blur-XC": Example(Blur(2.0).with_axes("XC"), (6, 2), blur(2.0, 1)),
    "blur-YXC": Example(Blur(0.6), (5, 4, 2), blur(0.6, 1, 2)),
    "blur-CZYX": Example(Blur(0.5).with_axes("CZYX"), (2, 3, 4, 2), blur(0.5, 2, 3, 4)),
    "mask-F": Example(Mask([1, 0, 1]), (3,), lambda x: x * [1, 0, 1]),
    "mask-XC": Example(Mask([1, 0]).with_axes("XC"), (2, 2), lambda x: x * [[1], [0]]),
    "mask-CZYX": Example(Mask(OBSERVED).with_axes("CZYX"), (2, 4, 3, 2), lambda x: x * OBSERVED),
    "matrix": Example(Matrix(MATRIX), (2, 3, 2), lambda x: x.reshape(len(x), -1) @ MATRIX.T),
    "difference": Example(Difference(), (7,), np.diff),
}


@pytest.fixture(params=EXAMPLES)
def example(request):
    return EXAMPLES[request.param]


@pytest.fixture(params=["numpy", pytest.param("keras", marks=pytest.mark.backend)])
def apply(request, example):
    """Calls an operator's method in one namespace, on float32 values."""

    axes = example.operator.get_axes(example.target_shape)

    def apply_method(method, values, *arguments):
        values = values.astype("float32")
        if request.param == "numpy":
            outputs = to_real_channels(method(values, *arguments), axes)
        else:
            from keras import ops

            outputs = ops.convert_to_numpy(method(ops.array(values), *arguments, xp=ops))
        assert outputs.dtype == "float32"
        return outputs

    return apply_method


def test_forward_adjoint_and_pseudoinverse_match_dense_matrix(example, apply):
    operator, shape, matrix = example.operator, example.target_shape, example.create_matrix()
    rng = np.random.default_rng(1)
    targets = rng.normal(size=(3, *shape))
    expected = example.reference(targets)
    forward = apply(operator.forward, targets)
    np.testing.assert_allclose(forward, expected, atol=1e-5)

    measurements = rng.normal(size=expected.shape)  # Not in the operator's range.
    measurements[0] = 0
    rows = measurements.reshape(3, -1)
    adjoint = apply(operator.apply_adjoint, measurements, shape)
    np.testing.assert_allclose(adjoint, (rows @ matrix).reshape(3, *shape), atol=1e-5)
    assert np.vdot(forward, measurements) == pytest.approx(np.vdot(targets, adjoint), abs=1e-4)

    expected = (rows @ np.linalg.pinv(matrix, rtol=1e-3).T).reshape(3, *shape)
    solution = apply(operator.apply_pseudoinverse, measurements, shape)
    np.testing.assert_allclose(solution, expected, atol=1e-5 * abs(expected).max())

    normal_matrix = matrix.T @ matrix + 0.3 * np.eye(matrix.shape[1])
    expected = np.linalg.solve(normal_matrix, (rows @ matrix).T).T.reshape(3, *shape)
    solution = apply(operator.apply_regularized_inverse, measurements, shape, 0.3)
    np.testing.assert_allclose(solution, expected, atol=1e-4)


def test_config_round_trips_through_json(example):
    operator, targets = example.operator, RNG.normal(size=(2, *example.target_shape))
    if isinstance(operator, Compose):
        restored = serialization.deserialize(
            json.loads(json.dumps(serialization.serialize(operator)))
        )
    else:
        restored = type(operator).from_config(json.loads(json.dumps(operator.get_config())))
    assert restored.axis_spec == operator.axis_spec
    np.testing.assert_array_equal(restored(targets), operator(targets))


@pytest.mark.parametrize("shape", [(16, 16), (15, 15), (9, 14), (12, 7)])
def test_radon_matches_scikit_image(shape):
    images = RNG.random((2, *shape))
    np.testing.assert_allclose(Radon(7)(images), radon(images, 7), atol=1e-9)


def test_fourier_is_complex_with_noise_on_measured_coefficients_only():
    mask, images = OBSERVED[..., 0], RNG.normal(size=(4000, 4, 3))
    expected = mask * transform_centered(images, 1, 2)
    np.testing.assert_allclose(Fourier(mask)(images), expected, atol=1e-12)
    noise = Fourier(mask, noise=0.5)(images, seed=0) - expected
    for part in noise.real, noise.imag:
        np.testing.assert_allclose(part.std(axis=0), 0.5 * mask, atol=0.02)


def test_composition_gives_strides_and_halo_of_its_stages():
    operator = Compose([Downsample(2), Blur(1.0), Downsample((3, 1), noise=0.1)])
    assert (operator.get_strides(), operator.halo_size, operator.noise) == ((6, 2), 8, 0.1)
    assert Compose(Blur(1.0), Radon(3)).get_strides() is None


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda x: Fourier(np.tri(4, 5))(x), r"one target, \(5, 4\). Received: \(4, 5\)"),
        (lambda x: Fourier([1, 0, 1, 0]).with_axes("YX")(x), r"Received: \(4,\)"),
        (lambda x: Radon(3).with_axes("XC")(x), "Radon needs images"),
        (lambda x: PSFBlur([1, 2]).with_axes("YX")(x), "one axis for each spatial axis"),
        (lambda x: PSFBlur([1, -2]), "positive sum"),
        (lambda x: Compose(Blur(1, noise=1), Radon(3)), "Only the last"),
        (lambda x: Blur(1, poisson_gain=1)(-x), "photon rates"),
    ],
)
def test_invalid_arguments_raise_value_error(measure, message):
    with pytest.raises(ValueError, match=message):
        measure(np.ones((2, 5, 4)))


def test_photon_noise_has_poisson_distribution():
    operator = Downsample(2, poisson_gain=4).with_axes("X")
    counts = operator(np.full((20_000, 2), 6.0), seed=0).ravel() / 4
    frequencies = (counts[:, None] == np.arange(8)).mean(axis=0)
    np.testing.assert_allclose(frequencies, stats.poisson(1.5).pmf(np.arange(8)), atol=0.01)
    operator = Downsample(2, noise=3, poisson_gain=4).with_axes("X")
    assert operator(np.full((20_000, 2), 6.0), seed=0).var() == pytest.approx(4 * 6 + 9, rel=0.03)
