"""The parts of the calibrated recipes' networks, applied to symbolic canonical tensors."""

import math

import keras
from keras import KerasTensor, ops

from keras_cycle.layers.resampling import AddDoubledResolution, HalveResolution
from keras_cycle.layers.spatial import create_convolution, flatten

# A global mixer reads about this many values, from at most `_MIXER_MAX_CHANNELS` channels.
_MIXER_VALUE_COUNT = 800
_MIXER_MAX_CHANNELS = 4
_MIXER_WIDTH = 64
# Each branch starts small, so that a deep network starts near the identity.
_BRANCH_GAIN = 0.1
# The first layer of a vector with fewer entries than this starts steeper, up to a maximum gain.
_STEEP_STEM_INPUTS, _MAX_STEM_GAIN = 48, 9
# By spatial rank: how often a U-Net halves the resolution, and how much wider it then gets.
_HALVING_COUNTS = {1: 3, 2: 2, 3: 1}
_WIDTH_GROWTH = {1: 1.25, 2: 1.5, 3: 2.0}


def apply_linear(
    inputs: KerasTensor, width: int, kernel_size: int = 1, gain: float = 1, dtype: str | None = None
) -> KerasTensor:
    initializer = keras.initializers.VarianceScaling(gain) if gain else "zeros"
    spatial_rank = len(inputs.shape) - 2
    return create_convolution(
        spatial_rank, width, kernel_size, kernel_initializer=initializer, dtype=dtype
    )(inputs)


def apply_stem(inputs: KerasTensor, width: int) -> KerasTensor:
    """Applies a network's first layer.

    With the usual initialisation, all units of a short vector bend gently and at the origin, and
    the network is slow to learn anything sharp, such as the edge of a prior.
    """
    gain = min(_STEEP_STEM_INPUTS / inputs.shape[-1], _MAX_STEM_GAIN)
    if len(inputs.shape) > 2 or gain <= 1:
        return apply_linear(inputs, width, kernel_size=3)
    return keras.layers.Dense(
        width,
        kernel_initializer=keras.initializers.VarianceScaling(gain),
        bias_initializer=keras.initializers.RandomNormal(stddev=math.sqrt(gain / 2)),
    )(inputs)


def apply_block(hidden: KerasTensor, embedding: KerasTensor | None = None) -> KerasTensor:
    """Adds a residual branch, which `embedding` scales and shifts (FiLM)."""
    width = hidden.shape[-1]
    branch = apply_linear(ops.silu(hidden), width, kernel_size=3)
    if embedding is not None:
        modulation = apply_linear(embedding, 2 * width, gain=_BRANCH_GAIN)
        gain, shift = ops.split(_broadcast_spatially(modulation, hidden), 2, axis=-1)
        branch = branch * (1 + gain) + shift
    return hidden + apply_linear(ops.silu(branch), width, gain=_BRANCH_GAIN)


def mix_globally(hidden: KerasTensor) -> KerasTensor:
    """Gives each position a summary of all positions, and its own index, through a bottleneck."""
    _, *spatial_shape, width = hidden.shape
    if not spatial_shape or None in spatial_shape:
        return hidden
    position_count = math.prod(spatial_shape)
    channels = min(_MIXER_MAX_CHANNELS, max(1, _MIXER_VALUE_COUNT // position_count))
    summary = flatten(apply_linear(ops.silu(hidden), channels))
    summary = ops.silu(apply_linear(summary, _MIXER_WIDTH))
    local = apply_linear(summary, position_count * channels)
    local = keras.layers.Reshape((*spatial_shape, channels))(local)
    shared = _broadcast_spatially(apply_linear(summary, width, gain=_BRANCH_GAIN), hidden)
    return hidden + apply_linear(local, width, gain=_BRANCH_GAIN) + shared


def apply_unet(hidden: KerasTensor, inner_blocks: int = 1, level: int = 0) -> KerasTensor:
    """Applies residual blocks before and after a residual branch at half the resolution.

    Args:
        hidden: Features on a grid of 1 to 3 axes, whose sides may be odd or unknown.
        inner_blocks: The number of blocks in each group, below the finest level.
        level: How often the resolution has been halved.
    """
    rank, width = len(hidden.shape) - 2, hidden.shape[-1]
    block_count = inner_blocks if level else 1
    for _ in range(block_count):
        hidden = apply_block(hidden)
    if level == _HALVING_COUNTS[rank]:
        return mix_globally(hidden)
    coarse = apply_linear(HalveResolution()(hidden), round(width * _WIDTH_GROWTH[rank]))
    coarse = apply_unet(coarse, inner_blocks, level + 1)
    hidden = AddDoubledResolution()(
        [hidden, apply_linear(coarse, width * 2**rank, gain=_BRANCH_GAIN)]
    )
    for _ in range(block_count):
        hidden = apply_block(hidden)
    return hidden


def _broadcast_spatially(vector: KerasTensor, reference: KerasTensor) -> KerasTensor:
    spatial_rank = len(reference.shape) - 2
    return keras.layers.Reshape((*[1] * spatial_rank, -1))(vector) if spatial_rank else vector
