"""Which batch goes to which update, when a phase ends, and what is logged.

This logic runs on the host, so one backend tests it, and eagerly where that is quicker.
"""

import keras
import numpy as np
import pytest

from keras_cycle.models.training.state import EarlyStoppingState
from keras_cycle.models.training.step_functions import StepFunctions


@pytest.fixture
def recorded_steps(monkeypatch):
    """Replaces each gradient step by a record of its update and its cases' first target value."""
    steps = []

    def record(self, update, block):
        for batch, _, _ in block:
            targets = keras.ops.convert_to_numpy(batch.arrays["targets"])
            rows = slice(None) if batch.indices is None else batch.indices
            steps.append((update, targets[rows, 0].tolist()))

    monkeypatch.setattr(StepFunctions, "run_train_steps", record)
    monkeypatch.setattr(StepFunctions, "run_test_steps", lambda self, block: None)
    return steps


def test_every_update_takes_a_fresh_batch_across_epochs(make_model, pairs, recorded_steps):
    history = make_model(critic_steps=3).fit(*pairs, epochs=2, verbose=0).history
    cycle = ["generator", "encoder", "critic", "critic", "critic"]
    assert [update for update, _ in recorded_steps] == (cycle * 3)[:14]
    for epoch in (recorded_steps[:7], recorded_steps[7:]):
        assert sorted(case for _, batch in epoch for case in batch) == sorted(pairs[1][:, 0])
    assert history["critic_steps"] == [3, 3]


def test_shuffling_follows_the_seed_and_differs_between_epochs(make_model, pairs, recorded_steps):
    def get_first_batches(seed, *epoch_counts):
        recorded_steps.clear()
        model = make_model(seed=seed)
        for epochs in epoch_counts:
            model.fit(*pairs, batch_size=28, epochs=epochs, verbose=0)
        return [batch for _, batch in recorded_steps[::2]]

    first, second = get_first_batches(0, 2)
    assert first != second
    assert get_first_batches(0, 1, 1) == [first, second]
    assert get_first_batches(1, 1) != [first]


def test_frozen_networks_have_no_phase_and_no_logs(make_model, pairs, recorded_steps):
    model = make_model()
    model.generator.trainable = model.critic.trainable = False
    model.compile()
    history = model.fit(*pairs, verbose=0).history
    assert {update for update, _ in recorded_steps} == {"encoder"}
    assert set(history) == {"loss", "encoder_loss", *model.table.updates["encoder"].terms}


def test_model_epochs_is_the_default_of_fit(make_model, pairs, recorded_steps):
    model = make_model(epochs=3)
    assert model.fit(*pairs, verbose=0).epoch == [0, 1, 2]
    assert model.fit(*pairs, epochs=1, verbose=0).epoch == [0]
    assert type(model).from_config(model.get_config()).epochs == 3


@pytest.mark.parametrize(("patience", "steps", "expected"), [(2, 50, 6), (5, 50, 9), (5, 7, 7)])
def test_patience_ends_the_phase(make_scalar_model, constant_pairs, patience, steps, expected):
    # The validation loss is |w - 0.41|: it improves for four steps, and then only worsens.
    model = make_scalar_model({"steps": steps, "patience": patience})
    history = model.fit(
        *constant_pairs(expected, 9.0), validation_data=constant_pairs(8, 0.41), verbose=0
    )
    assert (model.position.turn, model.position.phase_steps) == (1, 0)
    assert history.history["descent_steps"] == [expected]


@pytest.mark.backend
def test_a_phase_validates_on_the_same_fakes_throughout(make_model, pairs):
    # A critic that cannot move ties with its best only if batches and noise stay as they are.
    optimizers = {"generator": "sgd", "encoder": "sgd", "critic": keras.optimizers.SGD(0.0)}
    model = make_model(optimizers, critic_patience=3, noise_epochs=5)
    history = model.fit(*pairs, epochs=4, validation_data=pairs, validation_freq=9, verbose=0)
    assert history.history["critic_steps"] == [4] * 4


def test_patience_without_validation_data_is_refused_before_training(make_model, pairs):
    model = make_model(critic_patience=2)
    with pytest.raises(ValueError, match="needs validation data"):
        model.fit(*pairs, verbose=0)
    assert model.position.step == 0


def test_any_one_loss_improving_resets_the_wait_count():
    state, wait_counts = EarlyStoppingState(), []
    for losses in ([3, 3], [3, 4], [4, 2], [np.nan, 2], [2.5, 9]):
        state.update(losses)
        wait_counts.append(state.wait_count)
    assert wait_counts == [0, 1, 0, 1, 0]


@pytest.mark.backend
def test_the_learning_rate_warms_up_and_decays_over_a_fit(make_scalar_model, constant_pairs):
    model = make_scalar_model({"decay": True})
    model.fit(*constant_pairs(50, 99.0), epochs=2, verbose=0)
    step = np.arange(100)
    rates = np.minimum(np.minimum((step + 1) / 50, (1 - step / 100) / 0.7), 1)
    assert model.generator.get_weights()[0].item() == pytest.approx(0.1 * rates.sum(), rel=1e-4)
    assert float(model.optimizer["descent"].learning_rate.numpy()) == pytest.approx(0.1)


def test_an_update_without_a_batch_logs_its_last_measured_loss(make_model, pairs):
    model = make_model(keras.optimizers.SGD(0.0), critic_steps=1)
    model.run_eagerly = True
    history = model.fit(*pairs, batch_size=56, epochs=4, verbose=0).history
    evaluated = model.evaluate(*pairs, batch_size=56, verbose=0, return_dict=True)
    generator, critic = history["generator_loss"], history["critic_loss"]
    assert generator[0] == generator[1] == generator[2] != generator[3]
    # Until its first step, the critic's loss is that of an evaluation.
    assert critic[:2] == pytest.approx([evaluated["critic_loss"]] * 2)
    assert critic[1] != critic[2] == critic[3]
    assert history["loss"] == pytest.approx([evaluated["loss"]] * 4, rel=0.25)
