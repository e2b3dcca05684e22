"""What a CUDA graph relies on, tested on a CPU with streams and the capture replaced by mocks.

tests/gpu/ tests the capture itself.
"""

import importlib
from unittest import mock

import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import backend

pytestmark = [
    pytest.mark.backend,
    pytest.mark.skipif(
        keras.backend.backend() != "torch" or not backend.is_cpu_only(),
        reason="It replaces torch's CUDA functions",
    ),
]
HOST_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


@pytest.fixture
def host_reads(monkeypatch):
    """Runs loops through `GraphedStep`, and records what its steps read from tensors."""
    import torch

    from keras_cycle.backend import cuda_graphs, keras_internals

    adapter, reads = importlib.import_module("keras_cycle.backend.torch"), []

    class RecordReads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.extend(HOST_READS & {getattr(function, "__name__", "")})
            return function(*args, **kwargs or {})

    def compile_loop(function, variables, jit):
        def run_and_record(*arguments):
            with RecordReads():
                return function(*arguments)

        seed_states = keras_internals.get_seed_states(variables)
        return adapter._compile_graph_loop(run_and_record, seed_states)

    for name in (
        "Stream",
        "current_stream",
        "stream",
        "get_sync_debug_mode",
        "set_sync_debug_mode",
    ):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "manual_seed", torch.default_generator.manual_seed)
    monkeypatch.setattr(cuda_graphs.GraphedStep, "_capture", mock.Mock())
    monkeypatch.setattr(backend, "compile_loop", compile_loop)
    return reads


@pytest.mark.parametrize("recipe", ["flow-matching", "two-cycle"])
def test_steps_keep_their_noise_and_read_no_tensor_on_the_host(recipe, host_reads):
    operator = kc.operators.Downsample(2)
    targets = np.random.default_rng(0).normal(size=(20, 4, 4, 1))
    pairs, weights = (operator(targets), targets), []
    for steps_per_execution in (1, 100):
        model = kc.build(recipe, *pairs, operator=operator, preset="tiny", seed=0)
        model.compile(model.optimizer, steps_per_execution=steps_per_execution)
        model.fit(*pairs, batch_size=2, epochs=1, verbose=0)
        weights.append(model.get_weights())
    assert backend.cuda_graphs.GraphedStep._capture.called
    np.testing.assert_equal(*weights)
    assert not host_reads
