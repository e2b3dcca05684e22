"""The callbacks that stop and calibrate a fit, and the list in which a model holds them."""

import warnings

import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle.models.training import stopping
from keras_cycle.models.training.validation_split import split_representatively


def get_callback_names(model):
    return [type(callback).__name__ for callback in model.default_callbacks]


@pytest.mark.parametrize("guarded_term", [None, "error"])
def test_stop_patience_ends_training(make_scalar_model, constant_pairs, guarded_term, capsys):
    model = make_scalar_model(stop_patience=3, guarded_term=guarded_term)
    model.fit(*constant_pairs(1, 9.0), validation_data=constant_pairs(1, 0.21), epochs=20)
    assert model.position.epoch == 2 + 3
    assert "after epoch 5: no update's validation loss has improved for 3" in model.stop_reason
    assert model.stop_reason in capsys.readouterr().out
    model.fit(*constant_pairs(1, 9.0), verbose=0)
    assert model.stop_reason is None


def test_stop_patience_waits_for_the_instance_noise_to_end(make_model, pairs):
    model = make_model(keras.optimizers.SGD(0.0), stop_patience=2, noise_epochs=3)
    model.run_eagerly = True
    model.fit(*pairs, batch_size=56, validation_data=pairs, epochs=20, verbose=0)
    assert model.position.epoch == 3 + 1 + 2


def test_overfitting_starts_a_cooldown_with_the_given_thresholds(make_scalar_model, constant_pairs):
    # The validation loss |w + 50| is best after the first epoch, and far above the training loss.
    rule = kc.callbacks.EarlyStoppingWithCooldown(
        "error", patience_epochs=3, patience_steps=0, cooldown_fraction=0.5
    )
    model = make_scalar_model(guarded_term="error")
    data = {"validation_data": constant_pairs(1, -50.0), "epochs": 20, "verbose": 0}
    history = model.fit(*constant_pairs(5, 9.0), callbacks=[rule], **data).history
    assert model.position.step == 4 * 5 + 2
    # The two steps of the cooldown start from the first epoch's weight, 0.5.
    assert history["val_error"] == pytest.approx([50.5, 51, 51.5, 52, 50.7])
    assert "after epoch 4, `error` overfitted, at 52 on validation data" in model.stop_reason


def test_harder_validation_cases_are_not_overfitting(make_scalar_model, constant_pairs):
    model = make_scalar_model(guarded_term="error")
    data = {"validation_data": constant_pairs(1, -5000.0), "epochs": 20, "verbose": 0}
    model.fit(*constant_pairs(5, 999.0), **data)
    assert (model.position.epoch, model.stop_reason) == (20, None)


@pytest.mark.parametrize(("last_training_loss", "overfits"), [(-1.05, False), (-1.3, True)])
def test_likelihood_overfits_only_if_training_passes_its_best_validation_value(
    make_scalar_model, constant_pairs, last_training_loss, overfits
):
    rule = kc.callbacks.EarlyStoppingWithCooldown("nll", patience_steps=0, is_logarithmic=True)
    model = make_scalar_model()
    model.fit(*constant_pairs(5, 9.0), verbose=0)
    rule.set_model(model)
    for epoch, losses in enumerate([(-1.0, -1.0), (-1.0, -0.5), (last_training_loss, -0.5)]):
        rule.on_epoch_end(epoch, dict(zip(["nll", "val_nll"], losses, strict=True)))
    assert (model.stop_reason is not None) == overfits


def test_minutes_end_training_with_the_decay_complete(
    make_scalar_model, constant_pairs, monkeypatch
):
    def get_seconds():  # Compiling takes 20 seconds, and each step one.
        return model.position.step + 20 * (model.position.step > 0)

    model, progress = make_scalar_model(), []
    monkeypatch.setattr(stopping, "monotonic", get_seconds)
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: progress.append(model.position.progress)
    )
    model.fit(*constant_pairs(7, 99.0), minutes=1, callbacks=[recorder], verbose=0)
    assert get_seconds() == 60
    np.testing.assert_allclose(progress, np.linspace(0, 1, 40), atol=1e-4)
    assert "at step 40: its time limit" in model.stop_reason


def test_a_time_limit_shortens_executions_to_end_in_time(
    make_scalar_model, constant_pairs, monkeypatch
):
    model = make_scalar_model()
    model.compile("sgd", steps_per_execution=64)
    monkeypatch.setattr(stopping, "monotonic", lambda: model.position.step / 8)
    model.fit(*constant_pairs(1000, 9.0), callbacks=[kc.callbacks.TimeLimit(0.5)], verbose=0)
    assert model.position.step == 30 * 8


def test_default_callbacks_can_be_listed_edited_and_saved(make_scalar_model, tmp_path):
    model = make_scalar_model(guarded_term="error", stop_patience=4)
    assert get_callback_names(model) == [
        *["DivergenceRecovery", "EarlyStoppingOnPlateau"],
        *["EarlyStoppingWithCooldown", "Calibration"],
    ]
    model.default_callbacks[2].min_ratio = 1.5
    del model.default_callbacks[0]
    model.stop_patience = None
    model.build((None, 1), (None, 1))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert get_callback_names(loaded) == ["EarlyStoppingWithCooldown", "Calibration"]
    assert (loaded.guarded_term, loaded.stop_patience) == ("error", None)
    assert loaded.default_callbacks[0].min_ratio == 1.5
    loaded.guarded_term = None
    assert not loaded.default_callbacks


def test_a_checkpoint_warns_until_it_is_calibrated(tmp_path):
    rng = np.random.default_rng(0)
    training, validation = ([rng.normal(size=(64, 2)) * s for s in (1, scale)] for scale in (1, 2))
    model = kc.build("flow-matching", *training, preset="tiny", seed=0)
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
    model.fit(*training, validation_data=validation, callbacks=[checkpoint], verbose=0)
    with pytest.warns(UserWarning, match="not calibrated"):
        best = keras.saving.load_model(tmp_path / "best.keras")
    assert best.generator.spread.numpy() == 1
    kc.callbacks.Calibration().calibrate(best, validation)
    assert best.generator.spread.numpy() == pytest.approx(model.generator.spread.numpy())
    assert best.generator.spread.numpy() > 1.5
    for calibrated in (model, best):
        calibrated.save_weights(tmp_path / "calibrated.weights.h5")
        with warnings.catch_warnings(action="error", category=UserWarning):
            best.load_weights(tmp_path / "calibrated.weights.h5")


@pytest.mark.parametrize("difference", ["location", "scale"])
def test_validation_split_of_sorted_classes_holds_out_every_class(difference):
    rng, labels = np.random.default_rng(0), np.arange(1000) // 100
    targets = rng.normal(size=(1000, 20))
    if difference == "location":
        targets += rng.normal(size=(10, 20))[labels]
    else:
        targets *= 1 + labels[:, None] / 10
    with pytest.warns(UserWarning, match="The last 100 cases differ in distribution"):
        training, validation = split_representatively([targets[:, :2], targets], 0.1)
    assert sorted([*training, *validation]) == list(range(1000))
    assert (len(validation), set(labels[validation])) == (100, set(range(10)))

    shuffled = rng.permutation(targets)
    _, validation = split_representatively([shuffled[:, :2], shuffled], 0.1)
    assert validation.tolist() == list(range(900, 1000))


def test_fit_checks_the_validation_split_of_a_guarded_model(make_scalar_model):
    model, values = make_scalar_model(guarded_term="error"), np.linspace(0, 1, 200)[:, None]
    with pytest.warns(UserWarning, match="holds out random cases instead"):
        history = model.fit(values, values, batch_size=200, validation_split=0.25, verbose=0)
    assert history.history["val_error"][0] == pytest.approx(0.5, abs=0.1)  # The last have 0.83.
