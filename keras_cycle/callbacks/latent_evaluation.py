"""Evaluates the draws and the latents of a model in training, on fixed cases."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_cycle import diagnostics
from keras_cycle.callbacks import pictures
from keras_cycle.data.missing import are_finite_where_valid
from keras_cycle.data.storage import select_evenly
from keras_cycle.diagnostics.latent.auditing import MIN_LATENT_CASES
from keras_cycle.diagnostics.ranks import Ranks
from keras_cycle.losses import BatchKLDivergence
from keras_cycle.models.training.scores import SCORE_NAMES

# TensorBoard sorts its groups by name.
QUALITY, LOSSES, LATENTS, OPTIMIZER = "1_quality", "2_losses", "3_latents", "4_optimizer"
NUM_DRAWS = 4
_PLOTTED_CASES, _PLOTTED_IMAGE_ROWS = 8, 4
_DIVERGED_RELATIVE_ERROR = 100
_PLOTTED_DIMENSIONS = 100
# A dimension that varies less is inactive: a variance of 0.01, as in Burda et al., 2016.
_ACTIVE_SPREAD = 0.1
# Below this fraction of a draw's error, what a new latent changes is negligible.
_MIN_LATENT_USE = 0.1
_SOURCES = {"encoded": "real targets", "cycled": "the generator's draws"}


class LatentEvaluation:
    """A model's draws and latents for these cases, from the same prior latents every time.

    Attributes:
        prior_latents: The latents from the prior, `(cases, draws, dimensions)`.
        draws: The generator's outputs for them, `(cases, draws, *target_shape)`.
        latents: The `encoded` latents of the targets and the `cycled` ones of the first draws,
            each `(cases, dimensions)`, if there is an encoder.
    """

    def __init__(self, model: Any, measurements: np.ndarray, targets: np.ndarray) -> None:
        self.model, self.measurements, self.targets = model, measurements, targets
        case_count, shape = len(targets), model.latent_shape(measurements.shape[1:])
        prior_latents = np.random.default_rng(0).standard_normal(
            (case_count, NUM_DRAWS, *shape), np.float32
        )
        # The paper's Fig. 3 has one z for all cases.
        prior_latents[:_PLOTTED_CASES, -1] = prior_latents[0, -1]
        row_count = case_count * NUM_DRAWS
        draws = model.generate(
            measurements.repeat(NUM_DRAWS, 0), prior_latents.reshape(row_count, *shape)
        )
        self.prior_latents = prior_latents.reshape(case_count, NUM_DRAWS, prior_latents[0, 0].size)
        self.draws = draws.reshape(case_count, NUM_DRAWS, *targets.shape[1:])
        self.latents: dict[str, np.ndarray] = {}
        # Latents that a case's mask removes are 0, which would look like a collapse.
        if model.has_encoder and not model.frame.has_case_masks and not self.has_diverged():
            self.latents["encoded"] = self._encode(targets)
            self.latents["cycled"] = self._encode(self.draws[:, 0])

    def has_diverged(self) -> bool:
        """Returns whether a value is not finite, or the typical draw is far outside the data."""
        are_latents_finite = all(np.isfinite(values).all() for values in self.latents.values())
        if not (are_latents_finite and are_finite_where_valid(self.draws, self.targets)):
            return True
        error = np.nanmedian(np.abs(self.draws[:, 0] - self.targets))
        target_range = np.nanmax(self.targets) - np.nanmin(self.targets)
        return bool(error > _DIVERGED_RELATIVE_ERROR * target_range > 0)

    def create_summaries(self) -> dict[str, Any]:
        """Returns scalars, arrays and images, by their TensorBoard tags."""
        entries = {f"{QUALITY}/{name}": entry for name, entry in self._summarize_draws().items()}
        if self.prior_latents.size:
            entries[f"{LATENTS}/use"] = self._measure_latent_use()
        if self.latents:
            entries |= {f"{LATENTS}/{name}": v for name, v in self._summarize_cycle().items()}
        for name, latents in self.latents.items():
            entries |= summarize_latents(f"{LATENTS}/{name}", latents)
        return entries

    def find_faults(self) -> dict[str, str]:
        """Returns a description of each collapse, by the name of the network."""
        faults = {}
        if self.prior_latents.size and (use := self._measure_latent_use()) < _MIN_LATENT_USE:
            faults["generator"] = (
                f"the generator all but ignores z: a new z moves a draw by {use:.0%} of its error, "
                "so the draws for a measurement are nearly equal."
            )
        for name, latents in self.latents.items():
            if (spread := latents.std(0).max()) < _ACTIVE_SPREAD:
                faults["encoder"] = (
                    f"the encoder has collapsed: it gives {_SOURCES[name]} nearly one and the same "
                    f"z. No dimension's spread is above {spread:.2g}, where each should be 1."
                )
                break
        return faults

    def _encode(self, targets: np.ndarray) -> np.ndarray:
        return self.model.encode(self.measurements, targets).reshape(len(targets), -1).astype(float)

    def _measure_latent_use(self) -> float:
        first, second = self.draws[:, 0], self.draws[:, 1]
        error = np.nanmean(np.abs(first - self.targets))
        return float(np.nanmean(np.abs(first - second)) / error) if error else 1.0

    def _summarize_draws(self) -> dict[str, Any]:
        scores = diagnostics.scores(self.targets, self.draws)
        members = np.concatenate([self.targets[:, None], self.draws], axis=1)
        values = np.moveaxis(members, 1, -1).reshape(-1, 1 + NUM_DRAWS)
        values = values[~np.isnan(values[:, 0])]
        ranks = Ranks.from_values(values, np.arange(len(values)))
        frequencies = np.diff(ranks.compute_cdf(np.linspace(0, 1, NUM_DRAWS + 2)).mean(0))
        return {name: scores[name].value for name in SCORE_NAMES} | {
            "coverage": frequencies[1:-1].sum(),
            "rank_histogram": pictures.plot_rank_histogram(frequencies),
            "draws": self._plot_draws(members[:_PLOTTED_IMAGE_ROWS]),
        }

    def _summarize_cycle(self) -> dict[str, Any]:
        dimensions = select_evenly(self.prior_latents.shape[-1], _PLOTTED_DIMENSIONS)
        recovered = self._encode(self.draws[:, -1])[:_PLOTTED_CASES, dimensions]
        title = "One z (red), and what the encoder recovers for several measurements"
        return self._probe_steganography() | {
            "cycle_error": np.abs(self.latents["cycled"] - self.prior_latents[:, 0]).mean(),
            "cycle": pictures.plot_overlay(self.prior_latents[0, -1, dimensions], recovered, title),
            "moments": pictures.plot_moments(
                {name: latents[:, dimensions] for name, latents in self.latents.items()}
            ),
        }

    def _probe_steganography(self) -> dict[str, float]:
        """Returns the audit's probe and its control, where an encoder could have learnt a code."""
        if self.model.encoder is None or len(self.targets) < MIN_LATENT_CASES:
            return {}
        report = diagnostics.audit_latents(
            self.targets, self.measurements, encode=self.model.encode, generate=self.model.generate
        )
        return {n: s.value for n, s in report.scores.items() if n.startswith("steganography")}

    def _plot_draws(self, members: np.ndarray) -> Any:
        """Plots `(cases, 1 + draws, *target_shape)`: each case's target, and then its draws."""
        axes = self.model.axes.derive_for_rank(self.targets.ndim - 1)
        rows = np.stack([axes.to_canonical(case, np) for case in members])
        if axes.spatial_rank < 2:
            curves = np.moveaxis(rows[0], -1, 1).reshape(1 + NUM_DRAWS, -1)
            return pictures.plot_overlay(
                curves[0], curves[1:], "One target (red), and draws for it"
            )
        measurement_axes = self.model.measurement_axes.derive_for_rank(self.measurements.ndim - 1)
        columns = {}
        if measurement_axes.spatial_rank >= 2:
            measurements = self.measurements[: len(rows)]
            channel_count = self.model.measurement_axes.get_channel_count(
                self.model.measurement_shape
            )
            columns["Measured"] = measurement_axes.to_canonical(measurements, np)[
                ..., :channel_count
            ]
        columns["Target"] = rows[:, 0]
        columns |= {f"Draw {number}": rows[:, number] for number in range(1, 1 + NUM_DRAWS)}
        return pictures.plot_labelled_images(
            columns, np.nanmin(self.targets), np.nanmax(self.targets)
        )


def summarize_latents(prefix: str, latents: np.ndarray) -> dict[str, Any]:
    """Returns statistics of `(cases, dimensions)` latents, by tags that start with `prefix`."""
    means, spreads = latents.mean(0), latents.std(0)
    dimensions = select_evenly(latents.shape[1], _PLOTTED_DIMENSIONS)
    standardized = ((latents - means) / np.where(spreads > 0, spreads, 1))[:, dimensions]
    correlations = standardized.T @ standardized / len(latents)
    off_diagonal = correlations[np.triu_indices(len(dimensions), 1)]
    entries = {
        "values": latents,
        "means": means,
        "spreads": spreads,
        "mean": means.mean(),
        "spread": spreads.mean(),
        "batch_kl": float(BatchKLDivergence()(None, latents.astype(np.float32))),
        # The audit's `correlation` sums over each dimension's partners instead.
        "pairwise_correlation": np.sqrt(off_diagonal @ off_diagonal / max(off_diagonal.size, 1)),
        "correlations": pictures.plot_correlations(correlations),
        "active_dimensions": (spreads >= _ACTIVE_SPREAD).sum(),
    }
    return {f"{prefix}/{name}": entry for name, entry in entries.items()}


def compute_reference_values(tags: Iterable[str], case_count: int) -> dict[str, float]:
    """Returns what a true posterior with normal latents gives, for those `tags` that it fixes."""
    values = {
        "spread_skill": 1.0,
        "coverage": (NUM_DRAWS - 1) / (NUM_DRAWS + 1),
        "use": 1.0,
        "mean": 0.0,
        "spread": 1.0,
        "batch_kl": float(BatchKLDivergence.compute_expected_value(case_count)),
        "pairwise_correlation": (case_count - 1) ** -0.5,
    }
    return {tag: values[name] for tag in tags if (name := tag.rpartition("/")[2]) in values}
