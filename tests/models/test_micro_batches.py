"""A batch in micro-batches, against the full batch."""

import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import Apply, Term, Update, backend
from keras_cycle.models.training import micro_batches

pytestmark = pytest.mark.backend


def assert_same_training(make, pairs, **options):
    outcomes = []
    for slice_size in (None, 3):
        model = make()
        model.slice_size = slice_size
        history = model.fit(*pairs, verbose=0, **options).history
        outcomes.append((history, model.get_weights()))
    (history, weights), (sliced_history, sliced_weights) = outcomes
    for name, values in history.items():
        assert sliced_history[name] == pytest.approx(values, rel=1e-4, abs=1e-5), name
    for full, sliced in zip(weights, sliced_weights, strict=True):
        np.testing.assert_allclose(sliced, full, atol=1e-5)
    return history


def test_slices_leave_the_papers_updates_as_they_are(make_model, pairs):
    # Batches of 8 in slices of 3 need padding. The penalty's blends and the noise are random.
    history = assert_same_training(
        lambda: make_model(keras.optimizers.SGD(0.01), critic_patience=1, noise_epochs=2),
        pairs,
        sample_weight=np.linspace(0, 2, 56),
        validation_data=[part[:8] for part in pairs],
    )
    assert history["encoded_kl"][0] > 0.01


class Range(keras.losses.Loss):
    """One number for each case, and yet each depends on the full batch."""

    def call(self, y_true, y_pred):
        return keras.ops.sum(keras.ops.max(y_pred, axis=0) - y_pred, axis=1)


def make_one_network_model(*layers, loss=None):
    keras.utils.set_random_seed(0)
    table = kc.Table(
        {"generator": keras.Sequential([keras.Input((2,)), *layers])},
        {"generated": Apply("generator", "measurement")},
        {"error": Term(loss or keras.losses.MeanAbsoluteError(), "generated", "target")},
        {"descent": Update(["generator"], ["error"])},
    )
    model = kc.CycleModel(table=table, batch_size=8)
    model.compile(keras.optimizers.SGD(0.1))
    return model


@pytest.mark.parametrize("loss", [Range(), keras.losses.MeanSquaredError(reduction="sum")])
def test_any_loss_and_a_weight_penalty_count_once(loss, pairs):
    def make():
        start = keras.initializers.GlorotUniform(seed=0)
        dense = keras.layers.Dense(3, kernel_initializer=start, kernel_regularizer="l2")
        return make_one_network_model(dense, loss=loss)

    assert_same_training(make, pairs)


def test_each_slice_has_dropout_of_its_own():
    scale = keras.layers.EinsumDense("ab,b->ab", (2,), kernel_initializer="ones")
    model = make_one_network_model(keras.layers.Dropout(0.5), scale)
    model.slice_size = 1
    model.fit(np.ones((64, 2)), np.full((64, 2), -1.0), batch_size=64, verbose=0)
    kept = (1 - scale.kernel.numpy()) / 0.1
    assert kept == pytest.approx([0.5, 0.5], abs=0.25)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (keras.layers.BatchNormalization, "batch normalisation"),
        (lambda: keras.layers.ActivityRegularization(l2=1.0), "loss on its activity"),
    ],
)
def test_networks_that_mix_cases_are_refused(layer, cause, pairs):
    model = make_one_network_model(keras.layers.Dense(3), layer())
    model.slice_size, before = 4, model.trainable_weights[0].numpy().copy()
    with pytest.raises(ValueError, match=cause):
        model.fit(*pairs, verbose=0)
    np.testing.assert_array_equal(model.trainable_weights[0].numpy(), before)


@pytest.mark.parametrize(
    ("casewise", "is_cpu_only", "lengths"),
    [(True, True, [17, 17, 17]), (False, True, []), (True, False, [])],
)
def test_only_a_cpu_slices_a_large_model_by_default(casewise, is_cpu_only, lengths, monkeypatch):
    monkeypatch.setattr(micro_batches, "_LARGE_MODEL_WEIGHTS", 5)
    monkeypatch.setattr(backend, "is_cpu_only", lambda: is_cpu_only)
    model = make_one_network_model(keras.layers.Dense(3))
    model.build((None, 2), (None, 3))
    model.table.casewise = casewise
    executor = micro_batches.MicroBatchExecutor(model, backend.Replicas())
    assert [len(rows) for rows in executor.split_batch_indices(50)] == lengths
