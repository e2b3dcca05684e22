"""Train the paper's model and the default on a built-in problem, and audit both.

Usage: keras-cycle demo [--out DIR]

It downloads nothing. The problem's posterior is known, so its scores are printed beside theirs.
"""

from absl import flags


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", "keras-cycle-demo", "Gets a run folder for each recipe.", values)
    flags.DEFINE_float("minutes", 2.0, "Training time for both together.", flag_values=values)
    flags.DEFINE_integer("seed", 0, "Fixes the data and the weights.", 0, flag_values=values)


def run(values: flags.FlagValues) -> None:
    from keras_cycle.runs.demo import run_demo

    print(run_demo(values.out, values.minutes, values.seed))
