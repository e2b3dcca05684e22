"""The paper's Figs. 2 and 3, and the rare features that it describes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_cycle.callbacks.pictures import draw_overlay, plot_image_grid
from keras_cycle.data.storage import atomic_write
from keras_cycle.runs.reproduction.evidence import Evidence

PLOTTED_CASE_COUNT = 8
_NUM_DRAWS = 5


def save_figures(evidence: Evidence, directory: Path) -> None:
    """Writes figure2.png, figure3.png and rare_features.png into `directory`."""
    plots = {
        "figure2": _plot_draws,
        "figure3": _plot_latent_cycles,
        "rare_features": _plot_rare_features,
    }
    for name, plot in plots.items():
        with atomic_write(directory / f"{name}.png") as temporary:
            plot(evidence).savefig(temporary, dpi=100)


def _plot_draws(evidence: Evidence) -> Figure:
    cases = evidence.test.take(PLOTTED_CASE_COUNT)
    measurements, targets = cases.measurements[:], cases.targets[:]
    titles = {"two-cycle": "consistency terms", "conditional": "conditional critic"}
    figure = Figure((9, 5.9), layout="constrained")
    input_panel, *panels = figure.subplots(1, 3, width_ratios=[2, _NUM_DRAWS, _NUM_DRAWS])
    _draw_grid(
        input_panel, list(zip(measurements, targets, strict=True)), targets, "Measurement, target"
    )
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        _draw_grid(
            axes,
            evidence.models[name].sample(measurements, _NUM_DRAWS, 0),
            targets,
            f"Draws: {title}",
        )
    return figure


def _plot_latent_cycles(evidence: Evidence) -> Figure:
    models = {
        "(a) After training": evidence.models["two-cycle"],
        "(b) After training E alone": evidence.models["encoder-only"],
        "(c) After one more update of G": evidence.perturbed_model,
        "(d) With overlapping losses": evidence.models["overlap"],
    }
    latent = np.random.default_rng(0).standard_normal(evidence.models["two-cycle"].latent_shape())
    figure = Figure((9, 5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, (title, model) in zip(panels.flat, models.items(), strict=True):
        draw_overlay(
            axes, latent, evidence.cycle_latents(model, np.stack([latent] * PLOTTED_CASE_COUNT))
        )
        axes.set_title(title, fontsize=10)
    figure.supxlabel(
        "Dimension of z (red), and of z_cyc for eight measurements (black)", fontsize=10
    )
    return figure


def _plot_rare_features(evidence: Evidence) -> Figure:
    case_indices, test = evidence.find_rarest_cases(PLOTTED_CASE_COUNT), evidence.test
    rows = [
        array[case_indices] for array in (test.measurements, evidence.reconstructions, test.targets)
    ]
    figure = Figure((7, 2.95), layout="constrained")
    title = "The rarest detail: measurement (top), x_cyc (middle) and target (bottom)"
    _draw_grid(figure.subplots(), rows, test.targets[:], title)
    return figure


def _draw_grid(axes: Axes, rows: Sequence[Any], targets: np.ndarray, title: str) -> None:
    axes.imshow(plot_image_grid(rows, targets.min(), targets.max()))
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()
