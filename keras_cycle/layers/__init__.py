"""Layers, each usable alone in any Keras model."""

from keras_cycle.layers.autoregressive import AutoregressiveMap
from keras_cycle.layers.block_mean_frame import BlockMeanFrame
from keras_cycle.layers.block_model import BlockModel
from keras_cycle.layers.coupling_flow import CouplingFlow
from keras_cycle.layers.data_consistency import DataConsistency, PseudoinverseFrame
from keras_cycle.layers.frames import Frame, ResidualFrame, ScaledFrame
from keras_cycle.layers.grouped_conv import GroupedConv1D, GroupedConv2D, GroupedConv3D
from keras_cycle.layers.input_gradient import InputGradient
from keras_cycle.layers.latent_injection import LatentInjection
from keras_cycle.layers.latent_map import LatentMap, OnePassMap
from keras_cycle.layers.linear_baseline import DenseBaseline, LinearBaseline, LocalBaseline
from keras_cycle.layers.loss_weighting import ExponentialDecay, SpreadReward
from keras_cycle.layers.noise import (
    DecoderNoise,
    InstanceNoise,
    LatentNoise,
    RandomBlend,
    RandomTime,
    Reparameterize,
)
from keras_cycle.layers.normalized_activation import NormalizedActivation
from keras_cycle.layers.null_space import DetailFrame, MaskFrame, MatrixFrame
from keras_cycle.layers.ode_flow import ODEFlow
from keras_cycle.layers.packed_frame import PackedFrame
from keras_cycle.layers.resampling import AddDoubledResolution, HalveResolution
from keras_cycle.layers.resnext_block import ResNeXtBlock
from keras_cycle.layers.spatial import DepthToSpace, SpaceToDepth
from keras_cycle.layers.stack import StackDraws

__all__ = [
    "AddDoubledResolution",
    "AutoregressiveMap",
    "BlockMeanFrame",
    "BlockModel",
    "CouplingFlow",
    "DataConsistency",
    "DecoderNoise",
    "DenseBaseline",
    "DepthToSpace",
    "DetailFrame",
    "ExponentialDecay",
    "Frame",
    "GroupedConv1D",
    "GroupedConv2D",
    "GroupedConv3D",
    "HalveResolution",
    "InputGradient",
    "InstanceNoise",
    "LatentInjection",
    "LatentMap",
    "LatentNoise",
    "LinearBaseline",
    "LocalBaseline",
    "MaskFrame",
    "MatrixFrame",
    "NormalizedActivation",
    "ODEFlow",
    "OnePassMap",
    "PackedFrame",
    "PseudoinverseFrame",
    "RandomBlend",
    "RandomTime",
    "Reparameterize",
    "ResNeXtBlock",
    "ResidualFrame",
    "ScaledFrame",
    "SpaceToDepth",
    "SpreadReward",
    "StackDraws",
]
