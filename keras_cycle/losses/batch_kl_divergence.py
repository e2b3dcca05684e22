"""The KL divergence of a whole batch of latents from the standard normal."""

import math
from typing import Any

import keras
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor, serializable

# Keeps the logarithm finite when a dimension has collapsed.
_VARIANCE_FLOOR = 1e-8


@serializable
class BatchKLDivergence(keras.losses.Loss, keras.regularizers.Regularizer):
    """Pulls each latent dimension's mean towards 0 and its standard deviation towards 1.

        loss = weight * mean over dimensions of (m**2 + s**2 - 1) / 2 - log(s)

    where `m` and `s` are the batch's mean and biased standard deviation. `y_pred` is a batch of
    latents, and `y_true` is ignored. A batch of one has no spread and gives zero. `sample_weight`
    weighs the cases in `m` and `s`. The loss ignores correlation and higher moments. Under a
    TensorFlow strategy, `m` and `s` are those of the global batch.

    >>> round(float(BatchKLDivergence()(None, [[0.0], [2.0]])), 4)
    0.5

    As an activity regularizer it adds the same value, though from each replica's own cases:
    `Dense(8, activity_regularizer=BatchKLDivergence(weight=0.1))`.

    Args:
        subtract_expected: Subtracts the loss's mean on truly normal batches of this size, about
            `1 / cases`, which makes values comparable across batch sizes. It changes no gradient.
        weight: Multiplies the loss.

    Reference: Hyatt and Lee, 2021, Eqs. 16 and 17.
    """

    def __init__(
        self,
        subtract_expected: bool = False,
        weight: float = 1.0,
        name: str = "batch_kl_divergence",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        if self.reduction not in ("sum_over_batch_size", "mean"):
            raise ValueError(
                "BatchKLDivergence is one number for a batch, so it takes no other `reduction`. "
                f"Received: {self.reduction!r}"
            )
        self.subtract_expected = subtract_expected
        self.weight = weight

    def __call__(self, y_true: Any, y_pred: Any = None, sample_weight: Any = None) -> Tensor:
        if y_pred is None:
            # Keras divides a regularizer's result by the numbers of cases and of replicas. Replicas
            # share a layer's list of losses, so an all-reduce here would log some of them twice.
            return self.call(None, y_true) * ops.cast(ops.shape(y_true)[0], self.dtype)
        replica_count = backend.get_loss_divisor()
        return self._compute_loss(y_pred, sample_weight, replica_count) / replica_count

    def call(self, y_true: Any, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        """Returns the scalar loss of `y_pred` as a whole batch, whatever other replicas hold."""
        return self._compute_loss(y_pred, sample_weight, replica_count=1)

    def _compute_loss(self, latents: Any, sample_weight: Any, replica_count: int) -> Tensor:
        """Returns the loss of the batch of which each of `replica_count` replicas holds a shard."""

        def sum_over_batch(values: Tensor) -> Tensor:
            total = ops.sum(values, axis=0)
            if replica_count == 1:
                return total
            # This is the one differentiable all-reduce in Keras's public interface.
            return replica_count * ops.moments(total[None], [0], synchronized=True)[0]

        latents = ops.cast(ops.convert_to_tensor(latents), self.dtype)
        case_count, *latent_shape = ops.shape(latents)
        latents = ops.reshape(latents, (case_count, math.prod(latent_shape)))
        weights = ops.ones_like(latents[:, :1])
        if sample_weight is not None:
            weights *= ops.reshape(ops.cast(sample_weight, self.dtype), (-1, 1))
        fractions = ops.divide_no_nan(weights, sum_over_batch(weights))
        mean = sum_over_batch(fractions * latents)
        variance = sum_over_batch(fractions * ops.square(latents - mean))
        loss = ops.mean(ops.square(mean) + variance - 1 - ops.log(variance + _VARIANCE_FLOOR)) / 2
        if self.subtract_expected:
            effective_count = ops.divide_no_nan(1.0, sum_over_batch(ops.square(fractions))[0])
            loss -= self.compute_expected_value(ops.maximum(effective_count, 2.0))
        has_spread = sum_over_batch(ops.sign(weights))[0] > 1.5
        return self.weight * loss * ops.cast(has_spread, self.dtype)

    @staticmethod
    def compute_expected_value(case_count: Any) -> Tensor:
        """Returns the loss's mean on batches of `case_count` standard normal latents.

        >>> round(float(BatchKLDivergence.compute_expected_value(100)), 5)
        0.01009
        """
        # (log(n/2) - digamma((n-1)/2)) / 2. Keras has no digamma, so its recurrence shifts the
        # argument to where the asymptotic series is exact in float32.
        argument = (ops.cast(case_count, "float32") - 1) / 2
        shifted = argument + 4
        recurrence = sum(1 / (argument + step) for step in range(4))
        series = 1 / (2 * shifted) + 1 / (12 * shifted**2) - 1 / (120 * shifted**4)
        return (ops.log1p(-3.5 / shifted) + series + recurrence) / 2

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "subtract_expected": self.subtract_expected,
            "weight": self.weight,
        }
