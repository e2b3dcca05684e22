"""Gives a conditioner the features of a pretrained Keras model."""

import math

import keras
from keras import KerasTensor, ops

from keras_cycle import layers
from keras_cycle.layers.spatial import depth_to_space
from keras_cycle.networks.alignment import align_condition
from keras_cycle.networks.blocks import apply_block, apply_linear, apply_stem

_WIDTH = 48


def attach_backbone(
    conditioner: keras.Model, backbone: keras.Model, frame: layers.Frame, code_channels: int
) -> keras.Model:
    """Returns `conditioner` with a correction from `backbone`'s features, which starts at zero.

    Args:
        conditioner: A result of `networks.conditioner`, for inputs of a fixed size.
        backbone: Takes measurements in the data's units, `(cases, *spatial, channels)`. Under a
            `PseudoinverseFrame` it takes their pseudoinverses. It returns a vector or a feature
            map for each, or several, and always runs in inference mode.
        frame: The frame that makes the conditions.
        code_channels: The length of a code's last axis.
    """
    condition = keras.Input(conditioner.input_shape[1:], name="condition")
    context = conditioner(condition)
    outputs = backbone(_restore_measurements(condition, frame), training=False)
    features = [
        _align_features(output, context.shape[1:]) for output in keras.tree.flatten(outputs)
    ]
    # The context's mean and raw scale have no bound.
    hidden = apply_stem(ops.concatenate([ops.arcsinh(context), *features], axis=-1), _WIDTH)
    correction = apply_linear(apply_block(hidden), context.shape[-1], gain=0, dtype="float32")
    scale = ops.softplus(context[..., code_channels : 2 * code_channels])
    parts = [scale * correction[..., :code_channels], correction[..., code_channels:]]
    corrected = keras.layers.Add(dtype="float32")([context, ops.concatenate(parts, axis=-1)])
    return keras.Model(condition, corrected, name="conditioner_with_backbone")


def _restore_measurements(condition: KerasTensor, frame: layers.Frame) -> KerasTensor:
    """Undoes the frame's scaling and folding, and drops any covariates."""
    frame = frame.frame if isinstance(frame, layers.PackedFrame) else frame
    scaling, fold = frame.measurement_scaling, frame.measurement_fold
    if isinstance(frame, layers.PseudoinverseFrame | layers.MaskFrame):
        scaling, fold = frame.target_scaling, frame.target_fold
    centers, scales = scaling.tolist()
    scaled = depth_to_space(condition[..., : len(centers) * math.prod(fold)], fold)
    return keras.layers.Normalization(
        mean=centers, variance=[scale**2 for scale in scales], invert=True, dtype="float32"
    )(scaled)


def _align_features(features: KerasTensor, shape: tuple) -> KerasTensor:
    """Returns normalised `features` on the spatial grid of `shape`."""
    features = apply_linear(keras.layers.LayerNormalization()(features), _WIDTH)
    if len(features.shape) == 4 and len(shape) == 3:
        return keras.layers.Resizing(*shape[:2], data_format="channels_last")(features)
    if len(features.shape) == 2 and len(shape) > 1:
        features = keras.layers.Reshape((*[1] * (len(shape) - 1), -1))(features)
    return align_condition(features, shape)
