"""The loss of a Wasserstein critic, and of its generator."""

from typing import Any

from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.losses.cases import CaseLoss, average_per_case


@serializable
class Wasserstein(CaseLoss):
    """Raises the critic's score `y_pred` where `y_true` is 1, and lowers it where it is -1 or 0.

    A critic labels real cases 1 and fakes -1 (or 0). A generator labels its own fakes 1.
    A smoothed label counts as real above 0.5, and otherwise as fake. `y_pred` is `(cases, ...)`,
    and several scores for one case are averaged.

    >>> float(Wasserstein()([1.0, -1.0], [[3.0], [1.0]]))
    -1.0

    Reference: Arjovsky et al., "Wasserstein GAN", 2017.
    """

    def __init__(self, name: str = "wasserstein", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        scores = average_per_case(y_pred)
        return ops.where(average_per_case(y_true) > 0.5, -scores, scores)
