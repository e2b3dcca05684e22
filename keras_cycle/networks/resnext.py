"""The paper's generator, encoder and critic, for vectors, signals, images and volumes.

Every shape here is that of one case, `(*spatial, channels)`, with 0 to 3 spatial axes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor, ops

from keras_cycle.layers import LatentInjection, NormalizedActivation, ResNeXtBlock
from keras_cycle.layers.spatial import create_convolution, crop_spatial, depth_to_space, flatten
from keras_cycle.networks.alignment import align_condition
from keras_cycle.networks.architectures import Architecture, Block

# A vector has no positions to share weights between, so its layers are wider.
_VECTOR_WIDTH_MULTIPLIER = 2


def generator(
    condition_shape: tuple | None, shape: tuple, latent_size: int, architecture: Architecture
) -> keras.Model:
    """Returns a model that maps `[conditions, latents]` to `(cases, *shape)`.

    Args:
        condition_shape: The shape of one condition. With `None`, the model takes latents alone.
        shape: The shape of one output.
        latent_size: The length of one latent. With 0, the model takes conditions alone.
        architecture: The layers' sizes.
    """
    condition = keras.Input(condition_shape, name="condition") if condition_shape else None
    latent = keras.Input((latent_size,), name="latent") if latent_size else None
    inputs = [tensor for tensor in (condition, latent) if tensor is not None]
    if len(inputs) == 1 or len(shape) == 1:
        features = _apply_joint_stem(inputs, shape, architecture)
    else:
        features = _apply_stem(condition, shape, architecture.stem // 2, architecture)
        features = LatentInjection(architecture.stem // 2)([features, latent])
    features = _apply_trunk(features, architecture.generator, architecture)

    options: dict[str, Any] = {"activation": "tanh"}
    if not architecture.tanh:
        # Small initial outputs save a short run from spending its steps on shrinking them.
        initializer = keras.initializers.VarianceScaling(0.0025, "fan_avg", "uniform")
        options = {"kernel_initializer": initializer}
    *sides, channel_count = shape
    filters = channel_count * architecture.stem_strides ** len(sides)
    blocks = create_convolution(len(sides), filters, 3, dtype="float32", **options)(features)
    outputs = crop_spatial(depth_to_space(blocks, [architecture.stem_strides] * len(sides)), sides)
    return _create_model(inputs, outputs, "generator")


def encoder(
    condition_shape: tuple | None, shape: tuple, outputs: int, architecture: Architecture
) -> keras.Model:
    """Returns a model that maps `[conditions, targets]` to `(cases, outputs)`.

    Args:
        condition_shape: The shape of one condition. With `None`, the model takes targets alone.
        shape: The shape of one target.
        outputs: The length of one output.
        architecture: The layers' sizes.
    """
    inputs = _create_inputs(condition_shape, shape)
    stems = [_apply_stem(tensor, shape, architecture.stem, architecture) for tensor in inputs]
    features = sum(stems[1:], stems[0])
    features = _apply_trunk(features, architecture.encoder, architecture, downsample=True)
    latents = _apply_head(
        features, architecture.encoder_head, outputs, "glorot_uniform", architecture
    )
    return _create_model(inputs, latents, "encoder")


def critic(condition_shape: tuple | None, shape: tuple, architecture: Architecture) -> keras.Model:
    """Returns a model that maps `[conditions, targets]` to scores, `(cases, 1)`.

    Args:
        condition_shape: The shape of one condition. With `None`, the model takes targets alone.
        shape: The shape of one target.
        architecture: The layers' sizes.
    """
    if architecture.normalization == "batch":
        # A gradient penalty needs each case to be scored independently.
        architecture = dataclasses.replace(architecture, normalization="layer")
    inputs = _create_inputs(condition_shape, shape)
    features = _apply_joint_stem(inputs, shape, architecture)
    features = _apply_trunk(features, architecture.critic, architecture, downsample=True)
    scores = _apply_head(features, architecture.critic_head, 1, "he_normal", architecture)
    return _create_model(inputs, scores, "critic")


def _create_inputs(condition_shape: tuple | None, shape: tuple) -> list[KerasTensor]:
    conditions = [keras.Input(condition_shape, name="condition")] if condition_shape else []
    return [*conditions, keras.Input(shape, name="target")]


def _create_model(inputs: list[KerasTensor], outputs: KerasTensor, name: str) -> keras.Model:
    return keras.Model(inputs if len(inputs) > 1 else inputs[0], outputs, name=name)


def _apply_stem(
    inputs: KerasTensor, shape: tuple, width: int, architecture: Architecture
) -> KerasTensor:
    """Maps `inputs` to `width` channels on the grid of `shape`, divided by the stem's stride."""
    spatial_rank = len(shape) - 1
    filters = width if spatial_rank else width * _VECTOR_WIDTH_MULTIPLIER
    layer = create_convolution(
        spatial_rank, filters, 4, strides=architecture.stem_strides, kernel_initializer="he_normal"
    )
    return layer(align_condition(inputs, shape))


def _apply_joint_stem(
    inputs: list[KerasTensor], shape: tuple, architecture: Architecture
) -> KerasTensor:
    """Gives each of `inputs` an equal part of the stem's channels."""
    width = architecture.stem // len(inputs)
    stems = [_apply_stem(tensor, shape, width, architecture) for tensor in inputs]
    return ops.concatenate(stems, axis=-1) if len(stems) > 1 else stems[0]


def _apply_trunk(
    features: KerasTensor,
    blocks: Sequence[Block],
    architecture: Architecture,
    downsample: bool = False,
) -> KerasTensor:
    """Applies `blocks` and, to `downsample`, strided ones until the sides fit `flatten_side`."""
    for block in blocks:
        features = _apply_block(features, block, architecture)
    while downsample and max(features.shape[1:-1], default=0) > architecture.flatten_side:
        features = _apply_block(features, blocks[-1]._replace(strides=2), architecture)
    return NormalizedActivation(architecture.normalization)(features)


def _apply_block(inputs: KerasTensor, block: Block, architecture: Architecture) -> KerasTensor:
    """Applies a `ResNeXtBlock` or, to vectors, a residual pair of dense layers."""
    normalization = architecture.normalization
    if len(inputs.shape) > 2:
        return ResNeXtBlock(
            **block._asdict(), kernel_size=architecture.kernel_size, normalization=normalization
        )(inputs)
    features = inputs
    for _ in range(2):
        features = NormalizedActivation(normalization)(features)
        features = keras.layers.Dense(inputs.shape[-1])(features)
    return inputs + features


def _apply_head(
    features: KerasTensor,
    widths: Sequence[int],
    output_size: int,
    initializer: str,
    architecture: Architecture,
) -> KerasTensor:
    """Maps `features` through dense layers of `widths` to float32 `(cases, output_size)`."""
    features = flatten(features)
    for width in widths:
        features = keras.layers.Dense(width, kernel_initializer=initializer)(features)
        features = NormalizedActivation(architecture.normalization)(features)
    layer = keras.layers.Dense(output_size, kernel_initializer=initializer, dtype="float32")
    return layer(features)
