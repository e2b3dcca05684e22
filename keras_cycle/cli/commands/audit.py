"""Test whether draws can be trusted: a run's, or any other sampler's.

Usage: keras-cycle audit --run DIR
       keras-cycle audit --targets FILE --draws FILE --measurements FILE --out DIR
"""

from pathlib import Path
from typing import Any

from absl import flags

from keras_cycle.cli import options

_FILE_FLAGS = {
    "targets": "The true targets: (cases, ...).",
    "draws": "The sampler's draws: (cases, draws, ...).",
    "measurements": "What the sampler was given: (cases, ...).",
    "mask": "An array that is true where a target's value is missing.",
    "baseline": "Another method's estimates, shaped as the targets, to compare the mean with.",
    "groups": "An array with a label for each case, shared by patches of one image.",
}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("run", None, "A run directory, to audit on its held-out cases.", values)
    flags.DEFINE_string("recipe", None, "The run's recipe file, if it defines layers.", values)
    for name, help_text in _FILE_FLAGS.items():
        flags.DEFINE_string(name, None, help_text, values)
    options.define_axes(values)
    options.define_operator(values)
    options.define_side_inputs(values)
    flags.DEFINE_integer("seed", None, "Fixes the audit's random choices.", 0, flag_values=values)
    flags.DEFINE_string("out", None, "The directory for the report. Default: the run's.", values)


def run(values: flags.FlagValues) -> None:
    from keras_cycle import runs

    names = [*_FILE_FLAGS, "covariates", "fill_value"]
    files: dict[str, Any] = {name: values[name].value for name in names}
    if bool(values.run) == any(files.values()):
        raise flags.Error("Give either --run, or --targets, --draws, --measurements and --out.")
    if values.recipe and not values.run:
        raise flags.Error("--recipe goes with --run.")
    if values.run and values.axes:
        raise flags.Error("--axes goes with --targets. A run's audit uses its model's axes.")
    arguments: dict[str, Any] = {
        "out": values.out,
        "operator": options.parse_operator(values),
        "seed": values.seed,
    }
    if values.run:
        report = runs.audit_run(values.run, recipe=values.recipe, **arguments)
    else:
        options.require_flags(values, "targets", "draws", "measurements", "out")
        report = runs.audit_files(**files, axes=values.axes, **arguments)
    print(f"{report}\nThe report is {Path(values.out or values.run, 'report.html')}")
