import keras
import numpy as np
import pytest

from keras_cycle.optimizers import Muon

pytestmark = pytest.mark.backend


def compute_first_step(optimizer, gradient, name):
    variable = keras.Variable(np.zeros_like(gradient), name=name)
    optimizer.apply([keras.ops.convert_to_tensor(gradient)], [variable])
    return -variable.numpy()


@pytest.mark.parametrize("shape", [(3, 3, 8, 16), (16, 72)])
def test_a_kernel_moves_along_its_gradients_singular_vectors(shape):
    gradient = np.random.default_rng(0).normal(size=shape).astype("float32")
    step = compute_first_step(Muon(1.0), gradient, "kernel").reshape(-1, shape[-1]) / (
        0.2 * 72**0.5
    )
    left, _, right = np.linalg.svd(gradient.reshape(step.shape), full_matrices=False)
    in_that_basis = left.T @ step @ right.T
    np.testing.assert_allclose(in_that_basis, np.diag(in_that_basis.diagonal()), atol=1e-4)
    np.testing.assert_allclose(in_that_basis.diagonal(), 0.95, atol=0.3)


def test_a_bias_moves_as_under_adam():
    gradient = np.array([3.0, -0.01], "float32")
    np.testing.assert_allclose(
        compute_first_step(Muon(0.1), gradient, "bias"), [0.1, -0.1], rtol=1e-3
    )


@pytest.mark.parametrize(("shape", "expected_ratio"), [((480, 2), 0.05), ((2048, 16), 0.25)])
def test_scale_by_fan_in_shortens_the_steps_of_wide_matrices(shape, expected_ratio):
    gradient = np.random.default_rng(0).normal(size=shape).astype("float32")
    plain, scaled = (
        compute_first_step(Muon(0.1, scale_by_fan_in=is_scaled), gradient, "kernel")
        for is_scaled in (False, True)
    )
    np.testing.assert_allclose(scaled, expected_ratio * plain, rtol=1e-4, atol=1e-7)
