"""What `CycleModel.summary` prints: the networks with their shapes, and what trains them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import rich.box
import rich.console
import rich.table

from keras_cycle.models.sampling.posterior import Posterior
from keras_cycle.models.table.entries import Gradient
from keras_cycle.models.table.table import Table


def print_summary(
    model: Posterior, line_length: int | None, print_fn: Callable[[str], Any] | None
) -> None:
    """Prints with `print_fn`, or else to standard output."""
    if not model.built:
        raise ValueError("The model is not built yet. Call `fit` or `build` before `summary`.")
    console = rich.console.Console(
        width=line_length, markup=False, highlight=False, color_system=None, force_jupyter=False
    )
    with console.capture() as capture:
        console.print(f'Model: "{model.name}"')
        console.print(
            f"Measurement {model.measurement_shape} {model.measurement_axes}, "
            f"latent {model.latent_shape()}, target {model.target_shape} {model.axes}"
            + ", or any spatial size"
            * model.any_size
        )
        console.print(f"Frame: {type(model.frame).__name__}")
        headers = "Network", "Inputs", "Output", "Param #"
        console.print(_create_grid(headers, _describe_networks(model)))
        headers = "Update", "Steps", "Trains", "Loss terms"
        console.print(_create_grid(headers, _describe_updates(model.table)))
        total = model.count_params()
        trainable = sum(math.prod(weight.shape) for weight in model.trainable_weights)
        console.print(f"Total params: {total:,}\nTrainable params: {trainable:,}")
        console.print(f"Non-trainable params: {total - trainable:,}", end="")
    (print_fn or print)(capture.get())


def list_nested_models(table: Table) -> list[keras.Model]:
    """Returns the networks that have a `summary`, including those inside a `LatentMap`."""
    layers = [
        layer
        for network in table.networks.values()
        for layer in getattr(network, "networks", [network])
    ]
    return [layer for layer in layers if isinstance(layer, keras.Model)]


def _describe_networks(model: Posterior) -> Iterable[Sequence[str]]:
    table, shapes = model.table, model.table.value_shapes
    for name, network in table.networks.items():
        calls = [
            value_name
            for value_name, value in table.values.items()
            if value.function == name and not isinstance(value, Gradient)
        ]
        calls = ["generated"] if "generated" in calls else calls[:1]
        inputs = [source for call in calls for source in table.values[call].inputs]
        yield (
            f"{name} ({type(network).__name__})",
            *("\n".join(f"{n} {shapes[n]}" for n in names) for names in (inputs, calls)),
            f"{network.count_params() if network.built else 0:,}",
        )


def _describe_updates(table: Table) -> Iterable[Sequence[str]]:
    for name, update in table.updates.items():
        terms = [
            f"{table.terms[term].weight:g} x {term} ({type(table.terms[term].loss).__name__})"
            for term in update.terms
        ]
        steps = f"{update.steps}" if update.patience is None else f"up to {update.steps}"
        trained = "\n".join(update.networks) if table.list_trained_variables(name) else "(frozen)"
        yield name, steps, trained, "\n".join(terms)


def _create_grid(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> rich.table.Table:
    columns = [rich.table.Column(header, overflow="fold") for header in headers]
    grid = rich.table.Table(*columns, box=rich.box.HEAVY_HEAD, show_lines=True)
    for row in rows:
        grid.add_row(*row)
    return grid
