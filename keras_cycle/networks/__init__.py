"""Builders of the networks that the recipes use."""

from keras_cycle.networks.architectures import ARCHITECTURES, Architecture, Block
from keras_cycle.networks.autoregressive import create_autoregressive_networks
from keras_cycle.networks.residual import Size, conditioner, refiner
from keras_cycle.networks.resnext import critic, encoder, generator

__all__ = [
    "ARCHITECTURES",
    "Architecture",
    "Block",
    "Size",
    "conditioner",
    "create_autoregressive_networks",
    "critic",
    "encoder",
    "generator",
    "refiner",
]
