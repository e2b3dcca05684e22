"""Keeps a Wasserstein critic 1-Lipschitz."""

from typing import Any

from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.losses.cases import UnsupervisedLoss, compute_safe_sqrt, sum_per_case


@serializable
class GradientPenalty(UnsupervisedLoss):
    """Penalises a critic's input gradient for a norm other than 1.

        loss = (norm(y_pred) - 1)**2

    `y_pred` is that gradient, `(cases, ...)`, which `layers.InputGradient` supplies for any critic.
    `y_true` is ignored.

    >>> float(GradientPenalty()(None, [[3.0, 4.0]]))
    16.0

    Args:
        one_sided: Penalises only norms above 1.

    Reference: Gulrajani et al., "Improved training of Wasserstein GANs", 2017.
    """

    def __init__(
        self, one_sided: bool = False, name: str = "gradient_penalty", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.one_sided = one_sided

    def call(self, y_true: Any, y_pred: Tensor) -> Tensor:
        excess = compute_safe_sqrt(sum_per_case(ops.square(y_pred))) - 1
        return ops.square(ops.relu(excess) if self.one_sided else excess)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"one_sided": self.one_sided}
