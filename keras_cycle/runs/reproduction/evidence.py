"""Measures the trained models for the findings and the figures, beyond their audits."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from keras import ops

from keras_cycle import data
from keras_cycle.runs.loading import load

_MOMENT_CASES = 200
_PRINCIPAL_CASES = 4000
# The directions that hold this fraction of the training residuals' variance count as common.
_COMMON_VARIANCE_FRACTION = 0.5


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The finished experiments.

    Attributes:
        models: By experiment.
        audits: The contents of each one's audit.json.
        test: The cases that were audited.
        train: The training split.
        two_cycle_run: The directory of the paper's own model.
    """

    models: Mapping[str, Any]
    audits: Mapping[str, Any]
    test: data.Split
    train: data.Split
    two_cycle_run: Path

    def get_score(self, experiment: str, name: str) -> float:
        """Returns a score or a latent score from an audit, or NaN if it has no value."""
        audit = self.audits[experiment]
        value = (audit["scores"] | audit["latent"]["scores"]).get(name, {}).get("value")
        return np.nan if value is None else value

    def cycle_latents(self, model: Any, latents: np.ndarray) -> np.ndarray:
        """Returns `latents` after generating and encoding, on the first test measurements."""
        measurements = self.test.measurements[: len(latents)]
        return model.encode(measurements, model.generate(measurements, latents))

    def compute_latent_error(self, model: Any) -> float:
        """Returns the latent cycle's mean absolute error, on fixed latents."""
        shape = (len(self.test), *model.latent_shape())
        latents = np.random.default_rng(0).standard_normal(shape)
        return float(np.abs(self.cycle_latents(model, latents) - latents).mean())

    @functools.cached_property
    def perturbed_model(self) -> Any:
        """The encoder-only model after one more update of its generator."""
        # That run's optimizer still holds the generator's momentum.
        model = load(self.two_cycle_run)
        model.encoder.set_weights(self.models["encoder-only"].encoder.get_weights())
        while model.position.turn % len(model.table.updates):
            model.position.end_phase()
        batch = self.train.take(model.batch_size)
        model.train_on_batch(batch.measurements, batch.targets)
        return model

    def compute_variational_moments(self) -> tuple[float, float]:
        """Returns the RMS of the variational encoder's mu, and the mean of its sigma."""
        model, cases = self.models["variational"], self.test.take(_MOMENT_CASES)
        inputs = model.preprocess_inputs(
            *map(ops.convert_to_tensor, (cases.measurements, cases.targets))
        )
        moments = ops.convert_to_numpy(model.table.compute(["moments"], inputs)["moments"])
        mean, log_variance = np.split(moments, 2, axis=-1)
        return float(np.sqrt(np.square(mean).mean())), float(np.exp(log_variance / 2).mean())

    @functools.cached_property
    def reconstructions(self) -> np.ndarray:
        """The test targets after the paper's model's target cycle."""
        model, measurements = self.models["two-cycle"], self.test.measurements[:]
        return model.generate(measurements, model.encode(measurements, self.test.targets[:]))

    def compute_explained_variance(self) -> tuple[float, float]:
        """Returns the reconstructed fraction of the variance of common and of rare detail."""
        target_details = self._split_details(self.test.targets[:])
        reconstructed_details = self._split_details(self.reconstructions)
        common, rare = (
            float(1 - np.square(expected - actual).sum() / np.square(expected).sum())
            for expected, actual in zip(target_details, reconstructed_details, strict=True)
        )
        return common, rare

    def find_rarest_cases(self, count: int) -> np.ndarray:
        """Returns the indices of the test cases with the most rare detail."""
        _, rare = self._split_details(self.test.targets[:])
        return np.argsort(-np.square(rare).sum(1))[:count]

    def _split_details(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the parts of test images' residuals along the common directions, and the rest."""
        centre, directions = self._common_directions
        residuals = _compute_residuals(self.test.measurements[:], targets) - centre
        common = residuals @ directions.T @ directions
        return common, residuals - common

    @functools.cached_property
    def _common_directions(self) -> tuple[np.ndarray, np.ndarray]:
        cases = self.train.take(_PRINCIPAL_CASES)
        residuals = _compute_residuals(cases.measurements[:], cases.targets[:])
        centre = residuals.mean(0)
        _, singular_values, directions = np.linalg.svd(residuals - centre, full_matrices=False)
        fractions = np.cumsum(singular_values**2) / np.sum(singular_values**2)
        return centre, directions[: np.searchsorted(fractions, _COMMON_VARIANCE_FRACTION) + 1]


def _compute_residuals(measurements: np.ndarray, targets: np.ndarray) -> np.ndarray:
    factor = targets.shape[1] // measurements.shape[1]
    upsampled = measurements.repeat(factor, 1).repeat(factor, 2)
    return (targets - upsampled).reshape(len(targets), -1).astype(float)
