"""Proper scoring rules: only the right distribution minimises them."""

import abc
import itertools
import math
from typing import Any

from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.losses.cases import (
    CaseLoss,
    UnsupervisedLoss,
    average_per_case,
    compute_safe_sqrt,
    sum_per_case,
)


class KernelScore(CaseLoss, abc.ABC):
    """`mean d(draw, truth) - mean d(draw, other draw) / 2`, which is unbiased for any count."""

    @abc.abstractmethod
    def compute_distance(self, differences: Tensor) -> Tensor:
        """Returns the norms of `(cases, ...)` differences, with shape `(cases,)`."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if len(y_pred.shape) != len(y_true.shape) + 1 or y_pred.shape[1] < 2:
            raise ValueError(
                "`y_pred` must be shaped (cases, draws, ...) with two or more draws, and `y_true` "
                f"(cases, ...). Received: {tuple(y_pred.shape)} and {tuple(y_true.shape)}"
            )
        draws = ops.unstack(y_pred, axis=1)
        errors = [self.compute_distance(draw - y_true) for draw in draws]
        pairs = itertools.combinations(draws, 2)
        spreads = [self.compute_distance(first - second) for first, second in pairs]
        return sum(errors) / len(errors) - sum(spreads) / len(spreads) / 2


@serializable
class CRPS(KernelScore):
    """The continuous ranked probability score, averaged over a target's values.

    `y_pred` holds two or more draws for each case, shaped `(cases, draws, ...)`. The score depends
    on each value's marginal distribution, and not on correlation.

    >>> float(CRPS()([[0.0]], [[[1.0], [3.0]]]))
    1.0

    Reference: Gneiting and Raftery, "Strictly proper scoring rules, prediction, and estimation",
    2007.
    """

    def __init__(self, name: str = "crps", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def compute_distance(self, differences: Tensor) -> Tensor:
        return average_per_case(ops.abs(differences))


@serializable
class EnergyScore(KernelScore):
    """The energy score: the CRPS with the Euclidean distance, which depends on correlation too.

    `y_pred` holds two or more draws for each case, shaped `(cases, draws, ...)`.

    >>> float(EnergyScore()([[0.0, 0.0]], [[[3.0, 4.0], [3.0, 4.0]]]))
    5.0

    Args:
        patch_size: If given, the score is averaged over all patches of this side in
            `(cases, *spatial, channels)` targets with 1 to 3 spatial axes. It is then more
            sensitive to local correlation. A patch spans the whole of a shorter axis.
    """

    def __init__(
        self, patch_size: int | None = None, name: str = "energy_score", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.patch_size = patch_size

    def compute_distance(self, differences: Tensor) -> Tensor:
        squares = ops.square(differences)
        if self.patch_size is None:
            return compute_safe_sqrt(sum_per_case(squares))
        if not 3 <= len(squares.shape) <= 5:
            raise ValueError(
                "`patch_size` needs targets of shape (cases, *spatial, channels), with 1 to 3 "
                f"spatial axes. Received: shape {tuple(squares.shape)}"
            )
        sides = squares.shape[1:-1]
        window = tuple(min(self.patch_size, side or self.patch_size) for side in sides)
        squares = ops.sum(squares, axis=-1, keepdims=True)
        means = ops.average_pool(squares, window, 1, data_format="channels_last")
        return average_per_case(compute_safe_sqrt(ops.relu(means))) * math.sqrt(math.prod(window))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"patch_size": self.patch_size}


@serializable
class MomentMatching(CaseLoss):
    """A score for a predicted mean and standard deviation, side by side along the last axis.

        loss = mean over values of ((y_true - mean)**2 / scale + scale) / 2

    The true mean and standard deviation minimise it, whatever the distribution. Unlike a Gaussian
    likelihood it has the data's units, so the values that are nearly certain do not dominate it.

    >>> float(MomentMatching()([[3.0]], [[1.0, 2.0]]))
    2.0
    """

    def __init__(self, name: str = "moment_matching", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        mean, scale = ops.split(y_pred, 2, axis=-1)
        return average_per_case(ops.square(y_true - mean) / scale + scale) / 2


@serializable
class NegativeLogLikelihood(UnsupervisedLoss):
    """The logarithmic score: minus the mean of `y_pred`, a log density. `y_true` is ignored."""

    def __init__(self, name: str = "negative_log_likelihood", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def call(self, y_true: Any, y_pred: Tensor) -> Tensor:
        return -average_per_case(y_pred)
