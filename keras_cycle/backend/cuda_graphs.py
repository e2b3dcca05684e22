"""Replays a torch step as a CUDA graph, which removes Python and kernel launches from its cost."""

import collections
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_cycle.backend import keras_internals

# The first call also initializes libraries, so only the second shows what every call does.
_WARMUP_CALLS = 2


class GraphedStep:
    """Runs `function(batch, seeds, *scalars)` on fixed buffers, eagerly and then as a graph.

    A graph cannot wait for the host, as `keras.random` does for each seed and as each NumPy
    constant does for its upload. So generators are seeded from outside, with the seeds that Keras
    would use, and constants are uploaded once. A step that still synchronizes, such as one that
    branches on a tensor, stays eager.

    Args:
        function: The step. It only updates variables.
        seed_states: The variables that `function` sets to the rows of `seeds`.
        inputs: The buffers `(batch, seeds, scalars)`, which the caller fills before each call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        seed_states: Sequence[keras.Variable],
        inputs: tuple[Mapping[str, torch.Tensor], torch.Tensor, torch.Tensor],
    ) -> None:
        self.inputs = inputs
        self.graph: torch.cuda.CUDAGraph | None = None
        self._function = function
        self._seed_rows = {id(state): row for row, state in enumerate(seed_states)}
        # By the row of the seed, and the number of earlier draws with it in the step.
        self._generators: dict[tuple[int, int], torch.Generator] = {}
        self._constants = _ConstantCache()
        self._stream = torch.cuda.Stream()
        self._call_count = 0
        self._is_capturable = False

    def __call__(self, seeds: np.ndarray) -> None:
        """Takes one step. `seeds` is the host's copy of that buffer."""
        if self._call_count == _WARMUP_CALLS and self._is_capturable:
            self._capture(seeds)
        torch.cuda.manual_seed(int(seeds[0, 0]))
        for (row, draw_index), generator in self._generators.items():
            generator.manual_seed(int(seeds[row].sum()) + draw_index)
        if self.graph is not None:
            self.graph.replay()
        elif self._call_count < _WARMUP_CALLS:
            self._is_capturable = not self._warm_up(seeds)
        else:
            self._call_function(seeds)
        self._call_count += 1

    def _warm_up(self, seeds: np.ndarray) -> bool:
        """Takes one step on the capture's stream, and returns whether it synchronized."""
        self._stream.wait_stream(torch.cuda.current_stream())
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                with torch.cuda.stream(self._stream):
                    self._call_function(seeds)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        torch.cuda.current_stream().wait_stream(self._stream)
        return any("called a synchronizing" in str(warning.message) for warning in caught)

    def _capture(self, seeds: np.ndarray) -> None:
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators.values():
            graph.register_generator_state(generator)
        try:
            # Other threads, such as a data loader's, may use the device meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._call_function(seeds)
        except RuntimeError as error:
            error.add_note("To train without CUDA graphs, use `compile(steps_per_execution=1)`.")
            raise
        self.graph = graph

    def _call_function(self, seeds: np.ndarray) -> None:
        draw_counts: collections.Counter[int] = collections.Counter()

        def get_generator(seed: Any) -> torch.Generator | None:
            if (row := self._seed_rows.get(id(getattr(seed, "state", None)))) is None:
                return None
            key = row, draw_counts[row]
            draw_counts[row] += 1
            if key not in self._generators:
                generator = torch.Generator(seeds_buffer.device)
                self._generators[key] = generator.manual_seed(int(seeds[row].sum()) + key[1])
            return self._generators[key]

        batch, seeds_buffer, scalars = self.inputs
        with keras_internals.override_torch_generators(get_generator), self._constants:
            self._function(batch, seeds_buffer, *scalars)


class _ConstantCache(torch.overrides.TorchFunctionMode):
    """Uploads each distinct host constant once, and keeps it alive for the graph."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: dict[tuple, torch.Tensor] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_upload = (
            function in (torch.as_tensor, torch.tensor)
            and kwargs.get("device") is not None
            and not any(map(torch.is_tensor, keras.tree.flatten(args)))
        )
        if not is_upload:
            return function(*args, **kwargs)
        array = np.asarray(args[0])
        key = array.tobytes(), array.shape, array.dtype, kwargs.get("dtype"), kwargs["device"]
        if key not in self._tensors:
            self._tensors[key] = function(*args, **kwargs)
        return self._tensors[key]
