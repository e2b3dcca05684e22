"""The two terms of a variational autoencoder's negative evidence lower bound."""

from typing import Any

from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.losses.cases import CaseLoss, UnsupervisedLoss, sum_per_case


@serializable
class VariationalKLDivergence(UnsupervisedLoss):
    """The KL divergence of `N(mean, exp(log_variance))` from `N(0, I)`, for each case.

        loss = sum over dimensions of (mean**2 + exp(log_variance) - 1 - log_variance) / 2

    `y_pred` holds the mean and the log variance side by side along its last axis, as for
    `layers.Reparameterize`. `y_true` is ignored.

    >>> float(VariationalKLDivergence()(None, [[2.0, 0.0]]))
    2.0
    """

    def __init__(self, name: str = "variational_kl_divergence", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def call(self, y_true: Any, y_pred: Tensor) -> Tensor:
        mean, log_variance = ops.split(y_pred, 2, axis=-1)
        return sum_per_case(ops.square(mean) + ops.expm1(log_variance) - log_variance) / 2


@serializable
class GaussianReconstruction(CaseLoss):
    """A Gaussian decoder's negative log-likelihood, less its constant, for each case.

        loss = sum over values of (y_true - y_pred)**2 / (2 * sigma**2)

    If `y_pred` has a second axis of draws, the loss is averaged over them.

    Args:
        sigma: The decoder's standard deviation.
    """

    def __init__(
        self, sigma: float = 1.0, name: str = "gaussian_reconstruction", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        if not sigma > 0:
            raise ValueError(f"`sigma` must be positive. Received: {sigma}")
        self.sigma = sigma

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if len(y_pred.shape) == len(y_true.shape):
            y_pred = ops.expand_dims(y_pred, 1)
        squares = ops.mean(ops.square(y_pred - ops.expand_dims(y_true, 1)), axis=1)
        return sum_per_case(squares) / (2 * self.sigma**2)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"sigma": self.sigma}
