import numpy as np
import pytest

import keras_cycle as kc


@pytest.fixture
def cases():
    targets = np.random.default_rng(0).uniform(size=(1500, 3)).astype("float32")
    return targets[:, :2].copy(), targets


@pytest.mark.backend
def test_untrained_model_gets_its_coverage_which_is_saved_and_discarded_by_fit(
    make_model, cases, tmp_path
):
    model, (measurements, targets) = make_model(frame=kc.layers.Frame((0, 1))), cases
    model.build((None, 2), (None, 3))
    model.calibrate(measurements[:500], targets[:500], training_measurements=measurements[500:750])
    measurements, targets = measurements[750:], targets[750:]
    lower, upper = model.predict_interval(measurements, 0.8, seed=0)
    assert ((lower <= targets) & (targets <= upper)).mean() == pytest.approx(0.8, abs=0.04)
    assert lower.min() >= 0 and upper.max() <= 1
    assert (model.compute_ood_p_value(measurements) < 0.1).mean() == pytest.approx(0.1, abs=0.04)

    model.save(tmp_path / "model.keras")
    loaded = kc.load(tmp_path / "model.keras")
    np.testing.assert_allclose(
        loaded.predict_interval(measurements, 0.8, seed=0), (lower, upper), atol=1e-5
    )
    assert loaded.compute_ood_p_value(np.array([[1.5, -0.5]])) == pytest.approx(1 / 501)

    loaded.fit(measurements[:8], targets[:8], verbose=0)
    with pytest.raises(ValueError, match="no conformal calibration"):
        loaded.predict_interval(measurements)
    with pytest.raises(ValueError, match="no out-of-distribution calibration"):
        loaded.compute_ood_p_value(measurements)


def test_intervals_keep_within_the_bounds_of_each_channel():
    targets = np.random.default_rng(0).uniform(size=(40, 2, 8)) * [[1], [10]]
    measurements = targets[..., ::2]
    model = kc.build(
        "invertible", measurements, targets, axes="CX", preset="tiny", bounds=(0, [1, 10])
    )
    model.calibrate(measurements, targets)
    lower, upper = model.predict_interval(measurements, 0.97)
    assert lower.min() == 0 and upper.max(axis=(0, 2)).tolist() == [1, 10]


def test_few_groups_give_a_warning(make_model, cases):
    model = make_model()
    model.build((None, 2), (None, 3))
    model.calibrate(*cases, groups=np.arange(1500) % 3)
    with pytest.warns(UserWarning, match="no guarantee.* at least 9 .* are 3"):
        model.predict_interval(cases[0][:2])
