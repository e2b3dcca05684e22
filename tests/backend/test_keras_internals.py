"""Each private name of Keras that the package uses still exists, and does what it is used for."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import backend
from keras_cycle.backend import keras_internals

pytestmark = pytest.mark.backend
BACKEND = keras.backend.backend()


def test_no_other_module_imports_from_keras_src():
    package = Path(kc.__file__).parent
    pattern = re.compile(r"keras\.src\b|\._flatten_layers|\._value\b|\._get_own_losses")
    users = [path.name for path in package.rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["keras_internals.py"]


def test_layer_internals():
    dense, dropout = keras.layers.Dense(2, activity_regularizer="l2"), keras.layers.Dropout(0.5)
    model = keras.Sequential([dense, dropout])
    model(np.ones((1, 3)))
    assert {model, dense, dropout} <= set(keras_internals.list_layers(model))
    assert keras_internals.has_activity_losses(dense)
    assert not keras_internals.has_activity_losses(dropout)
    assert [v.name for v in keras_internals.get_own_variables(dense)] == ["kernel", "bias"]
    [state] = keras_internals.get_seed_states(model.variables)
    assert state is dropout.seed_generator.state


def test_variable_and_scope_internals():
    variable, other = keras.Variable(1.0), keras.Variable(2.0)
    keras_internals.set_raw_value(variable, keras_internals.get_raw_value(other))
    assert variable.numpy() == 2
    with keras.StatelessScope() as scope:
        assert keras_internals.get_stateless_scope() is scope
    with keras_internals.SafeModeScope(True), pytest.raises(ValueError, match="safe_mode"):
        keras.layers.Lambda.from_config(keras.layers.Lambda(lambda x: x).get_config())


def test_trainer_internals():
    model = keras.Sequential()
    assert keras_internals.pop_restored_epoch(model) is None
    if BACKEND == "tensorflow":
        assert keras_internals.get_creation_strategy(model) is None
    assert hasattr(keras.Model, "_initialize_ddp") == (BACKEND == "torch")
    iterator = keras_internals.EpochIterator(np.arange(3.0), batch_size=2)
    assert [batch.tolist() for _, _, (batch,) in iterator] == [[0, 1], [2]]
    assert iterator.num_batches == 2


@pytest.mark.skipif(BACKEND != "torch", reason="These names exist for torch alone")
def test_torch_internals():
    import torch

    with keras.device("cpu"):
        assert keras_internals.get_torch_device() == "cpu"
        assert backend.describe_device()["device"] == "cpu"
        expected = keras.random.normal((3,), seed=keras.random.SeedGenerator(5))
        with keras_internals.override_torch_generators(lambda _: torch.Generator().manual_seed(5)):
            assert torch.equal(keras.random.normal((3,), seed=0), expected)
        assert not torch.equal(keras.random.normal((3,), seed=0), expected)
