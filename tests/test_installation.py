"""What works with Keras and one backend alone, and what the program leaves unloaded."""

import os
import subprocess
import sys

import numpy as np
import pytest

OTHER_DEPENDENCIES = [
    *["grpc", "imagecodecs", "keras_tuner", "matplotlib", "PIL", "sklearn", "tensorboard"],
    *["tensorflow", "tifffile", "tqdm"],
]
TRAINING_SCRIPT = """
import importlib.machinery, sys
find = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = staticmethod(
    lambda name, *arguments: None if name in sys.argv[1:] else find(name, *arguments)
)
import keras, numpy as np
import keras_cycle as kc

measurements, targets = np.random.default_rng(0).normal(size=(2, 16, 2))
latent = keras.layers.Dense(2, activity_regularizer=kc.losses.BatchKLDivergence())
plain = keras.Sequential([keras.Input((2,)), latent, kc.layers.NormalizedActivation()])
plain.compile("adam", "mse")
for model in plain, kc.build("cvae", measurements, targets, preset="tiny"):
    before = [weight.numpy().copy() for weight in model.trainable_weights]
    model.fit(measurements, targets, verbose=0)
    assert any((old != new.numpy()).any() for old, new in zip(before, model.trainable_weights))
model.save("model.keras")
print(keras.saving.load_model("model.keras").sample(measurements, 3).shape)
assert not set(sys.argv[1:]) & set(sys.modules)
"""


def run_python(backend, *arguments, directory):
    environment = os.environ | {"KERAS_BACKEND": backend, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=directory, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result


@pytest.mark.parametrize(("backend", "absent"), [("jax", ["torch"]), ("torch", ["jax", "scipy"])])
def test_layers_losses_and_models_train_with_one_backend_alone(backend, absent, tmp_path):
    result = run_python(
        backend, "-c", TRAINING_SCRIPT, *OTHER_DEPENDENCIES, *absent, directory=tmp_path
    )
    assert result.stdout.strip() == "(16, 3, 2)"


def test_program_trains_on_torch_without_tensorflow_and_exits_quietly(tmp_path):
    np.save(tmp_path / "t.npy", np.random.default_rng(0).normal(size=(20, 2)))
    train = "train --data t.npy --measurements t.npy --recipe cvae --preset tiny --out run"
    arguments = ["-X", "importtime", "-m", "keras_cycle", *train.split(), "--audit_cases=0"]
    log = run_python("torch", *arguments, directory=tmp_path).stderr
    assert " keras.src" in log and " tensorflow.python" not in log
    expected_prefixes = ("import time:", "keras-cycle: warning:")
    assert [line for line in log.splitlines() if not line.startswith(expected_prefixes)] == []
    assert (tmp_path / "run" / "model.keras").exists()
