"""Summarises draws, in bounded memory and in the data's own units."""

import collections
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from keras_cycle.data.storage import DiskArray, TemporaryArrayFile, iterate_chunks

QUANTILE_LEVELS = (0.05, 0.5, 0.95)


def compute_summaries(draws: DiskArray, cases: slice) -> dict[str, np.ndarray]:
    """Summarises some `cases` of `draws`, which is shaped `(cases, draws, *target_shape)`.

    The k-th lowest of P exact draws exceeds the truth with probability k / (P + 1). The quantiles
    interpolate between those positions, so that they have their nominal coverage.

    Returns:
        `mean` and `std`, shaped `(cases, *target_shape)`, and `quantiles`, shaped
        `(cases, levels, *target_shape)`.
    """
    draw_count, *target_shape = draws.shape[1:]
    case_count, value_count = cases.stop - cases.start, math.prod(target_shape)
    flat = draws.reshape(len(draws), draw_count, value_count)
    summaries = np.empty((2 + len(QUANTILE_LEVELS), case_count, value_count), np.float32)
    for chunk in iterate_chunks(value_count, (case_count, draw_count)):
        values = np.ascontiguousarray(flat[cases, :, chunk].transpose(0, 2, 1))
        values.sort()  # This makes the quantiles several times faster.
        summaries[0, :, chunk] = values.mean(axis=-1, dtype=np.float64)
        summaries[1, :, chunk] = values.std(axis=-1, dtype=np.float64)
        summaries[2:, :, chunk] = np.quantile(values, QUANTILE_LEVELS, axis=-1, method="weibull")
    shaped = summaries.reshape(-1, case_count, *target_shape)
    return {"mean": shaped[0], "std": shaped[1], "quantiles": shaped[2:].swapaxes(0, 1)}


def warn_if_too_few_draws(draw_count: int) -> None:
    """Warns if even the extremes of `draw_count` draws lie inside the outer quantile levels."""
    lower, upper = QUANTILE_LEVELS[0], QUANTILE_LEVELS[-1]
    if draw_count < (required_count := round(1 / lower) - 1):
        warnings.warn(
            f"The {lower:.0%} and {upper:.0%} quantiles need at least {required_count} draws. With "
            f"{draw_count} they are the lowest and the highest draw, which hold the truth "
            f"{(draw_count - 1) / (draw_count + 1):.0%} of the time.",
            stacklevel=3,
        )


def summarize_draws(
    draws: DiskArray, summarize_further: Callable[[slice], Mapping[str, np.ndarray]], scratch: Path
) -> dict[str, DiskArray]:
    """Returns `draws` and all their summaries, as arrays on the disk of `scratch`.

    Args:
        draws: Shaped `(cases, draws, *target_shape)`.
        summarize_further: Returns what `compute_summaries` does not, for a slice of the cases.
        scratch: A directory.
    """
    files: dict[str, TemporaryArrayFile] = collections.defaultdict(
        functools.partial(TemporaryArrayFile, scratch)
    )
    outputs = {"draws": draws}
    for cases in iterate_chunks(len(draws), draws.shape[1:]):
        for name, values in {**compute_summaries(draws, cases), **summarize_further(cases)}.items():
            files[name].append(values)
            outputs[name] = files[name].as_array((cases.stop, *values.shape[1:]), values.dtype)
    return outputs
