"""The base class of measurement operators."""

import abc
import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.complex_values import from_real_channels, is_complex, to_real_channels
from keras_cycle.operators.arrays import Array, unmask_array

# Of the largest value. A smaller negative photon rate is a rounding error.
_NEGATIVE_RATE_TOLERANCE = 1e-5


class Operator(abc.ABC):
    """Makes measurements: `forward(targets)`, with photon noise and then Gaussian noise.

    Arrays are in the user's layout, cases first. A subclass needs only `forward`:

    >>> class Square(Operator):
    ...     def forward(self, targets):
    ...         return targets**2
    >>> Square()([[1.0, -3.0]])
    array([[1., 9.]])

    Args:
        noise: Standard deviation of the Gaussian noise, in the measurements' units. Complex
            values get it on their real and on their imaginary part.
        poisson_gain: The measured value of one photon. If positive, a value `v` becomes
            `poisson_gain * Poisson(v / poisson_gain)`.

    Attributes:
        stride: Target samples per measurement sample along every spatial axis, if the operator is
            shift-invariant and accepts targets of any size. With `None`, cases are never cropped.
        halo_size: How many target samples beyond a patch affect its measurement, if known.
        min_patch_size: The shortest side of a default patch, in target samples.
        axis_spec: The targets' axes, once `with_axes` has bound them.
    """

    # Class attributes, since a subclass need not call `__init__`.
    noise: float = 0.0
    poisson_gain: float = 0.0
    stride: int | None = None
    halo_size: int | None = None
    min_patch_size: int = 0
    axis_spec: AxisSpec | None = None
    _implied_spatial_rank: int | None = None  # By the arguments, such as a mask's shape.

    def __init__(self, noise: float = 0.0, poisson_gain: float = 0.0) -> None:
        if not 0 <= noise < math.inf:
            raise ValueError(f"`noise` must be a standard deviation, 0 or more. Received: {noise}")
        if not 0 <= poisson_gain < math.inf:
            raise ValueError(f"`poisson_gain` must be 0 or more. Received: {poisson_gain}")
        self.noise, self.poisson_gain = float(noise), float(poisson_gain)

    @property
    def is_linear(self) -> bool:
        """Whether it has the adjoint and the pseudoinverse of a `LinearOperator`."""
        return False

    @property
    def has_noise(self) -> bool:
        """Whether measurements are random, so that `add_noise` applies."""
        return bool(self.noise or self.poisson_gain)

    @abc.abstractmethod
    def forward(self, targets: Array) -> Array:
        """Returns the noise-free measurements of floating-point `targets`, cases first."""

    def __call__(
        self, targets: ArrayLike, seed: int | np.random.Generator | None = None
    ) -> np.ndarray:
        """Returns the measurements of `targets`, in their units. `seed` fixes the noise."""
        measurements, axes = self._apply_forward(targets)
        if not self.has_noise:
            return measurements
        rng = np.random.default_rng(seed)
        if not is_complex(measurements):
            return self.add_noise(measurements, rng)
        return from_real_channels(self.add_noise(to_real_channels(measurements, axes), rng), axes)

    def measure_noise_free(self, targets: ArrayLike) -> np.ndarray:
        """Returns `forward` of `targets` of any real dtype, with complex values as channels."""
        return to_real_channels(*self._apply_forward(targets))

    def _apply_forward(self, targets: ArrayLike) -> tuple[np.ndarray, AxisSpec]:
        """Returns the noise-free measurements, and the axes of one if they are complex."""
        targets = unmask_array(targets)
        targets = targets.astype(np.result_type(targets, np.float32), copy=False)
        measurements = np.asanyarray(self._forward_array(targets))
        if not is_complex(measurements):
            return measurements, AxisSpec("")
        return measurements, self.get_axes(targets.shape[1:]).derive_for_rank(measurements.ndim - 1)

    def _forward_array(self, targets: np.ndarray) -> np.ndarray:
        """Returns `forward` of targets in which NaN may mark missing values."""
        return self.forward(targets)

    def add_noise(self, measurements: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Returns the output of `measure_noise_free` with noise, drawn from `generator`."""
        if self.poisson_gain:
            measurements = self._add_photon_noise(measurements, generator)
        noise = self.noise * generator.standard_normal(measurements.shape)
        return measurements + noise.astype(measurements.dtype)

    def _add_photon_noise(self, values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        rates = np.nan_to_num(values) / self.poisson_gain
        if rates.min() < -_NEGATIVE_RATE_TOLERANCE * rates.max():
            raise ValueError(
                "`poisson_gain` needs noise-free measurements of 0 or more, since they are photon "
                f"rates. Received: a minimum of {np.nanmin(values):g}"
            )
        noisy = self.poisson_gain * generator.poisson(np.maximum(rates, 0))
        return np.where(np.isnan(values), values, noisy.astype(values.dtype))

    def compute_noise_variance(self, measurements: np.ndarray) -> np.ndarray:
        """Returns the variance of the noise on each of the noise-free `measurements`."""
        return self.noise**2 + self.poisson_gain * np.maximum(measurements, 0)

    def with_axes(self, axes: AxisSpec | str) -> Self:
        """Returns a shallow copy that reads targets as `axes`, such as `"CYX"`."""
        bound = copy.copy(self)
        bound.axis_spec = AxisSpec(str(axes))
        return bound

    def get_axes(self, target_shape: Sequence[int]) -> AxisSpec:
        """Returns the axes of one target: the bound ones, or else the default for its rank."""
        axes = self.axis_spec
        if axes is None and (rank := self._implied_spatial_rank):
            return AxisSpec("ZYX"[-rank:]).derive_for_rank(len(target_shape))
        if axes is None:
            return AxisSpec.from_rank(len(target_shape))
        if axes.channel_axis is None and tuple(target_shape[axes.spatial_rank :]) == (1,):
            return axes.derive_for_rank(len(target_shape))  # The single channel is explicit.
        return AxisSpec.resolve(axes, target_shape, f"the targets of {type(self).__name__}")

    def get_spatial_axes(self, target_shape: Sequence[int]) -> Shape:
        """Returns the indices of the spatial axes in a batch of targets, and refuses vectors."""
        if spatial_axes := self.get_axes(target_shape).spatial_axes:
            return spatial_axes
        raise ValueError(
            f"{type(self).__name__} needs signals, images or volumes. If each case is a signal, "
            f"pass --axes X (`axes='X'` in Python). Received: cases of shape {tuple(target_shape)}"
        )

    def get_strides(self) -> Shape | None:
        """Returns the target samples per measurement sample along each spatial axis.

        It is `None` if the operator is not shift-invariant. An unbound operator assumes images.
        """
        if not self.stride:
            return None
        axes = self.axis_spec
        return (self.stride,) * (axes.spatial_rank if axes else self._implied_spatial_rank or 2)

    def get_block_shape(self) -> Shape | None:
        """Returns a side for each spatial axis, if each measured value is such a block's mean."""
        return None

    def get_mask(self, target_shape: Sequence[int]) -> np.ndarray | None:
        """Returns booleans of `target_shape`, True where observed, if the operator only masks."""
        return None

    def get_matrix(self) -> np.ndarray | None:
        """Returns the `(measurement_size, target_size)` matrix, if the operator stores one."""
        return None

    def get_sparse_matrix(self, target_shape: Shape) -> Any:
        """Returns a SciPy COO matrix for flattened channels-last cases, if the operator has one."""
        return None

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments and the bound `axes`, as JSON-serialisable values."""
        axes = None if self.axis_spec is None else str(self.axis_spec)
        photon_noise = {"poisson_gain": self.poisson_gain} if self.poisson_gain else {}
        return {"noise": self.noise, **photon_noise, "axes": axes}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Inverts `get_config`."""
        arguments = dict(config)
        axes = arguments.pop("axes", None)
        operator = cls(**arguments)
        return operator if axes is None else operator.with_axes(axes)

    def _format_noise(self) -> str:
        """Returns the noise arguments, for `__repr__`."""
        return f"noise={self.noise}" + f", poisson_gain={self.poisson_gain}" * bool(
            self.poisson_gain
        )
