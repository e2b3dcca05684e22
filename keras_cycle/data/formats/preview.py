"""The 8-bit PNG that `sample` writes beside the results of each image or volume."""

from pathlib import Path

import numpy as np
from PIL import Image

_PANEL_SIDE_RANGE = (224, 1024)
_DISPLAY_PERCENTILES = (0.1, 99.9)
_MISSING_COLOR = (0.25, 0.35, 0.55)


def write_preview(
    path: Path, measurement: np.ndarray, draw: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> None:
    """Writes the four arrays side by side. Each is shaped `(*spatial, channels)`.

    A volume is shown by its central slice. A measurement with fewer than two spatial axes is
    omitted.
    """
    measurement, draw, mean, std = (
        array[len(array) // 2] if array.ndim == 4 else array
        for array in (measurement, draw, mean, std)
    )
    longest_side = max(mean.shape[:2])
    zoom = float(np.clip(longest_side, *_PANEL_SIDE_RANGE)) / longest_side
    width, height = (max(1, round(zoom * side)) for side in mean.shape[1::-1])
    target_limits = _compute_limits(mean)
    std_limits = np.array([0, _compute_limits(std)[1]])
    panels = [(draw, target_limits), (mean, target_limits), (std, std_limits)]
    if measurement.ndim == 3:
        panels.insert(0, (measurement, _compute_limits(measurement)))
    resampling = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
    row = [
        np.asarray(_render_rgb(image, *limits).resize((width, height), resampling))
        for image, limits in panels
    ]
    Image.fromarray(np.hstack(row)).save(path)


def _compute_limits(image: np.ndarray) -> np.ndarray:
    values = image[np.isfinite(image)]
    return np.percentile(values, _DISPLAY_PERCENTILES) if values.size else np.zeros(2)


def _render_rgb(image: np.ndarray, minimum: float, maximum: float) -> Image.Image:
    """Maps `minimum` to black and `maximum` to white. Channels other than three are averaged."""
    values = image if image.shape[2] == 3 else image.mean(axis=2, keepdims=True)
    levels = np.clip((values - float(minimum)) / (float(maximum - minimum) or 1.0), 0, 1)
    colors = np.where(np.isnan(levels), _MISSING_COLOR, levels)
    return Image.fromarray((255 * colors).round().astype(np.uint8))
