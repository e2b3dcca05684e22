import re

import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle.models.sampling.limits import MeasurementLimits

RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(size=(50, 6, 6, 2)) * [1000, 1]


@pytest.mark.parametrize(
    ("training", "measurements", "expected"),
    [
        (IMAGES, IMAGES * [1, 255], "in channel 1 span .* far outside"),
        (IMAGES, IMAGES / [255, 1], "in channel 0 span .* a small part of"),
        (RNG.uniform(1, 9, (500, 1)), np.array([[5], [-1]]), "measurements span -1 to 5, far"),
        (RNG.gamma(0.1, 9, (50, 99, 1)), np.array([[np.nan], [-1]]), "span -1 to -1, far"),
    ],
)
def test_wrong_units_and_fill_values_are_named(training, measurements, expected):
    assert re.search(
        expected, MeasurementLimits.estimate(training).describe_violation(measurements)
    )


@pytest.mark.parametrize("shape", [(20, 30), (3000, 30), (30, 8, 8, 2)], ids=str)
@pytest.mark.parametrize("distribution", ["normal", "uniform", "exponential", "poisson"])
def test_new_cases_of_the_training_distribution_are_plausible(shape, distribution):
    training, measurements = getattr(np.random.default_rng(0), distribution)(size=(2, *shape))
    assert MeasurementLimits.estimate(training).describe_violation(measurements[:50]) is None


def test_saved_model_warns_about_one_channel(tmp_path):
    kc.build("cvae", IMAGES, IMAGES[..., :1], preset="tiny").save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="in channel 1 .* far outside"):
        kc.load(tmp_path / "model.keras").sample(IMAGES[:1] * [1, 255], 1)
