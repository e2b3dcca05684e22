"""Run the paper's experiments, and set its findings beside ours.

Usage: keras-cycle reproduce --data fashion-mnist [--preset P] [--minutes M] --out DIR

With neither --minutes nor --epochs, the small preset trains for ten minutes in all, and the paper
preset follows the paper's schedule, which needs a GPU. Repeat the command to resume.
"""

from pathlib import Path

from absl import flags

from keras_cycle.cli import options


def define_flags(values: flags.FlagValues) -> None:
    options.define_data(values)
    options.define_plan(values)
    values.set_default("operator", "downsample:2")
    values["minutes"].help = "Train for this long in all, compilation included."
    values["epochs"].help = "Train each model for this many epochs."


def run(values: flags.FlagValues) -> None:
    from keras_cycle import runs

    plan, pairs = options.create_plan(values), options.read_pairs(values)
    print(f"\n{runs.reproduce(pairs, values.out, plan)}")
    print(f"The table and the figures are in {Path(values.out)}")
