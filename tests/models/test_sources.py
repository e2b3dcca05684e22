"""Simulators, datasets and targets without measurements, in `build` and `fit`."""

import keras
import numpy as np
import pytest

import keras_cycle as kc


class Simulator:
    """Measures the first two of three standard normal values, and records its calls."""

    def __init__(self):
        self.calls = []

    def __call__(self, case_count, seed):
        self.calls.append((case_count, seed))
        targets = np.random.default_rng(seed).normal(size=(case_count, 3))
        return targets[:, :2], targets


def test_each_batch_has_a_new_seed_and_validation_has_its_own(make_model):
    simulator, model = Simulator(), make_model()
    model.run_eagerly = True
    options = {"steps_per_epoch": 3, "validation_batch_size": 4000, "verbose": 0}
    assert "val_loss" in model.fit(simulator, epochs=2, **options).history
    model.fit(simulator, **options)
    training_seeds = [seed for case_count, seed in simulator.calls if case_count == 8]
    other_seeds = {seed for case_count, seed in simulator.calls if case_count != 8}
    assert len(set(training_seeds)) == len(training_seeds) == 9
    assert len(other_seeds) == 2
    assert other_seeds.isdisjoint(training_seeds)


@pytest.mark.backend
def test_simulated_fit_resumes_exactly_within_an_epoch(make_model, assert_same_state, tmp_path):
    path, model = tmp_path / "model.keras", make_model(critic_steps=1)
    options = {"epochs": 2, "steps_per_epoch": 4, "validation_batch_size": 4000, "verbose": 0}
    save = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: model.position.step == 6 and model.save(path)
    )
    model.fit(Simulator(), callbacks=[save], **options)
    resumed, simulator = kc.load(path), Simulator()
    resumed.fit(simulator, initial_epoch=resumed.position.epoch, **options)
    assert_same_state(resumed, model)
    assert [case_count for case_count, _ in simulator.calls].count(8) == 2


def test_simulator_alone_builds_trains_and_calibrates():
    def simulate(case_count, seed):
        targets, noise = np.random.default_rng(seed).normal(size=(2, case_count, 1))
        return targets + noise, targets

    model = kc.build("invertible", simulate, preset="tiny", seed=0, batch_size=512)
    model.run_eagerly = True
    model.fit(simulate, steps_per_epoch=3, verbose=0)
    draws = model.sample([[2.0]], 2000, seed=0)
    assert not model.position.needs_calibration
    assert (draws.mean(), draws.std()) == pytest.approx((1, 0.5**0.5), abs=0.1)


@pytest.mark.parametrize(
    ("simulator", "message"),
    [
        (lambda seed: None, r"simulator\(case_count, seed\)"),
        (lambda count, seed: np.zeros((count, 2)), r"Expected \(measurements, targets\)"),
        (lambda count, seed: (np.zeros((count, 2)), np.full((count, 3), np.inf)), r"simulator\(16"),
    ],
)
def test_invalid_simulator_is_refused_with_the_cause(simulator, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kc.build("cvae", simulator, preset="tiny")


def test_build_takes_its_scaling_from_a_dataset(pairs):
    batches = [tuple(array[start : start + 8] for array in pairs) for start in range(0, 56, 8)]
    actual, expected = (
        kc.build("cvae", *data, preset="tiny", seed=0) for data in ([iter(batches)], pairs)
    )
    np.testing.assert_array_equal(*(m.sample(pairs[0], 1, seed=0) for m in (actual, expected)))
    with pytest.raises(ValueError, match="two arrays"):
        kc.build("cvae", pairs[1])


@pytest.mark.parametrize("recipe", ["gan", "flow-matching"])
def test_model_without_measurements_trains_and_samples(recipe):
    images = np.random.default_rng(0).normal(size=(32, 8, 8, 1))
    model = kc.build(recipe, None, images, preset="tiny")
    model.run_eagerly = True
    model.fit(None, images, validation_data=(None, images), verbose=0)
    draws = model.sample(None, 5)
    assert draws.shape == (1, 5, 8, 8, 1)
    assert draws.std(axis=1).min() > 0


def test_conditional_model_refuses_none_as_measurements(pairs):
    model = kc.build("cvae", pairs[0][:, :1], pairs[1], preset="tiny")
    for call in (lambda: model.sample(None), lambda: model.fit(None, pairs[1])):
        with pytest.raises(ValueError, match="built with measurements"):
            call()
