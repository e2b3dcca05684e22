"""Models cross between backends, each of which needs a process of its own."""

import os
import subprocess
import sys

import numpy as np

TRAINABLE = ("tensorflow", "jax", "torch")
# A process for each backend saves its model, and on a line of input loads everyone's.
SCRIPT = """
import sys
import keras, numpy as np
import keras_cycle as kc
name = keras.backend.backend()
targets = np.random.default_rng(0).uniform(size=(8, 8, 8, 2)).astype("float32")
operator = kc.operators.Downsample(2)
measurements = operator(targets)
if name != "numpy":
    model = kc.build("two-cycle", measurements, targets, operator=operator, preset="tiny")
    model.run_eagerly = name == "tensorflow"
    model.train_on_batch(measurements, targets)
    model.save(f"{name}.keras")
print("saved", flush=True)
for source in input().split():
    model = keras.saving.load_model(f"{source}.keras")
    assert int(model.optimizer["generator"].iterations.numpy()) == model.position.step == 1
    np.save(f"{source}-on-{name}.npy", model.sample(measurements, 2, seed=0))
if name == "numpy":
    try:
        model.fit(measurements, targets)
    except NotImplementedError as error:
        print(error)
"""
# Compilation and idle threads would take most of the time.
ENVIRONMENT = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "OMP_NUM_THREADS": "1"}


def test_a_model_from_any_backend_gives_the_same_draws_on_every_other(tmp_path):
    processes = {
        backend: subprocess.Popen(
            [sys.executable, "-c", SCRIPT],
            cwd=tmp_path,
            env=ENVIRONMENT | {"KERAS_BACKEND": backend},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for backend in (*TRAINABLE, "numpy")
    }
    first_lines = [process.stdout.readline() for process in processes.values()]
    outputs = {name: p.communicate(" ".join(TRAINABLE))[0] for name, p in processes.items()}
    assert first_lines == ["saved\n"] * 4
    assert [process.returncode for process in processes.values()] == [0] * 4
    for source in TRAINABLE:
        expected = np.load(tmp_path / f"{source}-on-{source}.npy")
        assert expected.std(axis=1).min() > 0
        for backend in processes:
            draws = np.load(tmp_path / f"{source}-on-{backend}.npy")
            np.testing.assert_allclose(draws, expected, atol=1e-4)
    assert "Training needs gradients" in outputs["numpy"]


def test_importing_the_package_starts_no_backend():
    script = "import sys, keras_cycle as kc; kc.audit, kc.operators; print('keras' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
