"""The only uses of Keras's private names. tests/backend/test_keras_internals.py checks each."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope as get_stateless_scope
from keras.src.saving.serialization_lib import SafeModeScope as SafeModeScope
from keras.src.trainers.epoch_iterator import EpochIterator as EpochIterator


class HostStepModel(keras.Model):
    """A model that distributes its own steps, so Keras must not wrap it for that purpose."""

    def _initialize_ddp(self) -> None:
        """On torch, the wrapper's constructor would block `predict` until all processes call it."""


def list_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns `layer` and all layers nested in it."""
    return layer._flatten_layers()


def has_activity_losses(layer: keras.Layer) -> bool:
    """Returns whether the last call of `layer` itself added a loss."""
    return bool(layer._get_own_losses())


def get_own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the variables that `layer.save_own_variables` stores, in its order."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def get_seed_states(variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    """Returns those `variables` that are the state of a `SeedGenerator`."""
    return [variable for variable in variables if variable.name == "seed_generator_state"]


def get_raw_value(variable: keras.Variable) -> Any:
    """Returns the backend's tensor, without `Variable.value`'s slow lookup of active scopes."""
    return variable._value


def set_raw_value(variable: keras.Variable, value: Any) -> None:
    """Replaces the backend's tensor, without `Variable.assign`'s conversion and checks."""
    variable._value = value


def pop_restored_epoch(model: keras.Model) -> int | None:
    """Returns the epoch that `BackupAndRestore` restored, and clears it for later fits."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def get_creation_strategy(model: keras.Model) -> Any:
    """Returns the TensorFlow strategy in whose scope `model` was created, or `None`."""
    return model._distribute_strategy


def get_torch_device() -> str:
    """Returns the torch device for new tensors. Shape inference reports that of a real call."""
    core = importlib.import_module("keras.src.backend.torch.ops.core")
    device = str(core.get_device())
    return core.DEFAULT_DEVICE if device == "meta" else device


@contextlib.contextmanager
def override_torch_generators(get_generator: Callable[[Any], Any]) -> Iterator[None]:
    """Makes `keras.random` draw from `get_generator(seed)` on torch, unless that is `None`."""
    module: Any = importlib.import_module("keras.src.backend.torch.random")
    create_generator = module.torch_seed_generator
    module.torch_seed_generator = lambda seed: get_generator(seed) or create_generator(seed)
    try:
        yield
    finally:
        module.torch_seed_generator = create_generator
