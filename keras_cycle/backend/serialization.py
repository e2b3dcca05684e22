"""Registers this package's classes with Keras, so that saved models find them."""

import keras


def serializable[Class: type](cls: Class) -> Class:
    """Saves the class as `keras_cycle>Name`, wherever its file may move."""
    return keras.saving.register_keras_serializable("keras_cycle")(cls)
