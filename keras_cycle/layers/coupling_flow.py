"""A conditional invertible network."""

import math
from typing import Any

from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.latent_map import Context, LatentMap

# Bounds each coupling's log scale, which keeps the inverse accurate in float32.
_MAX_LOG_SCALE = 1.5


@serializable
class CouplingFlow(LatentMap):
    """Affine couplings, one for each network, with an exact inverse and an exact density.

    Each coupling scales and shifts some of the values by what its network makes of
    `[features, the others]`. The choice alternates between a checkerboard and the channels.

    References: Dinh et al., "Density estimation using Real NVP", 2017; Ardizzone et al., "Guided
    image generation with conditional invertible neural networks", 2019.
    """

    MODES = (*LatentMap.MODES, "log_density")

    def to_residual(self, features: Tensor, latent: Tensor, **options: Any) -> Tensor:
        for index in range(len(self.networks)):
            shift, log_scale = self._compute_coupling(index, features, latent, options.get("free"))
            latent = latent * ops.exp(log_scale) + shift
        return latent

    def to_latent(self, features: Tensor, residual: Tensor, **options: Any) -> Tensor:
        return self._invert(features, residual, options.get("free"))[0]

    def log_density(self, context: Context, target: Tensor) -> Tensor:
        """Returns one term for each value. A case's terms sum to its log density."""
        context = context.detach_moments()
        residual = self.standardize(context, target)
        latent, log_scales = self._invert(context.features, residual, context.free)
        normal = -(ops.square(latent) + math.log(2 * math.pi)) / 2
        return self.apply_mask(normal - log_scales - ops.log(context.scale), context.free)

    def _invert(
        self, features: Tensor, state: Tensor, free: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        log_scales = 0.0
        for index in reversed(range(len(self.networks))):
            shift, log_scale = self._compute_coupling(index, features, state, free)
            state, log_scales = (state - shift) * ops.exp(-log_scale), log_scales + log_scale
        return state, log_scales

    def _compute_coupling(
        self, index: int, features: Tensor, state: Tensor, free: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        changed = self._compute_coupling_mask(index, state)
        shift, raw = ops.split(self.networks[index]([features, state * (1 - changed)]), 2, axis=-1)
        log_scale = _MAX_LOG_SCALE * ops.tanh(raw / _MAX_LOG_SCALE)
        return self.apply_mask(shift * changed, free), self.apply_mask(log_scale * changed, free)

    def _compute_coupling_mask(self, index: int, state: Tensor) -> Tensor:
        """Returns 1 at the values that a coupling changes. Each pair covers all values."""
        pair, side = divmod(index, 2)
        # A bit of the channel's number, so that any two channels are told apart by some pair.
        bits = max(1, (self.channels - 1).bit_length())
        parity = ops.arange(self.channels) // 2 ** (pair % bits)
        if pair % 2 == 0 or self.channels == 1:
            for trailing_axes, length in enumerate(reversed(ops.shape(state)[1:-1]), 1):
                parity = parity + ops.reshape(ops.arange(length), (-1, *[1] * trailing_axes))
        return ops.cast((parity + side) % 2, "float32")
