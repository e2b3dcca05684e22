"""Trains the default recipe on many real problems, as `train` would, and prints one table.

    python tests/benchmarks/field.py --save result.json
    python tests/benchmarks/field.py --quick --rows ecg sea-ice --compare result.json

Each row is a process of its own, with no option beyond the data and the operator. `--jobs` rows
run at once, each on its own share of the cores. Choose settings with `--split validation`.

It needs the `benchmarks` extra, and Debian's dataset-fashion-mnist, ferret-datasets, libncarg-data,
mricron-data and python3-scipy. The exit status is 1 if a row misses a target.
"""

import argparse
import contextlib
import io
import json
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # As the command line does.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**22))

import field_gaps  # noqa: F401 (it registers its problems)
import field_physics  # noqa: F401 (it registers its problems)
import numpy as np
from field_problems import PROBLEMS

import keras_cycle as kc
from keras_cycle.operators import Inpainting
from keras_cycle.runs.auditing import NUM_DRAWS, choose_cases
from keras_cycle.runs.tables import format_markdown_table

QUICK_MINUTES = 0.4
QUICK_VALUE_COUNT = 100_000
SPREAD_SKILL_RANGE = (0.85, 1.2)
# Where linear regression is the exact posterior mean, it cannot be beaten.
MAX_RATIO_TO_EXACT = 1.3
COLUMNS = {
    "error_ratio": ("Error / classical", "{:.3f}"),
    "crps": ("CRPS", "{:.4g}"),
    "spread_skill": ("Spread/skill", "{:.2f}"),
    "coverage": ("In 90% interval", "{:.1%}"),
    "largest_gap": ("Largest gap", "{:.0f}"),
    "training_seconds": ("Training, s", "{:.0f}"),
    "draws_per_second": ("Draws/s", "{:,.0f}"),
}


def predict_classically(pairs, train, measurements, target_shape):
    """Returns ridge regression for vectors, and cubic interpolation for fields."""
    from scipy import ndimage
    from sklearn.linear_model import RidgeCV

    if not pairs.axes.spatial_rank:
        regression = RidgeCV(np.logspace(-3, 5, 17)).fit(train.measurements[:], train.targets[:])
        return regression.predict(measurements).reshape(-1, *target_shape)
    fields = pairs.measurement_axes.to_canonical(measurements, np)[..., 0]
    factors = np.divide(target_shape, fields.shape[1:])
    options = {"order": 3, "mode": "reflect", "grid_mode": True}
    return np.stack([ndimage.zoom(field, factors, **options) for field in fields])


def measure_row(name, arguments, directory):
    """Trains and samples through the public jobs, and returns the row's figures."""
    problem = PROBLEMS[name](np.random.default_rng(arguments.seed))
    pairs = problem.create_pairs()
    plan = kc.runs.TrainingPlan(
        arguments.recipe,
        settings=dict(text.split("=") for text in arguments.set),
        minutes=QUICK_MINUTES if arguments.quick else arguments.minutes,
        seed=arguments.seed,
        audit_cases=0,
    )
    job = kc.runs.TrainingJob(pairs, plan)
    started = time.perf_counter()
    job.run(directory / "run")
    training_seconds = time.perf_counter() - started

    dataset = kc.data.split(pairs, arguments.seed, 0) if problem.scores_whole_cases else job.dataset
    cases = choose_cases(getattr(dataset, arguments.split), None, pairs.axes, bool(dataset.patch))
    if problem.scores_whole_images and arguments.split == "test":
        images = problem.test_targets.astype("float32")
        cases = kc.data.Split(pairs.operator(images, arguments.seed), images)
    if arguments.quick:
        cases = cases.take(max(32, QUICK_VALUE_COUNT // cases.targets[0].size))
    measurements, targets = cases.measurements[:], cases.targets[:]
    paths = [directory / f"input_{index}.npy" for index in range(1 + len(cases.covariates))]
    for path, array in zip(paths, [measurements, *cases.covariates], strict=True):
        np.save(path, array)
    output_path = directory / "draws.npz"
    kc.runs.sample(directory / "run", paths[0], output_path, NUM_DRAWS, 0, covariates=paths[1:])
    outputs = np.load(output_path)
    report = kc.audit(
        targets,
        outputs["draws"],
        measurements,
        operator=pairs.operator,
        groups=cases.groups,
        axes=pairs.axes,
    )
    lower, _, upper = outputs["quantiles"].swapaxes(0, 1)
    if problem.solve:
        classical = problem.solve(measurements, targets)
    else:
        classical = predict_classically(pairs, job.dataset.train, measurements, targets.shape[1:])
    model = kc.load(directory / "run")
    is_valid = ~np.isnan(targets)
    # Observed values are copied, and would count as covered.
    is_scored = np.isnan(measurements) if isinstance(pairs.operator, Inpainting) else is_valid
    figures = {
        "error_ratio": np.linalg.norm((outputs["mean"] - targets)[is_valid])
        / np.linalg.norm((classical - targets)[is_valid]),
        "max_error_ratio": MAX_RATIO_TO_EXACT if problem.is_linear else problem.max_error_ratio,
        "crps": report.scores["crps"].value,
        "spread_skill": report.scores["spread_skill"].value,
        "coverage": ((lower <= targets) & (targets <= upper))[is_scored].mean(),
        "largest_gap": 100 * max(test.gap.value for test in report.tests),
        "training_seconds": training_seconds,
        "steps": model.position.step,
        "draws_per_second": measure_sampling_speed(
            model, model.pack_inputs(measurements, cases.covariates)
        ),
    }
    return {key: float(value) for key, value in figures.items()}


def measure_sampling_speed(model, measurements):
    measurements = measurements[: max(2, 2**13 // np.prod(model.target_shape))]
    model.sample(measurements, NUM_DRAWS)  # Compiles.
    started = time.perf_counter()
    model.sample(measurements, NUM_DRAWS)
    return len(measurements) * NUM_DRAWS / (time.perf_counter() - started)


def run_rows(arguments):
    """Returns each row's figures, or `None` for a row that failed."""
    free_cores = queue.SimpleQueue()
    for cores in np.array_split(sorted(os.sched_getaffinity(0)), arguments.jobs):
        free_cores.put(",".join(map(str, cores)))

    def run_row(name):
        cores = free_cores.get()
        command = ["taskset", "-c", cores, sys.executable, *sys.argv, "--child", name]
        process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        free_cores.put(cores)
        print(name, process.stdout.strip() or "failed", file=sys.stderr, flush=True)
        return None if process.returncode else json.loads(process.stdout)

    with ThreadPoolExecutor(arguments.jobs) as executor:
        return dict(zip(arguments.rows, executor.map(run_row, arguments.rows), strict=True))


def meets_targets(figures):
    low, high = SPREAD_SKILL_RANGE
    is_accurate = figures and figures["error_ratio"] <= figures["max_error_ratio"]
    return bool(is_accurate and low <= figures["spread_skill"] <= high)


def format_table(results, reference):
    def format_cell(name, key):
        if results[name] is None:
            return "failed"
        value, earlier = results[name][key], (reference.get(name) or {}).get(key)
        change = f" ({value / earlier - 1:+.0%})" if earlier else ""
        return COLUMNS[key][1].format(value) + change

    rows = [["Problem", *(heading for heading, _ in COLUMNS.values()), "Targets"]]
    for name, figures in results.items():
        cells = [format_cell(name, key) for key in COLUMNS]
        rows.append([name, *cells, "met" if meets_targets(figures) else "MISSED"])
    return format_markdown_table(rows)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--quick", action="store_true", help="short training, fewer test cases")
    parser.add_argument("--jobs", type=int, default=min(2, os.process_cpu_count()))
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--save", type=Path, help="a JSON file for the figures")
    parser.add_argument("--compare", type=Path, help="a file from --save, to show changes from")
    parser.add_argument("--recipe")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    if arguments.child:
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
            figures = measure_row(arguments.child, arguments, Path(directory))
        print(json.dumps(figures))
        return 0
    reference = json.loads(arguments.compare.read_text()) if arguments.compare else {}
    results = run_rows(arguments)
    if arguments.save:
        arguments.save.write_text(json.dumps(results, indent=2) + "\n")
    print(format_table(results, reference))
    return 0 if all(map(meets_targets, results.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
