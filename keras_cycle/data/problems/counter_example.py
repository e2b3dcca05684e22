"""A model with perfect cycles and a wrong posterior."""

import math

import numpy as np

from keras_cycle.data.problems.problem import Problem
from keras_cycle.operators import Matrix


class CounterExample(Problem):
    """Standard normal targets and measurements, with `x | y ~ N(r y, 1 - r^2)`.

    `generate` returns its latent and `encode` its target. Both cycles are then exact, the latents
    are standard normal and every draw looks real, yet the draws come from the prior.

    >>> problem = CounterExample(correlation=0.8)
    >>> measurements, targets = problem.simulate(5, seed=0)
    >>> latents = problem.encode(measurements, targets)
    >>> bool((problem.generate(measurements, latents) == targets).all())
    True

    Args:
        correlation: `r`, between a measured value and its target.
        size: How many independent values a target has.
    """

    def __init__(self, correlation: float = 0.8, size: int = 1) -> None:
        if not -1 < correlation < 1:
            raise ValueError(f"`correlation` must lie between -1 and 1. Received: {correlation}")
        super().__init__((size,), Matrix(correlation * np.eye(size), math.sqrt(1 - correlation**2)))
        self.correlation = correlation

    def draw_prior(self, case_count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((case_count, *self.shape))

    def draw_posterior(
        self, measurements: np.ndarray, num_draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        # The joint distribution is symmetric, so measuring a measurement draws a target.
        return self.operator(np.repeat(measurements, num_draws, axis=0), rng)

    def encode(self, measurements: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The flawed model's encoder."""
        return targets

    def generate(self, measurements: np.ndarray, latents: np.ndarray) -> np.ndarray:
        """The flawed model's generator."""
        return latents
