"""The report's coverage and latent plots."""

import dataclasses
import itertools

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy import stats

from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.latent.auditing import LatentReport
from keras_cycle.diagnostics.statistics.coverage import Coverage
from keras_cycle.diagnostics.statistics.marginals import CoverageBySpread

TEXT_COLOR, DRAW_COLOR, BAND_COLOR = "#1c2430", "#2563b8", "#d5dbe3"
PAGE_WIDTH_INCHES = 10
STYLE = {
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "axes.titlesize": 9.5,
    "axes.edgecolor": "#8a94a3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "text.parse_math": False,  # Units are a user's text.
    "image.interpolation": "nearest",
}
_BAND_Z_SCORE = 2.58  # Standard errors in a pointwise 99% band.
_MAX_POINTS = 3000


def plot_coverage(coverage: Coverage, by_spread: CoverageBySpread) -> Figure:
    """Plots coverage by level and by predicted spread, and the histogram of ranks."""
    figure = Figure((PAGE_WIDTH_INCHES, 3), layout="constrained")
    curve, strata, histogram = figure.subplots(1, 3)
    levels = np.linspace(0, coverage.max_level, 25)
    observed, margins = _unpack_estimates([coverage.estimate_at(level) for level in levels])
    curve.plot([0, 1], [0, 1], "--", color="#8a94a3", lw=1, label="ideal")
    curve.fill_between(
        levels, levels - margins, levels + margins, color=BAND_COLOR, label="99% band"
    )
    curve.plot(levels, observed, color=DRAW_COLOR, label="this sampler")
    curve.set(title="Coverage by level", ylabel="holds the truth")
    curve.set(xlabel="level of the central interval", xlim=(0, 1))
    curve.legend()

    level, cuts = coverage.headline_level, np.linspace(0, 1, 11)
    deciles = [by_spread.select(*pair).estimate_at(level) for pair in itertools.pairwise(cuts)]
    observed, margins = _unpack_estimates(deciles)
    low, high = np.nan_to_num([level - margins, level + margins], nan=level).clip(0, 1)
    strata.stairs(high, cuts, baseline=low, fill=True, color=BAND_COLOR)
    strata.axhline(level, ls="--", color="#8a94a3", lw=1)
    strata.plot(cuts[1:] - 0.05, observed, "o-", color=DRAW_COLOR, ms=4, clip_on=False)
    strata.set(title=f"Coverage at {level:.0%}, by predicted spread", xlim=(0, 1))
    strata.set(xlabel="percentile of the spread", ylim=(np.nanmin([*observed, level]) - 0.1, 1))
    for axes in curve, strata:
        axes.xaxis.set_major_formatter(PercentFormatter(1))

    fractions, margins = _unpack_estimates(coverage.estimate_histogram())
    edges, uniform = np.arange(len(fractions) + 1) - 0.5, 1 / len(fractions)
    low, high = np.nan_to_num([uniform - margins, uniform + margins], nan=uniform)
    histogram.stairs(high, edges, baseline=low, fill=True, color=BAND_COLOR)
    histogram.stairs(fractions, edges, baseline=None, color=DRAW_COLOR, lw=1.4)
    histogram.set(title="Ranks, value by value", xlabel="draws below the truth")
    histogram.set_ylim(0, 1.25 * max(fractions.max(), uniform))
    for axes in curve, strata, histogram:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")
    return figure


def plot_latents(latent: LatentReport) -> Figure:
    """Plots the latent cycle, and the encoded latents' moments, shape and correlations."""
    figure = Figure((PAGE_WIDTH_INCHES, 2.7), layout="constrained")
    cycle, moments, shape, correlations = figure.subplots(1, 4)
    encoded = latent.encoded

    cycle.plot([-3, 3], [-3, 3], color=BAND_COLOR, lw=4)
    points = latent.drawn.ravel()[:_MAX_POINTS], latent.cycled.ravel()[:_MAX_POINTS]
    cycle.plot(*points, ".", color=DRAW_COLOR, ms=2, alpha=0.4)
    cycle.set(title="Latent cycle", xlabel="z drawn", ylabel="z recovered")

    error = _BAND_Z_SCORE / np.sqrt(len(encoded))
    moments.axhspan(-error, error, color=BAND_COLOR)
    moments.axhspan(1 - error / np.sqrt(2), 1 + error / np.sqrt(2), color=BAND_COLOR)
    moments.plot(encoded.std(0), ".", color=DRAW_COLOR)
    moments.plot(encoded.mean(0), ".", color=TEXT_COLOR)
    moments.set(title="Mean (black), spread (blue)", xlabel="dimension of encoded z")

    grid = np.linspace(-4, 4, 41)
    shape.fill_between(grid, stats.norm.pdf(grid), color=BAND_COLOR)
    counts = np.histogram(encoded, grid)[0]
    shape.stairs(counts / encoded.size / np.diff(grid), grid, color=DRAW_COLOR, lw=1.4)
    shape.set(title="Encoded z against N(0, 1)", xlabel="z", yticks=[])

    with np.errstate(divide="ignore", invalid="ignore"):  # A dead dimension is left blank.
        matrix = np.atleast_2d(np.corrcoef(encoded.T))
    figure.colorbar(correlations.imshow(matrix, "RdBu_r", vmin=-1, vmax=1), shrink=0.7)
    correlations.set(title="Correlations of encoded z", xlabel="dimension")
    for axis in moments.xaxis, correlations.xaxis, correlations.yaxis:
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return figure


def _unpack_estimates(estimates: list[Estimate]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values, and the half-widths of their 99% bands."""
    values, errors = np.transpose([dataclasses.astuple(estimate) for estimate in estimates])
    return values, _BAND_Z_SCORE * errors
