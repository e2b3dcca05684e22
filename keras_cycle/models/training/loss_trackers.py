"""Collects the losses of many steps on the device, and turns their means into Keras's logs."""

import math
from collections.abc import Mapping, Sequence

import keras
from keras import ops

from keras_cycle.backend import Tensor
from keras_cycle.models.table.table import Table

type Losses = dict[str, float]


def list_loss_names(table: Table, update: str | None = None) -> list[str]:
    """Returns the names of the terms and then of the totals, for one `update` or for all."""
    if update is None:
        return [*table.terms, *(f"{name}_loss" for name in table.updates)]
    return [*table.updates[update].terms, f"{update}_loss"]


class LossBuffer:
    """A matrix on the device, in which each step writes its losses to one row.

    Args:
        row_count: The maximum number of steps between two calls of `fetch`.
        column_count: The maximum number of losses in a step.
    """

    def __init__(self, row_count: int, column_count: int) -> None:
        shape = row_count, column_count
        self.variable = keras.Variable("zeros", shape, "float32", trainable=False, name="losses")

    def write(self, row: Tensor, losses: Tensor) -> None:
        """Stores the vector `losses` at the float32 index `row`, inside a compiled step."""
        row_count, column_count = self.variable.shape
        padded = ops.concatenate([losses, ops.zeros(column_count, "float32")])[:column_count]
        is_row = ops.equal(ops.arange(row_count, dtype="float32"), row)
        self.variable.assign(ops.where(is_row[:, None], padded, self.variable.value))

    def fetch(self, names_by_row: Sequence[Sequence[str]]) -> list[Losses]:
        """Returns the first rows as dicts, in one transfer to the host."""
        rows = ops.convert_to_numpy(self.variable.value).tolist()
        return [
            dict(zip(names, row, strict=False))
            for names, row in zip(names_by_row, rows, strict=False)
        ]


class LossTrackers:
    """A model's metrics: `loss`, `<update>_loss`, each unweighted term, and `<update>_steps`.

    Attributes:
        metrics: A `keras.Metric` for each, with its value in the latest logs.
    """

    def __init__(self, table: Table) -> None:
        self._update_losses = [f"{name}_loss" for name in table.updates]
        step_counts = [f"{name}_steps" for name, entry in table.updates.items() if entry.steps > 1]
        names = ["loss", *self._update_losses, *table.terms, *step_counts]
        if len(set(names)) < len(names):
            raise ValueError(f"A term's name clashes with another metric's. Received: {names}")
        self.metrics = [_LatestValue(name) for name in names]

    def update_state(self, means: Mapping[str, float]) -> Losses:
        """Returns logs of `means` and their total `loss`."""
        total = sum(means[name] for name in self._update_losses if name in means)
        values = {**means, "loss": total}
        for metric in self.metrics:
            metric.update_state(values.get(metric.name, math.nan))
        return {metric.name: metric.result() for metric in self.metrics if metric.name in values}


class _LatestValue(keras.Metric):
    """A number on the host. It is NaN until it is measured."""

    _latest: float

    def __init__(self, name: str) -> None:
        super().__init__(name=name)
        self.reset_state()

    def update_state(self, value: float) -> None:
        object.__setattr__(self, "_latest", value)  # Keras's attribute tracking is slow.

    def reset_state(self) -> None:
        self.update_state(math.nan)

    def result(self) -> float:
        return self._latest
