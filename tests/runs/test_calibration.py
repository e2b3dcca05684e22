import numpy as np
import pytest

from keras_cycle import data, runs


def test_train_calibrates_a_deterministic_recipe_for_sample_and_the_audit(tmp_path, fast_training):
    rng = np.random.default_rng(0)
    targets = rng.normal(size=(1400, 4, 6))
    measurements = targets + rng.normal(size=targets.shape)
    plan = runs.TrainingPlan("pix2pix", "tiny", {"batch_size": 350}, epochs=1, audit_cases=40)
    report = runs.train(data.pair(targets[:1000], measurements[:1000]), tmp_path / "run", plan)
    assert report.scores["conformal_coverage_90"].value == pytest.approx(0.9, abs=0.04)

    np.save(tmp_path / "new.npy", np.concatenate([measurements[1000:], measurements[:1] + 4]))
    runs.sample(tmp_path / "run", tmp_path / "new.npy", tmp_path / "out.npz", num_draws=19)
    outputs = np.load(tmp_path / "out.npz")
    lower, upper, p_values = outputs["lower"][:-1], outputs["upper"][:-1], outputs["ood_p_value"]
    coverage = ((lower <= targets[1000:]) & (targets[1000:] <= upper)).mean()
    assert coverage == pytest.approx(0.91, abs=0.025)
    assert p_values[-1] == pytest.approx(1 / 101)
    assert np.median(p_values) == pytest.approx(0.5, abs=0.15)
