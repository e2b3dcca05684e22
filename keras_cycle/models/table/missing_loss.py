"""Lets a model load, and sample, where one of its loss classes is not registered."""

from typing import Any, NoReturn

import keras
from keras.saving import deserialize_keras_object

from keras_cycle.backend import serializable


@serializable
class MissingLoss(keras.losses.Loss):
    """Keeps a loss's stored config, and raises if it is evaluated.

    Args:
        stored: The result of `serialize_keras_object` for the loss.
    """

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__()
        self.stored = stored

    def __call__(self, *arguments: Any) -> NoReturn:
        raise ValueError(
            f"Training and evaluation need the loss class {self.stored['registered_name']!r}. "
            "Import the module that registers it before loading, or give `load` the recipe's file."
        )

    call = __call__

    def get_config(self) -> dict[str, Any]:
        return self.stored

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.losses.Loss:
        return deserialize_loss(config)


def deserialize_loss(stored: dict[str, Any]) -> keras.losses.Loss:
    """Returns the stored loss, or a `MissingLoss` if Keras cannot locate its class."""
    try:
        return deserialize_keras_object(stored)
    except TypeError, ValueError:
        name = stored.get("registered_name")
        if not name or keras.saving.get_registered_object(name):
            raise
        return MissingLoss(stored)
