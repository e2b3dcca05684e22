import keras
import numpy as np
import pytest

import keras_cycle as kc

pytestmark = pytest.mark.backend


def test_stock_early_stopping_monitors_val_crps(make_scalar_model, constant_pairs):
    model = make_scalar_model()
    stopping = keras.callbacks.EarlyStopping("val_crps", mode="min", patience=2)
    options = {"validation_data": constant_pairs(2, 0.3), "epochs": 9, "verbose": 0}
    history = model.fit(*constant_pairs(1, 1.0), callbacks=[stopping], **options).history
    # The CRPS of a constant draw is its absolute error.
    assert history["val_crps"] == pytest.approx([0.2, 0.1, 0.0, 0.1, 0.2], abs=1e-6)


def test_best_weights_are_restored_after_resuming(make_scalar_model, constant_pairs, tmp_path):
    model = make_scalar_model(default_callbacks=[kc.callbacks.RestoreBestWeights()])
    options = {"validation_data": constant_pairs(2, 0.2), "epochs": 5, "verbose": 0}
    save = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    model.fit(*constant_pairs(1, 1.0), callbacks=[save], **options)
    resumed = kc.load(tmp_path / "4.keras")
    assert resumed.sample([[1.0]], 1).item() == pytest.approx(0.4)
    resumed.fit(*constant_pairs(1, 1.0), initial_epoch=4, **options)
    for finished in (model, resumed):
        assert finished.sample([[1.0]], 1).item() == pytest.approx(0.2)
        assert "epoch 2" in finished.stop_reason


def test_compiled_metrics_compare_draws_with_targets(make_scalar_model, constant_pairs, tmp_path):
    model = make_scalar_model()
    model.compile(keras.optimizers.SGD(0.1), metrics=["mse", keras.metrics.MeanAbsoluteError()])
    validation = np.ones((2, 1)), np.array([[0.1], [2.1]])
    history = model.fit(*constant_pairs(1, 1.0), validation_data=validation, verbose=0).history
    assert [history[name][0] for name in ("mse", "val_mse")] == pytest.approx([0.81, 2.0])
    model.save(tmp_path / "model.keras")
    logs = kc.load(tmp_path / "model.keras").evaluate(
        *validation, sample_weight=np.array([1.0, 3.0]), return_dict=True, verbose=0
    )
    assert (logs["mse"], logs["mean_absolute_error"]) == pytest.approx((3.0, 1.5))
