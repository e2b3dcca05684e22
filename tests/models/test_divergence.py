"""`DivergenceRecovery`, on a least-squares weight that diverges at learning rates above 1."""

import keras
import numpy as np
import pytest

import keras_cycle as kc

pytestmark = pytest.mark.filterwarnings("error:Training diverged")


@pytest.fixture
def make_model(make_scalar_model):
    def make(learning_rate, momentum=0.0, **recovery):
        optimizer = keras.optimizers.SGD(learning_rate, momentum)
        callbacks = [kc.callbacks.DivergenceRecovery(**recovery)]
        loss = keras.losses.MeanSquaredError()
        return make_scalar_model(loss=loss, optimizer=optimizer, default_callbacks=callbacks)

    return make


def get_weight(model):
    return model.generator.get_weights()[0].item()


def assign_at_step(step, value):
    class Assign(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if self.model.position.step == step:
                self.model.generator.set_weights([np.full((1, 1), value)])

    return Assign()


@pytest.mark.backend
@pytest.mark.parametrize(
    ("learning_rate", "steps_per_execution"),
    [(2.0, 1), (2.0, 4), (keras.optimizers.schedules.ExponentialDecay(2.0, 1, 1.0), 1)],
)
def test_a_finite_explosion_is_rolled_back_and_converges(
    make_model, constant_pairs, learning_rate, steps_per_execution
):
    model = make_model(learning_rate)
    model.compile(model.optimizer, steps_per_execution=steps_per_execution)
    with pytest.warns(RuntimeWarning, match=r"error rose to .* step 0, .* rate by 0.25") as caught:
        history = model.fit(*constant_pairs(20, 1.0), verbose=0).history
    assert [warning.category for warning in caught].count(RuntimeWarning) == 1
    assert get_weight(model) == pytest.approx(1)
    assert history["loss"][0] < 1
    assert model.position.learning_rate_scale == 1
    assert not model.position.snapshots


def test_nan_weights_restore_the_weights_and_the_optimizer(make_model, constant_pairs, tmp_path):
    def record(batch, logs):
        variables = [*model.weights, *model.optimizer.variables]
        states[model.position.step] = [variable.numpy().copy() for variable in variables]
        saved_steps.append(kc.load(checkpoint.path).position.step)

    model, states, saved_steps = make_model(0.01, 0.5, snapshot_interval=2), {}, []
    checkpoint = kc.callbacks.Checkpoint(tmp_path / "model.keras", every_seconds=0)
    recorder = keras.callbacks.LambdaCallback(on_train_batch_end=record)
    callbacks = [assign_at_step(5, np.nan), checkpoint, keras.callbacks.TerminateOnNaN(), recorder]
    with pytest.warns(RuntimeWarning, match="step 6: the loss term error turned NaN.* step 2,"):
        model.fit(*constant_pairs(7, 1.0), callbacks=callbacks, verbose=0)
    np.testing.assert_equal(states[6], states[2])
    assert saved_steps == [1, 2, 3, 4, 4, 6, 7]


@pytest.mark.parametrize(
    ("learning_rate", "cause"), [(1e4, "error rose to"), (1e30, "error turned NaN or infinite")]
)
def test_repeated_divergence_raises_and_leaves_good_weights(
    make_model, constant_pairs, learning_rate, cause
):
    model = make_model(learning_rate, max_recoveries=2, max_spikes=2)
    with (
        pytest.warns(RuntimeWarning, match="Training diverged"),
        pytest.raises(FloatingPointError, match=f"{cause}.* even at 0.062 of the learning rate"),
    ):
        model.fit(*constant_pairs(50, 1.0), verbose=0)
    assert get_weight(model) == 0


@pytest.mark.parametrize(("step", "value"), [(10, np.nan), (7, 1e4)])
def test_divergence_in_the_last_steps_is_not_kept(make_model, constant_pairs, step, value):
    model = make_model(0.01, snapshot_interval=3)
    with pytest.warns(RuntimeWarning, match="Restored the weights of step [36]"):
        model.fit(*constant_pairs(10, 1.0), callbacks=[assign_at_step(step, value)], verbose=0)
    assert 0 < get_weight(model) < 1


def test_a_fit_that_keeps_no_training_raises(make_model, constant_pairs):
    with (
        pytest.warns(RuntimeWarning, match="Training diverged"),
        pytest.raises(FloatingPointError, match="ended before it could recover"),
    ):
        make_model(100.0).fit(*constant_pairs(4, 1.0), verbose=0)


@pytest.mark.backend
def test_a_model_saved_before_a_rollback_resumes_exactly(
    make_model, constant_pairs, assert_same_state, tmp_path
):
    # From step 8 on, larger measurements make the learning rate unstable.
    measurements, targets = constant_pairs(24, 1.0)
    measurements[8:] = 5.0
    model, options = make_model(0.1, 0.1, snapshot_interval=3), {"shuffle": False, "verbose": 0}
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{batch}.keras", save_freq=13)
    with pytest.warns(RuntimeWarning, match="Training diverged"):
        model.fit(measurements, targets, callbacks=[checkpoint], **options)
    resumed = keras.saving.load_model(tmp_path / "13.keras")
    assert resumed.position.divergence.spike_counts["descent"] > 0
    with pytest.warns(RuntimeWarning, match="Training diverged"):
        resumed.fit(measurements, targets, **options)
    assert_same_state(model, resumed)
    assert get_weight(model) == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("outlier_step", [0, 10, 19])
def test_one_outlying_batch_is_not_divergence(make_model, constant_pairs, outlier_step):
    model, (measurements, targets) = make_model(0.1), constant_pairs(20, 1.0)
    measurements[outlier_step], targets[outlier_step] = 0.0, 1e6
    model.fit(measurements, targets, shuffle=False, verbose=0)
    assert get_weight(model) == pytest.approx(1 - 0.8**19)


class NegativeMean(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return -y_pred


@pytest.mark.parametrize(
    ("loss", "last_measurement"), [(NegativeMean(), 1e3), (kc.losses.Wasserstein(), -1e3)]
)
def test_large_negative_and_adversarial_losses_are_not_divergence(
    make_scalar_model, loss, last_measurement
):
    model = make_scalar_model(loss=loss, optimizer=keras.optimizers.Adam(10.0))
    measurements = np.r_[np.ones(40), np.full(6, last_measurement)][:, None]
    history = model.fit(measurements, np.ones((46, 1)), shuffle=False, verbose=0).history
    assert history["loss"][0] * np.sign(last_measurement) < -1e4


def test_without_recovery_a_checkpoint_raises_and_keeps_its_file(
    make_scalar_model, constant_pairs, tmp_path
):
    model = make_scalar_model(default_callbacks=[])
    checkpoint = kc.callbacks.Checkpoint(tmp_path / "model.keras", every_seconds=0)
    with pytest.raises(FloatingPointError, match=r"the weights .* last good checkpoint"):
        callbacks = [assign_at_step(2, np.nan), checkpoint]
        model.fit(*constant_pairs(4, 1.0), callbacks=callbacks, verbose=0)
    with pytest.raises(FloatingPointError, match=r"the loss term error turned NaN"):
        model.fit(*constant_pairs(4, 1.0), callbacks=[checkpoint], verbose=0)
    assert kc.load(checkpoint.path).position.step == 1
