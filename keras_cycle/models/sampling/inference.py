"""Runs a trained table over arrays of any length and size, in bounded working memory."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.backend import Tensor
from keras_cycle.layers.latent_map import LatentMap
from keras_cycle.layers.noise import RandomLayer
from keras_cycle.models.compiled import Compiled, compile_with_seeds
from keras_cycle.models.sampling.tiles import Tile, create_tiles

# Target values computed in one call. More would only overflow the processor's cache.
_VALUES_PER_CALL = 2**16
# Each input shape needs a compilation. After this many, inputs are tiled in standard sizes.
_MAX_EXACT_SHAPES = 4
_MAX_CACHED_FUNCTIONS = 64

type SampleFunction = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


class Inference:
    """The batching, tiling and compilation behind the methods of `model`, a `Posterior`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._functions: collections.OrderedDict[tuple, Compiled] = collections.OrderedDict()
        self._exact_shapes: set[Shape] = set()

    def sample(
        self,
        measurements: Any,
        num_draws: int,
        rng: np.random.Generator,
        batch_size: int | None,
        options: Mapping[str, Any],
    ) -> np.ndarray:
        """Returns draws shaped `(cases, num_draws, *target_shape)`."""
        latent_shape = (num_draws, *self.model.latent_shape(measurements.shape[1:]))

        def draw_latents(case_indices: np.ndarray) -> np.ndarray:
            return rng.standard_normal((len(case_indices), *latent_shape), np.float32)

        sample_fn = self._make_sample_function(rng.spawn(1)[0], options)
        return self._sample_batches(measurements, num_draws, draw_latents, sample_fn, batch_size)

    def generate(self, measurements: Any, latents: np.ndarray) -> np.ndarray:
        """Returns the target of each latent, shaped `(cases, *target_shape)`."""
        sample_fn = self._make_sample_function(np.random.default_rng(0), {})
        draws = self._sample_batches(measurements, 1, lambda i: latents[i, None], sample_fn)
        return draws[:, 0]

    def compute_value(self, name: str, measurements: Any, targets: Any) -> np.ndarray:
        """Returns the table's value `name` for each pair."""
        function = self._compile(
            (name, targets.shape[1:]), functools.partial(self._compute_value, name)
        )
        rng, outputs = np.random.default_rng(0), []
        for indices in _iterate_batches(len(targets), _choose_batch_size(targets.shape[1:])):
            batch = {
                key: _pad_to_power_of_two(np.asarray(array[indices], "float32"))
                for key, array in {"measurements": measurements, "targets": targets}.items()
            }
            outputs.append(ops.convert_to_numpy(function(rng, batch))[: len(indices)])
        return np.concatenate(outputs)

    def _sample_batches(
        self,
        measurements: Any,
        num_draws: int,
        get_latents: Callable[[np.ndarray], np.ndarray],
        sample_fn: SampleFunction,
        batch_size: int | None = None,
    ) -> np.ndarray:
        model, case_shape = self.model, measurements.shape[1:]
        target_shape = model.compute_target_shape(case_shape)
        draws = np.empty((len(measurements), num_draws, *target_shape), np.float32)
        batch_size = batch_size or _choose_batch_size(target_shape)
        axes: AxisSpec = model.measurement_axes.derive_for_rank(len(case_shape))
        tiles = self._plan_tiles(axes.get_spatial_shape(case_shape)) if model.any_size else []
        for indices in _iterate_batches(len(measurements), max(1, batch_size // num_draws)):
            batch, latents = np.asarray(measurements[indices], "float32"), get_latents(indices)
            outputs = draws[indices[0] : indices[-1] + 1]
            if not tiles:
                outputs[:] = sample_fn(batch, latents, batch_size)
            # Tiles share one field of latents, and their halos are dropped, so no seams show.
            for tile in tiles:
                window = batch[:, *axes.index_spatial(tile.window)]
                window_draws = sample_fn(window, latents[:, :, *tile.window], batch_size)
                fine_tile = tile.scale(model.strides)
                core_draws = window_draws[:, :, *model.axes.index_spatial(fine_tile.core_in_window)]
                outputs[:, :, *model.axes.index_spatial(fine_tile.core)] = core_draws
        return draws

    def _plan_tiles(self, spatial_shape: Shape) -> list[Tile]:
        if len(self._exact_shapes) < _MAX_EXACT_SHAPES:
            self._exact_shapes.add(spatial_shape)
        maps = [one for one in self.model.table.networks.values() if isinstance(one, LatentMap)]
        period = max((one.get_period(len(spatial_shape)) for one in maps), default=2)
        return create_tiles(spatial_shape, spatial_shape not in self._exact_shapes, period)

    def _make_sample_function(
        self, rng: np.random.Generator, options: Mapping[str, Any]
    ) -> SampleFunction:
        """Returns a function of measurements, `(cases, draws, ...)` latents and a batch size."""

        def sample_fn(measurements: np.ndarray, latents: np.ndarray, batch_size: int) -> np.ndarray:
            case_shape, (case_count, num_draws) = measurements.shape[1:], latents.shape[:2]
            prepare = self._compile(("prepare", case_shape), self._prepare_cases)
            generate = self._compile(
                ("generate", case_shape, repr(options)),
                functools.partial(self._generate_draws, options),
            )
            shared_values = prepare(rng, {"measurements": _pad_to_power_of_two(measurements)})
            outputs = []
            for rows in _iterate_batches(case_count * num_draws, batch_size):
                case, draw = np.divmod(_pad_to_power_of_two(rows).astype("int32"), num_draws)
                draws = generate(rng, shared_values | {"case": case, "latent": latents[case, draw]})
                outputs.append(ops.convert_to_numpy(draws)[: len(rows)])
            return np.concatenate(outputs).reshape(case_count, num_draws, *outputs[0].shape[1:])

        return sample_fn

    def _compile(self, key: tuple, function: Callable[..., Any]) -> Compiled:
        """Compiles `function` once for each `key`, and evicts the least recently used."""
        if key not in self._functions:
            jit = keras.backend.backend() == "jax"
            self._functions[key] = compile_with_seeds(function, self.model.variables, jit)
            if len(self._functions) > _MAX_CACHED_FUNCTIONS:
                self._functions.popitem(last=False)
        self._functions.move_to_end(key)
        return self._functions[key]

    # The methods below are compiled.

    def _prepare_cases(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Computes once for each case the values that all its draws share."""
        table = self.model.table
        names = table.find_constant_nodes(
            ["generated"], lambda value: isinstance(value.function, RandomLayer)
        )
        inputs = self.model.preprocess_inputs(batch["measurements"])
        return {**batch, **table.compute(names, inputs)}

    def _generate_draws(self, options: Mapping[str, Any], batch: Mapping[str, Tensor]) -> Tensor:
        inputs = {
            name: values if name == "latent" else ops.take(values, batch["case"], axis=0)
            for name, values in batch.items()
            if name != "case"
        }
        codes = self.model.table.compute(["generated"], inputs, **options)["generated"]
        return self.model.postprocess_outputs(inputs["measurements"], codes)

    def _compute_value(self, name: str, batch: Mapping[str, Tensor]) -> Tensor:
        inputs = self.model.preprocess_inputs(batch["measurements"], batch["targets"])
        return ops.cast(self.model.table.compute([name], inputs)[name], "float32")


def _choose_batch_size(target_shape: Shape) -> int:
    return 2 ** max(1, round(math.log2(_VALUES_PER_CALL / math.prod(target_shape))))


def _iterate_batches(count: int, batch_size: int) -> Iterator[np.ndarray]:
    starts = range(0, count, batch_size)
    return (np.arange(start, min(start + batch_size, count)) for start in starts)


def _pad_to_power_of_two(batch: np.ndarray) -> np.ndarray:
    """Repeats rows up to a power of two, so that XLA compiles for few batch sizes.

    The minimum is 2, because oneDNN convolves a batch of one with a far slower kernel.
    """
    size = 2 ** max(1, math.ceil(math.log2(len(batch))))
    return batch if size == len(batch) else batch[np.arange(size) % len(batch)]
