"""Measures conformal intervals and `ood_p_value` on Fashion-MNIST, through `train` and `sample`.

    python tests/benchmarks/intervals.py [--run DIRECTORY]

A `cvae` that is trained for two epochs is the poor sampler. The figures are for the published test
images, which have no part in training or calibration.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import keras_cycle as kc

CONFIDENCE_LEVEL, SIGNIFICANCE_LEVEL = 0.9, 0.02
UNCERTAIN_FRACTION = 0.3
NOISE_FRACTIONS = (0.05, 0.1, 0.2)  # Of the data's range.


def sample_outputs(run, measurements, num_draws):
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npy"), Path(directory, "output.npz")
        np.save(input_path, measurements)
        kc.runs.sample(run, input_path, output_path, num_draws=num_draws, seed=0)
        with np.load(output_path) as outputs:
            return dict(outputs)


def print_coverage(run, cases):
    print("\n| Draws | Intervals | All values | The most uncertain 30% | Mean width |")
    for num_draws in (32, 8):
        outputs = sample_outputs(run, cases.measurements, num_draws)
        is_uncertain = outputs["std"] >= np.quantile(outputs["std"], 1 - UNCERTAIN_FRACTION)
        levels = (1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2
        intervals = {
            "quantiles": np.quantile(outputs["draws"], levels, axis=1, method="weibull"),
            "conformal": (outputs["lower"], outputs["upper"]),
        }
        for name, (lower, upper) in intervals.items():
            is_covered = (lower <= cases.targets) & (cases.targets <= upper)
            print(
                f"| {num_draws} | {name} | {is_covered.mean():.1%} | "
                f"{is_covered[is_uncertain].mean():.1%} | {np.mean(upper - lower):.1f} |"
            )


def print_flagged_fractions(run, measurements):
    noise = 255 * np.random.default_rng(0).normal(size=measurements.shape)
    variants = {"ordinary": measurements, "inverted": 255 - measurements}
    for fraction in NOISE_FRACTIONS:
        variants[f"noise of {fraction:.0%}"] = noisy = measurements + fraction * noise
        variants[f"noise of {fraction:.0%}, clipped"] = noisy.clip(0, 255)
    p_values = sample_outputs(run, np.concatenate(list(variants.values())), 1)["ood_p_value"]
    print(f"\n| Measurements | p < {SIGNIFICANCE_LEVEL} |")
    for name, values in zip(variants, np.split(p_values, len(variants)), strict=True):
        print(f"| {name} | {np.mean(values < SIGNIFICANCE_LEVEL):.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", help="Keeps the run here, or reuses it.")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--cases", type=int, default=1000)
    arguments = parser.parse_args()
    pairs = kc.data.read_pairs("fashion-mnist", operator=kc.operators.Downsample(2))
    plan = kc.runs.TrainingPlan("cvae", arguments.preset, epochs=2, audit_cases=0)
    job = kc.runs.TrainingJob(pairs, plan)
    with tempfile.TemporaryDirectory() as directory:
        run = arguments.run or directory
        job.run(run)
        cases = job.dataset.test.take(arguments.cases)
        print_coverage(run, cases)
        print_flagged_fractions(run, cases.measurements)


if __name__ == "__main__":
    main()
