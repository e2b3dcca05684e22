"""Flags that several commands share, and what they turn into."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

if TYPE_CHECKING:
    from keras_cycle.data import Pairs
    from keras_cycle.operators import Operator
    from keras_cycle.runs import TrainingPlan

SOURCES = (
    "a .npy or .npz file; or a file, directory or quoted pattern of PNG, JPEG, TIFF, NetCDF, "
    "NIfTI, HDF5, CSV or IDX. PATH:NAME selects a variable"
)

# The flags that become the training plan's fields as they are: their kind, default and help.
_PLAIN_FLAGS: dict[str, tuple[Callable[..., Any], Any, str]] = {
    "preset": (flags.DEFINE_string, "small", "Size of the networks: tiny, small or paper."),
    "epochs": (flags.DEFINE_integer, None, "Train for this many epochs."),
    "minutes": (flags.DEFINE_float, None, "Train for this long, compilation included."),
    "seed": (flags.DEFINE_integer, 0, "Fixes the split, the weights and the batches."),
    "patch": (
        flags.DEFINE_integer,
        None,
        "Side of a target patch; 0 keeps images whole. Default: patches for large or mixed-size "
        "images.",
    ),
    "quantization_step": (
        flags.DEFINE_float,
        None,
        "Spacing of the targets' values; 0 for continuous ones. Default: inferred.",
    ),
    "audit_cases": (
        flags.DEFINE_integer,
        None,
        "Held-out cases to audit; 0 for no audit. Default: 2000, or fewer of large images.",
    ),
    "checkpoint_seconds": (
        flags.DEFINE_float,
        None,
        "Time between checkpoints. Default: about each epoch or half minute.",
    ),
    "precision": (
        flags.DEFINE_string,
        None,
        "float32 (the default), mixed_bfloat16 or mixed_float16. The last two are faster only on "
        "hardware that has them.",
    ),
    "slice_size": (
        flags.DEFINE_integer,
        None,
        "The most cases that a device computes at once. It saves memory and changes no result.",
    ),
}
_SPLIT_FLAGS = {
    "groups": "An array with a label for each case. Cases that share one stay in one split.",
    "test_data": "Your own test targets. Default: a tenth of --data.",
    "test_measurements": "Their measurements, if --measurements is given.",
}


def require_flags(values: flags.FlagValues, *names: str) -> None:
    """Refuses a command that lacks one of these flags."""
    if missing := [f"--{name}" for name in names if not values[name].value]:
        raise flags.Error(f"This command needs {' and '.join(missing)}; see --help.")


def define_operator(values: flags.FlagValues) -> None:
    """Adds `--operator`."""
    flags.DEFINE_multi_string(
        "operator",
        None,
        "How a measurement is made: downsample:FACTOR (such as 2 or 4x1x1), blur:SIGMA, "
        "blur:PSF_FILE, fourier:MASK.npy, radon:ANGLES, mask:FILE, matrix:FILE.npy or your own "
        "FILE.py. Append ,noise=STD for Gaussian noise and ,poisson_gain=GAIN for photon noise, in "
        "the data's units. Several are applied in order.",
        values,
    )


def parse_operator(values: flags.FlagValues) -> Operator | None:
    """Makes the operator that `--operator` names."""
    from keras_cycle.operators import parsing

    return None if values.operator is None else parsing.parse(*values.operator)


def define_axes(values: flags.FlagValues) -> None:
    """Adds `--axes`."""
    flags.DEFINE_string(
        "axes",
        None,
        "The axes of one target: F (features), X, XC, YX, YXC, CYX, ZYX or ZYXC. Default: F, YX or "
        "YXC, by their number.",
        values,
    )


def define_side_inputs(values: flags.FlagValues) -> None:
    """Adds `--covariates` and `--fill_value`."""
    flags.DEFINE_multi_string(
        "covariates",
        None,
        "A further input: a field on the targets' or the measurements' grid, or a vector. One for "
        "each case, or one for all, which the model stores. May be repeated.",
        values,
    )
    flags.DEFINE_float(
        "fill_value",
        None,
        "Marks missing values. NaN, masks and the files' own no-data tags need no flag.",
        flag_values=values,
    )


def define_data(values: flags.FlagValues) -> None:
    """Adds the flags that `read_pairs` reads, and `--out`."""
    flags.DEFINE_string("data", None, f"The targets: fashion-mnist; {SOURCES}.", values)
    flags.DEFINE_string(
        "measurements", None, "Their measurements. Two directories pair by file stem.", values
    )
    define_operator(values)
    define_axes(values)
    define_side_inputs(values)
    flags.DEFINE_integer(
        "pool",
        None,
        "Average the targets over blocks of this side first. Default: 2 for 28 x 28 IDX images, "
        "such as Fashion-MNIST, with no --measurements; otherwise 1.",
        flag_values=values,
    )
    for name, help_text in _SPLIT_FLAGS.items():
        flags.DEFINE_string(name, None, help_text, values)
    flags.DEFINE_multi_string("test_covariates", None, "The covariates of --test_data.", values)
    flags.DEFINE_string("out", None, "The folder to write. The same command resumes there.", values)


def read_pairs(values: flags.FlagValues) -> Pairs:
    """Reads and checks the data."""
    from keras_cycle import data
    from keras_cycle.data.sources import FASHION_MNIST
    from keras_cycle.runs.console import start_backend

    require_flags(values, "data", "out")
    if values.data == FASHION_MNIST:  # Keras downloads it.
        start_backend()
    return data.read_pairs(
        values.data,
        values.measurements,
        operator=parse_operator(values),
        pool=values.pool,
        scratch=Path(values.out).expanduser(),
        axes=values.axes,
        covariates=values.covariates,
        test_covariates=values.test_covariates,
        fill_value=values.fill_value,
        **{name: values[name].value for name in _SPLIT_FLAGS},
    )


def define_plan(values: flags.FlagValues) -> None:
    """Adds the flags that `create_plan` reads. Each command defines `--recipe` in its own way."""
    flags.DEFINE_multi_string(
        "set", [], "NAME=VALUE for a setting that `recipes` lists. May be repeated.", values
    )
    flags.DEFINE_list(
        "bounds", None, "LOW,HIGH: limits that every draw respects. Default: inferred.", values
    )
    flags.DEFINE_list(
        "atoms",
        None,
        "Values that targets often take exactly, or none if empty. Default: inferred.",
        values,
    )
    for name, (define, default, help_text) in _PLAIN_FLAGS.items():
        define(name, default, help_text, flag_values=values)


def create_plan(values: flags.FlagValues, **fields: Any) -> TrainingPlan:
    """Makes the training plan, with `fields`, such as `recipe`, over what the flags say."""
    from keras_cycle.runs import TrainingPlan

    arguments: dict[str, Any] = {name: values[name].value for name in _PLAIN_FLAGS}
    arguments |= {
        "settings": _parse_settings(values.set),
        "bounds": _parse_numbers(values.bounds, "--bounds must be two numbers, LOW,HIGH", count=2),
        "atoms": _parse_numbers(values.atoms, "--atoms must be numbers, separated by commas"),
    }
    return TrainingPlan(**(arguments | fields))


def _parse_settings(texts: list[str]) -> dict[str, str]:
    if malformed := [text for text in texts if "=" not in text]:
        raise flags.Error(f"--set must be NAME=VALUE. Received: {malformed[0]!r}")
    return {name.strip(): value.strip() for name, value in (text.split("=", 1) for text in texts)}


def _parse_numbers(
    texts: list[str] | None, requirement: str, count: int | None = None
) -> tuple[float, ...] | None:
    if texts is None:
        return None
    with contextlib.suppress(ValueError):
        if count in (None, len(texts)):
            return tuple(map(float, texts))
    raise flags.Error(f"{requirement}. Received: {','.join(texts)!r}")
