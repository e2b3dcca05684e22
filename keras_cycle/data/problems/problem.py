"""What every problem with a known posterior offers."""

import abc

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.data.problems.samplers import Seed
from keras_cycle.operators import Operator


class Problem(abc.ABC):
    """A prior over targets, an operator that measures them, and the exact posterior.

    Attributes:
        shape: The shape of one target, channels last.
        operator: Makes measurements from targets.
    """

    def __init__(self, shape: tuple[int, ...], operator: Operator) -> None:
        self.shape = tuple(shape)
        self.operator = operator

    @abc.abstractmethod
    def draw_prior(self, case_count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns `case_count` targets, which may be flat."""

    @abc.abstractmethod
    def draw_posterior(
        self, measurements: np.ndarray, num_draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Returns `num_draws` targets, which may be flat, for each measurement in turn."""

    def measure(self, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the measurements of `targets`."""
        return self.operator(targets, rng)

    def simulate(self, cases: int, seed: Seed = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns `(measurements, targets)` for `cases` independent cases, as float32."""
        rng = _create_rng(seed, stream=1)
        targets = self.draw_prior(cases, rng).reshape(cases, *self.shape).astype(np.float32)
        return self.measure(targets, rng), targets

    def posterior(self, measurements: ArrayLike, num_draws: int, seed: Seed = None) -> np.ndarray:
        """Returns exact posterior draws, shaped `(cases, num_draws, *shape)`, as float32."""
        measurements = np.asarray(measurements, np.float64)
        expected = self.operator.forward(np.zeros((1, *self.shape))).shape[1:]
        if measurements.shape[1:] != expected:
            raise ValueError(
                f"Each measurement must have shape {expected}, with cases first. "
                f"Received: shape {measurements.shape}"
            )
        if not np.isfinite(measurements).all():
            raise ValueError("Measurements must be finite. Received: NaN or infinity")
        draws = self.draw_posterior(measurements, num_draws, _create_rng(seed, stream=2))
        return draws.reshape(len(measurements), num_draws, *self.shape).astype(np.float32)


def _create_rng(seed: Seed, stream: int) -> np.random.Generator:
    """Keeps draws independent of the targets even when both are given the same seed."""
    if seed is None or isinstance(seed, np.random.Generator):
        return np.random.default_rng(seed)
    return np.random.default_rng([seed, stream])
