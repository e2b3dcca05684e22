"""Brings a latent vector into a convolutional network."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_cycle.backend import Tensor, serializable


@serializable
class LatentInjection(keras.Layer):
    """Appends to `[features, latents]` a convolution of the latent tiled over the spatial axes.

    `features` is `(cases, *spatial, channels)` with 1 to 3 spatial axes, and `latents` is
    `(cases, latent_size)`. The weights and results are those of a same-padded convolution of the
    tiled latent. Nothing is tiled, though: each tap of the kernel multiplies the latent once, and
    each position sums the taps that fall inside the bounds.

    >>> LatentInjection(16)([keras.Input((14, 14, 8)), keras.Input((100,))]).shape
    (None, 14, 14, 24)

    Args:
        filters: Number of channels to append.
        kernel_size: Side of the kernel.
        kernel_initializer: As for `Conv2D`.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int = 4,
        kernel_initializer: Any = "he_normal",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.kernel_size = kernel_size
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.input_spec = [keras.InputSpec(min_ndim=3, max_ndim=5), keras.InputSpec(ndim=2)]

    def build(self, input_shape: Sequence[tuple]) -> None:
        spatial_rank, latent_size = len(input_shape[0]) - 2, input_shape[1][-1]
        shape = (*[self.kernel_size] * spatial_rank, latent_size, self.filters)
        self.kernel = self.add_weight(shape, self.kernel_initializer, name="kernel")
        self.bias = self.add_weight((self.filters,), "zeros", name="bias")

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        features, latents = inputs
        sides = ops.shape(features)[1:-1]
        axes = "zyx"[-len(sides) :]
        outputs = ops.einsum(f"bc,{axes}co->b{axes}o", latents, self.kernel)
        for axis, side in zip(axes, sides, strict=True):
            # Along this axis, the taps `k` give way to the positions.
            equation = f"{axis}k,b{axes.replace(axis, 'k')}o->b{axes}o"
            outputs = ops.einsum(equation, self._compute_tap_mask(side), outputs)
        return ops.concatenate([features, outputs + self.bias], axis=-1)

    def _compute_tap_mask(self, side: Any) -> Tensor:
        """Returns `(side, kernel_size)`: 1 where a position's tap is inside the bounds, else 0."""
        offsets = ops.arange(self.kernel_size) - (self.kernel_size - 1) // 2
        positions = ops.arange(side)[:, None] + offsets
        return ops.cast(ops.logical_and(positions >= 0, positions < side), self.compute_dtype)

    def compute_output_shape(self, input_shape: Sequence[tuple]) -> tuple:
        *leading_shape, channel_count = input_shape[0]
        return (*leading_shape, channel_count + self.filters)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "filters": self.filters,
            "kernel_size": self.kernel_size,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
        }
