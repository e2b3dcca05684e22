"""The `keras-cycle` command line."""

from keras_cycle.cli.dispatch import main

__all__ = ["main"]
