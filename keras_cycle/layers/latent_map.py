"""What the calibrated models share: a map between latents and standardised residuals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_cycle import migrations
from keras_cycle.backend import Tensor, keras_internals, serializable

DEFAULT_MIN_SCALE = 3e-3
# No residual is scaled by more, or an outlier would explode. `1 / stretch` still undoes `stretch`.
_MAX_STRETCH_FACTOR = 2.0


class Context(NamedTuple):
    """A conditioner's output for a batch, split along its last axis.

    Attributes:
        free: 1 where each case's target is unknown and 0 elsewhere, if that differs by case.
    """

    mean: Tensor
    scale: Tensor
    features: Tensor
    free: Tensor | None = None

    def detach_moments(self) -> Context:
        """Stops the gradient to the mean and the scale, which a loss term of their own trains."""
        return self._replace(mean=ops.stop_gradient(self.mean), scale=ops.stop_gradient(self.scale))


class LatentMap(keras.Layer):
    """Maps a latent to `mean + scale * to_residual(latent)`, and a target back to its latent.

    A conditioner network reads the measurement once for all of its draws. Along its last axis it
    outputs a mean, a scale before its softplus, and any number of features. The map then has only
    to shape a residual of unit size, which a small network can do.

    It is called on `[context, values]` with a `mode` that names one of `MODES`.

    Args:
        networks: The subclass's networks.
        channels: The length of a target's last axis.
        free: For targets of which only some values are unknown, 1 at those and 0 elsewhere. The
            latent is then a vector with one entry for each.
        min_scale: The minimum standard deviation, in the frame's units. A value that never varies
            would otherwise drive it to zero.
        has_case_masks: Whether the context ends with a mask like `free` for each case, as with
            missing values. `to_residual` and `to_latent` get it as the option `free`.

    Attributes:
        spread: Multiplies the scale. It is 1 in training, and then set on validation data.
        stretch: Raises the length of each residual to this power, so that draws differ more in
            how far they stray. It is set with `spread`, and stays 1 for a map with a density.
    """

    MODES: tuple[str, ...] = ("generate", "encode", "moments")
    # The keyword arguments of `to_residual` and `to_latent`, which `sample` passes on.
    SAMPLING_OPTIONS: tuple[str, ...] = ()

    def __init__(
        self,
        networks: Sequence[keras.Model],
        channels: int,
        free: Any = None,
        min_scale: float = DEFAULT_MIN_SCALE,
        has_case_masks: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.networks = list(networks)
        self.channels = channels
        self.free = None if free is None else np.array(free, "float32")
        self.min_scale = min_scale
        self.has_case_masks = has_case_masks
        self.spread = self.add_weight((), "ones", trainable=False, name="spread")
        self.stretch = self.add_weight((), "ones", trainable=False, name="stretch")
        self.built = True

    def to_residual(self, features: Tensor, latent: Tensor, **options: Any) -> Tensor:
        raise NotImplementedError

    def to_latent(self, features: Tensor, residual: Tensor, **options: Any) -> Tensor:
        raise NotImplementedError

    def get_latent_shape(self, code_shape: tuple) -> tuple:
        return code_shape if self.free is None else (int(self.free.sum()),)

    def get_period(self, spatial_rank: int) -> int:
        """Returns the smallest shift of its inputs, along any axis, that only shifts its output."""
        return 2

    def call(self, inputs: Any, mode: str = "generate", **options: Any) -> Tensor:
        if mode not in self.MODES:
            raise ValueError(f"`mode` must be one of {self.MODES}. Received: {mode!r}")
        packed, *values = keras.tree.flatten(inputs)
        # On torch, `ops.split` at given indices waits for the device.
        mean, raw_scale = (packed[..., i * self.channels : (i + 1) * self.channels] for i in (0, 1))
        features = packed[..., 2 * self.channels :]
        scale = (self.min_scale + ops.softplus(raw_scale)) * self.spread
        free = None
        if self.has_case_masks:
            features, free = features[..., : -self.channels], features[..., -self.channels :]
            scale = ops.where(free > 0, scale, self.min_scale)
        context = Context(self.apply_mask(mean, free), scale, features, free)
        return getattr(self, mode)(context, *values, **options)

    def generate(self, context: Context, latent: Tensor, **options: Any) -> Tensor:
        latent = self._scatter_latent(latent, context.free)
        residual = self.to_residual(context.features, latent, free=context.free, **options)
        return context.mean + context.scale * self._apply_radial_power(
            residual, context, self.stretch
        )

    def encode(self, context: Context, target: Tensor, **options: Any) -> Tensor:
        residual = self._apply_radial_power(
            self.standardize(context, target), context, 1 / self.stretch
        )
        latent = self.to_latent(context.features, residual, free=context.free, **options)
        return self._gather_latent(latent)

    def moments(self, context: Context) -> Tensor:
        """The mean and the scale side by side, for `losses.MomentMatching`."""
        return ops.concatenate([context.mean, context.scale], axis=-1)

    def standardize(self, context: Context, target: Tensor) -> Tensor:
        return (target - context.mean) / context.scale

    def apply_mask(self, values: Tensor, free: Tensor | None = None) -> Tensor:
        """Zeroes `values` outside this map's `free` mask, and outside each case's if given."""
        values = values if free is None else values * free
        return values if self.free is None else values * ops.convert_to_tensor(self.free)

    def _apply_radial_power(self, residual: Tensor, context: Context, power: Tensor) -> Tensor:
        """The residual with its root mean square, weighted by the variance, raised to `power`."""
        axes, weights = (
            tuple(range(1, len(residual.shape))),
            self.apply_mask(ops.square(context.scale), context.free),
        )
        squares = ops.sum(weights * ops.square(residual), axes, keepdims=True)
        totals = ops.sum(weights, axes, keepdims=True)
        mean_square = ops.stop_gradient(squares / ops.where(totals > 0, totals, 1.0))
        factor = ops.power(ops.maximum(mean_square, 1e-12), (power - 1) / 2)
        return residual * ops.clip(factor, 1 / _MAX_STRETCH_FACTOR, _MAX_STRETCH_FACTOR)

    def _scatter_latent(self, latent: Tensor, free: Tensor | None = None) -> Tensor:
        if self.free is not None:
            source = np.maximum(np.cumsum(self.free.ravel() > 0) - 1, 0)
            latent = ops.reshape(ops.take(latent, source, axis=1), (-1, *self.free.shape))
        return self.apply_mask(latent, free)

    def _gather_latent(self, latent: Tensor) -> Tensor:
        if self.free is None:
            return latent
        flat_latent = ops.reshape(latent, (-1, self.free.size))
        return ops.take(flat_latent, np.flatnonzero(self.free), axis=1)

    def compute_output_spec(self, inputs: Any, mode: str = "generate", **options: Any) -> Any:
        code = (*keras.tree.flatten(inputs)[0].shape[1:-1], self.channels)
        shapes = {"encode": self.get_latent_shape(code), "moments": (*code[:-1], 2 * self.channels)}
        return keras.KerasTensor((None, *shapes.get(mode, code)))

    def load_own_variables(self, store: Any) -> None:
        variables = keras_internals.get_own_variables(self)
        super().load_own_variables(
            migrations.upgrade_latent_map_weights(store, variables, self.stretch)
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "networks": keras.saving.serialize_keras_object(list(self.networks)),
            "channels": self.channels,
            "min_scale": self.min_scale,
            "has_case_masks": self.has_case_masks,
            "free": None if self.free is None else self.free.astype(int).tolist(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> LatentMap:
        return cls(
            **config | {"networks": keras.saving.deserialize_keras_object(config["networks"])}
        )


@serializable
class OnePassMap(LatentMap):
    """Adds its one network's output for `[features, state]` to the state, in either direction.

    The two directions are not each other's inverse: a generator uses one, and an encoder with a
    network of its own is trained to undo it with the other.
    """

    def to_residual(self, features: Tensor, latent: Tensor, **options: Any) -> Tensor:
        return latent + self.apply_mask(self.networks[0]([features, latent]), options.get("free"))

    to_latent = to_residual  # type: ignore[assignment]
