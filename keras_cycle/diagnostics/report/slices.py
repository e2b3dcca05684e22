"""Plots example images, and slices of example volumes, with colour bars."""

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from keras_cycle.diagnostics.report.examples import Example, list_rows
from keras_cycle.diagnostics.report.plots import PAGE_WIDTH_INCHES, TEXT_COLOR
from keras_cycle.diagnostics.statistics.deviations import divide_no_nan

type Plane = tuple[int, int]
type Limits = tuple[float, float]

_MISSING_COLOR = "#bfe0ee"
_MAX_DRAWS = 3
_COLOR_BAR_WIDTH = 0.55  # With its labels, in panels.
_MIN_RANGE_FRACTION = 0.1  # Of the widest row's range, so that rounding is not stretched.
_MAX_SHARED_RANGE_RATIO = 4


def plot_slices(examples: Sequence[Example], units: str) -> Figure:
    """Plots a row for each image, or for each central slice of a volume."""
    member_count, *spatial_shape, _ = examples[0].members.shape
    planes = list(itertools.combinations(range(len(spatial_shape)), 2))[::-1]
    rows = list_rows(examples, planes)
    draw_count = min(_MAX_DRAWS, member_count - 1)
    titles = ["Measurement", "Truth", *(f"Draw {index + 1}" for index in range(draw_count))]
    titles += ["Mean", units, "Spread", "Error of mean", units]
    widths = [1.0] * len(titles)
    widths[-4] = widths[-1] = _COLOR_BAR_WIDTH
    aspects = [np.clip(spatial_shape[y] / spatial_shape[x], 0.5, 1.5) for _, (y, x) in rows]
    height = 0.3 + 1.04 * sum(aspects) * (PAGE_WIDTH_INCHES - 1) / sum(widths)
    figure = Figure((PAGE_WIDTH_INCHES, height))
    margins = {"left": 0.075, "right": 0.995, "bottom": 0.005, "top": 1 - 0.28 / height}
    grid = figure.subplots(
        len(rows),
        len(titles),
        squeeze=False,
        width_ratios=widths,
        height_ratios=aspects,
        gridspec_kw=margins | {"wspace": 0.06, "hspace": 0.06},
    )
    min_range = _MIN_RANGE_FRACTION * max(np.ptp(_compute_limits(e.members[0])) for e in examples)
    for panels, (example, plane) in zip(grid, rows, strict=True):
        _draw_row(panels, example, plane, min_range)
        label = example.label.replace(" (", "\n(")
        if len(planes) > 1:
            label += "\n{}{} slice".format(*("ZYX"[axis] for axis in plane))
        panels[0].text(-0.08, 0.5, label, transform=panels[0].transAxes, ha="right", va="center")
    for panel, title, width in zip(grid[0], titles, widths, strict=True):
        panel.set_title(title, fontsize=None if width == 1 else 7.5)
    return figure


def draw_measurement(panel: Axes, example: Example) -> None:
    """Draws a measurement whose axes are unrelated to its target's."""
    measurement, spatial_rank = example.measurement, example.measurement_axes.spatial_rank
    if spatial_rank >= 2:
        _draw_on_own_scale(panel, _take_slice(measurement, (spatial_rank - 2, spatial_rank - 1)))
    else:
        panel.plot(measurement, "o" if len(measurement) < 20 else "-", color=TEXT_COLOR, ms=3)
        panel.set_xticks([])


def _draw_row(panels: np.ndarray, example: Example, plane: Plane, min_range: float) -> None:
    members = np.stack([_take_slice(member, plane) for member in example.members])
    target, draws = members[0], members[1:]
    images = [*members[: len(panels) - 6], draws.mean(0)]
    low, high = _compute_limits(np.stack(images))
    limits = low, max(high, low + min_range)
    for panel, image in zip(panels[1:-4], images, strict=True):
        _draw_image(panel, image, limits)
    _draw_color_bar(panels[-4], limits, "gray")

    if example.measurement_axes.spatial_rank == example.axes.spatial_rank:
        image = _take_slice(example.measurement, plane)
        # Stretched over the target's extent, so that unequal factors along its axes cancel.
        aspect, joint_limits = len(target) / len(target[0]), (*limits, *_compute_limits(image))
        max_range = _MAX_SHARED_RANGE_RATIO * np.ptp(joint_limits[2:]) + min_range
        if np.ptp(joint_limits) <= min(max_range, 1.5 * np.ptp(limits)):
            _draw_image(panels[0], image, limits, aspect=aspect)
        else:
            _draw_on_own_scale(panels[0], image, aspect)
    else:
        draw_measurement(panels[0], example)

    spread = np.sqrt(draws.var(0, ddof=1).mean(-1, keepdims=True))
    error = np.sqrt(np.square(draws.mean(0) - target).mean(-1, keepdims=True))
    limits = 0, max(_compute_limits(np.stack([spread, error]))[1], _MIN_RANGE_FRACTION * min_range)
    _draw_image(panels[-3], spread, limits, "magma")
    _draw_image(panels[-2], error, limits, "magma")
    _draw_color_bar(panels[-1], limits, "magma")
    for panel in panels:
        panel.set_axis_off()


def _take_slice(array: np.ndarray, plane: Plane) -> np.ndarray:
    """Returns the central slice of `(*spatial, channels)`: three channels, or else the first."""
    index = (
        slice(None) if axis in plane else size // 2 for axis, size in enumerate(array.shape[:-1])
    )
    image = array[*index]
    return image if image.shape[-1] == 3 else image[..., :1]


def _compute_limits(values: np.ndarray) -> Limits:
    finite_values = values[np.isfinite(values)]
    lower, upper = np.quantile(finite_values, [0.002, 0.998]) if finite_values.size else (0, 1)
    return lower, upper


def _draw_image(
    panel: Axes,
    image: np.ndarray,
    limits: Limits,
    colormap: str = "gray",
    aspect: float | None = None,
) -> None:
    """Draws `(height, width, 1 or 3)`, with height over width equal to `aspect` if it is given."""
    scaled = divide_no_nan(image - limits[0], np.subtract(limits[1], limits[0])).clip(0, 1)
    extent = None if aspect is None else (0, 1, 0, aspect)
    if image.shape[-1] == 3:
        panel.imshow(np.dstack([np.nan_to_num(scaled), np.isfinite(image).all(-1)]), extent=extent)
    else:
        colors = colormaps[colormap].with_extremes(bad=_MISSING_COLOR)
        panel.imshow(scaled[..., 0], colors, vmin=0, vmax=1, extent=extent)


def _draw_on_own_scale(panel: Axes, image: np.ndarray, aspect: float | None = None) -> None:
    """Draws an image that no colour bar describes, and writes its range on it."""
    limits = _compute_limits(image)
    _draw_image(panel, image, limits, aspect=aspect)
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    label = "{:.3g} to {:.3g}".format(*limits)
    panel.text(0.5, 0.03, label, transform=panel.transAxes, ha="center", size=6.5, bbox=box)


def _draw_color_bar(panel: Axes, limits: Limits, colormap: str) -> None:
    color_bar = panel.figure.colorbar(
        ScalarMappable(Normalize(*limits), colormap),
        panel.inset_axes((0, 0.08, 0.13, 0.84)),
        ticks=MaxNLocator(3),
        format="{x:.6g}",
    )
    color_bar.ax.tick_params(labelsize=7, length=2, pad=1.5)
