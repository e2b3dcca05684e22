import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle.networks import backbone as backbone_module

TARGETS = np.random.default_rng(0).normal([100, 20], [30, 4], (16, 8, 8, 2)).astype("float32")
OPERATOR = kc.operators.Downsample(2)
PAIRS = OPERATOR(TARGETS), TARGETS


def create_backbone():
    images = keras.Input((4, 4, 2))
    features = keras.layers.BatchNormalization()(keras.layers.Conv2D(5, 2, 2)(images))
    backbone = keras.Model(images, [features, keras.layers.GlobalAveragePooling2D()(features)])
    backbone.trainable = False
    return backbone


@pytest.mark.backend
def test_frozen_backbone_affects_the_draws_after_training_and_is_saved(tmp_path):
    backbone, recipe = create_backbone(), kc.registry.DEFAULT_RECIPE
    weights = backbone.get_weights()
    model = kc.build(recipe, *PAIRS, operator=OPERATOR, preset="tiny", backbone=backbone)
    model.run_eagerly = keras.backend.backend() != "jax"
    model.fit(*PAIRS, batch_size=8, validation_data=PAIRS, verbose=0)
    for actual, expected in zip(backbone.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(actual, expected)
    draws = model.sample(PAIRS[0], 1, seed=0)
    model.save(tmp_path / "model.keras")
    loaded = kc.load(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.sample(PAIRS[0], 1, seed=0), draws, atol=1e-4)
    backbone.set_weights([-weights[0], *weights[1:]])
    assert np.abs(model.sample(PAIRS[0], 1, seed=0) - draws).max() > 1e-3


@pytest.mark.parametrize(
    "operator", [None, OPERATOR, kc.operators.Mask(np.ones((8, 8)) > np.eye(8))]
)
def test_backbone_receives_measurements_in_their_own_units(operator):
    measurements = operator(TARGETS) if operator else TARGETS + 5
    frame = kc.Task(measurements, TARGETS, operator).null_space_frame()
    conditions = frame.condition(keras.ops.convert_to_tensor(measurements))
    inputs = keras.Input(conditions.shape[1:])
    restore = keras.Model(inputs, backbone_module._restore_measurements(inputs, frame))
    is_observed = measurements != 0
    actual = keras.ops.convert_to_numpy(restore(conditions))
    np.testing.assert_allclose(actual[is_observed], measurements[is_observed], atol=1e-3)


def test_backbone_is_refused_where_it_would_be_ignored_or_tiled():
    with pytest.raises(ValueError, match="Received: cvae"):
        kc.build("cvae", *PAIRS, preset="tiny", backbone=create_backbone())
    with pytest.raises(ValueError, match="patches=True"):
        kc.build("invertible", *PAIRS, preset="tiny", patches=True, backbone=create_backbone())
