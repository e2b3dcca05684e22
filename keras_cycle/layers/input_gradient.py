"""A critic's input gradient as a layer, which `losses.GradientPenalty` takes as `y_pred`."""

from typing import Any

import keras

from keras_cycle import backend
from keras_cycle.backend import Tensor, serializable


@serializable
class InputGradient(keras.Layer):
    """Outputs the gradient of a critic's score with respect to its input.

    Training reaches the critic's weights through this gradient on every backend.

    >>> critic = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    >>> InputGradient(critic)(keras.Input((3,))).shape
    (None, 3)

    Args:
        critic: Any layer or model that scores each case on its own. If it takes a list, such as
            `[measurements, targets]`, the gradient is with respect to the last entry.
    """

    def __init__(self, critic: keras.Layer, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.critic = critic

    def build(self, input_shape: Any) -> None:
        if not self.critic.built:
            self.critic(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return compute_input_gradient(self.critic, inputs, training=training)

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> keras.KerasTensor:
        return keras.KerasTensor(keras.tree.flatten(inputs)[-1].shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"critic": keras.saving.serialize_keras_object(self.critic)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> InputGradient:
        return cls(**config | {"critic": keras.saving.deserialize_keras_object(config["critic"])})


def compute_input_gradient(critic: keras.Layer, inputs: Any, **options: Any) -> Tensor:
    """Returns the gradient of `sum(critic(inputs, **options))`, itself differentiable.

    It is taken with respect to `inputs`, or to the last of a list, and has that tensor's shape.
    """
    if not isinstance(inputs, list | tuple):
        return backend.input_gradient(lambda point: critic(point, **options), inputs)
    return backend.input_gradient(lambda last: critic([*inputs[:-1], last], **options), inputs[-1])
