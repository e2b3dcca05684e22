"""The likelihood of a censored mixture of logistics."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.logistic_mixture import FeasibleRange, LogisticMixture
from keras_cycle.losses.cases import CaseLoss, average_per_case
from keras_cycle.support import Support


@serializable
class LogisticMixtureLikelihood(CaseLoss):
    """The negative log-likelihood per value of a mixture of logistics, in nats.

    For `y_true` with `C` channels, `y_pred` has `3 * K * C`: the logits, the locations and the log
    scales of `K` components, each ordered by component and then by channel.

    >>> loss = LogisticMixtureLikelihood(bounds=(0, None))
    >>> round(float(loss([[0.0]], [[0.0, 0.0, 0.0]])), 3)  # Half the mass is at the bound.
    0.693

    Args:
        bounds: The minimum and the maximum: each `None`, a number, or one for each channel. The
            mass beyond a bound goes to that bound.
        quantization_step: If it is not 0, values are its multiples, counted from the minimum if
            there is one. Each has the probability of its step.
    """

    def __init__(
        self,
        bounds: Sequence[Any] = (None, None),
        quantization_step: float = 0.0,
        name: str = "logistic_mixture_likelihood",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.quantization_step = quantization_step
        self.support = Support.from_bounds(bounds, quantization_step)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if len(y_true.shape) < len(y_pred.shape):
            y_true = ops.expand_dims(y_true, -1)
        cells = FeasibleRange.from_support(self.support, y_true, 0.0).compute_cells(
            y_true, self.support
        )
        mixture = _to_mixture(y_pred, y_true.shape[-1])
        return -average_per_case(mixture.compute_log_probability(cells))

    def sample(self, y_pred: Any, channels: int = 1, seed: Any = None) -> Tensor:
        """Returns one draw of `channels` channels from each predicted mixture."""
        mixture = _to_mixture(ops.convert_to_tensor(y_pred, "float32"), channels)
        latents = keras.random.normal(ops.shape(mixture.logits)[1:], dtype="float32", seed=seed)
        return self.support.snap(mixture.to_value(latents), ops)

    def get_config(self) -> dict[str, Any]:
        arguments = {"bounds": self.support.bounds, "quantization_step": self.quantization_step}
        return super().get_config() | arguments


def _to_mixture(parameters: Tensor, channel_count: int) -> LogisticMixture:
    component_count, remainder = divmod(parameters.shape[-1], 3 * channel_count)
    if remainder:
        raise ValueError(
            f"The last axis of `y_pred` must be a multiple of 3 times the {channel_count} "
            f"channel(s) of `y_true`. Received: {parameters.shape[-1]}"
        )
    shape = (*ops.shape(parameters)[:-1], 3 * component_count, channel_count)
    return LogisticMixture(*ops.split(ops.moveaxis(ops.reshape(parameters, shape), -2, 0), 3))
