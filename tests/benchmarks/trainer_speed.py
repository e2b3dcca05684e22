"""Training cases per second, beside another installed version of the package.

    pip install --no-deps --target baseline keras_cycle-0.2.0-py3-none-any.whl
    python tests/benchmarks/trainer_speed.py --baseline baseline --backends jax torch

The data is random, 7x7 to 14x14. Each set-up has a process of its own. All compile together, and
are then timed one at a time. A figure is the median of several fits without validation.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time


def run_worker(arguments):
    import numpy as np

    import keras_cycle as kc

    shape = arguments.steps * arguments.batch_size, 14, 14, 1
    targets = np.random.default_rng(0).uniform(-1, 1, shape).astype("float32")
    operator = kc.operators.Downsample(2)
    pairs = operator(targets), targets
    model = kc.build(arguments.recipe, *pairs, operator=operator, preset=arguments.preset, seed=0)
    model.guarded_term = None
    if hasattr(model, "default_callbacks"):  # Version 0.2.0 has no blocks of steps.
        model.compile(model.optimizer, steps_per_execution=100)
    options = {"batch_size": arguments.batch_size, "epochs": 1, "verbose": 0}

    def measure_fit(case_count):
        start_time = time.perf_counter()
        history = model.fit(*(array[:case_count] for array in pairs), **options).history
        return time.perf_counter() - start_time, history["loss"][0]

    first_seconds, _ = measure_fit(len(targets))
    print("ready", flush=True)
    sys.stdin.readline()
    seconds, losses = zip(*(measure_fit(len(targets)) for _ in range(arguments.fits)), strict=True)
    rates = [len(targets) / duration for duration in seconds]
    print(json.dumps({"rates": rates, "first_seconds": first_seconds, "loss": losses[-1]}))


def measure_setups(setups):
    """Yields `(name, figures)` for a dict of `(flags, environment)` by name."""
    workers = {
        name: subprocess.Popen(
            [sys.executable, __file__, "--worker", *flags],
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for name, (flags, environment) in setups.items()
    }
    for worker in workers.values():
        worker.stdout.readline()
    for name, worker in workers.items():
        output = worker.communicate("\n")[0]
        yield name, None if worker.returncode else json.loads(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="a directory that holds the other version")
    parser.add_argument("--backends", nargs="+", default=["jax", "torch"])
    parser.add_argument("--recipe", default="flow-matching")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=400, help="in each fit")
    parser.add_argument("--fits", type=int, default=3)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return run_worker(arguments)

    versions = {"current": {}}
    if arguments.baseline:
        paths = [arguments.baseline, *filter(None, [os.environ.get("PYTHONPATH")])]
        versions = {"baseline": {"PYTHONPATH": os.pathsep.join(paths)}} | versions
    setups = {
        (backend, version): (sys.argv[1:], environment | {"KERAS_BACKEND": backend})
        for backend in arguments.backends
        for version, environment in versions.items()
    }
    print("| Backend | Version | Cases/s | Range | Times faster | First fit | Last loss |")
    print("| --- " * 7 + "|")
    reference_rates = {}
    for (backend, version), figures in measure_setups(setups):
        if figures is None:
            raise SystemExit(f"The {version} version failed on {backend}.")
        rates = figures["rates"]
        rate = statistics.median(rates)
        ratio = rate / reference_rates.setdefault(backend, rate)
        print(
            f"| {backend} | {version} | {rate:,.0f} | {min(rates):,.0f} to {max(rates):,.0f} | "
            f"{ratio:.2f} | {figures['first_seconds']:.1f} s | {figures['loss']:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
