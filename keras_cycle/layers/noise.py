"""Layers that draw random numbers. They work in float32 under any precision policy."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.support import Support

# Less than 1, so that rounding errors never move a value into its neighbour's interval.
_JITTER_FRACTION = 0.99


class RandomLayer(keras.Layer):
    """A layer with its own seeded stream of random numbers."""

    def __init__(self, seed: int | None = None, dtype: Any = "float32", **kwargs: Any) -> None:
        super().__init__(dtype=dtype, **kwargs)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def draw_normal(self, shape: Sequence[Any]) -> Tensor:
        return keras.random.normal(shape, dtype=self.compute_dtype, seed=self.seed_generator)

    def draw_uniform(self, shape: Sequence[Any]) -> Tensor:
        return keras.random.uniform(shape, dtype=self.compute_dtype, seed=self.seed_generator)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"seed": self.seed}


@serializable
class LatentNoise(RandomLayer):
    """Draws a standard normal latent for each case of its input.

    >>> LatentNoise((None, None, 3))(keras.Input((7, 7, 1))).shape
    (None, 7, 7, 3)

    Args:
        shape: Shape of one latent. A side given as `None` follows the input's. With no shape at
            all, a `CycleModel` fills in that of its encoder's output.
    """

    def __init__(self, shape: int | Sequence[int | None] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape = (shape,) if isinstance(shape, int) else shape and tuple(shape)

    def call(self, inputs: Tensor) -> Tensor:
        return self.draw_normal(self.compute_output_shape(ops.shape(inputs)))

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        if not self.shape:
            raise ValueError("LatentNoise needs the shape of one latent. Received none.")
        sides = [
            input_shape[axis] if side is None else side for axis, side in enumerate(self.shape, 1)
        ]
        return (input_shape[0], *sides)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"shape": self.shape}


@serializable
class RandomTime(RandomLayer):
    """Draws a time from 0 to 1 for each case of its input, spread evenly over the batch."""

    def call(self, inputs: Tensor) -> Tensor:
        case_count = ops.shape(inputs)[0]
        grid = ops.cast(ops.arange(case_count), "float32") / ops.cast(case_count, "float32")
        return ops.mod(grid + self.draw_uniform(()), 1.0)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape[:1]


@serializable
class Reparameterize(RandomLayer):
    """Draws `mean + exp(log_variance / 2) * N(0, I)`, so that gradients reach both.

    The input holds the mean and the log variance side by side along its last axis, as for
    `losses.VariationalKLDivergence`.

    >>> Reparameterize()(keras.Input((16,))).shape
    (None, 8)

    Args:
        sample: Whether to draw. If not, the layer returns the mean.
    """

    def __init__(self, sample: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sample = sample

    def call(self, inputs: Tensor) -> Tensor:
        mean, log_variance = ops.split(inputs, 2, axis=-1)
        if not self.sample:
            return mean
        return mean + ops.exp(log_variance / 2) * self.draw_normal(ops.shape(mean))

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        if input_shape[-1] % 2:
            raise ValueError(
                "The last axis must hold a mean and a log variance of equal length. "
                f"Received: shape {input_shape}"
            )
        return (*input_shape[:-1], input_shape[-1] // 2)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"sample": self.sample}


@serializable
class DecoderNoise(RandomLayer):
    """Adds `sigma * N(0, I)`. Unlike `keras.layers.GaussianNoise`, it does so in sampling too."""

    def __init__(self, sigma: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sigma = sigma

    def call(self, inputs: Tensor) -> Tensor:
        return inputs + self.sigma * self.draw_normal(ops.shape(inputs))

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"sigma": self.sigma}


@serializable
class InstanceNoise(RandomLayer):
    """In training, replaces `x` by `(1 - share) * x + share * U(-1, 1)`.

    Noise on a critic's inputs makes real and generated data overlap while the generator is poor.
    Called on `[x, epoch]`, the share falls linearly to zero at `epochs`; on `x` alone, it stays.

    Args:
        share: The noise's share at the start, from 0 to 1.
        epochs: How long the noise lasts.

    Reference: Sønderby et al., "Amortised MAP inference for image super-resolution", 2017.
    """

    def __init__(self, share: float = 1.0, epochs: float = 99, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not (0 <= share <= 1 and epochs > 0):
            raise ValueError(
                "`share` must lie between 0 and 1, and `epochs` be positive. "
                f"Received: share={share}, epochs={epochs}"
            )
        self.share = share
        self.epochs = epochs

    def call(self, inputs: Tensor | Sequence[Tensor], training: bool | None = None) -> Tensor:
        values, epoch = inputs if isinstance(inputs, list | tuple) else (inputs, 0.0)
        if not training:
            return values
        share = self.share * ops.cast(ops.relu(1 - epoch / self.epochs), self.compute_dtype)
        noise = 2 * self.draw_uniform(ops.shape(values)) - 1
        return values + broadcast_per_case(share, values) * (noise - values)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0] if isinstance(input_shape[0], list | tuple) else input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"share": self.share, "epochs": self.epochs}


@serializable
class Unclip(RandomLayer):
    """Moves each value to a random point of the interval that `Support.snap` maps to it.

    A smooth density cannot put weight on a single value, as a black background needs. It can learn
    these targets, and snapping its draws then restores that weight.

    Args:
        support: A `Support`, or its config.
        reach: For each channel, how far beyond a bound the values that equal it are moved.
    """

    def __init__(self, support: Any, reach: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.support = Support.deserialize(support)
        self.reach = tuple(map(float, reach))
        self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        support = self.support
        reach = ops.convert_to_tensor(self.reach, self.compute_dtype)
        moves = reach * ops.abs(1 + self.draw_normal(ops.shape(inputs)) / 2)
        outputs = support.expand(inputs, ops)
        if support.has_intervals:
            jitter = _JITTER_FRACTION * (2 * self.draw_uniform(ops.shape(inputs)) - 1)
            outputs += jitter * support.compute_half_widths(inputs, ops)
        for side, name in [(-1, "low"), (1, "high")]:
            limits = [getattr(channel, name) for channel in support.channels]
            is_atom = [limit in c.atoms for limit, c in zip(limits, support.channels, strict=True)]
            atoms = ops.convert_to_tensor(np.where(is_atom, limits, side * np.inf), "float32")
            outputs = ops.where(side * inputs >= side * atoms, outputs + side * moves, outputs)
        return outputs

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"support": self.support.get_config(), "reach": self.reach}


@serializable
class RandomBlend(RandomLayer):
    """Picks a uniformly random point between `[real, fake]` for each case.

    These are the points at which a gradient penalty is taken.
    """

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        real, fake = inputs
        return fake + broadcast_per_case(self.draw_uniform(ops.shape(real)[:1]), real) * (
            real - fake
        )

    def compute_output_shape(self, input_shape: Sequence[tuple]) -> tuple:
        return input_shape[0]


def broadcast_per_case(numbers: Tensor, like: Tensor) -> Tensor:
    """Reshapes one number for each case so that it broadcasts against `like`."""
    return ops.reshape(numbers, (-1,) + (1,) * (len(like.shape) - 1))
