"""What a recipe is told about the problem, and the frames that it can choose from."""

import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cycle import layers, operators
from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.data.packing import Packing
from keras_cycle.layers.linear_baseline import DenseBaseline, LinearBaseline, LocalBaseline
from keras_cycle.networks.backbone import attach_backbone
from keras_cycle.operators.agreement import require_agreement
from keras_cycle.registry.pseudoinverse import fit_inverse, select_cases
from keras_cycle.regression import compute_moments
from keras_cycle.support import Support

# With more values in a target, a basis of a matrix's null space is too large to store.
_MAX_NULL_SPACE_SIZE = 4096
# Sides of at least this are halved by `space_to_depth`, which makes the networks much cheaper.
_MIN_FOLDED_SIDE = 8
# How far training moves a target beyond a bound that it equals, in standard deviations of the code.
_UNCLIP_DISTANCE = 0.3
# On shorter sides, a few convolutions already see most of a case.
_MIN_RESTORATION_SIDE = 32
# Covariates and masks add channels, which should not narrow the linear baseline's window.
_MAX_PACKED_FEATURES = 640
_CANONICAL_AXES = ("F", "XC", "YXC", "ZYXC")


@dataclasses.dataclass(frozen=True)
class Task:
    """A problem to build a model for.

    Attributes:
        measurements: Some of the training measurements, as float32 `(cases, *spatial, channels)`.
        targets: Their targets, in the same layout.
        operator: What makes a measurement from a target, if that is known.
        preset: `tiny`, `small` or `paper`.
        bounds: The minimum and the maximum value of a target, if the user stated any.
        patches: Whether the cases are patches, and the model must sample inputs of any size.
        axes: The targets' layout in the user's arrays, which is what `operator` takes. By
            default it is that of `targets`.
        support: The values that a target can take. By default, anything within `bounds`.
        packing: With covariates or missing values, the channels of `packed_inputs`. Every frame is
            then a `PackedFrame`, and `measurements` and `targets` may hold NaN.
        packed_inputs: The measurements with the covariates and the target mask, in the same layout.
        models_support: Whether the model represents the support and block means itself. Then
            `null_space_frame` neither moves targets off their support nor mixes a block's values.
        backbone: The user's pretrained model, for `attach_backbone`.
    """

    measurements: np.ndarray
    targets: np.ndarray
    operator: operators.Operator | None = None
    preset: str = "small"
    bounds: tuple[Any, Any] | None = None
    patches: bool = False
    axes: AxisSpec | None = None
    support: Support | None = None
    packing: Packing | None = None
    packed_inputs: np.ndarray | None = None
    models_support: bool = False
    backbone: keras.Model | None = None

    @property
    def exact_factor(self) -> int | Shape | None:
        """The factor for each spatial axis, if the operator takes block means without noise.

        For square blocks of an image, it is their side.
        """
        operator = self._exact_operator
        block_shape = operator.get_block_shape() if operator else None
        if block_shape and block_shape == (block_shape[0],) * 2:
            return block_shape[0]
        return block_shape

    @property
    def strides(self) -> Shape | None:
        """Target samples per measurement sample along each spatial axis, if the grids line up."""
        coarse_shape, fine_shape = self.measurements.shape[1:-1], self.targets.shape[1:-1]
        if not fine_shape or len(coarse_shape) != len(fine_shape):
            return None
        strides, remainders = np.divmod(fine_shape, coarse_shape)
        return None if remainders.any() else tuple(strides.tolist())

    @property
    def is_restoration(self) -> bool:
        """Whether measurements and targets share one large grid, as in denoising or deblurring."""
        sides = self.targets.shape[1:-1]
        return (
            self.measurements.shape[1:-1] == sides
            and min(sides, default=0) >= _MIN_RESTORATION_SIDE
        )

    def shapes(self, frame: layers.Frame) -> tuple[tuple, tuple]:
        """Returns the shapes of one condition and one code, with `None` for sides that vary."""
        condition, code = frame.compute_shapes(self._inputs.shape[1:], self.targets.shape[1:])
        if not self.patches:
            return condition, code
        any_sides = [None] * (len(code) - 1)
        return (*any_sides, condition[-1]), (*any_sides, code[-1])

    def range_frame(self) -> layers.Frame:
        """Scales the training range to [-1, 1]. It does not rely on how cases are paired."""
        scalings = _compute_range_scaling(self.measurements), _compute_range_scaling(self.targets)
        return self.wrap_frame(layers.ScaledFrame(*scalings, bounds=self.bounds))

    def residual_frame(self) -> layers.Frame:
        """The paper's frame under noise-free downsampling, and otherwise `range_frame`."""
        if not self.exact_factor:
            return self.range_frame()
        self._require_agreement()
        scaling = _compute_range_scaling(self.targets)
        frame = layers.ResidualFrame(
            self.exact_factor,
            measurement_scaling=scaling,
            target_scaling=scaling,
            bounds=self.bounds,
        )
        return self.wrap_frame(frame)

    def null_space_frame(self) -> layers.Frame:
        """Standardises the data, and leaves out what a noise-free linear operator measures.

        Where the grids of a measurement and a target line up, they get the same spatial shape.
        Under most other linear operators, the condition is the measurement's pseudoinverse.
        """
        # The calibrated recipes mask their losses. They see the mask only if it affects the
        # measurement, since draws for sparse targets would otherwise need a mask unlike any seen.
        return self.wrap_frame(self._create_null_space_frame(), self.operator is not None)

    def wrap_frame(self, frame: layers.ScaledFrame, shows_target_mask: bool = True) -> layers.Frame:
        """Returns `frame`, within a `PackedFrame` if there are covariates or missing values."""
        if self.packing is None:
            return frame
        block_shape = self._exact_operator and self._exact_operator.get_block_shape()
        if self._is_inpainting:
            block_shape = self.strides or (1,)
        scaling = _compute_standard_scaling(self._inputs, constant_scale=1)
        return layers.PackedFrame(
            frame, self.packing, scaling, block_shape or (), shows_target_mask
        )

    def _create_null_space_frame(self) -> layers.ScaledFrame:
        if (frame := self._create_pseudoinverse_frame()) is not None:
            return frame
        if operator := self._exact_operator:
            if block_shape := operator.get_block_shape():
                return self._create_detail_frame(block_shape)
            if (observed := operator.get_mask(self._user_targets.shape[1:])) is not None:
                self._require_agreement()
                observed = self._user_axes.to_canonical(observed[None], np)[0]
                return layers.MaskFrame(observed, **self._get_standardizing_arguments())
            matrix = operator.get_matrix()
            if matrix is not None and self.targets[0].size <= _MAX_NULL_SPACE_SIZE:
                return self._create_matrix_frame(matrix)
        return layers.ScaledFrame(**self._get_standardizing_arguments())

    def fit_baseline(self, frame: layers.Frame) -> LinearBaseline | layers.DataConsistency | None:
        """Returns the linear estimate of `frame`'s codes, or `None` if it would be too large."""
        inner_frame = frame.frame if isinstance(frame, layers.PackedFrame) else frame
        is_inverted = isinstance(inner_frame, layers.PseudoinverseFrame)
        rows = select_cases(self.targets) if is_inverted else slice(None)
        measurements, targets = map(ops.convert_to_tensor, (self._inputs[rows], self.targets[rows]))
        conditions = ops.convert_to_numpy(frame.condition(measurements))
        codes = ops.convert_to_numpy(frame.code(measurements, frame.expand_targets(targets)))
        if frame.has_case_masks:
            codes = np.where(
                ops.convert_to_numpy(frame.compute_case_masks(measurements)), codes, np.nan
            )
        if is_inverted:
            return layers.DataConsistency.from_frame(inner_frame, conditions, codes)
        shares_grid = codes.ndim > 2 and conditions.shape[:-1] == codes.shape[:-1]
        baseline: LinearBaseline
        if shares_grid and frame.get_free_mask() is None:
            # A model of patches meets inputs unlike its training data. Others lose by that prior.
            options = {"max_features": _MAX_PACKED_FEATURES} if self.packing else {}
            baseline = LocalBaseline(codes.shape[-1], self.patches, **options)
        elif DenseBaseline.fits_in_memory(conditions.shape[1:], codes.shape[1:]):
            baseline = DenseBaseline(codes.shape[1:])
        else:
            return None
        baseline.adapt(conditions, codes)
        return baseline

    def attach_backbone(self, conditioner: keras.Model, frame: layers.Frame) -> keras.Model:
        """Returns `conditioner`, with a correction from the `backbone` if there is one."""
        if self.backbone is None:
            return conditioner
        if self.patches:
            raise ValueError("A `backbone` needs inputs of one size. Received: patches=True")
        return attach_backbone(conditioner, self.backbone, frame, self.shapes(frame)[1][-1])

    @property
    def _inputs(self) -> np.ndarray:
        return self.measurements if self.packed_inputs is None else self.packed_inputs

    @property
    def _is_inpainting(self) -> bool:
        """Whether each measurement is its target, with gaps."""
        if self.measurements.shape != self.targets.shape:
            return False
        is_hidden = np.isnan(self.measurements)
        is_equal = (is_hidden | (self.measurements == self.targets)).all()
        return bool(is_equal and (is_hidden & ~np.isnan(self.targets)).any())

    @property
    def _user_axes(self) -> AxisSpec:
        return self.axes or AxisSpec(_CANONICAL_AXES[self.targets.ndim - 2])

    @property
    def _user_targets(self) -> np.ndarray:
        return self._user_axes.from_canonical(self.targets, np)

    @functools.cached_property
    def _exact_operator(self) -> operators.Operator | None:
        """The operator, bound to the user's axes, if it has no noise and no gaps of its own."""
        is_exact = self.operator is not None and not self.operator.has_noise
        if self.packing and self.packing.incomplete_inputs[0]:
            is_exact = is_exact and self.packing.is_measured_only
        return self.operator.with_axes(self._user_axes) if self.operator and is_exact else None

    def _require_agreement(self) -> None:
        """A frame that relies on an operator would be silently wrong for other measurements."""
        assert self._exact_operator is not None
        measurements = self.measurements
        if self.strides:
            measurements = self._user_axes.from_canonical(measurements, np)
        require_agreement(self._exact_operator, measurements, self._user_targets)

    def _get_standardizing_arguments(self) -> dict[str, Any]:
        sides = self.targets.shape[1:-1]
        halving = self._choose_halving()
        measurement_fold: Shape = ()
        target_fold = self.strides or ()
        if self.measurements.shape[1:-1] == sides:
            measurement_fold = target_fold = halving
        elif self.measurements.ndim != self.targets.ndim:
            target_fold = halving
        return {
            "measurement_scaling": _compute_standard_scaling(self.measurements, constant_scale=1),
            "target_scaling": _compute_standard_scaling(self.targets),
            "measurement_fold": measurement_fold,
            "target_fold": target_fold,
            **self._get_support_arguments(self.targets),
        }

    def _choose_halving(self) -> Shape:
        sides = self.targets.shape[1:-1]
        is_foldable = not self.patches and all(s >= _MIN_FOLDED_SIDE and s % 2 == 0 for s in sides)
        return (2 if is_foldable else 1,) * len(sides)

    def _get_support_arguments(self, modelled_values: np.ndarray) -> dict[str, Any]:
        _, scale = _compute_standard_scaling(modelled_values)
        reach = None if self.models_support else _UNCLIP_DISTANCE * scale
        return {"support": self._get_support(), "reach": reach}

    def _get_support(self) -> Support:
        return self.support or Support.from_bounds(self.bounds or (None, None))

    def _create_detail_frame(self, block_shape: Shape) -> layers.ScaledFrame:
        self._require_agreement()
        block_means = self.measurements
        for axis, factor in enumerate(block_shape, 1):
            block_means = block_means.repeat(factor, axis)
        details, block_size = self.targets - block_means, math.prod(block_shape)
        _, scale = _compute_standard_scaling(details)
        measurement_scaling = _compute_standard_scaling(self.measurements, constant_scale=1)
        arguments = {"target_fold": block_shape, **self._get_support_arguments(details)}
        if self.models_support:
            scaling = measurement_scaling[0], scale
            return layers.BlockMeanFrame(scaling, scaling, **arguments)
        detail_scaling = np.zeros_like(scale), scale * math.sqrt(block_size / (block_size - 1))
        return layers.DetailFrame(measurement_scaling, detail_scaling, **arguments)

    def _create_pseudoinverse_frame(self) -> layers.ScaledFrame | None:
        if self.operator is None or self.patches:
            return None
        # An operator takes no NaN, and covariates are stored on the measurement's grid.
        if (packing := self.packing) and (
            packing.has_target_mask
            or packing.incomplete_inputs[0]
            or self.measurements.shape[1:-1] != self.targets.shape[1:-1]
        ):
            return None
        operator = self.operator.with_axes(self._user_axes)
        if (fit := fit_inverse(operator, self.measurements, self.targets)) is None:
            return None
        arguments = self._get_standardizing_arguments() | self._get_support_arguments(fit.errors)
        arguments |= dict.fromkeys(("measurement_fold", "target_fold"), self._choose_halving())
        if not operator.has_noise:  # Rounding a draw would change its measurement.
            arguments["support"] = self._get_support().keep_bounds()
        return layers.PseudoinverseFrame(
            fit.inverse, fit.penalty, not operator.has_noise, **arguments
        )

    def _create_matrix_frame(self, matrix: np.ndarray) -> layers.ScaledFrame:
        self._require_agreement()
        rows = matrix.reshape(len(matrix), *self._user_targets.shape[1:])
        matrix = self._user_axes.to_canonical(rows, np).reshape(matrix.shape)
        left, singular_values, right = np.linalg.svd(matrix)
        rank = int((singular_values > 1e-6 * singular_values[0]).sum())
        if rank == len(right):
            raise ValueError(
                "A noise-free matrix of full column rank fixes the target: there is nothing to "
                "sample. Give the operator's `noise`."
            )
        basis = right[rank:].T
        coordinates = self.targets.reshape(len(self.targets), -1) @ basis
        frame = layers.MatrixFrame(
            self.targets.shape[1:],
            measurement_scaling=_compute_standard_scaling(self.measurements, constant_scale=1),
            target_scaling=_compute_standard_scaling(coordinates),
            # Rounding a draw would change its measurement.
            **self._get_support_arguments(self.targets)
            | {"support": self._get_support().keep_bounds()},
        )
        frame.basis.assign(basis)
        frame.pseudoinverse.assign(left[:, :rank] / singular_values[:rank] @ right[:rank])
        return frame


def _compute_range_scaling(values: np.ndarray) -> tuple[Any, Any]:
    """Returns each channel's midrange and half range."""
    columns = values.reshape(-1, values.shape[-1]).astype(float)
    low, high = np.nan_to_num([np.fmin.reduce(columns), np.fmax.reduce(columns)])
    return (high + low) / 2, _replace_zero_scales((high - low) / 2, constant_scale=1)


def _compute_standard_scaling(values: np.ndarray, constant_scale: float = 1e-6) -> tuple[Any, Any]:
    """Returns each channel's mean and standard deviation."""
    means, scales = compute_moments(values)
    return means, _replace_zero_scales(scales, constant_scale)


def _replace_zero_scales(scales: np.ndarray, constant_scale: float) -> np.ndarray:
    """Gives a constant channel `constant_scale` times the largest scale."""
    return np.where(scales > 0, scales, constant_scale * (scales.max() or 1.0))
