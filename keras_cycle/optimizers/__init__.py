"""Optimizers, each usable alone in any Keras model."""

from keras_cycle.optimizers.muon import Muon

__all__ = ["Muon"]
