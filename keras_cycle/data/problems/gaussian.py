"""Gaussian images under a linear operator, where conditioning has a closed form."""

import math
from collections.abc import Sequence

import numpy as np

from keras_cycle.data.problems.problem import Problem
from keras_cycle.data.problems.samplers import inverse_cdf_sample
from keras_cycle.operators import Downsample, Operator

MAX_VALUES = 4096  # Covariances are dense.
_FIELD_STD = 0.4
_WHITE_NOISE_FRACTION = 0.05  # Of the field's variance; keeps the covariance well conditioned.
_MAX_CONDITION = 4
_JITTER = 4e-7


class _LinearGaussian(Problem):
    """A mixture of Gaussians with one shared covariance, measured linearly."""

    def __init__(
        self,
        shape: tuple[int, ...],
        operator: Operator | None,
        length_scale: float,
        weights: Sequence[float],
    ) -> None:
        super().__init__(shape, operator or Downsample(2, noise=0.1))
        if len(shape) != 3 or not 0 < math.prod(shape) <= MAX_VALUES:
            raise ValueError(
                f"`shape` must be (height, width, channels), with at most {MAX_VALUES} values. "
                f"Received: {shape}"
            )
        if not length_scale > 0:
            raise ValueError(f"`length_scale` must be positive. Received: {length_scale}")
        self.weights = np.asarray(weights, np.float64) / sum(weights)
        self.means = self.create_component_means()
        self.covariance = _compute_field_covariance(self.shape, length_scale)
        self._prior_root = np.linalg.cholesky(self.covariance)

        # Keeping only the independent directions of a measurement makes masks and repeated rows
        # ordinary cases.
        left, singular_values, right = np.linalg.svd(
            self._probe_operator_matrix(), full_matrices=False
        )
        is_kept = singular_values > 1e-10 * singular_values[0]
        self._directions = left[:, is_kept]
        self._matrix = singular_values[is_kept, None] * right[is_kept]
        # Undoing a strong blur would magnify float32 rounding, which is not Gaussian, until it
        # was the whole posterior. A little real noise keeps the posterior exact.
        is_ill_conditioned = (
            not self.operator.noise
            and singular_values[0] > _MAX_CONDITION * singular_values[is_kept][-1]
        )
        self._jitter = _JITTER * singular_values[0] * is_ill_conditioned
        noise = self.operator.noise + self._jitter

        # With target = mean + root @ white, each singular direction is a scalar problem.
        left, singular_values, right = np.linalg.svd(self._matrix @ self._prior_root)
        scales = np.hypot(singular_values, noise)
        self._whiten = left / scales
        loadings = right @ self._prior_root.T
        self._gain = (singular_values / scales)[:, None] * loadings[: len(scales)]
        loadings[: len(scales)] *= (noise / scales)[:, None]
        self._posterior_root = loadings

    def create_component_means(self) -> np.ndarray:
        """Returns the mean of each component, flat."""
        return np.zeros((1, math.prod(self.shape)))

    def component_probabilities(self, measurements: np.ndarray) -> np.ndarray:
        """Returns each component's posterior probability, shaped `(cases, components)`."""
        misfits = np.square(self._compute_whitened_residuals(measurements)).sum(-1) / 2
        misfits = np.where(self.weights > 0, misfits, np.inf)
        posterior_weights = self.weights * np.exp(misfits.min(1, keepdims=True) - misfits)
        return posterior_weights / posterior_weights.sum(1, keepdims=True)

    def posterior_mean(self, measurements: np.ndarray) -> np.ndarray:
        """Returns the exact mean of each posterior, shaped `(cases, *shape)`."""
        probabilities = self.component_probabilities(measurements)[..., None]
        means = (probabilities * self._compute_posterior_means(measurements)).sum(1)
        return means.reshape(-1, *self.shape).astype(np.float32)

    def measure(self, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        measurements = super().measure(targets, rng)
        if self._jitter:
            measurements += self._jitter * rng.standard_normal(measurements.shape)
        return measurements

    def draw_prior(self, case_count: int, rng: np.random.Generator) -> np.ndarray:
        means = self.means[inverse_cdf_sample(self.weights, case_count, rng)]
        return means + rng.standard_normal(means.shape) @ self._prior_root.T

    def draw_posterior(
        self, measurements: np.ndarray, num_draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        probabilities = self.component_probabilities(measurements)
        components = inverse_cdf_sample(probabilities, num_draws, rng)
        means = self._compute_posterior_means(measurements)
        means = means[np.arange(len(means))[:, None], components].reshape(-1, means.shape[-1])
        return means + rng.standard_normal(means.shape) @ self._posterior_root

    def _compute_posterior_means(self, measurements: np.ndarray) -> np.ndarray:
        return self.means + self._compute_whitened_residuals(measurements) @ self._gain

    def _compute_whitened_residuals(self, measurements: np.ndarray) -> np.ndarray:
        """Returns each measurement's whitened departure from what each component predicts."""
        projected = measurements.reshape(len(measurements), -1) @ self._directions
        return (projected[:, None] - self.means @ self._matrix.T) @ self._whiten

    def _probe_operator_matrix(self) -> np.ndarray:
        size = math.prod(self.shape)
        matrix = self.operator.forward(np.eye(size).reshape(size, *self.shape)).reshape(size, -1).T
        probe = np.linspace(-2, 3, size)
        if not np.allclose(
            self.operator.forward(probe.reshape(1, *self.shape)).flat, matrix @ probe
        ):
            raise ValueError(f"The operator must be linear. Received: {self.operator!r}")
        if self.operator.poisson_gain or np.iscomplexobj(matrix):
            raise ValueError(
                "The operator must have real measurements and Gaussian noise. "
                f"Received: {self.operator!r}"
            )
        return matrix


class GaussianField(_LinearGaussian):
    """Smooth random images with zero mean. The posterior is one correlated Gaussian.

    >>> problem = GaussianField()
    >>> measurements, targets = problem.simulate(100, seed=0)
    >>> problem.posterior(measurements, num_draws=32, seed=0).shape
    (100, 32, 8, 8, 1)

    Args:
        shape: `(height, width, channels)` of a target.
        operator: Any linear operator. The default is `Downsample(2, noise=0.1)`.
        length_scale: The distance, in pixels, over which values are alike.
    """

    def __init__(
        self,
        shape: tuple[int, ...] = (8, 8, 1),
        operator: Operator | None = None,
        length_scale: float = 2.0,
    ) -> None:
        super().__init__(shape, operator, length_scale, weights=[1.0])


class GaussianMixture(_LinearGaussian):
    """A smooth random image plus one of three textures: rows, columns or a chequerboard.

    Downsampling averages the texture away, and leaves only a hint of it in the image's brightness,
    so the posterior has three well-separated modes whose weights depend on the measurement.

    >>> problem = GaussianMixture()
    >>> measurements, targets = problem.simulate(100, seed=0)
    >>> problem.component_probabilities(measurements).shape
    (100, 3)

    Args:
        shape: `(height, width, channels)` of a target.
        operator: Any linear operator. The default is `Downsample(2, noise=0.1)`.
        length_scale: The distance, in pixels, over which the smooth part's values are alike.
        weights: The prior weights of the three textures.
    """

    def __init__(
        self,
        shape: tuple[int, ...] = (8, 8, 1),
        operator: Operator | None = None,
        length_scale: float = 2.0,
        weights: Sequence[float] = (0.5, 0.3, 0.2),
    ) -> None:
        if len(weights) != 3 or min(weights) < 0 or not sum(weights) > 0:
            raise ValueError(f"`weights` must be three numbers, 0 or more. Received: {weights}")
        super().__init__(shape, operator, length_scale, weights)

    def create_component_means(self) -> np.ndarray:
        rows, columns, _ = np.indices(self.shape).reshape(3, -1)
        textures = (-1.0) ** np.stack([rows, columns, rows + columns])
        return 0.3 * textures + np.array([[-0.1], [0.15], [0.025]])


def _compute_field_covariance(shape: tuple[int, ...], length_scale: float) -> np.ndarray:
    """A Matern 3/2 field plus a little white noise. Channels have correlation one half."""
    rows, columns = np.indices(shape[:2]).reshape(2, -1)
    distances = (
        math.sqrt(3) * np.hypot(rows[:, None] - rows, columns[:, None] - columns) / length_scale
    )
    smooth = np.kron((1 + distances) * np.exp(-distances), (1 + np.eye(shape[2])) / 2)
    return _FIELD_STD**2 * (
        (1 - _WHITE_NOISE_FRACTION) * smooth + _WHITE_NOISE_FRACTION * np.eye(len(smooth))
    )
