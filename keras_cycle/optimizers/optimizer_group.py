"""One optimizer for each update, held as the single optimizer that Keras expects."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor, serializable

_SCALED_LOSS_EXPONENT = 10


@serializable
class OptimizerGroup(keras.Optimizer):
    """`group["critic"]` is the critic's optimizer. Stock callbacks reach all through `optimizers`.

    Args:
        members: An optimizer for each update, by the update's name.
    """

    def __init__(self, members: Mapping[str, keras.Optimizer], name: str = "group") -> None:
        super().__init__(learning_rate=0.0, name=name)
        self._names = sorted(members)
        self._members = [members[name] for name in self._names]
        self._trained: dict[str, Sequence[keras.Variable]] = {}

    def __getitem__(self, update: str) -> keras.Optimizer:
        return self._members[self._names.index(update)]

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        return self._members

    @property
    def inner_optimizer(self) -> types.SimpleNamespace:
        """The trained members without loss scaling, in the form that `SwapEMAWeights` expects."""
        return types.SimpleNamespace(optimizers=list(map(self.get_inner_optimizer, self._trained)))

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, *(v for member in self._members for v in member.variables)]

    @property
    def learning_rate(self) -> Tensor:
        """The members' common learning rate. Setting it sets that of every member."""
        if len(self._members) == 1:
            return self._members[0].learning_rate
        rates = {
            name: float(ops.convert_to_numpy(self[name].learning_rate)) for name in self._names
        }
        if len(set(rates.values())) > 1:
            raise AttributeError(
                "The updates have different learning rates. Read "
                f"`model.optimizer[name].learning_rate`. Received: {rates}"
            )
        return ops.convert_to_tensor(rates[self._names[0]])

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        for member in self._members:
            member.learning_rate = learning_rate

    def get_inner_optimizer(self, update: str) -> keras.Optimizer:
        """Returns an update's optimizer, without any `LossScaleOptimizer` around it."""
        return getattr(self[update], "inner_optimizer", self[update])

    def get_trained_variables(self, update: str) -> Sequence[keras.Variable]:
        return self._trained[update]

    def has_schedule(self, update: str) -> bool:
        """Returns whether an update's learning rate is a schedule or a callable."""
        return not isinstance(self[update].learning_rate, keras.Variable)

    def build_members(self, trained: Mapping[str, Sequence[keras.Variable]]) -> None:
        """Builds the optimizer of each update in `trained`, on that update's variables."""
        for update, variables in trained.items():
            if not self[update].built:
                self[update].build(variables)
        self._trained = dict(trained)
        self.built = True

    def apply_update(self, update: str, gradients: Sequence[Tensor], multiplier: Tensor) -> None:
        """Applies one update's `gradients`, at its learning rate times the scalar `multiplier`."""
        optimizer, variables = self[update], self._trained[update]
        if self.has_schedule(update):
            # A schedule cannot be assigned, so the change of the weights is scaled instead.
            previous_values = [ops.copy(variable.value) for variable in variables]
            backend.apply_gradients(optimizer, gradients, variables)
            for variable, previous in zip(variables, previous_values, strict=True):
                correction = ops.cast(multiplier - 1, variable.dtype) * (variable - previous)
                variable.assign(variable + correction)
        else:
            learning_rate = ops.copy(optimizer.learning_rate.value)
            optimizer.learning_rate.assign(learning_rate * multiplier)
            backend.apply_gradients(optimizer, gradients, variables)
            optimizer.learning_rate.assign(learning_rate)
        self.iterations.assign_add(1)

    def limit_initial_loss_scale(self, update: str, loss: Tensor) -> None:
        """After an update's first step has overflowed, scales its unscaled `loss` to about 1,000.

        Keras only halves the scale, which costs a critic with a large gradient penalty 20 steps.
        """
        optimizer = self[update]
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            scale, magnitude = optimizer.dynamic_scale, ops.maximum(ops.abs(loss), 1.0)
            limit = ops.power(2.0, _SCALED_LOSS_EXPONENT - ops.ceil(ops.log2(magnitude)))
            is_skipping = ops.equal(optimizer.inner_optimizer.iterations.value, 0)
            is_limited = ops.logical_and(is_skipping, ops.isfinite(loss))
            scale.assign(ops.where(is_limited, ops.minimum(scale.value, limit), scale.value))

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        for update, variables in self._trained.items():
            self[update].finalize_variable_values(variables)

    def save_own_variables(self, store: Any) -> None:
        store["iterations"] = self.iterations.numpy()  # Keras saves the members on its own.

    def load_own_variables(self, store: Any) -> None:
        self.iterations.assign(store["iterations"])

    def get_config(self) -> dict[str, Any]:
        members = dict(zip(self._names, self._members, strict=True))
        return {"members": keras.saving.serialize_keras_object(members), "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> OptimizerGroup:
        members = keras.saving.deserialize_keras_object(config["members"], custom_objects)
        return cls(members, config["name"])


def create_optimizer_group(
    updates: Sequence[str], optimizer: Any, scale_loss: bool
) -> OptimizerGroup:
    """Returns a group for `updates`.

    Args:
        updates: The names of the updates.
        optimizer: A group, a dict with an optimizer for each update, or one optimizer to copy.
        scale_loss: Whether to wrap each optimizer in a `LossScaleOptimizer`.
    """
    if isinstance(optimizer, OptimizerGroup):
        return optimizer
    if not isinstance(optimizer, Mapping):
        config = keras.optimizers.serialize(keras.optimizers.get(optimizer))
        optimizer = {
            update: keras.optimizers.deserialize(
                config | {"config": config["config"] | {"name": update}}
            )
            for update in updates
        }
    if set(optimizer) != set(updates):
        raise ValueError(
            f"Give one optimizer, or a dict with one for each of {list(updates)}. "
            f"Received: {list(optimizer)}"
        )
    members = {update: keras.optimizers.get(optimizer[update]) for update in updates}
    if len({id(member) for member in members.values()}) < len(members):
        raise ValueError("Each update needs an optimizer of its own. Received one of them twice.")
    for update, member in members.items():
        member.name = update  # Callbacks log `learning_rate_<name>`.
        if scale_loss and not isinstance(member, keras.optimizers.LossScaleOptimizer):
            members[update] = keras.optimizers.LossScaleOptimizer(member, name=update)
    return OptimizerGroup(members)
