"""The devices or processes that share each batch."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import keras

from keras_cycle.backend.defaults import Tensor


@dataclasses.dataclass(frozen=True)
class Replicas:
    """One device in one process. Each adapter overrides what its own engine needs.

    Attributes:
        count: The number of shards of a batch that run at once, each in its own copy of the step.
        rank: This process's index. Only rank 0 writes files.
        process_count: The number of processes.
        supports_loops: Whether `compile_loop` can run their steps.
    """

    count: int = 1
    rank: int = 0
    process_count: int = 1
    supports_loops: ClassVar[bool] = True

    def scope(self) -> contextlib.AbstractContextManager:
        """Returns the context in which to create variables and to run steps."""
        return contextlib.nullcontext()

    def check_optimizer(self, optimizer: keras.Optimizer) -> None:
        """Raises `NotImplementedError` if these replicas cannot use `optimizer`."""

    def broadcast_variables(self, variables: Sequence[keras.Variable]) -> None:
        """Gives `variables` the same values on every replica."""

    def broadcast_object[Value](self, value: Value) -> Value:
        """Returns the `value` of rank 0. Every process must call it."""
        return value

    def upload(self, array: Any) -> Tensor:
        """Returns a copy of a NumPy array that stays on the devices."""
        return keras.ops.convert_to_tensor(array)

    def replicate_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function that runs `function`, which may use the methods below, on each."""
        return function

    def get_index(self) -> Tensor | int:
        """Returns the index of the calling replica."""
        return self.rank

    def all_reduce_sum(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Returns each tensor's sum over the replicas."""
        return tensors

    def shard_batch(self, batch: Tensor) -> Tensor:
        """Partitions `batch` along its first axis, where one copy of the step spans all devices."""
        return batch


def select_devices[Device](devices: Sequence[Device], count: int) -> list[Device]:
    """Returns the first `count` devices."""
    if len(devices) < count:
        raise ValueError(f"--devices must be at most {len(devices)} here. Received: {count}")
    return list(devices[:count])
