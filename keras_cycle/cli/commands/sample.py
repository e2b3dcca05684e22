"""Draw samples, with their mean, spread and intervals, for new measurements.

Usage: keras-cycle sample --run DIR --measurements SOURCE --out FILE.npz|FILE.nc|DIR

If it is interrupted, the same command resumes it.
"""

from absl import flags

from keras_cycle.cli import options


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("run", None, "A run directory, or a .keras file.", values)
    flags.DEFINE_string("recipe", None, "The run's recipe file, if it defines layers.", values)
    flags.DEFINE_string("measurements", None, f"The measurements: {options.SOURCES}.", values)
    options.define_side_inputs(values)
    flags.DEFINE_integer("num_draws", 32, "Draws for each measurement.", flag_values=values)
    flags.DEFINE_integer("seed", None, "Fixes the draws.", lower_bound=0, flag_values=values)
    flags.DEFINE_float(
        "confidence_level",
        0.9,
        "The level of the intervals `lower` and `upper`.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "region_labels",
        None,
        "A file with an integer for each value of a target. Adds each region's mean and interval.",
        values,
    )
    flags.DEFINE_float(
        "exceedance_threshold",
        None,
        "Adds the probability of exceeding this, in the data's units.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "out",
        None,
        "A .npz or .nc file; or a directory, for images and volumes in the inputs' format.",
        values,
    )


def run(values: flags.FlagValues) -> None:
    from keras_cycle import runs

    options.require_flags(values, "run", "measurements", "out")
    runs.sample(**values.flag_values_dict())
    print(f"Wrote {values.out}")
