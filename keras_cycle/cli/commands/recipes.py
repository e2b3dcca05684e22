"""List the recipes and their settings.

Usage: keras-cycle recipes [--recipe NAME|FILE.py]
"""

from absl import flags


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("recipe", None, "Explain each setting of this recipe.", values)


def run(values: flags.FlagValues) -> None:
    from keras_cycle.runs.console import start_backend

    start_backend()
    from keras_cycle.runs.catalogue import describe_recipes

    print(describe_recipes(values.recipe))
