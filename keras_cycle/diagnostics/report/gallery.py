"""Plots the example cases: vectors as points or curves, signals as curves, the rest as slices."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_cycle.diagnostics.report.examples import Example, list_rows
from keras_cycle.diagnostics.report.plots import DRAW_COLOR, PAGE_WIDTH_INCHES, TEXT_COLOR
from keras_cycle.diagnostics.report.slices import draw_measurement, plot_slices
from keras_cycle.diagnostics.statistics.deviations import divide_no_nan

_MAX_CURVE_DRAWS = 12
_MAX_SIGNAL_CHANNELS = 3
_MAX_SIGNAL_LENGTH = 256
_MAX_MAGNITUDE_RATIO = 100  # Entries of a vector that differ by more are each rescaled.


def plot_examples(examples: Sequence[Example], units: str = "") -> Figure:
    """Returns the figure that suits the examples' spatial rank. `units` are the target's."""
    plot = (_plot_vectors, _plot_signals, plot_slices, plot_slices)[examples[0].axes.spatial_rank]
    return plot(examples, units)


def _plot_signals(examples: Sequence[Example], units: str) -> Figure:
    """Plots a row for each channel: the measurement, the members, and their residuals."""
    _, length, channel_count = examples[0].members.shape
    rows = list_rows(examples, range(min(channel_count, _MAX_SIGNAL_CHANNELS)))
    start = max(0, length - _MAX_SIGNAL_LENGTH) // 2
    positions = np.arange(start, min(start + _MAX_SIGNAL_LENGTH, length))
    figure = Figure((PAGE_WIDTH_INCHES, 0.8 + 1.2 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), 3, squeeze=False, width_ratios=[2, 3, 3])
    for panels, (example, channel) in zip(grid, rows, strict=True):
        measurement = example.measurement
        if example.measurement_axes.spatial_rank == 1 and measurement.shape[1] == channel_count:
            # Each measured sample lies at the centre of the target's samples that it spans.
            centres = (np.arange(len(measurement)) + 0.5) * length / len(measurement) - 0.5
            is_shown = (centres >= positions[0]) & (centres <= positions[-1])
            panels[0].plot(centres[is_shown], measurement[is_shown, channel], color=TEXT_COLOR)
        else:
            draw_measurement(panels[0], example)
        members = example.members[:, positions, channel]
        _draw_curves(panels[1], positions, members)
        _draw_curves(panels[2], positions, members - members[1:].mean(0))
        panels[1].set_ylabel(units)
        label = example.label.replace(" (", "\n(")
        panels[0].set_ylabel(f"{label}\nchannel {channel}" if channel_count > 1 else label)
    titles = ["Measurement", "Truth and draws", "Minus the draws' mean"]
    for panel, title in zip(grid[0], titles, strict=True):
        panel.set_title(title)
    figure.legend(*grid[0, 1].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _plot_vectors(examples: Sequence[Example], units: str) -> Figure:
    """Plots a column for each vector, under its measurement."""
    figure = Figure((PAGE_WIDTH_INCHES, 3.8), layout="constrained")
    grid = figure.subplots(2, len(examples), squeeze=False, height_ratios=[1, 2.2], sharey="row")
    members = np.stack([example.members for example in examples])
    magnitudes = np.abs(np.nan_to_num(members)).mean((0, 1))
    entry_count = len(magnitudes)
    is_rescaled = entry_count > 2 and magnitudes.max() > _MAX_MAGNITUDE_RATIO * np.median(
        magnitudes
    )
    if is_rescaled:
        members = divide_no_nan(members, magnitudes)
    for panels, example, case_members in zip(grid.T, examples, members, strict=True):
        panels[0].set_title(example.label)
        draw_measurement(panels[0], example)
        if entry_count <= 2:
            _draw_points(panels[1], case_members)
        else:
            _draw_curves(panels[1], np.arange(entry_count), case_members)
            panels[1].set_xlabel("entry")
    grid[0, 0].set_ylabel("Measurement")
    grid[1, 0].set_ylabel(
        "Target, each entry rescaled" if is_rescaled else f"Target {units and f'({units})'}"
    )
    figure.legend(*grid[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _draw_points(panel: Axes, members: np.ndarray) -> None:
    """Draws `(members, 1 or 2)` as a scatter plot."""
    if members.shape[1] == 1:  # Offset sideways, only so that the points do not overlap.
        offsets = np.append(0, np.linspace(-1, 1, len(members) - 1))
        members = np.column_stack([offsets, members])
        panel.set_xticks([])
    target, draws = members[0], members[1:]
    panel.plot(*draws.T, ".", color=DRAW_COLOR, alpha=0.6, label="draws")
    panel.plot(*draws.mean(0), "+", color=DRAW_COLOR, ms=12, mew=2, label="mean")
    panel.plot(*target, "*", color=TEXT_COLOR, ms=11, label="truth")


def _draw_curves(panel: Axes, positions: np.ndarray, members: np.ndarray) -> None:
    """Draws `(members, positions)` as curves, over a band of two standard deviations."""
    target, draws = members[0], members[1:]
    mean, margin = draws.mean(0), 2 * draws.std(0, ddof=1)
    band = mean - margin, mean + margin
    panel.fill_between(positions, *band, color=DRAW_COLOR, alpha=0.15, lw=0, label="2 x spread")
    curves = panel.plot(positions, draws[:_MAX_CURVE_DRAWS].T, color=DRAW_COLOR, alpha=0.35, lw=0.6)
    curves[0].set_label("draws")
    panel.plot(positions, mean, color=DRAW_COLOR, label="mean")
    panel.plot(positions, target, color=TEXT_COLOR, lw=1.1, label="truth")
