"""The residual block of the paper's networks."""

import functools
import math
from typing import Any

import keras
from keras import ops
from keras.saving import serialize_keras_object

from keras_cycle import migrations
from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.normalized_activation import (
    DEFAULT_ACTIVATION,
    NormalizedActivation,
    serialize_activation,
)
from keras_cycle.layers.spatial import apply_pointwise_conv, create_convolution

# Layer normalisation turns one channel into a constant, and two into little more than a sign.
_MIN_NORMALIZED_CHANNELS = 3


@serializable
class ResNeXtBlock(keras.Layer):
    """A pre-activated ResNeXt block on `(cases, *spatial, channels)`, with 1 to 3 spatial axes.

    The branch is a pointwise, a grouped and a pointwise convolution, each preceded by a
    `NormalizedActivation`. It is added to the input, which passes through a pointwise convolution
    if the width or the size changes.

    >>> ResNeXtBlock(32, 16, groups=4, strides=2)(keras.Input((14, 14, 8))).shape
    (None, 7, 7, 16)

    Args:
        inner_filters: Width of the grouped convolution.
        filters: Width of the output. By default, the input's.
        groups: Number of groups. It must divide `inner_filters`.
        kernel_size: Side of the grouped convolution's kernel.
        strides: Stride of the grouped convolution.
        normalization: `"layer"`, `"batch"` or `None`. Batch normalisation couples the cases of a
            batch, so it does not suit a critic with a gradient penalty.
        activation: As in Keras. By default, LeakyReLU with slope 0.3.
        kernel_initializer: As in Keras, for every convolution.
        kernel_regularizer: The same.
        normalize_narrow_inputs: Whether layer normalisation applies even to an input of one or two
            channels, which hides it from the branch. Blocks saved by version 0.2.0 do that.

    Reference: Xie et al., "Aggregated residual transformations for deep neural networks", 2017.
    """

    def __init__(
        self,
        inner_filters: int,
        filters: int | None = None,
        groups: int = 1,
        kernel_size: int = 4,
        strides: int = 1,
        normalization: str | None = "layer",
        activation: Any = DEFAULT_ACTIVATION,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        normalize_narrow_inputs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.inner_filters = inner_filters
        self.filters = filters
        self.groups = groups
        self.kernel_size = kernel_size
        self.strides = strides
        self.normalization = normalization
        self.activation = activation
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.normalize_narrow_inputs = normalize_narrow_inputs
        self.input_spec = keras.InputSpec(min_ndim=3, max_ndim=5)

    def build(self, input_shape: tuple) -> None:
        filters, dtype = self.filters or input_shape[-1], self.dtype_policy
        # From configs, so that each nested layer gets an instance, and a seed, of its own.
        options = self._get_nested_configs() | {"dtype": dtype}
        activation = functools.partial(
            NormalizedActivation, activation=options.pop("activation"), dtype=dtype
        )
        convolution: Any = functools.partial(create_convolution, len(input_shape) - 2, **options)
        is_narrow = input_shape[-1] < _MIN_NORMALIZED_CHANNELS and not self.normalize_narrow_inputs
        self.branch = [
            activation(None if is_narrow and self.normalization == "layer" else self.normalization),
            convolution(self.inner_filters, 1),
            activation(self.normalization),
            convolution(
                self.inner_filters, self.kernel_size, strides=self.strides, groups=self.groups
            ),
            activation(self.normalization),
            convolution(filters, 1),
        ]
        shape = input_shape
        for layer in self.branch:
            layer.build(shape)
            shape = layer.compute_output_shape(shape)
        self.shortcut = None
        if self.strides > 1 or filters != input_shape[-1]:
            self.shortcut = convolution(filters, 1, strides=self.strides)
            self.shortcut.build(input_shape)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        # Keras propagates `training` to the nested layers.
        input_norm, input_conv, grouped_norm, grouped_conv, output_norm, output_conv = self.branch
        features = input_norm.apply_fused_pointwise_conv(inputs, input_conv)
        features = grouped_conv(grouped_norm(features))
        features = output_norm.apply_fused_pointwise_conv(features, output_conv)
        return features + self._apply_shortcut(inputs)

    def _apply_shortcut(self, inputs: Tensor) -> Tensor:
        if self.shortcut is None:
            return inputs
        if self.strides > 1:
            inputs = inputs[:, *[slice(None, None, self.strides)] * (len(inputs.shape) - 2)]
        kernel = ops.reshape(self.shortcut.kernel, self.shortcut.kernel.shape[-2:])
        return apply_pointwise_conv(inputs, kernel, self.shortcut.bias.value)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        sides = [side and math.ceil(side / self.strides) for side in input_shape[1:-1]]
        return (input_shape[0], *sides, self.filters or input_shape[-1])

    def _get_nested_configs(self) -> dict[str, Any]:
        return {
            "activation": serialize_activation(self.activation),
            "kernel_initializer": serialize_keras_object(self.kernel_initializer),
            "kernel_regularizer": serialize_keras_object(self.kernel_regularizer),
        }

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "inner_filters": self.inner_filters,
            "filters": self.filters,
            "groups": self.groups,
            "kernel_size": self.kernel_size,
            "strides": self.strides,
            "normalization": self.normalization,
            "normalize_narrow_inputs": self.normalize_narrow_inputs,
            **self._get_nested_configs(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ResNeXtBlock:
        return cls(**migrations.upgrade_resnext_config(config))
