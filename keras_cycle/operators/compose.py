"""Several operators applied in turn."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.complex_values import to_real_channels
from keras_cycle.operators.arrays import Array, Namespace
from keras_cycle.operators.linear import LinearOperator
from keras_cycle.operators.operator import Operator


class Compose(LinearOperator):
    """Applies operators in order. The last one adds the noise.

    It has an adjoint and a pseudoinverse only if every operator is a `LinearOperator`.

    >>> from keras_cycle.operators import Downsample, Mask
    >>> Compose(Mask([[1, 0], [1, 1]]), Downsample(2))([[[1, 2], [3, 4]]])
    array([[[2.]]])

    Args:
        *operators: The operators, or one list of them.
    """

    def __init__(self, *operators: Any) -> None:
        stages = list(
            operators[0] if operators and isinstance(operators[0], Sequence) else operators
        )
        if not stages or not all(isinstance(stage, Operator) for stage in stages):
            raise ValueError(f"`Compose` needs one or more operators. Received: {stages}")
        if noisy_stages := [stage for stage in stages[:-1] if stage.has_noise]:
            raise ValueError(
                "Only the last of several operators may be random: state the noise on that one. "
                f"Received: {noisy_stages[0]} before {stages[-1]}"
            )
        super().__init__(stages[-1].noise, stages[-1].poisson_gain)
        self.operators = stages
        self.halo_size, self.axis_spec = self._compute_halo_size(), stages[0].axis_spec
        self.min_patch_size = stages[-1].min_patch_size * max(self.get_strides() or (0,))

    @property
    def is_linear(self) -> bool:
        return all(operator.is_linear for operator in self.operators)

    @property
    def has_noise(self) -> bool:
        return self.operators[-1].has_noise

    def forward(self, targets: Array, xp: Namespace = np) -> Array:
        return self._apply_stages(targets, xp)[0]

    def apply_adjoint(self, measurements: Array, target_shape: Shape, xp: Namespace = np) -> Array:
        _, stages = self._apply_stages(np.zeros((1, *target_shape), np.float32), np)
        for operator, input_shape in reversed(stages):
            if not isinstance(operator, LinearOperator):
                raise ValueError(f"An adjoint needs linear operators. Received: {operator!r}")
            measurements = operator.apply_adjoint(measurements, input_shape, xp)
        return measurements

    def _apply_stages(
        self, values: Array, xp: Namespace
    ) -> tuple[Array, list[tuple[Operator, Shape]]]:
        """Returns the result, and each operator with the shape of one of its inputs."""
        axes, stages = self.get_axes(values.shape[1:]), []
        for operator in self.operators:
            values = to_real_channels(values, axes)
            bound = operator.with_axes(axes.derive_for_rank(len(values.shape) - 1))
            stages.append((bound, tuple(values.shape[1:])))
            values = bound.forward(values) if xp is np else bound.forward(values, xp)
        return values, stages

    def add_noise(self, measurements: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return self.operators[-1].add_noise(measurements, generator)

    def with_axes(self, axes: AxisSpec | str) -> Self:
        bound = super().with_axes(axes)
        bound.operators = [operator.with_axes(axes) for operator in self.operators]
        return bound

    def get_axes(self, target_shape: Sequence[int]) -> AxisSpec:
        return self.operators[0].get_axes(target_shape)

    def get_strides(self) -> Shape | None:
        strides = [operator.get_strides() for operator in self.operators]
        return None if None in strides else tuple(np.prod(strides, axis=0).tolist())

    def _compute_halo_size(self) -> int | None:
        halo_size, stride = 0, 1
        for operator in self.operators:
            if operator.halo_size is None or (strides := operator.get_strides()) is None:
                return None
            halo_size, stride = halo_size + stride * operator.halo_size, stride * max(strides)
        return halo_size

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, self.operators))})"
