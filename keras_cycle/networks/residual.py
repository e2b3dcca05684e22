"""The plain residual networks of the calibrated recipes, for 0 to 3 spatial axes.

They have no normalisation, so a network for inputs of any size is strictly local. Shapes are
canonical, `(*spatial, channels)`, with `None` for a side that may vary.
"""

import math
from typing import NamedTuple

import keras
from keras import KerasTensor, ops

from keras_cycle.layers.data_consistency import DataConsistency
from keras_cycle.layers.linear_baseline import LinearBaseline
from keras_cycle.layers.resampling import AddDoubledResolution, HalveResolution
from keras_cycle.networks.alignment import align_condition
from keras_cycle.networks.blocks import (
    apply_block,
    apply_linear,
    apply_stem,
    apply_unet,
    mix_globally,
)

# A vector has no positions to share the work, so its layers are wider.
_VECTOR_WIDTH_MULTIPLIER = 3
# A U-Net's finest level has this fraction of the width, since its next level is wider.
_UNET_WIDTH_FRACTION = 2 / 3
_MIN_HALVED_SIDE = 8
_EMBEDDING_WIDTH = 32
_ENERGY_GAIN, _MIN_ENERGY = 4.0, 0.05
_SOFTPLUS_LINEAR_FROM = 20.0


class Size(NamedTuple):
    """The width and the number of residual blocks of a network."""

    width: int
    blocks: int


def conditioner(
    condition_shape: tuple,
    code_shape: tuple,
    size: Size,
    features: int,
    baseline: LinearBaseline | DataConsistency | None = None,
    multiscale: bool = False,
) -> keras.Model:
    """Builds the network that maps conditions to the context of a `LatentMap`.

    Args:
        condition_shape: The shape of one condition.
        code_shape: The shape of one code.
        size: The network's size.
        features: The width of the refiners that read the context.
        baseline: A fitted linear estimate, which the network then starts from and corrects.
            With a `DataConsistency`, `size.blocks` U-Nets alternate with its corrections.
        multiscale: Whether the network is a U-Net, which sees further at the same cost.

    Returns:
        A model whose output has the code's spatial shape. Along its last axis are the mean, the
        scale before its softplus, and the features.
    """
    condition = keras.Input(condition_shape, name="condition")
    if isinstance(baseline, DataConsistency):
        hidden, linear_mean = _apply_unrolled(condition, code_shape, size, baseline)
        linear_scale = ops.ones_like(linear_mean) * baseline.get_typical_error()
    elif baseline is None:
        hidden = _apply_trunk(align_condition(condition, code_shape), code_shape, size, multiscale)
    else:
        inputs, linear_mean, linear_scale = baseline(condition)
        inputs = ops.concatenate(
            [align_condition(inputs, code_shape), ops.arcsinh(linear_mean)], axis=-1
        )
        hidden = _apply_trunk(inputs, code_shape, size, multiscale)
    moments = apply_linear(hidden, 2 * code_shape[-1], gain=0, dtype="float32")
    mean, raw_scale = ops.split(moments, 2, axis=-1)
    if baseline is not None:
        mean = linear_mean + linear_scale * mean
        raw_scale += _invert_softplus(linear_scale)
    summary = apply_linear(hidden, scale_width(features, code_shape), dtype="float32")
    context = keras.layers.Concatenate(dtype="float32")([mean, raw_scale, summary])
    return keras.Model(condition, context, name="conditioner")


def refiner(
    code_shape: tuple, size: Size, outputs: int, timed: bool = False, overview: bool = True
) -> keras.Model:
    """Builds the network that a `LatentMap` runs for each draw.

    Args:
        code_shape: The shape of one code, and of the state.
        size: The network's size. The features are a `conditioner`'s with `features=size.width`.
        outputs: The number of output channels, which start at zero.
        timed: Whether it also takes an angle, shaped `(cases, 1)`.
        overview: Whether each position sees the whole state, if the state has a fixed size.

    Returns:
        A model of `[features, state]`, or `[features, state, angle]`.
    """
    width = scale_width(size.width, code_shape)
    features, state = keras.Input((*code_shape[:-1], width)), keras.Input(code_shape)
    inputs, embeddings = [features, state], []
    if timed:
        inputs.append(keras.Input((1,)))
        angles = ops.concatenate([inputs[-1] * harmonic for harmonic in (1, 2, 4, 8)], axis=-1)
        embeddings += [ops.cos(angles), ops.sin(angles)]
    if overview and None not in code_shape:
        embeddings.append(_compute_log_energy(features, state))
        joined = ops.concatenate(embeddings, axis=-1)
        embeddings.append(ops.silu(apply_linear(joined, _EMBEDDING_WIDTH)))
    embedding = ops.concatenate(embeddings, axis=-1) if embeddings else None
    hidden = keras.layers.Add()([features, apply_stem(state, width)])
    for index in range(size.blocks):
        hidden = apply_block(hidden, embedding)
        if overview and index == 0:
            hidden = mix_globally(hidden)
    return keras.Model(inputs, apply_linear(hidden, outputs, gain=0, dtype="float32"))


def _apply_trunk(
    inputs: KerasTensor, code_shape: tuple, size: Size, multiscale: bool
) -> KerasTensor:
    """Returns a conditioner's last features, for `inputs` on the code's grid."""
    if multiscale:
        hidden = apply_stem(inputs, math.ceil(size.width * _UNET_WIDTH_FRACTION))
        return apply_unet(hidden, inner_blocks=math.ceil(size.blocks / 2))
    hidden = apply_stem(inputs, scale_width(size.width, code_shape))
    for _ in range(size.blocks):
        hidden = apply_block(mix_globally(hidden))
    return hidden


def _apply_unrolled(
    condition: KerasTensor, code_shape: tuple, size: Size, consistency: DataConsistency
) -> tuple[KerasTensor, KerasTensor]:
    """Returns the features of the last U-Net, and the corrected estimate that it started from."""
    width, error = math.ceil(size.width * _UNET_WIDTH_FRACTION), consistency.get_typical_error()
    *sides, channel_count = code_shape
    # A frame leaves odd sides at full resolution, where the U-Nets would cost several times more.
    is_halved = math.prod(consistency.fold) == 1 and min(sides) >= _MIN_HALVED_SIDE

    def embed(*inputs: KerasTensor) -> KerasTensor:
        joined = ops.concatenate(inputs, axis=-1)
        return apply_stem(HalveResolution()(joined) if is_halved else joined, width)

    def add_output(
        base: KerasTensor, hidden: KerasTensor, scale: float, gain: float
    ) -> KerasTensor:
        output_width = base.shape[-1] * (2 ** len(sides) if is_halved else 1)
        output = scale * apply_linear(hidden, output_width, gain=gain, dtype="float32")
        return AddDoubledResolution(dtype="float32")([base, output]) if is_halved else base + output

    start = condition[..., :channel_count]  # Any further channels are covariates.
    estimate = consistency([ops.zeros_like(start), start])
    hidden = apply_unet(embed(estimate, condition))
    for _ in range(size.blocks - 1):
        estimate = add_output(estimate, hidden, error, gain=0)
        correction = consistency([estimate, start])
        estimate = estimate + correction
        hidden = apply_unet(hidden + embed(estimate, correction / error))
    if is_halved:
        hidden = add_output(apply_stem(estimate, width), hidden, scale=1, gain=1)
    return hidden, estimate


def _invert_softplus(values: KerasTensor) -> KerasTensor:
    # Not written as a sum: TensorFlow merges chained sums, and then adds in a varying order.
    small_result = ops.log(ops.expm1(ops.minimum(values, _SOFTPLUS_LINEAR_FROM)))
    return ops.where(values < _SOFTPLUS_LINEAR_FROM, small_result, values)


def _compute_log_energy(features: KerasTensor, state: KerasTensor) -> KerasTensor:
    """Returns the state's log mean square under learned weights, shaped `(cases, 1)`.

    Errors are larger in some cases than in others. A draw must vary as much, and in many
    dimensions the only source of that is its latent's norm, which convolutions cannot compute.
    """
    weights = ops.softplus(apply_linear(features, state.shape[-1], dtype="float32"))
    axes = tuple(range(1, len(state.shape)))
    energy = ops.sum(weights * ops.square(state), axes) / (ops.sum(weights, axes) + 1e-12)
    return ops.expand_dims(_ENERGY_GAIN * ops.log(_MIN_ENERGY + energy), 1)


def scale_width(width: int, code_shape: tuple) -> int:
    return width * _VECTOR_WIDTH_MULTIPLIER if len(code_shape) == 1 else width
