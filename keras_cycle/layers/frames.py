"""Frames: the change of coordinates between a user's data and a model's networks.

Frames that rescale take and return canonical tensors, `(cases, *spatial, channels)`.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.noise import Unclip
from keras_cycle.layers.spatial import depth_to_space, repeat_spatial, space_to_depth
from keras_cycle.support import Support

type Bounds = Sequence[Any]
type Scaling = Sequence[Sequence[float]]
type BlockShape = int | Sequence[int]


@serializable
class Frame(keras.Layer):
    """The identity frame. Subclasses rescale the data, and remove what the measurement fixes.

    A frame turns a measurement into the networks' *condition*, and a target into a *code*: the
    part of it that they model. `restore` inverts `code`.

    Args:
        bounds: The minimum and the maximum value of a target: short for `Support.from_bounds`.
        reach: How far beyond a bound `unclip_targets` moves a value that equals it, for each
            channel.
        support: The `Support` onto which `restore` maps its targets, in place of `bounds`.

    Attributes:
        packing: For a `PackedFrame`, the channels of its inputs. Otherwise `None`.
    """

    packing: Any = None

    def __init__(
        self,
        bounds: Bounds | None = None,
        reach: Sequence[float] | None = None,
        support: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.support = Support.deserialize(support or Support.from_bounds(bounds or (None, None)))
        is_restricted = not self.support.is_unrestricted
        self.unclip = Unclip(self.support, reach) if reach is not None and is_restricted else None
        self.built = True

    @property
    def bounds(self) -> tuple[Any, Any] | None:
        """The support's `bounds`, or `None` if it has none."""
        return None if self.support.bounds == (None, None) else self.support.bounds

    @property
    def has_case_masks(self) -> bool:
        """Whether the free values of a code differ between cases, as with missing values."""
        return False

    def compute_case_masks(self, measurements: Tensor) -> Tensor:
        """Returns 1 where each case's code is free and 0 elsewhere, if `has_case_masks`."""
        raise NotImplementedError

    def unclip_targets(self, targets: Tensor) -> Tensor:
        """Returns training targets with a smooth density, which `restore` to the same targets."""
        return self.expand_targets(targets) if self.unclip is None else self.unclip(targets)

    def expand_targets(self, targets: Tensor) -> Tensor:
        """Returns the input of `code` that `restore`s to `targets`, without noise."""
        return self.support.expand(targets, ops)

    def condition(self, measurements: Tensor) -> Tensor:
        return measurements

    def code(self, measurements: Tensor, targets: Tensor) -> Tensor:
        return targets

    def restore(self, measurements: Tensor, codes: Tensor) -> Tensor:
        return self.support.snap(codes, ops)

    def get_free_mask(self) -> np.ndarray | None:
        """Returns 1 where one code is unknown and 0 elsewhere, or `None` if all of it is."""
        return None

    def compute_log_det_jacobian(self, code_shape: tuple[int, ...]) -> float:
        """Returns the log Jacobian determinant of `restore`, for one code of `code_shape`."""
        return 0.0

    def compute_shapes(self, measurement_shape: tuple, target_shape: tuple) -> tuple[tuple, tuple]:
        """Returns the shapes of one condition and one code."""
        measurements, targets = ops.zeros((1, *measurement_shape)), ops.zeros((1, *target_shape))
        conditions, codes = self.condition(measurements), self.code(measurements, targets)
        return tuple(conditions.shape[1:]), tuple(codes.shape[1:])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "support": self.support.get_config(),
            "reach": self.unclip and self.unclip.reach,
        }


@serializable
class ScaledFrame(Frame):
    """Rescales each channel or feature, and moves spatial blocks into the channels.

    Args:
        measurement_scaling: `(centers, scales)` along the measurements' last axis.
        target_scaling: The same for the targets.
        measurement_fold: The shape of the blocks of a measurement that become one position. One
            number is the side of an image's square blocks.
        target_fold: The same for a target.
    """

    def __init__(
        self,
        measurement_scaling: Scaling,
        target_scaling: Scaling,
        measurement_fold: BlockShape = 1,
        target_fold: BlockShape = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.measurement_scaling = np.array(measurement_scaling, "float32")
        self.target_scaling = np.array(target_scaling, "float32")
        self.measurement_fold = _to_block_shape(measurement_fold)
        self.target_fold = _to_block_shape(target_fold)

    def condition(self, measurements: Tensor) -> Tensor:
        return space_to_depth(
            rescale(measurements, self.measurement_scaling), self.measurement_fold
        )

    def code(self, measurements: Tensor, targets: Tensor) -> Tensor:
        return space_to_depth(rescale(targets, self.target_scaling), self.target_fold)

    def restore(self, measurements: Tensor, codes: Tensor) -> Tensor:
        return self.support.snap(self._unscale_codes(codes), ops)

    def _unscale_codes(self, codes: Tensor) -> Tensor:
        center, scale = map(ops.convert_to_tensor, self.target_scaling)
        return depth_to_space(codes, self.target_fold) * scale + center

    def compute_log_det_jacobian(self, code_shape: tuple[int, ...]) -> float:
        return float(np.log(self.target_scaling[1]).mean() * np.prod(code_shape))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "measurement_scaling": self.measurement_scaling.tolist(),
            "target_scaling": self.target_scaling.tolist(),
            "measurement_fold": list(self.measurement_fold),
            "target_fold": list(self.target_fold),
        }


@serializable
class ResidualFrame(ScaledFrame):
    """The paper's frame: the code is the target minus the measurement, repeated up to its size.

    Args:
        factor: How many times larger the target is along each spatial axis.
    """

    def __init__(self, factor: BlockShape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.factor = _to_block_shape(factor)

    def code(self, measurements: Tensor, targets: Tensor) -> Tensor:
        return super().code(measurements, targets) - self._upsample(measurements)

    def restore(self, measurements: Tensor, codes: Tensor) -> Tensor:
        return super().restore(measurements, codes + self._upsample(measurements))

    def _upsample(self, measurements: Tensor) -> Tensor:
        return repeat_spatial(rescale(measurements, self.target_scaling), self.factor)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"factor": list(self.factor)}


def rescale(values: Tensor, scaling: np.ndarray) -> Tensor:
    center, scale = map(ops.convert_to_tensor, scaling)
    return (values - center) / scale


def _to_block_shape(block: BlockShape) -> tuple[int, ...]:
    """Returns a factor for each spatial axis, or `()` for blocks of one value."""
    factors = (block, block) if isinstance(block, int) else tuple(map(int, block))
    return factors if math.prod(factors) > 1 else ()
