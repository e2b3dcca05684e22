"""Times each job on a small and a large input, from Python or through the command line.

    python tests/benchmarks/interfaces.py python
    python tests/benchmarks/interfaces.py commands

The model is the default recipe at the `small` preset. Each row is one run, in wall-clock seconds.
"""

import argparse
import contextlib
import io
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import keras_cycle as kc

OPERATOR = kc.operators.Downsample(2)
TRAIN = "--data small.npy --operator downsample:2 --epochs 1 --audit_cases"
COMMANDS = {
    "Help": "--help",
    "A mistake in a file's name": "train --data absent.npy --operator downsample:2 --out run",
    "List the recipes": "recipes",
    "Train for one epoch of 1,600 cases": f"train {TRAIN} 0 --out once",
    "Sample 1 case": "sample --run run --measurements one.npy --out one.npz",
    "Sample 10,000 cases, 4 draws each": (
        "sample --run run --measurements many.npy --num_draws 4 --out many.npz"
    ),
    "Sample a 512 x 512 colour image, 4 draws": (
        "sample --run patches.keras --measurements coarse.png --num_draws 4 --out sampled"
    ),
    "Audit a run on 200 cases": "audit --run run",
    **{
        f"Audit files of {cases:,} cases": (
            f"audit --targets {cases}.npz --measurements {cases}.npz --draws {cases}.npz --out a"
        )
        for cases in (200, 10_000)
    },
    "Tune, 2 such trainings": f"tune {TRAIN} 0 --trials 2 --out search",
}


def write_inputs():
    random = np.random.default_rng(0)
    problem = kc.data.problems.GaussianField((12, 12, 1), OPERATOR)
    measurements, targets = problem.simulate(10_000, seed=0)
    draws = problem.posterior(measurements, 32, seed=0)
    for cases in (200, 10_000):
        arrays = {"targets": targets, "measurements": measurements, "draws": draws}
        np.savez(f"{cases}.npz", **{name: array[:cases] for name, array in arrays.items()})
    np.save("small.npy", targets[:2000])
    np.save("one.npy", measurements[:1])
    np.save("many.npy", measurements)
    np.save("large.npy", random.random((25_000, 64, 64), np.float32))
    for folder, count, side in (("icons", 5000, 32), ("photographs", 40, 1024)):
        Path(folder).mkdir()
        smooth = ndimage.gaussian_filter(random.normal(size=(side, side, 3)), (2, 2, 0))
        image = np.clip(128 + 300 * smooth, 0, 255).astype("uint8")
        for number in range(count):
            shifted = Image.fromarray(np.roll(image, number, axis=0))
            shifted.save(f"{folder}/{number}.png", compress_level=1)
    Image.fromarray(image[:256, :256]).save("coarse.png")


def timed(label, function, *arguments, **options):
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        result = function(*arguments, **options)
    print(f"| {label} | {time.perf_counter() - started:.3f} |", flush=True)
    return result


def patch_model():
    """It is not trained, which does not change how long a draw takes."""
    train = kc.data.split(kc.data.read_pairs("photographs", operator=OPERATOR)).train.take(64)
    arrays = train.measurements, train.targets
    return kc.build(kc.registry.DEFAULT_RECIPE, *arrays, operator=OPERATOR, patches=True, seed=0)


def time_commands():
    plan = kc.runs.TrainingPlan(epochs=1, audit_cases=200)
    with contextlib.redirect_stdout(io.StringIO()):
        kc.runs.train(kc.data.read_pairs("small.npy", operator=OPERATOR), "run", plan)
    patch_model().save("patches.keras")
    floor = [sys.executable, "-c", "import keras; keras.Input((1,))"]
    timed("Keras alone, up to its first tensor", subprocess.run, floor, capture_output=True)
    for label, command in COMMANDS.items():
        words = [sys.executable, "-m", "keras_cycle", *shlex.split(command)]
        result = timed(label, subprocess.run, words, capture_output=True, text=True)
        assert result.returncode == ("absent" in command), result.stderr


def time_reading():
    for label, source in {
        "2,000 cases in a .npy file": "small.npy",
        "a .npy file of 390 MiB": "large.npy",
        "5,000 PNGs of 32 x 32": "icons",
        "40 PNGs of 1,024 x 1,024": "photographs",
    }.items():
        timed(f"Read and check {label}", kc.data.read_pairs, source, operator=OPERATOR)


def time_model():
    targets, one, many = map(np.load, ("small.npy", "one.npy", "many.npy"))
    arrays = OPERATOR(targets), targets
    recipe = kc.registry.DEFAULT_RECIPE
    model = timed("Build", kc.build, recipe, *arrays, operator=OPERATOR, seed=0)
    timed("Fit 2,000 cases, first epoch", model.fit, *arrays, verbose=0)
    timed("Fit, another epoch", model.fit, *arrays, verbose=0)
    for turn in ("first", "again"):
        watched = {"callbacks": [kc.callbacks.LatentStatistics("logs")], "verbose": 0}
        timed(f"An epoch with `LatentStatistics`, {turn}", model.fit, *arrays, **watched)
    timed("Save", model.save, "model.keras")
    model = timed("Load", kc.load, "model.keras")
    for turn in ("first", "again"):
        timed(f"Sample 1 case, {turn}", model.sample, one)
    for turn in ("first", "again"):
        sizes = (model.sample(many[:cases], 1) for cases in range(1, 65))
        timed(f"Sample each of 64 batch sizes, {turn}", list, sizes)
    timed("Sample 10,000 cases, 4 draws each", model.sample, many, 4)
    coarse = np.asarray(Image.open("coarse.png"))[None]
    timed("Sample a 512 x 512 colour image, 4 draws", patch_model().sample, coarse, 4)


def time_audit():
    audit = kc.audit
    for cases in (200, 10_000):
        report = timed(f"Audit {cases:,} cases", audit, **np.load(f"{cases}.npz"))
    timed("Save a report", report.save, "report")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interface", choices=["python", "commands"])
    jobs = {"python": [time_reading, time_model, time_audit], "commands": [time_commands]}
    chosen = jobs[parser.parse_args().interface]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs()
        for job in chosen:
            job()
