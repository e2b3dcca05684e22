"""The rows of a batch that one micro-batch or one replica computes."""

from collections.abc import Callable, Mapping

from keras import ops

from keras_cycle.backend import Tensor
from keras_cycle.layers.noise import broadcast_per_case
from keras_cycle.models.table.entries import Term

type Values = Mapping[str, Tensor]


class FullBatch:
    """The shard that holds every row.

    Attributes:
        fraction: The fraction of the batch's cases that the shard holds.
    """

    fraction: Tensor = 1.0

    def gather_rows(self, full: Tensor) -> Tensor:
        """Maps `(batch_size, ...)` to this shard's `(shard_size, ...)`."""
        return full

    def scatter_rows(self, local: Tensor, others: Tensor | None = None) -> Tensor:
        """Maps `(shard_size, ...)` to `(batch_size, ...)`. Other rows are `others`'s, or zero."""
        return local

    def call_random_layer(
        self, layer: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]
    ) -> Tensor:
        """Returns `layer(inputs)`, with the noise that each case gets in the full batch."""
        return layer(inputs)

    def compute_loss(
        self, term: Term, local: Values, full: Values, sample_weight: Tensor | None
    ) -> Tensor:
        """Returns a scalar whose sum over the shards has the value and the gradient of `term`.

        Args:
            term: The term.
            local: This shard's values.
            full: The full batch's values, as constants, if `term` is not a mean over cases.
            sample_weight: The full batch's weights, of shape `(batch_size,)`.
        """
        return term.evaluate(local, sample_weight)


FULL_BATCH = FullBatch()


class BatchShard(FullBatch):
    """Consecutive rows of a batch.

    Args:
        rows: Their indices. All shards have one size, so some indices may be past the batch's end.
        batch_size: The number of cases in the full batch.
    """

    def __init__(self, rows: Tensor, batch_size: Tensor) -> None:
        self._rows = ops.minimum(rows, batch_size - 1)
        self._offsets = ops.arange(batch_size, dtype="int32") - rows[0]
        self._size = ops.shape(rows)[0]
        self._weights = ops.cast(rows < batch_size, "float32") / ops.cast(batch_size, "float32")
        self.fraction = ops.sum(self._weights)

    def gather_rows(self, full: Tensor) -> Tensor:
        return _take_rows(full, self._rows)

    def scatter_rows(self, local: Tensor, others: Tensor | None = None) -> Tensor:
        padded = self._pad_to_batch(local)
        is_local = ops.logical_and(self._offsets >= 0, self._offsets < self._size)
        others = ops.zeros_like(padded) if others is None else others
        return ops.where(broadcast_per_case(is_local, padded), padded, others)

    def call_random_layer(
        self, layer: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]
    ) -> Tensor:
        return self.gather_rows(layer([self._pad_to_batch(tensor) for tensor in inputs]))

    def compute_loss(
        self, term: Term, local: Values, full: Values, sample_weight: Tensor | None
    ) -> Tensor:
        if term.is_mean_over_cases:
            weights = self._weights * ops.cast(self._size, "float32")
            if sample_weight is not None:
                weights *= ops.reshape(ops.cast(self.gather_rows(sample_weight), "float32"), (-1,))
            return term.evaluate(local, weights)
        # A loss such as the batch KL needs the full batch. Each shard computes it on all rows,
        # and takes the gradient through its own rows only.
        values = {name: self.scatter_rows(local[name], full[name]) for name in term.inputs}
        loss = term.evaluate(values, sample_weight)
        return loss + (self.fraction - 1) * ops.stop_gradient(loss)

    def _pad_to_batch(self, local: Tensor) -> Tensor:
        return _take_rows(local, ops.minimum(ops.maximum(self._offsets, 0), self._size - 1))


def _take_rows(values: Tensor, rows: Tensor) -> Tensor:
    # Along the first axis, TensorFlow would give a sparse gradient.
    return ops.take(values[None], rows, axis=1)[0]
