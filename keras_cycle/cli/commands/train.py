"""Train a sampler on your data, and audit it on held-out cases.

Usage: keras-cycle train --data SOURCE (--operator OPERATOR | --measurements SOURCE) --out DIR

With neither --epochs nor --minutes, the small preset trains for at most 3.5 minutes.
"""

from pathlib import Path

from absl import flags

from keras_cycle.cli import options


def define_flags(values: flags.FlagValues) -> None:
    options.define_data(values)
    flags.DEFINE_string("recipe", None, "A name that `recipes` lists, or your own FILE.py.", values)
    options.define_plan(values)
    flags.DEFINE_integer(
        "devices",
        1,
        "How many GPUs share each batch. On torch, start as many processes with torchrun.",
        flag_values=values,
    )


def run(values: flags.FlagValues) -> None:
    from keras_cycle import runs

    plan = options.create_plan(values, recipe=values.recipe, devices=values.devices)
    if report := runs.train(options.read_pairs(values), values.out, plan):
        print(f"{report}\nThe report is {Path(values.out, 'report.html')}")
