"""Pictures of draws and latents, for TensorBoard and for the paper's figures."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image

_CELL_PIXELS = 56
_GAP_PIXELS = 3
_GRID_INCHES = 5


def draw_overlay(axes: Axes, truth: np.ndarray, estimates: np.ndarray) -> None:
    """The paper's Fig. 3: one vector in red, over each estimate of it in black."""
    marker = "." if len(truth) == 1 else ""
    axes.plot(estimates.T, color="black", lw=0.6, alpha=0.5, marker=marker)
    axes.plot(truth, color="tab:red", lw=1.4, marker=marker)


def plot_overlay(truth: np.ndarray, estimates: np.ndarray, title: str) -> Image.Image:
    """`draw_overlay` as a picture of its own."""
    axes = _create_axes(title)
    draw_overlay(axes, truth, estimates)
    return _render(axes)


def plot_moments(latents: Mapping[str, np.ndarray]) -> Image.Image:
    """Each dimension's mean and spread, for each named `(cases, dimensions)` array."""
    axes = _create_axes("Each dimension's spread (o, ideally 1) and mean (x, ideally 0)")
    for level in (0, 1):
        axes.axhline(level, color="lightgrey")
    for number, (name, values) in enumerate(latents.items()):
        axes.plot(values.std(0), "o", color=f"C{number}", ms=3, label=name)
        axes.plot(values.mean(0), "x", color=f"C{number}", ms=3)
    axes.legend(loc="center right")
    return _render(axes)


def plot_correlations(correlations: np.ndarray) -> Image.Image:
    """A correlation matrix, from blue at -1 through white to red at 1."""
    axes = _create_axes("Correlation between dimensions")
    axes.locator_params("y", integer=True)
    image = axes.imshow(correlations, "RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    axes.figure.colorbar(image)
    return _render(axes)


def plot_rank_histogram(frequencies: np.ndarray) -> Image.Image:
    """The frequency of each rank of a true value among its draws."""
    axes = _create_axes("Rank of the true value among its draws (ideally flat)")
    axes.bar(np.arange(len(frequencies)), frequencies)
    axes.axhline(1 / len(frequencies), color="black", ls="--")
    return _render(axes)


def plot_labelled_images(columns: Mapping[str, np.ndarray], low: float, high: float) -> Image.Image:
    """A row for each case and a titled column for each array, with a colour bar.

    Args:
        columns: Images or volumes, `(cases, *spatial, channels)`. A volume shows its middle slice.
        low: The value that is black.
        high: The value that is white.
    """
    images = [a[:, a.shape[1] // 2] if a.ndim == 5 else a for a in columns.values()]
    grid = plot_image_grid(list(zip(*images, strict=True)), low, high)
    height = np.clip(_GRID_INCHES * grid.height / grid.width, 1.5, 2 * _GRID_INCHES)
    axes = Figure((_GRID_INCHES + 1, height + 0.4), dpi=100, layout="constrained").add_subplot()
    axes.imshow(grid, interpolation="nearest")
    centers = (np.arange(len(columns)) + 0.5) * grid.width / len(columns)
    axes.set_xticks(centers, list(columns), fontsize=12)
    axes.tick_params(labeltop=True, labelbottom=False, labelleft=False, length=0)
    axes.figure.colorbar(ScalarMappable(Normalize(low, high), "gray"), ax=axes)
    return _render(axes)


def plot_image_grid(rows: Sequence[Sequence[np.ndarray]], low: float, high: float) -> Image.Image:
    """Rows of images, all at the size of the last, from black at `low` to white at `high`."""
    height, width = rows[-1][-1].shape[:2]
    zoom = max(1, _CELL_PIXELS // max(height, width))
    size = np.array([width, height]) * zoom
    pitch = size + _GAP_PIXELS
    extent = pitch * [len(rows[0]), len(rows)] - _GAP_PIXELS
    grid = Image.new("RGB", tuple(extent.tolist()), "white")
    for row, images in enumerate(rows):
        for column, image in enumerate(map(np.atleast_3d, images)):
            pixels = image if image.shape[-1] == 3 else image[..., 0]
            levels = (
                np.interp(np.nan_to_num(pixels, nan=low), (low, high), (0, 255))
                .round()
                .astype(np.uint8)
            )
            cell = Image.fromarray(levels).resize(tuple(size.tolist()), Image.Resampling.NEAREST)
            grid.paste(cell, tuple((pitch * [column, row]).tolist()))
    return grid


def _create_axes(title: str) -> Axes:
    axes = Figure((6, 2.8), dpi=100).add_axes((0.09, 0.12, 0.89, 0.76))
    axes.set_title(title, fontsize=10, y=1)
    axes.locator_params(nbins=5)
    axes.locator_params("x", integer=True)
    return axes


def _render(axes: Axes) -> Image.Image:
    canvas = FigureCanvasAgg(axes.figure)  # type: ignore[arg-type]
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba()))
