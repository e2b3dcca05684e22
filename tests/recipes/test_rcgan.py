import keras
import numpy as np
import pytest
from scipy import optimize

import keras_cycle as kc

TARGETS, NOISE = np.random.default_rng(0).normal(size=(2, 2000, 2)).astype("float32")
PAIRS = TARGETS + NOISE, TARGETS


def test_initial_reward_makes_the_true_normal_spread_optimal():
    first, second = np.random.default_rng(0).normal(size=(2, 100_000)).astype("float32")
    reward = keras.ops.convert_to_numpy(kc.layers.SpreadReward()([first, second])).mean()

    def compute_loss(spread):
        return np.sqrt(2 / np.pi * (1 + spread**2 / 2)) - spread * reward

    assert optimize.minimize_scalar(compute_loss, (0.5, 2)).x == pytest.approx(1, abs=0.02)


def test_decay_is_geometric_and_then_constant():
    outputs = kc.layers.ExponentialDecay(0.01, 2)([np.ones((4, 1)), np.arange(4.0)])
    np.testing.assert_allclose(
        keras.ops.convert_to_numpy(outputs)[:, 0], [1, 0.1, 0.01, 0.01], 1e-5
    )


@pytest.mark.parametrize("spread", [0.5, 1.0, 2.0])
def test_controller_moves_the_multiplier_by_the_missing_decibels(spread):
    layer = keras.layers.Dense(
        2, use_bias=False, kernel_initializer=keras.initializers.Identity(spread)
    )
    reward = kc.layers.SpreadReward()
    values = {
        "latent": kc.Apply(kc.layers.LatentNoise(2), "measurement"),
        "generated": kc.Apply("generator", "latent"),
        "reward": kc.Apply(reward, "generated", "target"),
    }
    terms = {"reward": kc.Term(keras.losses.MeanAbsoluteError(), "reward")}
    updates = {"generator": kc.Update(["generator"], ["reward"])}
    model = kc.CycleModel(table=kc.Table({"generator": layer}, values, terms, updates))
    model.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    callbacks = [kc.callbacks.SpreadController(interval_steps=2)]
    model.fit(*PAIRS, batch_size=1000, validation_data=PAIRS, callbacks=callbacks, verbose=0)
    missing_decibels = 10 * np.log10(16 / 9 * (1 + spread**2 / 8) / (1 + spread**2))
    change = reward.multiplier.numpy() - np.sqrt(np.pi / 2)
    assert change == pytest.approx(0.1 * missing_decibels, abs=0.02)


@pytest.mark.backend
def test_controlled_fit_resumes_exactly(tmp_path):
    model = kc.build("rcgan", *PAIRS, preset="tiny", seed=0, control_steps=2, batch_size=300)
    path, options = tmp_path / "model.keras", {"epochs": 1, "verbose": 0}
    save = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch == 3 and model.save(path)
    )
    model.fit(*PAIRS, callbacks=[save], **options)
    resumed = kc.load(path)
    multipliers = [resumed.table.values["reward"].function.multiplier.numpy()]
    resumed.fit(*PAIRS, **options)
    multipliers.append(resumed.table.values["reward"].function.multiplier.numpy())
    assert np.sqrt(np.pi / 2) != pytest.approx(multipliers[0], abs=1e-6) != multipliers[1]
    for actual, expected in zip(resumed.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)
