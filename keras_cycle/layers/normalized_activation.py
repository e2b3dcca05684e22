"""The activation that precedes every layer of the paper's networks."""

from typing import Any

import keras
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.spatial import apply_pointwise_conv

DEFAULT_ACTIVATION = "leaky_relu_0.3"
_SLOPE = 0.3
_NORMALIZATIONS = {
    "layer": keras.layers.LayerNormalization,
    "batch": keras.layers.BatchNormalization,
    None: keras.layers.Identity,
}


@serializable
class NormalizedActivation(keras.Layer):
    """An activation, then normalisation of the last axis.

    Args:
        normalization: `"layer"`, `"batch"` or `None`.
        activation: As in Keras. By default, LeakyReLU with slope 0.3.
    """

    def __init__(
        self,
        normalization: str | None = "layer",
        activation: Any = DEFAULT_ACTIVATION,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if normalization not in _NORMALIZATIONS:
            raise ValueError(
                f"`normalization` must be 'layer', 'batch' or None. Received: {normalization!r}"
            )
        self.normalization = normalization
        self.activation_config = serialize_activation(activation)
        is_default = activation == DEFAULT_ACTIVATION
        self.activation = _apply_leaky_relu if is_default else keras.activations.get(activation)
        self.normalize = _NORMALIZATIONS[normalization](dtype=self.dtype_policy)

    def build(self, input_shape: tuple) -> None:
        self.normalize.build(input_shape)
        if isinstance(self.activation, keras.Layer):
            self.activation.build(input_shape)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not self._has_inline_layer_norm:
            return self.normalize(self.activation(inputs))
        outputs = self._standardize(inputs) * self.normalize.gamma + self.normalize.beta
        return ops.cast(outputs, self.compute_dtype)

    def apply_fused_pointwise_conv(self, inputs: Tensor, convolution: keras.Layer) -> Tensor:
        """Returns `convolution(self(inputs))` for a kernel of size 1, in fewer passes."""
        if not self._has_inline_layer_norm:
            return convolution(self(inputs))
        # Gamma and beta are folded into the convolution's weights, which are far smaller.
        gamma, beta = (ops.expand_dims(w, 1) for w in (self.normalize.gamma, self.normalize.beta))
        kernel = ops.reshape(convolution.kernel, convolution.kernel.shape[-2:])
        kernel = ops.cast(kernel, gamma.dtype)
        bias = ops.cast(convolution.bias, gamma.dtype) + ops.sum(beta * kernel, axis=0)
        arguments = self._standardize(inputs), gamma * kernel, bias
        return apply_pointwise_conv(*(ops.cast(entry, self.compute_dtype) for entry in arguments))

    @property
    def _has_inline_layer_norm(self) -> bool:
        """Unless it is one fused kernel, the stock layer norm makes more passes than it needs."""
        return self.normalization == "layer" and not backend.LAYER_NORM_IS_FUSED

    def _standardize(self, inputs: Tensor) -> Tensor:
        """Returns the activation with zero mean and unit variance over the last axis."""
        values = ops.cast(self.activation(inputs), self.variable_dtype)
        centered = values - ops.mean(values, axis=-1, keepdims=True)
        variance = ops.mean(ops.square(centered), axis=-1, keepdims=True)
        return centered * ops.rsqrt(variance + self.normalize.epsilon)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "normalization": self.normalization,
            "activation": self.activation_config,
        }


def serialize_activation(activation: Any) -> Any:
    """Returns a name or a config for an activation, which may be one of those already."""
    return keras.activations.serialize(activation) if callable(activation) else activation


def _apply_leaky_relu(inputs: Tensor) -> Tensor:
    if keras.backend.backend() != "tensorflow":
        return ops.leaky_relu(inputs, _SLOPE)
    # With oneDNN, TensorFlow fuses a convolution, a residual sum and LeakyReLU, and resets the
    # slope to 0.2. A reshape prevents that fusion and, unlike `maximum`, costs no pass over memory.
    return ops.reshape(ops.leaky_relu(ops.reshape(inputs, (-1,)), _SLOPE), ops.shape(inputs))
