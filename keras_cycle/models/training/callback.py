"""The base class of callbacks that control training, and how callbacks limit an execution."""

import math
from collections.abc import Iterable
from typing import Any, Self

from keras.callbacks import BackupAndRestore, Callback, CSVLogger, ModelCheckpoint, TensorBoard

from keras_cycle.backend import Replicas
from keras_cycle.models.training.state import TrainingState

_BATCH_HOOKS = {
    "train": ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}


class TrainingCallback(Callback):
    """A callback for a `CycleModel`. What it must save, it keeps in `position`.

    Its batch hooks run once for each execution: up to `steps_per_execution` steps, between which
    the host does not wait for the device.

    Attributes:
        order: Callbacks run in ascending order, and others count as 0. The default runs before
            those, so that a checkpoint holds its decisions.
        needs_validation: Whether `fit` holds cases out for it, if given no validation data.
    """

    order = -1
    needs_validation = False

    @property
    def position(self) -> TrainingState:
        return self.model.position

    def get_max_steps(self) -> float:
        """Returns the maximum number of steps that may run before its next batch hook."""
        return math.inf

    def estimate_closing_steps(self) -> int:
        """Returns the duration of `on_train_end` in training steps, which `TimeLimit` reserves."""
        return 0

    def get_config(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"


class CallbackArgument:
    """A model attribute that stands for the first argument of one of its `default_callbacks`.

    Setting it replaces that callback, and setting `None` removes it.

    Args:
        cls: The callback's class.
        name: The name of the argument.
        *companions: Classes of further callbacks to add and remove with it.
    """

    def __init__(self, cls: type[Callback], name: str, *companions: type[Callback]) -> None:
        self.cls, self.name, self.companions = cls, name, companions

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        callbacks = getattr(model, "default_callbacks", ())
        return next((getattr(c, self.name) for c in callbacks if isinstance(c, self.cls)), None)

    def __set__(self, model: Any, value: Any) -> None:
        classes = self.cls, *self.companions
        kept = [one for one in model.default_callbacks if not isinstance(one, classes)]
        added = [self.cls(value), *(cls() for cls in self.companions)] if value else []
        model.default_callbacks = [*kept, *added]


def get_max_steps(callback: Callback, batch_count: int) -> float:
    """Returns the steps that may run before `callback`'s hook, after `batch_count` in this fit."""
    if isinstance(callback, TrainingCallback):
        return callback.get_max_steps()
    if isinstance(callback, ModelCheckpoint | BackupAndRestore) and callback.save_freq != "epoch":
        return callback.save_freq - batch_count % callback.save_freq
    return math.inf


def expects_every_batch(callback: Callback, mode: str = "train") -> bool:
    """Returns whether `callback` has a user's batch hook, which may rely on seeing each step."""
    if isinstance(callback, TrainingCallback):
        return False
    hooks = [getattr(callback, name) for name in _BATCH_HOOKS[mode]]
    return any(not getattr(hook, "__module__", "").startswith("keras.") for hook in hooks)


def select_callbacks(
    defaults: Iterable[Callback], given: Iterable[Callback], replicas: Replicas
) -> list[Callback]:
    """Returns the callbacks that this process runs, in order.

    A `given` callback replaces the `defaults` of its class. Only rank 0 runs Keras's writers, and
    any callback with `writes_files = True`.
    """
    given = list(given)
    if replicas.process_count > 1 and any(isinstance(one, BackupAndRestore) for one in given):
        raise NotImplementedError(
            "With several processes, BackupAndRestore would have them share one backup. "
            "Use keras_cycle.callbacks.Checkpoint."
        )
    kept = [one for one in defaults if not any(isinstance(other, type(one)) for other in given)]
    callbacks = [one for one in (*kept, *given) if replicas.rank == 0 or not _writes_files(one)]
    return sorted(callbacks, key=lambda one: one.order if isinstance(one, TrainingCallback) else 0)


def _writes_files(callback: Callback) -> bool:
    is_keras_writer = isinstance(callback, CSVLogger | ModelCheckpoint | TensorBoard)
    return getattr(callback, "writes_files", is_keras_writer)
