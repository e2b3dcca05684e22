"""Kills `keras-cycle train` at seeded moments, runs it again, and compares with an unbroken run.

    python tests/runs/kill_and_resume.py KILLS [TRAIN FLAGS]

Kills take turns: halfway through writing a checkpoint, between writing and renaming a file, and
at any instant. Each run is a fork of this process, so Keras is imported only once.
"""

import io
import itertools
import os
import signal
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np

from keras_cycle import registry  # noqa: F401
from keras_cycle.cli import main

CHECKPOINTS = 8


def die_at_call(owner, name, count):
    original, calls = getattr(owner, name), itertools.count(1)

    def dying(*arguments, **keywords):
        if next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments, **keywords)

    setattr(owner, name, dying)


def train(arguments, call=None, after=None):
    """Returns the exit code of one run, which dies at `call` or `after` some seconds."""
    if not (child := os.fork()):
        try:
            sys.stdout = io.StringIO()
            if call:
                die_at_call(*call)
            os._exit(main(["train", *arguments]))
        finally:
            os._exit(1)
    if after is not None:
        time.sleep(after)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def saved_state(run):
    """Every array in the model: weights, optimizers' moments and the position in the data."""
    state = {}
    with zipfile.ZipFile(run / "model.keras") as archive:
        stored = h5py.File(io.BytesIO(archive.read("model.weights.h5")))

    def keep(name, item):
        if isinstance(item, h5py.Dataset):
            state[name] = np.array(item).tobytes()

    stored.visititems(keep)
    return state


def kill_and_resume(folder, kills, flags):
    np.save(folder / "data.npy", np.random.default_rng(0).normal(size=(40, 8, 8)))

    def command(name):
        return [
            *("--data", str(folder / "data.npy"), "--operator", "downsample:2,noise=0.1"),
            *("--preset", "tiny", "--set", "batch_size=8", "--epochs", "2", "--audit_cases", "0"),
            *("--checkpoint_seconds", "0", "--out", str(folder / name), *flags),
        ]

    started = time.monotonic()
    assert train(command("unbroken")) == 0
    seconds, expected = time.monotonic() - started, saved_state(folder / "unbroken")
    assert len(expected) > 10

    for seed in range(kills):
        generator, run = np.random.default_rng(seed), folder / f"killed-{seed}"
        moment = [
            # Keras closes the weights' file once it has written the archive's other members.
            {"call": (h5py.File, "close", int(generator.integers(2, CHECKPOINTS)))},
            {"call": (os, "fsync", int(generator.integers(1, CHECKPOINTS + 4)))},
            {"after": generator.uniform(0.05, 0.7) * seconds},
        ][seed % 3]
        assert train(command(run.name), **moment) == -signal.SIGKILL, f"kill {seed} missed"
        left = sorted(file.name for file in run.glob("*"))
        assert seed % 3 or any(name.startswith(".partial-model") for name in left)
        assert train(command(run.name)) == 0
        assert saved_state(run) == expected, f"kill {seed} changed the weights"
        assert not list(run.glob(".partial*"))
        print(f"kill {seed}: resumed to the same weights from {left}", flush=True)


if __name__ == "__main__":
    keras.ops.concatenate([keras.Input((1,))] * 2)  # Makes Keras finish its slow, lazy imports.
    with tempfile.TemporaryDirectory() as name:
        kill_and_resume(Path(name), int(sys.argv[1]), sys.argv[2:])
