"""The description of a model: its networks, values, terms and updates."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import keras
from keras import ops
from keras.saving import deserialize_keras_object, serialize_keras_object

from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers import InstanceNoise, LatentNoise
from keras_cycle.layers.input_gradient import compute_input_gradient
from keras_cycle.layers.noise import RandomLayer
from keras_cycle.models.table.batch_shard import FULL_BATCH, FullBatch
from keras_cycle.models.table.entries import Apply, Gradient, Term, Update
from keras_cycle.models.table.missing_loss import deserialize_loss

INPUT_NAMES = ("measurement", "target", "epoch", "free_mask")


@serializable
class Table(keras.Layer):
    """What a `CycleModel` computes and trains, as data that Keras can save.

    Three values are given: `measurement` and `target`, as the model's frame shows them, and the
    fractional `epoch`. If the frame `has_case_masks`, so is `free_mask`, which is 1 where the
    target is modelled. Others have a meaning: `generated` is a draw, `latent` is the noise that it
    is made from, and `encoded` is the latent of the target. Only `generated` is required.

    Args:
        networks: Keras models or layers, by name.
        values: `Apply` and `Gradient` entries, by name. Each uses only those before it.
        terms: `Term` entries, by name. Each becomes a metric.
        updates: `Update` entries, by name, in the order in which they take turns.
        casewise: Promises that every network treats each case on its own. A critic then scores
            all of its inputs in one batch, and a CPU slices large models' batches by default.
    """

    def __init__(
        self,
        networks: Mapping[str, keras.Layer],
        values: Mapping[str, Apply],
        terms: Mapping[str, Term],
        updates: Mapping[str, Update],
        casewise: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        _check_names(networks, values, terms, updates)
        self.casewise = casewise
        self.networks = dict(networks)
        self.values = dict(values)
        self.terms = {name: term for name, term in terms.items() if term.weight}
        self.updates = {
            name: dataclasses.replace(update, networks=tuple(update.networks), terms=kept)
            for name, update in updates.items()
            if (kept := tuple(term for term in update.terms if term in self.terms))
        }
        # Listed so that Keras tracks their variables.
        self.value_layers = [v.function for v in values.values() if not isinstance(v.function, str)]

    @property
    def noise_epochs(self) -> float:
        """The epoch by which all instance noise is gone."""
        noises = [layer for layer in self.value_layers if isinstance(layer, InstanceNoise)]
        return max((noise.epochs for noise in noises), default=0)

    def build_values(self, measurement_shape: tuple, target_shape: tuple) -> None:
        """Builds every layer for these case shapes, and raises if the shapes are incompatible."""
        shapes = zip(INPUT_NAMES, (measurement_shape, target_shape, (), target_shape), strict=True)
        known = {name: keras.KerasTensor((None, *shape)) for name, shape in shapes}
        for name in self.values:
            noise = self.values[name].function
            if isinstance(noise, LatentNoise) and not noise.shape:
                noise.shape = tuple(self.compute(["encoded"], known)["encoded"].shape[1:])
            known |= self.compute([name], known)
        self.value_shapes = {name: tuple(value.shape[1:]) for name, value in known.items()}
        generated = tuple(known["generated"].shape[1:])
        if generated != target_shape and None not in generated:
            raise ValueError(
                f"The generator must output targets of shape {target_shape}. Received: {generated}"
            )
        self.built = True

    def compute(
        self,
        names: Iterable[str],
        known: Mapping[str, Tensor],
        training: bool = False,
        trained: Collection[str] = (),
        shard: FullBatch = FULL_BATCH,
        **options: Any,
    ) -> dict[str, Tensor]:
        """Computes the named values, and each of their ancestors once.

        Args:
            names: The values to compute.
            known: Values that are computed already, each of shape `(batch_size, ...)`.
            training: Passed to the layers among the values.
            trained: The networks that run in training mode. The others keep their batch statistics.
            shard: The rows of their batch that the `known` values hold.
            **options: Passed to the functions of the named values.

        Returns:
            A tensor of shape `(batch_size, ...)` for each name.
        """
        outputs, names = dict(known), list(names)
        needed = set(self._find_ancestors(names, lambda name: name not in known)) - set(known)

        def compute_value(name: str, **options: Any) -> Tensor:
            if name not in outputs:
                value, batched = self.values[name], self._find_batchable_values(name, needed)
                rows = [
                    [compute_value(source) for source in self.values[n].inputs] for n in batched
                ]

                def apply(inputs: list[Tensor]) -> Tensor:
                    return self._apply(value, inputs, training, trained, value.options | options)

                if isinstance(value.function, RandomLayer):
                    outputs[name] = shard.call_random_layer(apply, rows[0])
                elif len(batched) == 1:
                    outputs[name] = apply(rows[0])
                else:
                    joined = apply([ops.concatenate(column) for column in zip(*rows, strict=True)])
                    outputs.update(zip(batched, ops.split(joined, len(batched)), strict=True))
            return outputs[name]

        return {name: compute_value(name, **options) for name in names}

    def _find_batchable_values(self, name: str, needed: Collection[str]) -> list[str]:
        """Returns the `needed` values, including `name`, that one call of a critic can compute."""
        critics = [value.function for value in self.values.values() if isinstance(value, Gradient)]
        value = self.values[name]
        if not self.casewise or value.function not in critics:
            return [name]
        scored = self._find_descendants(lambda other: other.function in critics)
        batchable = [
            key
            for key, other in self.values.items()
            if key in needed
            and (type(other), other.function, other.options)
            == (type(value), value.function, value.options)
            and not scored.intersection(other.inputs)
        ]
        return batchable if name in batchable else [name]

    def _apply(
        self,
        value: Apply,
        inputs: list[Tensor],
        training: bool,
        trained: Collection[str],
        options: Mapping[str, Any],
    ) -> Tensor:
        function = value.function
        if isinstance(function, str):
            function, training = self.networks[function], function in trained
        argument = inputs if len(inputs) > 1 else inputs[0]
        if not isinstance(value, Gradient):
            return function(argument, training=training, **options)
        if keras.backend.is_keras_tensor(inputs[-1]):
            return inputs[-1]  # While building, only its shape matters.
        return compute_input_gradient(function, argument, training=training, **options)

    def compute_update_loss(
        self, update: str, losses: Mapping[str, Tensor], fraction: Tensor = 1.0
    ) -> Tensor:
        """Returns the weighted sum of an update's `losses`, plus `fraction` of its regularizers."""
        entry = self.updates[update]
        penalties = [loss for name in entry.networks for loss in self.networks[name].losses]
        weighted = sum(self.terms[name].weight * losses[name] for name in entry.terms)
        return weighted + sum(fraction * ops.cast(ops.sum(loss), "float32") for loss in penalties)

    def list_term_inputs(self, terms: Iterable[str]) -> list[str]:
        """Returns the names of the values that `terms` take."""
        return [name for term in terms for name in self.terms[term].inputs]

    def find_constant_nodes(
        self, names: Iterable[str], is_variable: Callable[[Apply], bool]
    ) -> list[str]:
        """Returns the last ancestors of `names` that no entry with `is_variable(entry)` affects."""
        varying = self._find_descendants(is_variable)
        return [
            name
            for name in self._find_ancestors(names, varying.__contains__)
            if name not in varying
        ]

    def _find_descendants(self, is_source: Callable[[Apply], bool]) -> set[str]:
        descendants: set[str] = set()
        for name, value in self.values.items():
            if is_source(value) or descendants.intersection(value.inputs):
                descendants.add(name)
        return descendants

    def _find_ancestors(
        self, names: Iterable[str], is_computed: Callable[[str], bool]
    ) -> list[str]:
        needed = dict.fromkeys(names)
        for name in reversed(list(self.values)):
            if name in needed and is_computed(name):
                needed.update(dict.fromkeys(self.values[name].inputs))
        return list(needed)

    def list_trained_variables(self, update: str) -> list[keras.Variable]:
        """Returns the variables that `update` trains: none if its networks are frozen."""
        networks = [self.networks[name] for name in self.updates[update].networks]
        unique = {id(v): v for network in networks for v in network.trainable_variables}
        return list(unique.values())

    def get_config(self) -> dict[str, Any]:
        # Lists of pairs, because order matters and Keras may sort a dict.
        values = [
            [name, isinstance(value, Gradient), value.function, value.inputs, value.options]
            for name, value in self.values.items()
        ]
        entries = {
            "networks": [[name, network] for name, network in self.networks.items()],
            "values": values,
            "terms": [[name, vars(term)] for name, term in self.terms.items()],
            "updates": [[name, vars(update)] for name, update in self.updates.items()],
        }
        return super().get_config() | serialize_keras_object(entries) | {"casewise": self.casewise}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Table:
        terms = {
            name: Term(**fields | {"loss": deserialize_loss(fields["loss"])})
            for name, fields in config["terms"]
        }
        config = {k: deserialize_keras_object(v) for k, v in config.items() if k != "terms"}
        entries: dict[str, Any] = {
            "networks": dict(config["networks"]),
            "values": {
                name: (Gradient if is_gradient else Apply)(function, *inputs, **options)
                for name, is_gradient, function, inputs, options in config["values"]
            },
            "terms": terms,
            "updates": {name: Update(**fields) for name, fields in config["updates"]},
        }
        return cls(**config | entries)


def _check_names(
    networks: Mapping[str, keras.Layer],
    values: Mapping[str, Apply],
    terms: Mapping[str, Term],
    updates: Mapping[str, Update],
) -> None:
    def check_known(names: Iterable[str], known: Collection[str], subject: str) -> None:
        for name in names:
            if name not in known:
                raise ValueError(f"{subject} must be among {list(known)}. Received: {name!r}")

    defined = list(INPUT_NAMES)
    for name, value in values.items():
        check_known(value.inputs, defined, f"The inputs of value {name!r}")
        if isinstance(value.function, str):
            check_known([value.function], networks, f"The network of value {name!r}")
        defined.append(name)
    for name, term in terms.items():
        check_known(term.inputs, defined, f"The values of term {name!r}")
    for name, update in updates.items():
        check_known(update.networks, networks, f"The networks of update {name!r}")
        check_known(update.terms, terms, f"The terms of update {name!r}")
    if "generated" not in values:
        raise ValueError(f"A table needs a value named 'generated'. Received: {list(values)}")
