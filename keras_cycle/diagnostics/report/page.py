"""Fills in report.html, which needs no other file and runs no script."""

import base64
import io
import textwrap
from collections.abc import Mapping
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.report.gallery import plot_examples
from keras_cycle.diagnostics.report.plots import STYLE, plot_coverage, plot_latents
from keras_cycle.diagnostics.statistics.significance import RankTest

_MAX_UNITS_LENGTH = 14  # In a figure. The page states them in full.
# Each score's label, and how to read it.
_SCORE_LABELS = {
    "crps": ("CRPS", "Per value. Lower is better."),
    "energy": ("Energy score", "Per case; also sees correlation. Lower is better."),
    "rmse": ("Error of the mean", "Root mean square, per value."),
    "diversity": ("Diversity", "Root mean square difference between two draws."),
    "spread_skill": ("Spread / skill", "Ideally 1. Below 1, the draws are too narrow."),
    "rank_gap": ("Rank gap", "By distance from the centre. Ideally near 0."),
    "draw_misfit": ("Misfit of the draws", "To the measurement. Ideally equal to the truth's."),
    "target_misfit": ("Misfit of the truth", "To the measurement: its noise."),
    "conformal_coverage_90": (
        "Conformal coverage at 90%",
        "Of lower and upper. Most uncertain 30% of values: {conformal_coverage_90_most_uncertain}.",
    ),
}
_LATENT_SCORE_LABELS = {
    "latent_cycle_error": (
        "Latent cycle error",
        "Chance: {latent_cycle_chance_zero.value:.3f} for guessing zero, "
        "{latent_cycle_chance_independent.value:.3f} for an independent guess.",
    ),
    "target_cycle_error": ("Target cycle error", "Chance: {target_cycle_chance} with a random z."),
    "latent_use": ("Use of z", "Change from a new z, over a draw's error. Ideally 1; 0 ignores z."),
    "steganography_probe": (
        "Latent error, background flattened",
        "Control: {steganography_control} with as much noise elsewhere.",
    ),
    "encoded_mean": ("Mean of encoded z", "Ideally 0. After a cycle: {cycled_mean}."),
    "encoded_spread": ("Spread of encoded z", "Ideally 1. After a cycle: {cycled_spread}."),
    "encoded_kl": ("Batch KL of encoded z", "Ideally near 0. After a cycle: {cycled_kl}."),
    "encoded_correlation": ("Correlation", "Ideally 0; 1 if each dimension has a twin."),
    "encoded_normality_gap": ("Distance from normal", "Kolmogorov distance. Ideally near 0."),
    "encoded_skewness": ("Skewness", "Ideally 0."),
    "encoded_excess_kurtosis": ("Excess kurtosis", "Ideally 0."),
    "encoded_predictability": ("Predicted by the measurement", "Held-out R². Ideally 0."),
}


def render_page(fields: Mapping[str, Any]) -> str:
    """Returns the HTML for a `Report`'s fields. Users' text is escaped, and never parsed."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("keras_cycle.diagnostics", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    coverage, latent = fields["coverage"], fields["latent"]
    with matplotlib.style.context(["default", STYLE]):
        units = textwrap.shorten(fields["units"] or "", _MAX_UNITS_LENGTH, placeholder="")
        figures = {"gallery": _encode_data_url(plot_examples(fields["examples"], units))}
        if not coverage.is_empty:
            figures["coverage"] = _encode_data_url(
                plot_coverage(coverage, fields["coverage_by_spread"])
            )
        if latent:
            figures["latent"] = _encode_data_url(plot_latents(latent))
    tests = sorted(fields["tests"], key=lambda test: (not test.established, -test.gap.value))
    return environment.get_template("report.html").render(
        report=fields,
        figures=figures,
        scores=_format_scores(_SCORE_LABELS, fields["scores"]),
        latent_scores=_format_scores(_LATENT_SCORE_LABELS, latent.scores if latent else {}),
        rank_plots=[_lay_out_rank_plot(test, fields["tolerance"]) for test in tests],
    )


def _format_scores(
    labels: Mapping[str, tuple[str, str]], scores: Mapping[str, Estimate]
) -> list[tuple[str, str, str]]:
    """Returns a table's rows: label, value and note."""
    return [
        (label, str(scores[name]), note.format_map(scores))
        for name, (label, note) in labels.items()
        if name in scores
    ]


def _lay_out_rank_plot(test: RankTest, tolerance: float) -> dict[str, Any]:
    """Returns SVG coordinates for a plot 200 wide that runs 40 above and below its axis."""
    excess = test.ranks.compute_cdf_excess()
    y_scale = 38 / max(test.gap.value, 1.5 * tolerance)
    points = zip(np.linspace(0, 200, len(excess)), -y_scale * excess, strict=True)
    return {
        "test": test,
        "points": " ".join(f"{x:.1f},{y:.1f}" for x, y in points),
        "band": round(min(y_scale * test.critical_gap, 40), 1),
        "tolerance": round(y_scale * tolerance, 1),
    }


def _encode_data_url(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=160, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
