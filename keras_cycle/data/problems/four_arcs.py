"""A small nonlinear problem with four curved modes."""

import numpy as np

from keras_cycle.data.problems.problem import Problem
from keras_cycle.data.problems.samplers import rejection_sample
from keras_cycle.operators import Operator


class _Area(Operator):
    def forward(self, targets: np.ndarray) -> np.ndarray:
        return np.abs(targets.prod(axis=1, keepdims=True))


class FourArcs(Problem):
    """A point `(a, b)`, uniform on [-1, 1]^2, of which only `|a b|` is measured.

    The posterior lies along four arcs of hyperbolas, one in each quadrant.

    >>> FourArcs().posterior([[0.4]], num_draws=100, seed=0).shape
    (1, 100, 2)

    Args:
        noise: Standard deviation of the measurement's Gaussian noise: the arcs' width.
    """

    def __init__(self, noise: float = 0.05) -> None:
        if not noise > 0:
            raise ValueError(f"`noise` must be positive. Received: {noise}")
        super().__init__((2,), _Area(noise))

    def draw_prior(self, case_count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, (case_count, 2))

    def draw_posterior(
        self, measurements: np.ndarray, num_draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        measured = np.repeat(measurements[:, 0], num_draws)
        minimum_misfits = (measured - measured.clip(0, 1)) ** 2

        def compute_relative_likelihood(slots: np.ndarray, points: np.ndarray) -> np.ndarray:
            misfit = (measured[slots] - self.operator.forward(points)[:, 0]) ** 2
            return np.exp((minimum_misfits[slots] - misfit) / (2 * self.operator.noise**2))

        return rejection_sample(
            lambda slots, rng: self.draw_prior(len(slots), rng),
            compute_relative_likelihood,
            len(measured),
            rng,
        )
