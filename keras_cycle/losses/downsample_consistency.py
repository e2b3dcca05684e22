"""The data-consistency loss of super-resolution."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_cycle.axes import Shape
from keras_cycle.backend import Tensor, serializable
from keras_cycle.losses.cases import CaseLoss, average_per_case


@serializable
class DownsampleConsistency(CaseLoss):
    """The mean absolute error between the average-pooled `y_pred` and the measurement.

    `y_pred` is `(cases, *spatial, channels)`, and may omit the channel axis. `y_true` is the
    measurement, or an array of `y_pred`'s shape that pools to it.

    >>> import numpy as np
    >>> float(DownsampleConsistency(2)(np.ones((1, 2, 2, 1)), np.zeros((1, 4, 4, 1))))
    1.0

    Args:
        factor: The side of the averaged blocks, or one side for each of 1 to 3 spatial axes.
            With one number, 3 or 4 axes are read as images, so signals with channels need a
            tuple such as `(4,)`, and so do volumes without.

    Reference: Hyatt and Lee, 2021, Eqs. 21 and 22.
    """

    def __init__(
        self, factor: int | Sequence[int] = 2, name: str = "downsample_consistency", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        factors = tuple(factor) if isinstance(factor, Sequence) else (factor,)
        if not 1 <= len(factors) <= 3 or not all(isinstance(f, int) and f >= 1 for f in factors):
            raise ValueError(
                "`factor` must be a positive integer, or one for each of up to three spatial axes. "
                f"Received: {factor}"
            )
        self.factor = factor if isinstance(factor, int) else factors

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        block_shape = self._get_block_shape(max(len(y_true.shape), len(y_pred.shape)))
        y_true, y_pred = (
            ops.expand_dims(values, -1) if len(values.shape) == len(block_shape) + 1 else values
            for values in (y_true, y_pred)
        )
        _check_shapes(tuple(y_true.shape), tuple(y_pred.shape), block_shape)

        def pool(values: Tensor) -> Tensor:
            return ops.average_pool(values, block_shape, block_shape, data_format="channels_last")

        if None in (*y_true.shape[1:], *y_pred.shape[1:]):  # A graph for any spatial shape.
            is_same_size = ops.equal(ops.size(y_true), ops.size(y_pred))
            measurements = ops.cond(is_same_size, lambda: pool(y_true), lambda: y_true)
        else:
            measurements = pool(y_true) if y_true.shape[1:] == y_pred.shape[1:] else y_true
        return average_per_case(ops.abs(pool(y_pred) - measurements))

    def _get_block_shape(self, rank: int) -> Shape:
        """Returns one factor for each spatial axis of a batch with `rank` axes."""
        if isinstance(self.factor, int):
            return (self.factor,) * {2: 1, 5: 3}.get(rank, 2)
        return self.factor

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"factor": self.factor}


def _check_shapes(true_shape: tuple, predicted_shape: tuple, block_shape: Shape) -> None:
    if len(true_shape) == len(predicted_shape) == len(block_shape) + 2:
        if None in (*true_shape[1:], *predicted_shape[1:]):
            return
        factors = (*block_shape, 1)
        pooled_shape, remainders = zip(
            *map(divmod, predicted_shape[1:], factors, strict=True), strict=True
        )
        if not any(remainders) and true_shape[1:] in (pooled_shape, predicted_shape[1:]):
            return
    raise ValueError(
        f"`y_pred` must have sides that the factors {block_shape} divide, and `y_true` the same "
        f"shape or the pooled one. Received: {predicted_shape} and {true_shape}"
    )
