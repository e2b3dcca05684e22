"""What only a GPU can show. tests/run-gpu runs these on each backend."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import backend

pytestmark = [
    pytest.mark.backend,
    pytest.mark.skipif(backend.is_cpu_only(), reason=f"{keras.backend.backend()} finds no GPU"),
]
OPERATOR = kc.operators.Downsample(2)
TARGETS = np.random.default_rng(0).normal(size=(64, 8, 8, 1)).astype("float32")
PAIRS = OPERATOR(TARGETS), TARGETS
SAMPLE = """
import sys, numpy as np, keras_cycle as kc
folder = sys.argv[1]
draws = kc.load(f"{folder}/model.keras").sample(np.load(f"{folder}/measurements.npy"), 2, seed=0)
np.save(f"{folder}/draws.npy", draws)
"""


@pytest.fixture(scope="module", params=["two-cycle", "flow-matching"])
def trained(request):
    model = kc.build(request.param, *PAIRS, operator=OPERATOR, preset="tiny", seed=0)
    model.fit(*PAIRS, batch_size=8, verbose=0)
    return model


def test_training_leaves_every_weight_on_the_gpu(trained):
    devices = {str(weight.value.device).lower() for weight in trained.trainable_weights}
    assert devices
    assert not [device for device in devices if "cpu" in device]


def test_a_cpu_gives_the_same_draws(trained, tmp_path):
    trained.save(tmp_path / "model.keras")
    np.save(tmp_path / "measurements.npy", PAIRS[0])
    hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SAMPLE, tmp_path], env=os.environ | hidden, check=True)
    # A GPU may multiply with 10 bits of mantissa.
    draws = trained.sample(PAIRS[0], 2, seed=0)
    np.testing.assert_allclose(draws, np.load(tmp_path / "draws.npy"), atol=0.02)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="Only torch captures its own graphs")
@pytest.mark.parametrize(
    ("recipe", "optimizer", "expected_count"),
    [("flow-matching", None, 1), ("two-cycle", None, 3), ("flow-matching", "sgd", 0)],
)
def test_steps_are_captured_unless_they_synchronize(recipe, optimizer, expected_count, monkeypatch):
    import torch

    graphs, replay = set(), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: graphs.add(g) or replay(g))
    model = kc.build(recipe, *PAIRS, operator=OPERATOR, preset="tiny", seed=0)
    # Keras's SGD reads its learning rate on the host.
    model.compile(optimizer or model.optimizer, steps_per_execution=100)
    history = model.fit(*PAIRS, batch_size=2, epochs=1, verbose=0).history
    assert len(graphs) == expected_count
    assert np.isfinite(history["loss"]).all()
