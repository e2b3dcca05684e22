"""Injects known faults in exact posteriors, and counts how often each check notices.

    python tests/benchmarks/audit_faults.py faults --repeats 10
    python tests/benchmarks/audit_faults.py exact --repeats 200

Per-pixel ranks and TARP are run as is usual, each at a false-alarm rate of 1%.
"""

import argparse
import collections

import numpy as np
from scipy import stats

import keras_cycle as kc
from keras_cycle.data.problems import GaussianField, GaussianMixture

PROBLEMS = {
    "field, noisy": (GaussianField, 0.1),
    "field, noise-free": (GaussianField, 0.0),
    "mixture, noisy": (GaussianMixture, 0.1),
    "mixture, noise-free": (GaussianMixture, 0.0),
}
CASE_COUNT, NUM_DRAWS = 1000, 32
FALSE_ALARM_RATE = 0.01


def create_problem(problem_name, noise_factor=1, **settings):
    problem_class, noise = PROBLEMS[problem_name]
    return problem_class(operator=kc.operators.Downsample(2, noise * noise_factor), **settings)


def sample_with_fault(fault, problem_name, measurements, rng):
    """Returns faulty draws. The fault must be one of `list_faults(problem_name)`."""
    problem = create_problem(problem_name)
    if fault == "noise taken for 3 times its size":
        problem = create_problem(problem_name, noise_factor=3)
    elif fault == "mode of weight 0.2 dropped":
        problem = create_problem(problem_name, weights=(0.5, 0.3, 0))
    elif fault == "prior":
        targets = problem.simulate(len(measurements) * NUM_DRAWS, rng)[1]
        return targets.reshape(-1, NUM_DRAWS, *problem.shape)
    draws = problem.posterior(measurements, NUM_DRAWS, rng)
    if fault == "no correlation":
        return rng.permuted(draws, axis=1)
    if fault == "equal draws":
        return draws[:, :1].repeat(NUM_DRAWS, axis=1)
    if fault.startswith("spread"):
        # About the exact mean: the draws' own mean would leave them dependent on each other.
        mean = problem.posterior_mean(measurements)[:, None]
        return mean + float(fault.split()[-1]) * (draws - mean)
    if fault.startswith("shift"):
        signs = np.sign(measurements[:, :1, :1, :1, None]) if "sign" in fault else 1
        return draws + 0.1 * signs * np.sqrt(draws.var(1, ddof=1).mean(0))
    return draws


def list_faults(problem_name):
    problem_class, noise = PROBLEMS[problem_name]
    return [
        "spread x 0.9",
        "spread x 1.1",
        "shift of 0.1 sd",
        "shift, sign from the measurement",
        "prior",
        *["noise taken for 3 times its size"] * (noise > 0),
        "no correlation",
        *["mode of weight 0.2 dropped"] * (problem_class is GaussianMixture),
        "equal draws",
    ]


def make_case(fault, problem_name, seed):
    """Returns `(targets, draws, measurements)`."""
    rng = np.random.default_rng([seed, *f"{fault}{problem_name}".encode()])
    measurements, targets = create_problem(problem_name).simulate(CASE_COUNT, rng)
    draws = sample_with_fault(fault, problem_name, measurements, rng)
    if fault == "exact, clipped":
        targets, draws = targets.clip(-0.2, 0.3), draws.clip(-0.2, 0.3)
    return targets, draws, measurements


def run_pixel_rank_test(targets, draws, rng):
    """Returns whether a chi-squared test of any pixel's ranks rejects, after Bonferroni."""
    below, tied = (draws < targets[:, None]).sum(1), (draws == targets[:, None]).sum(1)
    ranks = (below + rng.integers(tied + 1)).reshape(len(targets), -1)
    counts = np.stack([np.bincount(pixel, minlength=NUM_DRAWS + 1) for pixel in ranks.T], 1)
    return stats.chisquare(counts).pvalue.min() * ranks.shape[1] < FALSE_ALARM_RATE


def compute_tarp_gap(targets, draws, seed):
    """Returns the largest gap in `tarp`'s coverage curve, with its uniform references."""
    import tarp

    samples = draws.reshape(len(draws), NUM_DRAWS, -1).swapaxes(0, 1)
    coverage, levels = tarp.get_tarp_coverage(
        samples,
        targets.reshape(len(targets), -1),
        norm=True,
        num_alpha_bins=NUM_DRAWS + 1,
        seed=seed,
    )
    # Its bins span the ranks that it saw; with all seen, each bin holds exactly one.
    ranks = np.floor(levels[1:-1] * NUM_DRAWS) + 1
    return np.abs(coverage[1:-1] - ranks / (NUM_DRAWS + 1)).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["faults", "exact"])
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--first_seed", type=int, default=1000)
    parser.add_argument("--problem", choices=PROBLEMS, action="append")
    arguments = parser.parse_args()
    critical_gap = stats.kstwo.isf(FALSE_ALARM_RATE, CASE_COUNT)
    print("| Problem | Sampler | Verdicts | Per-pixel ranks reject | TARP rejects |")
    for problem_name in arguments.problem or PROBLEMS:
        for fault in (
            list_faults(problem_name)
            if arguments.study == "faults"
            else ["exact", "exact, clipped"]
        ):
            verdicts, pixel_rejections, tarp_rejections = collections.Counter(), 0, 0
            for seed in range(arguments.first_seed, arguments.first_seed + arguments.repeats):
                targets, draws, measurements = make_case(fault, problem_name, seed)
                verdicts[kc.audit(targets, draws, measurements, seed=seed).verdict] += 1
                pixel_rejections += run_pixel_rank_test(targets, draws, np.random.default_rng(seed))
                tarp_rejections += compute_tarp_gap(targets, draws, seed) > critical_gap
            cells = problem_name, fault, dict(verdicts), pixel_rejections, tarp_rejections
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
