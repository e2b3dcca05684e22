"""The frame for covariates and missing values."""

import math
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_cycle.axes import Shape
from keras_cycle.backend import Tensor, serializable
from keras_cycle.data.packing import Packing
from keras_cycle.layers.frames import ScaledFrame, Scaling, rescale
from keras_cycle.layers.imputation import fill_gaps
from keras_cycle.layers.null_space import DetailFrame, project_blocks
from keras_cycle.layers.spatial import depth_to_space, repeat_spatial, space_to_depth


@serializable
class PackedFrame(ScaledFrame):
    """Adapts `frame`, which knows complete measurements only, to packed inputs with NaN.

    The condition is that of `frame`, followed by the covariates and the positions of the gaps.
    The code is 0 wherever it is not free: where the target is missing, or already observed.

    Args:
        frame: The frame for the measurement and the target.
        packing: The channels of the inputs.
        measurement_scaling: `(centers, scales)` of the measurement's and the covariates' channels.
        block_shape: The blocks, if each measured value is the mean of one's valid values. Blocks
            of one value mean that the measurement is the target with gaps.
        shows_target_mask: Whether the condition ends with the target mask.
    """

    def __init__(
        self,
        frame: ScaledFrame,
        packing: Packing,
        measurement_scaling: Scaling,
        block_shape: Shape = (),
        shows_target_mask: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            measurement_scaling, frame.target_scaling.tolist(), support=frame.support, **kwargs
        )
        self.frame, self.packing = frame, packing
        self.block_shape = tuple(block_shape)
        self.shows_target_mask = shows_target_mask

    @property
    def is_inpainting(self) -> bool:
        return bool(self.block_shape) and math.prod(self.block_shape) == 1

    @property
    def has_case_masks(self) -> bool:
        return self.packing.has_target_mask or self.is_inpainting

    def unclip_targets(self, targets: Tensor) -> Tensor:
        return self.frame.unclip_targets(targets)

    def condition(self, measurements: Tensor) -> Tensor:
        packing, start = self.packing, 0
        fields, gaps = [], []
        for count, is_incomplete in packing.list_fields():
            channels = slice(start, start := start + count)
            field = rescale(measurements[..., channels], self.measurement_scaling[:, channels])
            if is_incomplete:
                field, distances = fill_gaps(field)
                gaps.append(ops.log1p(distances))
            fields.append(field)
        center, scale = map(
            ops.convert_to_tensor, self.measurement_scaling[:, : fields[0].shape[-1]]
        )
        condition = self.frame.condition(
            self._get_measured(measurements, fields[0] * scale + center)
        )
        extras = [*fields[1:], *gaps]
        if packing.has_target_mask and self.shows_target_mask:
            extras.append(1 - measurements[..., start:])
        folded = [space_to_depth(extra, self.frame.measurement_fold) for extra in extras]
        return ops.concatenate([condition, *folded], axis=-1)

    def code(self, measurements: Tensor, targets: Tensor) -> Tensor:
        measured = self._get_measured(measurements)
        if not self.has_case_masks:
            return self.frame.code(measured, targets)
        # A value equal to its block's mean leaves that mean unchanged.
        fill = repeat_spatial(measured, self.block_shape) if self.block_shape else 0.0
        codes = self.frame.code(measured, ops.where(ops.isnan(targets), fill, targets))
        return codes * self.compute_case_masks(measurements)

    def restore(self, measurements: Tensor, codes: Tensor) -> Tensor:
        measured = self._get_measured(measurements)
        targets = self.frame.restore(measured, codes)
        if self.is_inpainting:
            targets = self._get_measured(measurements, targets)
        if not self.packing.has_target_mask:
            return targets
        mask = self._get_target_mask(measurements)
        if math.prod(self.block_shape) > 1:
            targets = self._restore_block_means(measured, targets, mask)
        return ops.where(mask > 0, targets, math.nan)

    def compute_case_masks(self, measurements: Tensor) -> Tensor:
        mask = self._get_target_mask(measurements) if self.packing.has_target_mask else 1.0
        if self.is_inpainting:
            is_hidden = ops.isnan(measurements[..., : self.packing.measurement_shape[-1]])
            mask = mask * ops.cast(is_hidden, "float32")
        if not isinstance(self.frame, DetailFrame):
            return space_to_depth(mask, self.frame.target_fold)
        has_details = ops.cast(ops.sum(self._stack_blocks(mask), axis=0) > 1, "float32")
        return ops.concatenate([has_details] * (math.prod(self.frame.target_fold) - 1), axis=-1)

    def get_free_mask(self) -> np.ndarray | None:
        return self.frame.get_free_mask()

    def compute_log_det_jacobian(self, code_shape: tuple[int, ...]) -> float:
        if self.has_case_masks:
            raise ValueError(
                "`log_likelihood` needs a model of whole targets. Received: a model of targets "
                "that have missing or observed values"
            )
        return self.frame.compute_log_det_jacobian(code_shape)

    def _get_measured(self, inputs: Tensor, fill: Tensor | None = None) -> Tensor:
        """Returns the measurement's channels, with `fill` or else their means in place of NaN."""
        count = self.packing.measurement_shape[-1]
        fill = ops.convert_to_tensor(self.measurement_scaling[0, :count]) if fill is None else fill
        return ops.where(ops.isnan(inputs[..., :count]), fill, inputs[..., :count])

    def _get_target_mask(self, inputs: Tensor) -> Tensor:
        """Returns 1 where a target exists, in the shape of the targets."""
        packing = self.packing
        mask = inputs[..., sum(count for count, _ in packing.list_fields()) :]
        if packing.strides is not None:
            return depth_to_space(mask, packing.strides)
        flat_mask = ops.reshape(mask, (-1, math.prod(mask.shape[1:])))
        shape = packing.target_shape
        return ops.reshape(flat_mask[:, : math.prod(shape)], (-1, *shape))

    def _stack_blocks(self, values: Tensor) -> Tensor:
        """Returns shape `(block size, cases, *coarse spatial, channels)`."""
        blocks = space_to_depth(values, self.block_shape)
        return ops.stack(ops.split(blocks, math.prod(self.block_shape), axis=-1))

    def _restore_block_means(self, means: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """Shifts the valid values of each incomplete block to their measured mean."""
        values, mask = self._stack_blocks(targets), self._stack_blocks(mask)
        counts = ops.sum(mask, axis=0)
        if self.support.is_unrestricted:
            shifted = values - ops.sum(mask * (values - means), axis=0) / ops.maximum(counts, 1.0)
        else:
            shifted = project_blocks(self.expand_targets(values), means, self.support, mask)
        values = ops.where(counts < math.prod(self.block_shape), shifted, values)
        return depth_to_space(ops.concatenate(ops.unstack(values), axis=-1), self.block_shape)

    def save_own_variables(self, store: Any) -> None:
        for name, array in self.packing.static_arrays.items():
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        self.packing.static_arrays = {name: np.array(store[name]) for name in store.keys()}  # noqa: SIM118

    def get_config(self) -> dict[str, Any]:
        return keras.Layer.get_config(self) | {
            "frame": keras.saving.serialize_keras_object(self.frame),
            "packing": self.packing.get_config(),
            "measurement_scaling": self.measurement_scaling.tolist(),
            "block_shape": list(self.block_shape),
            "shows_target_mask": self.shows_target_mask,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = {key: keras.saving.deserialize_keras_object(v) for key, v in config.items()}
        return cls(packing=Packing.from_config(config.pop("packing")), **config)
