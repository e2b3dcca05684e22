"""A flow from latents to targets along an ordinary differential equation."""

import functools
import math
from typing import Any

from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.latent_map import Context, LatentMap
from keras_cycle.layers.noise import broadcast_per_case

_QUARTER_TURN = math.pi / 2


@serializable
class ODEFlow(LatentMap):
    """Integrates its one network, a velocity of `[features, state, angle]`.

    The path from a latent `z` to a residual `r` is `cos(angle) z + sin(angle) r`. Along it the
    velocity is zero wherever the residual is already standard normal, so the network learns only
    the departure from that, and few steps suffice.

    Args:
        steps: Evaluations of the network for one draw. A call may give its own `steps`.

    References: Lipman et al., "Flow matching for generative modeling", 2023; Albergo and
    Vanden-Eijnden, "Building normalizing flows with stochastic interpolants", 2023.
    """

    MODES = (*LatentMap.MODES, "velocity_error")
    SAMPLING_OPTIONS = ("steps",)

    def __init__(self, *args: Any, steps: int = 8, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.steps = steps

    def to_residual(self, features: Tensor, latent: Tensor, **options: Any) -> Tensor:
        return self._integrate(features, latent, 0.0, _QUARTER_TURN, **options)

    def to_latent(self, features: Tensor, residual: Tensor, **options: Any) -> Tensor:
        return self._integrate(features, residual, _QUARTER_TURN, 0.0, **options)

    def velocity_error(
        self, context: Context, target: Tensor, latent: Tensor, time: Tensor
    ) -> Tensor:
        """Returns the weighted error of the velocity, at a `time` from 0 to 1 for each case."""
        context = context.detach_moments()
        residual, latent = (
            self.standardize(context, target),
            self._scatter_latent(latent, context.free),
        )
        angle = _QUARTER_TURN * time
        cos, sin = (broadcast_per_case(f(angle), residual) for f in (ops.cos, ops.sin))
        predicted = self._compute_velocity(
            context.features, context.free, cos * latent + sin * residual, angle
        )
        # Spends the network on the values that are uncertain, where errors cost the most.
        return (predicted - (cos * residual - sin * latent)) * ops.sqrt(context.scale)

    def _compute_velocity(
        self, features: Tensor, free: Tensor | None, state: Tensor, angle: Tensor
    ) -> Tensor:
        angle = ops.zeros((ops.shape(state)[0], 1)) + ops.reshape(angle, (-1, 1))
        return self.apply_mask(self.networks[0]([features, state, angle]), free)

    def _integrate(
        self,
        features: Tensor,
        state: Tensor,
        start: float,
        end: float,
        steps: int | None = None,
        free: Tensor | None = None,
    ) -> Tensor:
        """Adams-Bashforth reuses the last velocity: second order at one evaluation a step."""
        steps = self.steps if steps is None else steps
        if steps < 1:
            raise ValueError(f"`steps` must be 1 or more. Received: {steps}")
        step_size, previous = (end - start) / steps, None
        compute_velocity = backend.trace_once(
            functools.partial(self._compute_velocity, features, free)
        )
        for step in range(steps):
            velocity = compute_velocity(state, ops.convert_to_tensor(start + step * step_size))
            slope = velocity if previous is None else 1.5 * velocity - 0.5 * previous
            state, previous = state + step_size * slope, velocity
        return state

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"steps": self.steps}
