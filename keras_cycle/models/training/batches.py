"""Sources of batches, in an order that follows the model's seed and differs between epochs.

Keras's own shuffle ignores the seed, and restarts with each call of `fit`.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_cycle import backend
from keras_cycle.backend.keras_internals import EpochIterator
from keras_cycle.data.storage import select_evenly
from keras_cycle.models.inputs import check_arrays, to_array
from keras_cycle.models.training.simulation import (
    BUILD_SEED,
    SimulatedBatches,
    is_simulator,
    simulate_pairs,
    simulate_validation_pairs,
)
from keras_cycle.models.training.state import TrainingState
from keras_cycle.models.training.validation_split import split_cases, split_representatively

_ARRAY_NAMES = ("measurements", "targets", "sample_weight")
# The number of batches of a validation stream that `to_batch_sequence` keeps in memory.
_MAX_CACHED_BATCHES = 50
_MAX_RESIDENT_BYTES = 2**30
_MIN_READ_CASES = 16


class Batch(NamedTuple):
    """`measurements`, `targets` and perhaps `sample_weight`, with cases along the first axis.

    Attributes:
        arrays: The batch on the host or, with `indices`, larger arrays on the device.
        indices: The rows of `arrays` that belong to the batch.
    """

    arrays: Mapping[str, Any]
    indices: np.ndarray | None = None

    @classmethod
    def unpack(cls, data: Any) -> Batch:
        """Returns the batch for Keras's tuple `(x, y)` or `(x, y, sample_weight)`."""
        parts = keras.utils.unpack_x_y_sample_weight(data)
        if parts[1] is None:
            raise ValueError("Each batch must be (measurements, targets). Received no targets.")
        arrays = [np.asarray(to_array(part), "float32") for part in parts if part is not None]
        return cls(dict(zip(_ARRAY_NAMES, arrays, strict=False)))

    @property
    def size(self) -> int:
        return len(self.arrays["targets"] if self.indices is None else self.indices)

    def fetch_arrays(self) -> list[np.ndarray]:
        """Returns the batch's rows of each array, on the host."""
        arrays = list(self.arrays.values())
        if self.indices is not None:
            arrays = [keras.ops.take(array, self.indices, axis=0) for array in arrays]
        return list(map(to_array, arrays))


class ArrayBatches(keras.utils.PyDataset):
    """Reads batches from arrays, or from anything that takes an array of sorted indices.

    Args:
        arrays: Measurements, targets and perhaps sample weights.
        batch_size: The number of cases in a batch.
        case_indices: The sorted indices of the cases to use. By default, all.
        position: If given, each pass over the cases is shuffled with its seed.
        steps: The number of batches in an epoch, if not one pass. Passes then span epochs.
    """

    def __init__(
        self,
        arrays: Sequence[Any],
        batch_size: int,
        case_indices: np.ndarray | None = None,
        position: TrainingState | None = None,
        steps: int | None = None,
    ) -> None:
        super().__init__()
        self.arrays = arrays
        self.batch_size = batch_size
        self.case_indices = np.arange(len(arrays[0])) if case_indices is None else case_indices
        self.position = position
        self.batches_per_pass = math.ceil(len(self.case_indices) / batch_size)
        self.steps = steps or self.batches_per_pass
        self._order = np.arange(len(self.case_indices))
        self._order_pass_index = -1

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return self.read_rows(self.get_rows(index))

    def get_rows(self, index: int) -> np.ndarray:
        """Returns the sorted indices into `case_indices` of batch `index` of the current epoch."""
        first_batch = self.position.epoch * self.steps if self.position else 0
        pass_index, batch_index = divmod(first_batch + index, self.batches_per_pass)
        if self.position and pass_index != self._order_pass_index:
            rng = self.position.create_rng("shuffle", pass_index)
            self._order, self._order_pass_index = (
                rng.permutation(len(self.case_indices)),
                pass_index,
            )
        return np.sort(self._order[batch_index * self.batch_size :][: self.batch_size])

    def read_rows(self, rows: np.ndarray | slice) -> tuple[np.ndarray, ...]:
        """Returns the cases `case_indices[rows]` of each array, as float32."""
        return tuple(np.asarray(array[self.case_indices[rows]], "float32") for array in self.arrays)

    def can_stay_on_device(self) -> bool:
        """Returns whether the cases are few enough to upload, and equal each time they are read."""
        case_bytes = sum(4 * math.prod(array.shape[1:]) for array in self.arrays)
        return len(self.case_indices) * case_bytes <= _MAX_RESIDENT_BYTES and all(
            isinstance(array, np.ndarray) or getattr(array, "is_deterministic", False)
            for array in self.arrays
        )


class ShuffledBatches(keras.utils.PyDataset):
    """A user's finite `PyDataset`, with its batches in a new order each epoch."""

    def __init__(self, dataset: keras.utils.PyDataset, position: TrainingState) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self.dataset = dataset
        self.position = position
        self._order = np.arange(dataset.num_batches)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self._order[index])]

    def __getstate__(self) -> dict[str, Any]:
        # Worker processes need only the order, and not the position's tensors.
        return vars(self) | {"position": None}

    def on_epoch_begin(self) -> None:
        self.dataset.on_epoch_begin()
        rng = self.position.create_rng("shuffle", self.position.epoch)
        self._order = rng.permutation(len(self))

    def on_epoch_end(self) -> None:
        self.dataset.on_epoch_end()


class BatchReader:
    """Iterates over the epochs of any Keras data source.

    Args:
        source: `ArrayBatches`, `SimulatedBatches`, or a dataset or generator of tuples.
        steps: The number of batches in an epoch, if not all of them.

    Attributes:
        batch_count: The number of batches in an epoch, or `None` if it is unknown.
    """

    def __init__(self, source: Any, steps: int | None = None) -> None:
        self.source = source
        self._resident_arrays: dict[str, backend.Tensor] = {}
        if isinstance(source, ArrayBatches | SimulatedBatches):
            limits = len(source), steps, keras.config.max_steps_per_epoch()
            self.batch_count = min(filter(None, limits))
        else:
            self._iterator = EpochIterator(source, steps_per_epoch=steps)
            self._iterator.reset()
            self.batch_count = self._iterator.num_batches

    def read_epoch(self, start: int = 0, device: backend.Replicas | None = None) -> Iterator[Batch]:
        """Yields an epoch's batches from index `start`, as rows on the `device` where possible."""
        source = self.source
        if not isinstance(source, ArrayBatches | SimulatedBatches):
            for _, _, (data,) in itertools.islice(self._iterator, start, None):
                yield Batch.unpack(data)
        elif (
            device is not None and isinstance(source, ArrayBatches) and source.can_stay_on_device()
        ):
            if not self._resident_arrays:
                arrays = map(device.upload, source.read_rows(slice(None)))
                self._resident_arrays = dict(zip(_ARRAY_NAMES, arrays, strict=False))
            for index in range(start, self.batch_count):
                yield Batch(self._resident_arrays, source.get_rows(index))
        else:
            for index in range(start, self.batch_count):
                yield Batch.unpack(source[index])


def create_sources(
    data: tuple[Any, Any, Any],
    validation_data: Any,
    *,
    batch_size: int,
    validation_batch_size: int,
    validation_split: float,
    needs_validation: bool,
    position: TrainingState,
    shuffle: bool,
    steps_per_epoch: int | None,
) -> tuple[Any, Any]:
    """Returns the training source and the validation source, or `None`, for `fit`'s arguments.

    Args:
        data: `(x, y, sample_weight)`.
        needs_validation: Whether a callback needs validation cases like the training cases.
        position: The state whose seed shuffles or simulates the training data.
    """
    x, y, sample_weight = data
    if validation_data is None and is_simulator(x):
        validation_data = x
    validation_data = create_validation_source(validation_data, validation_batch_size)
    if y is None:
        if validation_split or sample_weight is not None:
            raise ValueError(
                "`validation_split` and `sample_weight` need measurements and targets as two "
                f"arrays. Received: x of type {type(x).__name__}, and no y"
            )
        _refuse_single_array(x)
        if is_simulator(x):
            x = SimulatedBatches(x, batch_size, position, steps_per_epoch)
        elif shuffle and isinstance(x, keras.utils.PyDataset) and x.num_batches:
            x = ShuffledBatches(x, position)
        return x, validation_data
    arrays = check_pairs(*data)
    cases = np.arange(len(arrays[0]))
    if validation_data is None and (validation_split or needs_validation):
        if needs_validation:
            cases, held_out = split_representatively(arrays[:2], validation_split)
        else:
            cases, held_out = split_cases(cases, validation_split)
        if len(held_out):
            validation_data = ArrayBatches(arrays, validation_batch_size, held_out)
    order = position if shuffle else None
    return ArrayBatches(arrays, batch_size, cases, order, steps_per_epoch), validation_data


def create_validation_source(data: Any, batch_size: int) -> Any:
    """Returns `ArrayBatches` for a tuple of arrays or a simulator, and other `data` as it is."""
    if is_simulator(data):
        data = simulate_validation_pairs(data)
    return ArrayBatches(check_pairs(*data), batch_size) if isinstance(data, tuple | list) else data


def check_pairs(measurements: Any, targets: Any, sample_weight: Any = None) -> list[Any]:
    """`check_arrays`, where `measurements=None` stands for one zero in each case."""
    if measurements is None:
        measurements = np.zeros((len(targets), 1), "float32")
    return check_arrays(measurements, targets, sample_weight)


def read_cases(source: Any, max_cases: int, max_values: int) -> list[np.ndarray]:
    """Returns measurements and targets from a simulator, `ArrayBatches` or a Keras data source.

    They hold up to `max_cases` cases, and over 16 only within `max_values` target values. Cases of
    arrays are evenly spaced, since they may be sorted. A dataset gives its first ones.
    """

    def count_cases(targets: Any) -> int:
        return min(max_cases, max(_MIN_READ_CASES, max_values // math.prod(targets.shape[1:])))

    if is_simulator(source):
        return list(simulate_pairs(source, BUILD_SEED, max_cases, max_values))
    if isinstance(source, ArrayBatches):
        rows = select_evenly(len(source.case_indices), count_cases(source.arrays[1]))
        return list(source.read_rows(rows)[:2])
    _refuse_single_array(source)
    batches, case_count = [], 0
    for data in source:
        batches.append(Batch.unpack(data).fetch_arrays()[:2])
        if (case_count := case_count + len(batches[-1][1])) >= count_cases(batches[0][1]):
            break
    if not batches:
        raise ValueError("The dataset must yield (measurements, targets). Received: no batch")
    limit = count_cases(batches[0][1])
    return [np.concatenate(parts)[:limit] for parts in zip(*batches, strict=True)]


def _refuse_single_array(source: Any) -> None:
    if source is None or hasattr(source, "shape"):
        raise ValueError(
            "Give measurements and targets as two arrays, a dataset of pairs, or a simulator. "
            "For targets with no measurements, give `None` and the targets."
        )


def upload_batches(
    batches: Sequence[Batch], row_count: int, device: backend.Replicas
) -> list[Batch]:
    """Returns host `batches` as rows of shared device arrays, with one upload for each case shape.

    The arrays are padded to a multiple of `row_count`, so that XLA compiles for few shapes.
    """

    def get_case_shapes(batch: Batch) -> list[tuple]:
        return [array.shape[1:] for array in batch.arrays.values()]

    uploaded = []
    for _, iterator in itertools.groupby(batches, get_case_shapes):
        group = list(iterator)
        offsets = np.cumsum([0, *(batch.size for batch in group)])
        arrays = {}
        for name, first in group[0].arrays.items():
            padding = np.zeros((-offsets[-1] % row_count, *first.shape[1:]), "float32")
            parts = [batch.arrays[name] for batch in group]
            arrays[name] = device.upload(np.concatenate([*parts, padding]))
        uploaded += [Batch(arrays, np.arange(*limits)) for limits in itertools.pairwise(offsets)]
    return uploaded


def to_batch_sequence(source: Any) -> ArrayBatches | list[Any]:
    """Returns all the batches of arrays, or the first batches of any other Keras data source."""
    if isinstance(source, ArrayBatches):
        return source
    return list(itertools.islice(source, _MAX_CACHED_BATCHES))
