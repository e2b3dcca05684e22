"""What every trained model offers: draws, latents and likelihoods, in the data's own units."""

import dataclasses
import inspect
import warnings
from annotationlib import Format
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cycle import backend
from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.backend import Tensor
from keras_cycle.complex_values import to_real_channels
from keras_cycle.data.covariates import require_no_covariates
from keras_cycle.data.storage import select_evenly
from keras_cycle.layers import Frame, LatentMap, ScaledFrame
from keras_cycle.models.inputs import check_arrays, check_missing_values, to_array
from keras_cycle.models.sampling.inference import Inference
from keras_cycle.models.sampling.limits import MeasurementLimits
from keras_cycle.models.table.table import Table
from keras_cycle.names import require_known
from keras_cycle.operators.agreement import describe_swapped_axes
from keras_cycle.support import Support


class Posterior(backend.HostStepModel):
    """A table of networks, and the frame through which they see the data.

    Args:
        table: The networks and their wiring.
        frame: By default, the networks see the data as it is.
        any_size: Whether the networks are local and the latent is a field, so that measurements
            of any size can be sampled tile by tile.
        measurement_range: The minimum and the maximum training measurement.
        axes: The axes of one target. By default, `AxisSpec.from_rank` of its shape.
        measurement_axes: The axes of one measurement, with the same default.
        measurement_limits: The fields of a `MeasurementLimits`, beyond which `sample` warns. By
            default they follow from `measurement_range`.

    Attributes:
        measurement_shape: The shape of one training measurement.
        target_shape: The shape of one training target.
    """

    def __init__(
        self,
        table: Table,
        frame: Frame | None = None,
        any_size: bool = False,
        measurement_range: Sequence[float] | None = None,
        axes: str | AxisSpec | None = None,
        measurement_axes: str | AxisSpec | None = None,
        measurement_limits: Mapping[str, list[float]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})  # The data is never rounded.
        self.table = table
        self.frame = frame or Frame()
        self.any_size = any_size
        self.measurement_range = measurement_range and tuple(measurement_range)
        self.measurement_limits = (
            MeasurementLimits(**measurement_limits) if measurement_limits else None
        )
        self.axes: Any = None if axes is None else AxisSpec(str(axes))
        self.measurement_axes: Any = (
            None if measurement_axes is None else AxisSpec(str(measurement_axes))
        )
        self._inference = Inference(self)

    @property
    def has_encoder(self) -> bool:
        return {"encoded", "latent"} <= self.table.values.keys()

    @property
    def support(self) -> Support:
        """The values that a draw can take."""
        return self.frame.support

    def build(self, input_shape: tuple, target_shape: tuple | None = None) -> None:
        if target_shape is None:
            raise ValueError(
                "The model does not know its targets' shape yet. Call `fit`, or "
                "`build((None, *measurement_shape), (None, *target_shape))`."
            )
        self.measurement_shape, self.target_shape = tuple(input_shape[1:]), tuple(target_shape[1:])
        self.axes = self.axes or AxisSpec.from_rank(len(self.target_shape))
        self.measurement_axes = self.measurement_axes or AxisSpec.from_rank(len(input_shape) - 1)
        frame_shapes = (
            self._get_frame_shape(self.measurement_shape, is_target=False),
            self._get_frame_shape(self.target_shape, is_target=True),
        )
        self.table.build_values(*self.frame.compute_shapes(*frame_shapes))

    @property
    def strides(self) -> Shape:
        """Target samples per measurement sample along each spatial axis, if `any_size`."""
        fine_shape = self.axes.get_spatial_shape(self.target_shape)
        coarse_shape = self.measurement_axes.get_spatial_shape(self.measurement_shape)
        return tuple(fine // coarse for fine, coarse in zip(fine_shape, coarse_shape, strict=True))

    def compute_target_shape(self, measurement_shape: Shape) -> Shape:
        """Returns the shape of one draw for a measurement of `measurement_shape`."""
        if not self.any_size:
            return self.target_shape
        axes = self.measurement_axes.derive_for_rank(len(measurement_shape))
        sides = np.multiply(axes.get_spatial_shape(measurement_shape), self.strides)
        return self.axes.replace_spatial(self.target_shape, sides.tolist())

    def preprocess_inputs(
        self, measurements: Tensor, targets: Tensor | None = None, for_losses: bool = False
    ) -> dict[str, Tensor]:
        """Returns the table's `measurement` and `target` for a batch in the data's units."""
        measurements = self._to_frame_layout(measurements, is_target=False)
        if (packing := self.frame.packing) and measurements.shape[-1] != packing.channel_count:
            raise ValueError(
                "With covariates or missing targets, a tensor or a dataset must hold the result of "
                f"`model.pack_inputs`. Received: measurements of shape {tuple(measurements.shape)}"
            )
        inputs = {"measurement": self.frame.condition(measurements)}
        if self.frame.has_case_masks:
            inputs["free_mask"] = self.frame.compute_case_masks(measurements)
        if targets is not None:
            targets = self._to_frame_layout(targets, is_target=True)
            expand = self.frame.unclip_targets if for_losses else self.frame.expand_targets
            inputs["target"] = self.frame.code(measurements, expand(targets))
        return inputs

    def postprocess_outputs(self, measurements: Tensor, codes: Tensor) -> Tensor:
        """Returns the targets of a batch of `codes`, in the data's units and layout."""
        measurements = self._to_frame_layout(measurements, is_target=False)
        targets = self.frame.restore(measurements, ops.cast(codes, "float32"))
        is_canonical = isinstance(self.frame, ScaledFrame)
        return self.axes.from_canonical(targets, ops) if is_canonical else targets

    def _get_frame_axes(self, rank: int, is_target: bool) -> AxisSpec | None:
        """Returns the axes of cases of this rank, or `None` if the frame takes them as they are.

        A single channel may have an axis or not, whichever it had in training.
        """
        axes = self.axes if is_target else self.measurement_axes
        return axes.derive_for_rank(rank) if isinstance(self.frame, ScaledFrame) else None

    def _get_frame_shape(self, case_shape: Shape, is_target: bool) -> Shape:
        axes = self._get_frame_axes(len(case_shape), is_target)
        shape = axes.get_canonical_shape(case_shape) if axes else tuple(case_shape)
        packing = self.frame.packing
        if packing and not is_target and shape[-1] == packing.measurement_shape[-1]:
            return (*shape[:-1], packing.channel_count)
        return shape

    @property
    def packed_shape(self) -> Shape:
        """The shape of one training case's `pack_inputs`."""
        shape = self._get_frame_shape(self.measurement_shape, is_target=False)
        if not (self.frame.packing and shape[-1] > self.frame.packing.measurement_shape[-1]):
            return self.measurement_shape
        axes = self.measurement_axes.derive_for_rank(len(shape))
        return axes.from_canonical(np.empty((0, *shape)), np).shape[1:]

    def _to_frame_layout(self, batch: Tensor, is_target: bool) -> Tensor:
        batch = ops.cast(batch, "float32")
        axes = self._get_frame_axes(len(batch.shape) - 1, is_target)
        return axes.to_canonical(batch, ops) if axes else batch

    def call(self, measurements: Tensor) -> Tensor:
        """Returns one draw for each measurement."""
        values = self.table.compute(["generated"], self.preprocess_inputs(measurements))
        return self.postprocess_outputs(measurements, values["generated"])

    def pack_inputs(self, measurements: Any, covariates: Any = (), targets: Any = None) -> Any:
        """Returns one lazy array, which every method takes in place of the first two arguments.

        It is needed only to call the model on a tensor, to fit a dataset, or to serve an export.

        Args:
            measurements: An array, cases first. NaN marks missing values.
            covariates: An array or a list of them, as for `build`. Static ones may be left out.
            targets: If given, draws are missing where these are.
        """
        return self._pack_inputs(measurements, covariates, targets, "`covariates` (--covariates)")

    def _pack_inputs(self, measurements: Any, covariates: Any, targets: Any, argument: str) -> Any:
        packing = self.frame.packing
        has_target_mask = bool(packing and packing.has_target_mask)
        if targets is None:
            measurements = self._check_measurements(measurements)
        else:
            measurements, targets = check_arrays(self.convert_measurements(measurements), targets)
            if self.built:
                self.check_shapes(measurements.shape[1:], targets.shape[1:])
            check_missing_values(targets, "targets", has_target_mask)
        if not packing or packing.is_packed(measurements.shape[1:]):
            require_no_covariates(covariates, argument)
            if not packing:
                check_missing_values(measurements, "measurements", are_allowed=False)
            return measurements
        are_allowed = packing.incomplete_inputs[0]
        # In training, a gap may cover all of a coastal patch's few valid values.
        if not (are_allowed and has_target_mask and targets is not None):
            check_missing_values(measurements, "measurements", are_allowed)
        return packing.pack(measurements, covariates, targets, argument)

    def sample(
        self,
        measurements: Any,
        num_draws: int = 32,
        seed: int | np.random.Generator | None = None,
        batch_size: int | None = None,
        *,
        covariates: Any = (),
        **options: Any,
    ) -> np.ndarray:
        """Draws targets that could have produced each measurement.

        Args:
            measurements: An array, cases first. `None` is one case of a model built without any.
            num_draws: Draws for each case.
            seed: Fixes the latents, alike on every backend and for every `batch_size`.
            batch_size: Draws computed at once. By default, as many as suit their size.
            covariates: An array or a list of them, as for `build`. Static ones may be left out.
            **options: Go to the network that makes the draw, such as `steps` for flow matching.

        Returns:
            A float32 array of shape `(cases, num_draws, *target_shape)`. It is NaN where no
            target exists, as on land.
        """
        if not isinstance(num_draws, int | np.integer) or num_draws < 1:
            raise ValueError(
                f"`num_draws` must be a whole number, 1 or more. Received: {num_draws}"
            )
        measurements = self.pack_inputs(measurements, covariates)
        self._check_sampling_options(options)
        self._warn_if_out_of_range(measurements)
        return self._inference.sample(
            measurements, num_draws, np.random.default_rng(seed), batch_size, options
        )

    def generate(self, measurements: Any, latents: Any, covariates: Any = ()) -> np.ndarray:
        """Returns the target of each latent and measurement, shaped `(cases, *target_shape)`."""
        measurements, latents = (
            self.pack_inputs(measurements, covariates),
            np.asarray(to_array(latents), "float32"),
        )
        expected = (len(measurements), *self.latent_shape(measurements.shape[1:]))
        if latents.shape != expected:
            raise ValueError(f"The latents must have shape {expected}. Received: {latents.shape}")
        return self._inference.generate(measurements, latents)

    def encode(self, measurements: Any, targets: Any, covariates: Any = ()) -> np.ndarray:
        """Returns each pair's latent, shaped `(cases, *latent_shape)`; of a VAE, the mean."""
        return self._compute_value("encode", "encoded", measurements, targets, covariates)

    def log_likelihood(self, measurements: Any, targets: Any, covariates: Any = ()) -> np.ndarray:
        """Returns the log density of each target given its measurement, shaped `(cases,)`.

        It needs an invertible model, and is in the data's units. Where the model works in an
        operator's null space, it is the density on that space. It ignores `bounds`.
        """
        terms = self._compute_value(
            "log_likelihood", "log_density", measurements, targets, covariates
        )
        return terms.reshape(len(terms), -1).sum(axis=1) - self.frame.compute_log_det_jacobian(
            terms.shape[1:]
        )

    def latent_shape(self, measurement_shape: tuple | None = None) -> tuple[int, ...]:
        """The shape of one latent, for measurements of the training shape or of another."""
        if "latent" not in self.table.values:
            return (0,)
        shape = self._get_frame_shape(measurement_shape or self.measurement_shape, is_target=False)
        condition = self.frame.condition(ops.zeros((1, *shape)))
        noise: Any = self.table.values["latent"].function
        return noise.compute_output_shape(tuple(condition.shape))[1:]

    def _compute_value(
        self, method: str, name: str, measurements: Any, targets: Any, covariates: Any
    ) -> np.ndarray:
        if name not in self.table.values:
            raise ValueError(
                f"`{method}()` requires a table value named {name!r}. "
                f"Received: table.values={list(self.table.values)}"
            )
        targets = to_array(targets)
        inputs = self.pack_inputs(self._check_measurements(measurements), covariates, targets)
        return self._inference.compute_value(name, inputs, targets)

    def require_unconditional(self) -> None:
        """Raises `ValueError` unless the model was built with `measurements=None`."""
        if self.measurement_range != (0, 0):
            raise ValueError("This model was built with measurements. Received: None")

    def convert_measurements(self, measurements: Any) -> Any:
        """Returns `measurements` as an array, with complex values as real channels."""
        return to_real_channels(to_array(measurements), self.measurement_axes or AxisSpec("YX"))

    def _check_measurements(self, measurements: Any) -> Any:
        if measurements is None:
            self.require_unconditional()
            measurements = np.zeros((1, *self.measurement_shape), "float32")
        measurements = self.convert_measurements(measurements)
        if not self.built:
            self.build(np.shape(measurements))
        (measurements,) = check_arrays(measurements, None)
        self.check_shapes(measurements.shape[1:])
        return measurements

    def check_shapes(self, measurement_shape: tuple, target_shape: tuple | None = None) -> None:
        """Raises `ValueError` unless the model takes one measurement, or pair, of these shapes."""
        received = self._get_frame_shape(measurement_shape, is_target=False)
        trained = self._get_frame_shape(self.measurement_shape, is_target=False)
        if self.any_size and (len(received), received[-1:]) != (len(trained), trained[-1:]):
            channel_count = self.measurement_axes.get_channel_count(self.measurement_shape)
            raise ValueError(
                f"After the axis of cases, measurements must have axes {self.measurement_axes}, "
                f"with {channel_count} channel(s). Received: shape {measurement_shape}"
            )
        if not self.any_size and received != trained:
            raise ValueError(
                "This model is tied to the size that it was built for: after the axis of cases, "
                f"measurements must have shape {self.measurement_shape}. "
                f"Received: {measurement_shape}{describe_swapped_axes(trained, received)}"
            )
        if target_shape is None:
            return
        expected = self.compute_target_shape(measurement_shape)
        if self._get_frame_shape(target_shape, True) != self._get_frame_shape(expected, True):
            raise ValueError(
                f"These measurements go with targets of shape {expected}. Received: {target_shape}"
            )

    def _check_sampling_options(self, options: Mapping[str, Any]) -> None:
        """Refuses an option that the network behind `generated` does not declare."""
        function = self.table.values["generated"].function
        network = self.table.networks[function] if isinstance(function, str) else function
        if isinstance(network, LatentMap):
            names = list(network.SAMPLING_OPTIONS)
        else:
            signature = inspect.signature(network.call, annotation_format=Format.FORWARDREF)
            _, *parameters = signature.parameters.values()
            names = [entry.name for entry in parameters if entry.default is not entry.empty]
        for name in options:
            require_known(
                "argument of `sample`",
                name,
                ["num_draws", "seed", "batch_size", "covariates", *names],
            )

    def _warn_if_out_of_range(self, measurements: Any) -> None:
        if not self.measurement_range:
            return
        limits = self.measurement_limits or MeasurementLimits.from_range(*self.measurement_range)
        subset = measurements[select_evenly(len(measurements), 10_000)]
        subset = self.measurement_axes.derive_for_rank(subset.ndim - 1).to_canonical(subset, np)
        if packing := self.frame.packing:
            subset = subset[..., : packing.measurement_shape[-1]]
        if violation := limits.describe_violation(subset):
            warnings.warn(violation, stacklevel=3)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "table": keras.saving.serialize_keras_object(self.table),
            "frame": keras.saving.serialize_keras_object(self.frame),
            "any_size": self.any_size,
            "measurement_range": self.measurement_range,
            "measurement_limits": self.measurement_limits
            and dataclasses.asdict(self.measurement_limits),
            "axes": self.axes and str(self.axes),
            "measurement_axes": self.measurement_axes and str(self.measurement_axes),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Posterior:
        return cls(**{key: keras.saving.deserialize_keras_object(v) for key, v in config.items()})
