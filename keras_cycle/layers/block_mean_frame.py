"""The frame of a model that matches block means by itself."""

import math

import numpy as np
from keras import ops

from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.frames import ScaledFrame
from keras_cycle.layers.spatial import depth_to_space, repeat_spatial, space_to_depth

# Per value of a block. It exceeds the error of `BlockModel.to_codes`, which includes a margin.
_ROUNDING_ERROR = 8 * float(np.finfo("float32").eps)


@serializable
class BlockMeanFrame(ScaledFrame):
    """For block means: the code is the target minus the condition, which is in the same units.

    `restore` removes rounding errors only. Snapping any further would change the mean of a block
    whose measurement lies between two steps, or beyond an inferred bound.
    """

    def code(self, measurements: Tensor, targets: Tensor) -> Tensor:
        details = targets - repeat_spatial(measurements, self.target_fold)
        return space_to_depth(
            details / ops.convert_to_tensor(self.target_scaling[1]), self.target_fold
        )

    def restore(self, measurements: Tensor, codes: Tensor) -> Tensor:
        center, scale = map(ops.convert_to_tensor, self.target_scaling)
        means = repeat_spatial(measurements, self.target_fold)
        expanded = means + depth_to_space(codes, self.target_fold) * scale
        values, snapped = self.support.contract(expanded, ops), self.support.snap(expanded, ops)
        magnitude = ops.abs(means - center) + ops.abs(center) + scale
        tolerance = _ROUNDING_ERROR * math.prod(self.target_fold) * magnitude
        is_near = ops.abs(snapped - values) <= tolerance
        values = ops.where(is_near, snapped, values)
        return values if self.support.is_inferred else self.support.clip(values, ops)
