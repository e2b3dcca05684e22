"""The description of the device, and matrix products at full precision."""

import subprocess

import keras
import numpy as np
import pytest

from keras_cycle import backend

pytestmark = pytest.mark.backend


@pytest.mark.parametrize(
    ("is_cpu_only", "driver_output", "expected"),
    [
        (True, "NVIDIA H100\nNVIDIA A100\n", "NVIDIA H100"),
        (True, FileNotFoundError(), None),
        (True, subprocess.CalledProcessError(9, "nvidia-smi"), None),
        (False, "NVIDIA H100\n", None),
    ],
)
def test_describe_device_names_an_unused_gpu(is_cpu_only, driver_output, expected, monkeypatch):
    def run_driver_query(command, **options):
        if isinstance(driver_output, Exception):
            raise driver_output
        return subprocess.CompletedProcess(command, 0, driver_output)

    monkeypatch.setattr(backend, "is_cpu_only", lambda: is_cpu_only)
    monkeypatch.setattr(subprocess, "run", run_driver_query)
    assert backend.describe_device()["unused_gpu"] == expected


def test_describe_device_names_the_device_of_new_tensors():
    description = backend.describe_device()
    assert description["backend"] == keras.backend.backend()
    is_on_cpu = "cpu" in str(keras.ops.zeros(1).device).lower()
    assert (description["device"] == "cpu") == is_on_cpu == backend.is_cpu_only()


def test_matmul_full_precision_matches_float64_in_value_and_gradient():
    rng = np.random.default_rng(0)
    a = rng.normal(290, 5, (64, 128)).astype("float32")
    b = rng.uniform(1, 2, (128, 64)).astype("float32")
    product = keras.ops.convert_to_numpy(backend.matmul_full_precision(a, b))
    assert product.dtype == np.float32
    np.testing.assert_allclose(product, a.astype(float) @ b, rtol=2e-6)
    gradient = backend.input_gradient(
        lambda x: backend.matmul_full_precision(x, b), keras.ops.convert_to_tensor(a)
    )
    np.testing.assert_allclose(keras.ops.convert_to_numpy(gradient)[0], b.sum(axis=1), rtol=2e-6)
