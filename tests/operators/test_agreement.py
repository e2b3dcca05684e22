import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle.operators import Blur, Downsample
from keras_cycle.operators.agreement import require_agreement

LEVELS = np.random.default_rng(0).normal(size=(40, 8, 8))


def split_pairs(measurements, targets):
    sources = (kc.data.from_array(values, "scans") for values in (targets, measurements))
    kc.data.split(kc.data.pair(*sources, operator=Downsample(2)))


def build_model(measurements, targets):
    kc.build("flow-matching", measurements, targets, operator=Downsample(2), preset="tiny")


@pytest.mark.parametrize("consume", [split_pairs, build_model])
def test_rounded_integer_measurements_are_accepted(consume):
    targets = (100 + 8 * LEVELS).astype("uint8")
    measurements = Downsample(2)(targets).round().astype("uint8")
    consume(measurements, targets)
    with pytest.raises(ValueError, match="state their noise"):
        consume(measurements + 1, targets)


@pytest.mark.parametrize("consume", [split_pairs, build_model])
def test_rounding_tolerance_rejects_wrong_operator_on_binary_data(consume):
    targets = (LEVELS > 0).astype("uint8")
    with pytest.raises(ValueError, match="state their noise"):
        consume(targets[:, ::2, ::2], targets)


@pytest.mark.parametrize(("axes", "shape"), [("X", (40,)), ("CYX", (2, 30, 30))])
def test_border_of_blurred_patch_is_ignored(axes, shape):
    operator = Blur(1.0).with_axes(axes)
    targets = np.random.default_rng(0).normal(size=(4, *shape))
    spec = kc.AxisSpec(axes)
    patch = (slice(None), *spec.index_spatial([slice(5, 20)] * spec.spatial_rank))
    require_agreement(operator, operator(targets)[patch], targets[patch])
    with pytest.raises(ValueError, match="state their noise"):
        require_agreement(operator, Blur(1.5).with_axes(axes)(targets)[patch], targets[patch])
