"""Search recipes and their settings, and keep the best trial as a run directory.

Usage: keras-cycle tune --data SOURCE --operator OPERATOR [--recipe NAME]... --trials N --out DIR

--epochs and --minutes are for each trial; with neither, a trial gets half a minute. A setting
given with --set is not searched. Repeat the command to resume, or with more --trials to extend it.

To spread it over processes, run it in each with one KERASTUNER_ORACLE_PORT, and with
KERASTUNER_TUNER_ID set to chief in one and to a name of its own in each worker.
"""

from pathlib import Path

from absl import flags

from keras_cycle.cli import options


def define_flags(values: flags.FlagValues) -> None:
    options.define_data(values)
    flags.DEFINE_multi_string(
        "recipe", [], "A name that `recipes` lists, or your own FILE.py. May be repeated.", values
    )
    flags.DEFINE_integer("trials", 8, "How many models to train.", 1, flag_values=values)
    flags.DEFINE_enum(
        "objective", "crps", ["crps", "energy"], "The validation score to minimise.", values
    )
    options.define_plan(values)


def run(values: flags.FlagValues) -> None:
    from keras_cycle import runs

    plan, pairs = options.create_plan(values), options.read_pairs(values)
    leaderboard = runs.tune(pairs, values.out, values.recipe, values.trials, plan, values.objective)
    if leaderboard.report:
        print(f"{leaderboard.report}\nThe report is {Path(values.out, 'report.html')}")
    if leaderboard.trials:  # A worker has none: its chief reports them.
        print(f"\n{leaderboard}")
