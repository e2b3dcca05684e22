"""Two CPU devices, or two processes on loopback, against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_cycle as kc

pytestmark = pytest.mark.backend
RANKS = range(2 if keras.backend.backend() == "torch" else 1)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replicas")
    np.save(directory / "data.npy", np.random.default_rng(0).random((40, 4, 4, 1)))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
    shared["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling is nearly all of the time here.
    processes = [
        subprocess.Popen(
            [sys.executable, Path(__file__).with_name("two_replicas.py")],
            cwd=directory,
            env=os.environ | shared | {"RANK": str(rank)},
        )
        for rank in RANKS
    ]
    try:
        assert [process.wait(900) for process in processes] == [0] * len(RANKS)
    finally:
        for process in processes:
            process.kill()
    return directory


@pytest.mark.parametrize("recipe", ["two_cycle", "flow_matching"])
def test_two_replicas_take_the_steps_of_one(directory, recipe):
    alone = json.loads((directory / f"{recipe}-alone-0.json").read_text())
    moved = np.abs(np.subtract(alone["after"], alone.pop("before"))).max()
    assert moved > 1e-3
    assert alone["turns"] >= 4
    for rank in RANKS:
        shared = json.loads((directory / f"{recipe}-shared-{rank}.json").read_text())
        np.testing.assert_allclose(shared["after"], alone["after"], atol=1e-3 * moved)
        for name in alone.keys() - {"after"}:
            np.testing.assert_allclose(shared[name], alone[name], 1e-4, 1e-5, err_msg=name)


def test_only_the_first_process_writes(directory):
    assert {path.name for path in directory.glob("two_cycle-shared-*.csv")} == {
        "two_cycle-shared-0.csv"
    }
    event_files = (directory / "run").rglob("events.out.tfevents.*")
    runs = sorted(path.parent.name for path in event_files)
    assert runs == ["reference", "tensorboard", "train", "validation"]


def test_an_unsupported_set_up_is_refused(directory):
    cause = {
        "tensorflow": "inside `strategy.scope()`",
        "jax": "ModelParallel",
        "torch": "same batches",
    }
    for rank in RANKS:
        assert cause[keras.backend.backend()] in (directory / f"refusal-{rank}.txt").read_text()


def test_a_run_on_two_devices_opens_on_one(directory):
    model = kc.load(directory / "run")
    assert model.position.epoch == 1
    assert model.sample(np.full((1, 2, 2, 1), 0.5), 4).std(axis=1).min() > 0
