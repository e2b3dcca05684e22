"""Trains one sampler on one problem, and prints its time, its speed and its audit on test cases.

    python tests/benchmarks/quality.py bayesflow --seed 0
    python tests/benchmarks/quality.py flow-matching --seconds 285 --seed 0
    python tests/benchmarks/quality.py flow-matching --problem inpainting --seconds 120

Training time runs from `build` to the end of `fit`, so it includes compilation. Sampling speed
does not. The test cases are the first 2,000 of Fashion-MNIST's test file, with 32 draws each.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # As the command line does.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**22))

import numpy as np

import keras_cycle as kc
from keras_cycle.operators import Downsample, Mask, Operator

NUM_DRAWS = 32
PROBLEMS = ["2x", "4x", "inpainting", "1500-images", "mixture"]
PEER_PROBLEMS = ["2x", "1500-images"]
PEER_EPOCHS = 10


class Problem(NamedTuple):
    """Pairs of `(measurements, targets)`, and the operator that the sampler is given."""

    train: tuple
    test: tuple
    operator: Operator | None


def load_fashion_mnist(side):
    """Returns the training and the test images, in [-1, 1]."""
    paths = subprocess.check_output(["dpkg", "-L", "dataset-fashion-mnist"], text=True).split()
    directory = next(Path(path).parent for path in paths if path.endswith("ubyte.gz"))
    images = np.asarray(kc.data.read(directory, "targets").array[:], "float32")
    images = images.reshape(-1, 28, 28, 1) / 127.5 - 1
    return np.split(images if side == 28 else Downsample(2)(images), [60_000])


def create_problem(name, test_count):
    if name == "mixture":
        mixture = kc.data.problems.GaussianMixture()
        return Problem(
            mixture.simulate(100_000, seed=100), mixture.simulate(test_count, seed=101), None
        )
    train, test = load_fashion_mnist(28 if name in ("4x", "inpainting") else 14)
    operator = Downsample(4 if name == "4x" else 2)
    if name == "inpainting":
        operator = Mask(np.pad(np.zeros((12, 12), bool), 8, constant_values=True))
    train, test = train[: 1500 if name == "1500-images" else None], test[:test_count]
    return Problem((operator(train), train), (operator(test), test), operator)


def run_bayesflow(problem, arguments):
    """Runs the peer on the latest BayesFlow, in an environment that uv creates."""
    if arguments.problem not in PEER_PROBLEMS:
        sys.exit(f"The peer needs a --problem in {PEER_PROBLEMS}. Received: {arguments.problem}")
    if shutil.which("uv") is None:
        sys.exit("The peer needs `uv` on the PATH, to create its environment: pip install uv")
    with tempfile.TemporaryDirectory() as directory:
        images, output = Path(directory, "images.npz"), Path(directory, "output.npz")
        np.savez(images, train=problem.train[1], test=problem.test[1])
        script = Path(__file__).with_name("bayesflow_peer.py")
        options = [f"--seed={arguments.seed}", f"--epochs={arguments.epochs or PEER_EPOCHS}"]
        command = ["uv", "run", "--upgrade", "--script", script, images, output, *options]
        subprocess.run(command, check=True)
        metrics = dict(np.load(output))
    draws = metrics.pop("draws")
    check_peer(draws, problem)
    return draws, metrics


def check_peer(draws, problem):
    """Exits unless the mean of the peer's draws is more accurate than repeating pixels."""
    measurements, targets = problem.test
    repeated = problem.operator.apply_pseudoinverse(measurements, targets.shape[1:])
    peer_error, baseline_error = (
        np.sqrt(np.mean(np.square(estimate - targets))) for estimate in (draws.mean(1), repeated)
    )
    summary = (
        f"root mean square error {peer_error:.4f}, and {baseline_error:.4f} by repeating pixels"
    )
    if not peer_error < baseline_error:
        sys.exit(f"The peer looks broken, so no comparison with it would hold: {summary}")
    print(f"The peer has {summary}")


def run_linear_gaussian(problem, arguments):
    train_design, test_design = (
        np.c_[measurements.reshape(len(measurements), -1), np.ones(len(measurements))]
        for measurements, _ in (problem.train, problem.test)
    )
    targets = problem.train[1].reshape(len(train_design), -1)
    coefficients = np.linalg.lstsq(train_design, targets)[0]
    covariance = np.cov((targets - train_design @ coefficients).T)
    noise = np.random.default_rng(arguments.seed).multivariate_normal(
        np.zeros(len(covariance)), covariance, (len(test_design), NUM_DRAWS)
    )
    draws = (test_design @ coefficients)[:, None] + noise
    return draws.reshape(-1, NUM_DRAWS, *problem.test[1].shape[1:]), {}


def run_exact_posterior(problem, arguments):
    mixture = kc.data.problems.GaussianMixture()
    return mixture.posterior(problem.test[0], NUM_DRAWS, arguments.seed), {}


def run_recipe(problem, arguments):
    options = {key: vars(arguments)[key] for key in ("bounds", "seed", "precision")}
    build = kc.build  # Imports Keras before the timer starts.
    start = time.perf_counter()
    model = build(arguments.sampler, *problem.train, operator=problem.operator, **options)
    minutes = None if arguments.epochs else (arguments.seconds - (time.perf_counter() - start)) / 60
    model.fit(*problem.train, epochs=arguments.epochs, minutes=minutes, verbose=0)
    metrics = {"training_seconds": time.perf_counter() - start, "steps": model.position.step}
    if arguments.save:
        model.save(arguments.save)

    measurements, targets = problem.test
    model.sample(measurements[:16], NUM_DRAWS)
    start = time.perf_counter()
    draws = model.sample(measurements, NUM_DRAWS, seed=arguments.seed)
    metrics["draws_per_second"] = len(draws) * NUM_DRAWS / (time.perf_counter() - start)

    restored = model.generate(measurements, model.encode(measurements, targets))
    metrics["largest_round_trip_error"] = np.abs(restored - targets).max()
    report = kc.diagnostics.audit_latents(
        targets, measurements, encode=model.encode, generate=model.generate
    )
    return draws, metrics | {name: score.value for name, score in report.scores.items()}


def main():
    baselines = {
        "bayesflow": run_bayesflow,
        "linear-gaussian": run_linear_gaussian,
        "exact": run_exact_posterior,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sampler", help=f"a calibrated recipe, or one of {list(baselines)}")
    parser.add_argument("--problem", choices=PROBLEMS, default="2x")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--epochs", type=int, help="in place of --seconds; 10 for bayesflow")
    parser.add_argument("--test_cases", type=int, default=2000)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bounds", type=float, nargs=2)
    parser.add_argument("--save", help="where to save the model")
    arguments = parser.parse_args()

    problem = create_problem(arguments.problem, arguments.test_cases)
    draws, metrics = baselines.get(arguments.sampler, run_recipe)(problem, arguments)
    measurements, targets = problem.test
    report = kc.audit(targets, draws, measurements, operator=problem.operator)
    metrics |= {name: score.value for name, score in report.scores.items()}
    print(json.dumps(vars(arguments) | {name: float(f"{v:.4g}") for name, v in metrics.items()}))
    print(report)


if __name__ == "__main__":
    main()
