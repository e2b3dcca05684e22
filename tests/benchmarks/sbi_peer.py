"""Compares `train` with sbi's spline flow on four tasks of sbibm, at 10,000 simulations.

    python tests/benchmarks/sbi_peer.py

The score is sbibm's C2ST against its reference posteriors (0.5 is ideal), on one of its five folds.
Observations 1 to 3 are the test. Choose settings on others: `--observations 4 5 6`.

Both methods get the same simulations and their own defaults, and run at once on a core each. sbi is
told the prior, and rejects draws outside it. Training times leave out imports and the audit.

Reference: Lueckmann et al., "Benchmarking simulation-based inference", 2021.
"""

import argparse
import bz2
import contextlib
import io
import multiprocessing
import os
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # As the command line does.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")

import numpy as np
from field_problems import PROBLEMS, download_wheel
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import keras_cycle as kc
from keras_cycle.runs.tables import format_markdown_table

DRAW_COUNT = 10_000
# The half width of each task's uniform prior, or `None` for a normal one of variance 0.1.
PRIORS = {"two-moons": 1, "slcp": 3, "gaussian-mixture": 10, "gaussian-linear": None}


def read_observation(task, number):
    """Returns an observation, and draws from its reference posterior."""
    directory = f"sbibm/tasks/{task.replace('-', '_')}/files/num_observation_{number}"
    with zipfile.ZipFile(download_wheel("sbibm")) as wheel:
        observation = wheel.read(f"{directory}/observation.csv")
        reference = bz2.decompress(wheel.read(f"{directory}/reference_posterior_samples.csv.bz2"))
    options = {"delimiter": ",", "skiprows": 1, "dtype": "float32"}
    return [np.loadtxt(io.BytesIO(text), **options) for text in (observation, reference)]


def compute_c2st(reference, draws):
    inputs = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0)
    labels = np.arange(len(inputs)) < len(reference)
    train, test = train_test_split(np.arange(len(inputs)), test_size=0.2, random_state=1)
    classifier = MLPClassifier([10 * inputs.shape[1]] * 2, max_iter=10_000, random_state=1)
    return classifier.fit(inputs[train], labels[train]).score(inputs[test], labels[test])


def train_ours(task, problem, arguments):
    """Returns a function that draws for one observation, and the seconds of training."""
    settings = dict(text.split("=") for text in arguments.set)
    plan = kc.runs.TrainingPlan(
        arguments.recipe, settings=settings, seed=arguments.seed, audit_cases=0
    )
    job = kc.runs.TrainingJob(problem.create_pairs(), plan)
    with tempfile.TemporaryDirectory() as directory:
        started = time.perf_counter()
        job.run(directory)
        seconds, model = time.perf_counter() - started, kc.load(directory)
    return lambda observation: model.sample(observation[None], DRAW_COUNT, seed=0)[0], seconds


def train_sbi(task, problem, arguments):
    import torch
    from sbi.inference import NPE
    from sbi.utils import BoxUniform

    torch.manual_seed(arguments.seed)
    ones = torch.ones(problem.targets.shape[1])
    if PRIORS[task]:
        prior = BoxUniform(-PRIORS[task] * ones, PRIORS[task] * ones)
    else:
        prior = torch.distributions.MultivariateNormal(0 * ones, 0.1 * torch.diag(ones))
    pairs = (torch.tensor(array).float() for array in (problem.targets, problem.measurements))
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):  # It writes logs.
        inference = NPE(prior, density_estimator="nsf").append_simulations(*pairs)
        started = time.perf_counter()
        inference.train()
        seconds = time.perf_counter() - started
    posterior = inference.build_posterior()

    def sample(observation):
        options = {"x": torch.tensor(observation), "show_progress_bars": False}
        return posterior.sample((DRAW_COUNT,), **options).numpy()

    return sample, seconds


METHODS = {"keras_cycle": train_ours, "sbi": train_sbi}


def measure(method, task, arguments, free_cores):
    """Returns the mean C2ST and the seconds of training."""
    os.sched_setaffinity(0, {core := free_cores.get()})
    problem = PROBLEMS[task](np.random.default_rng(arguments.seed))
    with contextlib.redirect_stdout(io.StringIO()):
        sample, seconds = METHODS[method](task, problem, arguments)
    observations = (read_observation(task, number) for number in arguments.observations)
    scores = [compute_c2st(reference, sample(observed)) for observed, reference in observations]
    free_cores.put(core)
    print(method, task, np.round(scores, 3), f"{seconds:.0f} s", flush=True)
    return np.mean(scores), seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=PRIORS, default=list(PRIORS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--observations", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--recipe")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    os.environ["OMP_NUM_THREADS"] = "1"
    cores = sorted(os.sched_getaffinity(0))[:2]
    with (
        multiprocessing.Manager() as manager,
        ProcessPoolExecutor(len(cores), max_tasks_per_child=1) as executor,
    ):
        free_cores = manager.Queue()
        for core in cores:
            free_cores.put(core)
        futures = [
            [
                executor.submit(measure, method, task, arguments, free_cores)
                for method in arguments.methods
            ]
            for task in arguments.tasks
        ]
        results = np.array([[future.result() for future in row] for row in futures])

    rows = [["Task", *(f"{method}: C2ST, training" for method in arguments.methods)]]
    for name, row in zip([*arguments.tasks, "mean"], [*results, results.mean(0)], strict=True):
        rows.append([name, *(f"{score:.3f}, {seconds:.0f} s" for score, seconds in row)])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
