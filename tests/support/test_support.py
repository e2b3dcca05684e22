"""Supports: their inference from data, and the map onto them."""

import json
import math

import numpy as np
import pytest
from scipy import ndimage

from keras_cycle.support import ChannelSupport, Support, infer_support

COUNT = 5000
INF = math.inf
# A generator of values, and their true (low, high, atoms, step).
CASES = {
    "gaussian": (lambda rng: rng.normal(size=COUNT), (-INF, INF, (), 0)),
    "few_gaussian": (lambda rng: rng.normal(size=12), (-INF, INF, (), 0)),
    "offset_gaussian": (lambda rng: rng.normal(290, 5, COUNT), (-INF, INF, (), 0)),
    "cauchy": (lambda rng: rng.standard_cauchy(COUNT), (-INF, INF, (), 0)),
    "uniform": (lambda rng: rng.uniform(-3, 3, COUNT), (-3, 3, (), 0)),
    "exponential": (lambda rng: rng.exponential(size=COUNT), (0, INF, (), 0)),
    "lognormal": (lambda rng: rng.lognormal(size=COUNT), (0, INF, (), 0)),
    "clipped": (lambda rng: rng.normal(size=COUNT).clip(-0.5, 2), (-0.5, 2, (-0.5, 2), 0)),
    "sparse": (
        lambda rng: rng.normal(size=COUNT) * (rng.random(COUNT) < 0.5),
        (-INF, INF, (0,), 0),
    ),
    "partly_rounded": (
        lambda rng: np.r_[rng.normal(0, 9, COUNT).round(), rng.normal(0, 9, COUNT)],
        (-INF, INF, (), 0),
    ),
    "counts": (lambda rng: rng.poisson(2, COUNT), (0, INF, (), 1)),
    "large_counts": (lambda rng: rng.poisson(1e4, 300), (-INF, INF, (), 1)),
    "rounded": (lambda rng: rng.normal(size=COUNT).round(2), (-INF, INF, (), 0.01)),
    "binary": (lambda rng: rng.integers(2, size=COUNT), (0, 1, (), 1)),
    "rain": (lambda rng: 0.05 * rng.normal(0, 9, COUNT).clip(0).round(), (0, INF, (0,), 0.05)),
    "constant": (lambda rng: np.full(20, 7.0), (7, 7, (7,), 0)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_inferred_support_is_the_true_one(name, seed):
    generate, expected = CASES[name]
    (channel,) = infer_support(generate(np.random.default_rng(seed))[:, None]).channels
    assert (channel.low, channel.high, channel.atoms, channel.step) == expected


def test_gaussian_entries_rarely_get_a_bound():
    support = infer_support(np.random.default_rng(0).normal(size=(1000, 500)))
    assert np.isfinite([support.low, support.high]).sum() <= 2


def test_peaks_of_smooth_fields_are_no_bounds():
    noise = np.random.default_rng(0).normal(size=(4, 256, 256, 1))
    assert infer_support(ndimage.gaussian_filter(noise, (0, 30, 30, 0))).is_unrestricted


def test_scaled_and_pooled_bytes_have_their_range_and_step():
    pixels = np.random.default_rng(0).normal(100, 60, (500, 64, 4)).clip(0, 255).round()
    pixels[:, :9], pixels[0, 9] = 0, 255
    targets = (pixels.astype("float32") / 127.5 - 1).mean(-1, keepdims=True)
    (channel,) = infer_support(targets).channels
    assert (channel.low, channel.high, channel.atoms) == (-1, 1, (-1,))
    assert channel.step == pytest.approx(1 / 510, rel=1e-6)


def test_each_channel_has_its_own_support_and_nan_is_ignored():
    rng = np.random.default_rng(0)
    targets = np.c_[rng.uniform(0, 1, COUNT), rng.normal(size=(COUNT, 2))]
    targets[::7] = np.nan
    assert str(infer_support(targets)) == "[0] from 0 to 1; [1 to 2] unbounded"


def test_stated_values_replace_inferred_ones():
    counts = np.random.default_rng(0).poisson(2, (COUNT, 2))
    support = infer_support(counts, ([-1, -np.inf], None), quantization_step=[0, 0.5], atoms=[3])
    assert support.channels == (
        ChannelSupport(-1, INF, (3,), 0),
        ChannelSupport(-INF, INF, (3,), 0.5),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": (None, [9, 4])}, "span 1 to 5 in channel 1"),
        ({"bounds": (np.zeros(3), None)}, "each of the 2 channels"),
        ({"quantization_step": 0.3}, "Received: 0.3"),
        ({"quantization_step": -1}, "Received: -1"),
    ],
)
def test_contradicted_arguments_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        infer_support(np.arange(6.0).reshape(3, 2), **arguments)


def test_snap_maps_each_interval_to_its_value():
    channels = [ChannelSupport(-5, 9, (1, 2)), ChannelSupport(step=0.5, origin=0.25)]
    support = Support.deserialize(
        json.loads(json.dumps(Support(channels).get_config(), allow_nan=False))
    )
    values = np.array([[0.5, 0.25], [1, -1.75], [1.5, 0.75], [2, 0.25], [9, 0.25]], "float32")
    half_widths = support.compute_half_widths(values, np)
    np.testing.assert_array_equal(half_widths.T, [[0, 0.5, 0, 0.5, 0], [0.25] * 5])
    for fraction in (-0.99, 0, 0.99):
        continuous = support.expand(values, np) + fraction * half_widths
        np.testing.assert_array_equal(support.snap(continuous, np), values)
    assert support.snap(np.float32([[-99, 0.4]]), np).tolist() == [[-5, 0.25]]
