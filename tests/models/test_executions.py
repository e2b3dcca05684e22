"""Many steps in one compiled call: their result, where they end, and what they transfer."""

import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import backend
from keras_cycle.models.training import loop
from keras_cycle.models.training.micro_batches import MicroBatchExecutor


class LazyArray:
    """An array that is read by index, and counts its reads."""

    def __init__(self, array, is_deterministic):
        self.array, self.shape, self.is_deterministic = array, array.shape, is_deterministic
        self.read_sizes = []

    def __len__(self):
        return len(self.array)

    def __getitem__(self, indices):
        self.read_sizes.append(len(self.array[indices]))
        return self.array[indices]


@pytest.fixture
def block_lengths(monkeypatch):
    """Records the number of steps in each compiled loop."""
    lengths, run_block = [], MicroBatchExecutor.run_block

    def record(self, step, block):
        if block[0].batch.indices is not None:
            lengths.append(len(block))
        run_block(self, step, block)

    monkeypatch.setattr(MicroBatchExecutor, "run_block", record)
    return lengths


def assert_same_history(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name] == pytest.approx(values, rel=1e-4, abs=1e-6), name


@pytest.mark.backend
def test_blocks_of_several_updates_equal_single_steps(
    make_model, pairs, block_lengths, assert_same_state
):
    def train(steps_per_execution):
        middle = [keras.layers.Dropout(0.3), keras.layers.BatchNormalization()]
        model = make_model(middle=middle, critic_steps=3, noise_epochs=3)
        model.compile(keras.optimizers.Adam(epsilon=1e-3), steps_per_execution=steps_per_execution)
        model.fit(*pairs, sample_weight=np.linspace(0, 2, 56), epochs=3, verbose=0)
        return model

    single, blocked = train(1), train(100)
    assert block_lengths[:10] == [1, 1, 3, 1, 1, 3, 1, 1, 2, 1]  # An epoch has 7 steps.
    assert_same_state(blocked, single, rtol=1e-4, atol=1e-6)
    assert_same_history(blocked.history.history, single.history.history)
    assert blocked.position == single.position


@pytest.mark.backend
def test_blocks_of_the_default_recipe_equal_single_steps(block_lengths, assert_same_state):
    def train(steps_per_execution):
        model = kc.build("flow-matching", targets[:, :2], targets, preset="tiny", seed=0)
        model.guarded_term = None
        # Adam and Muon would turn the rounding error of a zero gradient into a full step.
        model.compile(
            keras.optimizers.Adam(0.01, epsilon=1e-3), steps_per_execution=steps_per_execution
        )
        options = {"batch_size": 4, "epochs": 2, "validation_split": 0.25, "verbose": 0}
        model.fit(targets[:, :2], targets, **options)
        return model

    targets = np.random.default_rng(0).normal(size=(48, 3))
    single, blocked = train(1), train(6)
    assert block_lengths == [6, 3, 3, 3, 6, 3]  # Each epoch has 9 steps, and 3 of validation.
    assert_same_state(blocked, single, rtol=1e-3, atol=1e-5)
    assert_same_history(blocked.history.history, single.history.history)


@pytest.mark.backend
@pytest.mark.parametrize(
    ("is_deterministic", "expected_reads"), [(True, [22]), (False, [4, 4, 4, 4, 4, 2] * 2)]
)
def test_only_deterministic_arrays_stay_on_the_device(
    make_scalar_model, block_lengths, is_deterministic, expected_reads
):
    values = np.linspace(0, 1, 22, dtype="float32")[:, None]
    measurements, model = LazyArray(values, is_deterministic), make_scalar_model()
    model.compile(keras.optimizers.SGD(0.1), steps_per_execution=100)
    start = keras.callbacks.LambdaCallback(on_train_begin=lambda _: measurements.read_sizes.clear())
    options = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
    model.fit(measurements, values + 9, callbacks=[start], **options)
    assert measurements.read_sizes == expected_reads
    assert block_lengths == [5, 1] * 2
    batch_means = [batch.mean() for batch in np.split(values, range(4, 22, 4))]
    assert model.generator.get_weights()[0].item() == pytest.approx(0.2 * sum(batch_means))


def test_blocks_end_at_checkpoints_and_resume_exactly(
    make_scalar_model, block_lengths, assert_same_state, tmp_path
):
    pairs = np.random.default_rng(0).normal(size=(2, 10, 1))
    model = make_scalar_model({"decay": True})
    model.compile("adam", steps_per_execution=8)
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}-{batch}.keras", save_freq=7)
    model.fit(*pairs, epochs=2, callbacks=[checkpoint], verbose=0)
    assert np.cumsum(block_lengths).tolist() == [7, 8, 10, 14, 16, 20]
    resumed = keras.saving.load_model(tmp_path / "2-4.keras")
    assert resumed.steps_per_execution == 8
    resumed.fit(*pairs, epochs=2, initial_epoch=1, verbose=0)
    assert_same_state(model, resumed)
    assert resumed.history.history["loss"] == model.history.history["loss"][1:]


def test_automatic_executions_are_long_only_on_an_accelerator(
    make_scalar_model, constant_pairs, block_lengths, monkeypatch
):
    def get_block_lengths(is_cpu_only, *callbacks):
        monkeypatch.setattr(backend, "is_cpu_only", lambda: is_cpu_only)
        block_lengths.clear()
        make_scalar_model().fit(*constant_pairs(200, 9.0), callbacks=callbacks, verbose=0)
        return block_lengths

    monkeypatch.setattr(loop, "_MAX_EXECUTION_SECONDS", 1e6)
    assert get_block_lengths(True) == []
    assert get_block_lengths(False, keras.callbacks.TerminateOnNaN()) == [1, 99, 100]
    batch_hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    assert get_block_lengths(False, batch_hook) == [1] * 200


@pytest.mark.backend
@pytest.mark.parametrize(
    ("update", "steps_per_execution", "expected"),
    [({}, 1, 100), ({}, 100, 1), ({"steps": 1000, "patience": 1000}, 100, 101)],
)
def test_device_to_host_transfers_per_100_steps(
    make_scalar_model, constant_pairs, monkeypatch, update, steps_per_execution, expected
):
    def count_calls(function):
        return lambda *arguments: calls.append(model.position.step) or function(*arguments)

    model, calls = make_scalar_model(update), []
    model.compile("sgd", steps_per_execution=steps_per_execution)
    monkeypatch.setattr(keras.ops, "convert_to_numpy", count_calls(keras.ops.convert_to_numpy))
    monkeypatch.setattr(keras.Variable, "numpy", count_calls(keras.Variable.numpy))
    validation = {"validation_data": constant_pairs(2, 9.0), "validation_freq": 2}
    model.fit(*constant_pairs(201, 9.0), verbose=0, **validation)
    assert sum(100 < step <= 200 for step in calls) == expected


def test_invalid_steps_per_execution_raises_value_error(make_scalar_model):
    with pytest.raises(ValueError, match=r"'auto' or a positive integer\. Received: 0"):
        make_scalar_model().compile(steps_per_execution=0)
