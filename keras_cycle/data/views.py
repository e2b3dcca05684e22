"""Lazy arrays of cases, which read and compute only the requested batch."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from keras_cycle.data.storage import Cases
from keras_cycle.operators import Operator

type BatchFunction = Callable[[np.ndarray], np.ndarray]


class View(abc.ABC):
    """A float32 array whose cases are selected by an integer, a slice or an array of integers.

    Attributes:
        shape: `(cases, *case_shape)`.
        is_deterministic: Whether `view[i]` depends on `i` alone, and not on the rest of its batch.
        has_missing_values: Whether the data behind a split's array holds NaN.
    """

    dtype = np.dtype(np.float32)
    shape: tuple[int, ...]
    is_deterministic = True
    has_missing_values = False

    @abc.abstractmethod
    def read_cases(self, indices: np.ndarray) -> np.ndarray:
        """Returns the cases at non-negative `indices`, shaped `(len(indices), *case_shape)`."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        indices = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        if not indices.size:
            return np.empty((0, *self.shape[1:]), self.dtype)
        if not -len(self) <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"Index out of range for {len(self)} cases. Received: {key}")
        batch = self.read_cases(np.atleast_1d(indices) % len(self)).astype(self.dtype, copy=False)
        return batch if indices.ndim else batch[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class Subset(View):
    """The cases of `array` at `indices`, each cropped by the slices in `crop`."""

    def __init__(self, array: Cases, indices: np.ndarray, crop: tuple[slice, ...] = ()) -> None:
        self.array, self.indices, self.crop = array, indices, crop
        self.shape = (len(indices), *np.broadcast_to(0, array.shape[1:])[crop].shape)
        self.is_deterministic = getattr(array, "is_deterministic", True)

    def read_cases(self, indices: np.ndarray) -> np.ndarray:
        return self.array[self.indices[indices]][:, *self.crop]


class Mapped(View):
    """`function`, such as an operator's `forward`, applied to each batch of `view`."""

    def __init__(self, view: View, function: BatchFunction) -> None:
        self.view, self.function = view, function
        self.shape = (len(view), *self.read_cases(np.arange(1)).shape[1:])

    def read_cases(self, indices: np.ndarray) -> np.ndarray:
        return self.function(self.view[indices])


class Noisy(View):
    """Noise-free `measurements` with the noise of `operator`.

    The noise is a function of `seed` and the batch's indices. A batch is therefore the same after
    a resume, while a case gets new noise in each epoch's new batch.
    """

    is_deterministic = False

    def __init__(self, measurements: View, operator: Operator, seed: tuple[int, ...]) -> None:
        self.measurements, self.operator, self.seed = measurements, operator, seed
        self.shape = measurements.shape

    def read_cases(self, indices: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng([*self.seed, *indices])
        return self.operator.add_noise(self.measurements[indices], rng)
