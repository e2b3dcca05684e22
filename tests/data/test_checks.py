import functools

import numpy as np
import pytest

from keras_cycle import data
from keras_cycle.data import checks, storage
from keras_cycle.operators import Downsample


def create_noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def replace_fraction(values, value, fraction=0.25):
    is_replaced = np.random.default_rng(1).random(values.shape) < fraction
    return np.where(is_replaced, value, values).astype(values.dtype)


def replace_entries(values, *entries):
    for index, value in entries:
        values[index] = value
    return values


def pair_with_itself(values, **arguments):
    return data.pair(values, values, **arguments)


@pytest.mark.parametrize(
    ("targets", "measurements", "cause"),
    [
        (
            replace_entries(create_noise(5, 4), ((1, 0), np.nan), (3, -np.inf)),
            create_noise(5, 2),
            "targets must be finite. Received: 4 infinite",
        ),
        (
            create_noise(5, 4),
            replace_entries(create_noise(5, 2), ((2, 1), np.inf)),
            "measurements must be finite. Received: 1 infinite.*case 2",
        ),
        (np.full((5, 4), 7), create_noise(5, 2), "constant: every value is 7"),
        (np.tile(create_noise(1, 4), (5, 1)), create_noise(5, 2), "all its cases are the same"),
        (1e9 + create_noise(5, 4), create_noise(5, 2), "subtract its offset"),
        (1e20 * create_noise(50, 4), create_noise(50, 2), "too large for float32"),
        (create_noise(0, 4), create_noise(0, 2), "empty"),
        (np.array([["a"]] * 5), create_noise(5, 2), "real numbers"),
        (1j * create_noise(5, 4), create_noise(5, 2), "imaginary parts as channels.*complex128"),
        (
            replace_entries(create_noise(5, 4), (3, np.nan)),
            create_noise(5, 2),
            "only missing values in case 3 of targets",
        ),
    ],
)
def test_invalid_values_are_refused_with_the_cause(targets, measurements, cause):
    with pytest.raises(ValueError, match=cause):
        data.pair(targets, measurements)


def test_masked_array_without_masked_values_is_accepted():
    values = create_noise(5, 4)
    assert pair_with_itself(np.ma.array(values)).digests == pair_with_itself(values).digests


@pytest.mark.parametrize("fraction", [0.25, 0.001])
@pytest.mark.parametrize("fill_value", [1e20, 9.97e36, -1e34, -999, -9999, -999.9, 9999, -32768])
def test_fill_value_is_refused_by_name(fill_value, fraction):
    images = replace_fraction(290 + create_noise(20, 16, 16).astype("f4"), fill_value, fraction)
    with pytest.raises(ValueError) as error:
        data.pair(images, operator=Downsample(2))
    assert f"fill value {fill_value:g}," in str(error.value)
    assert f"Received: {(images == np.float32(fill_value)).sum():,} such" in str(error.value)


@pytest.mark.parametrize(
    "values",
    [
        replace_fraction(abs(2000 * create_noise(20, 16, 16)).astype("int16"), -999),
        replace_fraction(3000 * create_noise(20, 16, 16), -999),
        replace_entries(create_noise(200, 2) * [1e5, 1], (np.s_[:9, 1], 999)),
    ],
    ids=["below a wide range", "inside the range", "in a column of small values"],
)
def test_fill_value_is_found_among_large_values(values):
    with pytest.raises(ValueError, match=r"fill value -?999,"):
        pair_with_itself(values)


NOISE = create_noise(20, 16, 16)


@pytest.mark.parametrize(
    "values",
    [
        np.maximum(NOISE, 0) ** 3,
        replace_fraction(290 + NOISE, 0),
        replace_fraction((120 + 5 * NOISE).astype("uint16"), 65535),
        replace_fraction((40 + 20 * NOISE).astype("int16"), -1024),
        np.where(NOISE > 0, 40, -1000 + 5 * NOISE).astype("int16"),
        np.clip(20_000 * NOISE, -32768, 32767).astype("int16"),
        np.minimum(500 + 400 * NOISE, 999).round(),
        np.exp(6 * NOISE),
        1e9 * (NOISE > 0),
    ],
    ids=[
        *["dry rain", "black background", "saturated background", "CT padding", "CT air"],
        *["clipped audio", "top-coded", "heavy tail", "two levels"],
    ],
)
def test_repeated_real_values_are_not_fill_values(values):
    assert pair_with_itself(values).value_range == (values.min(), values.max())


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 10), (300_000, 0.01)])
@pytest.mark.parametrize(
    ("axes", "shape", "name"),
    [("F", (3,), "Column"), ("YXC", (6, 6, 3), "Channel"), ("CX", (3, 6), "Channel")],
)
def test_channel_unresolved_in_float32_is_refused_by_index(axes, shape, name, offset, scale):
    values = create_noise(30, *shape)
    channel = np.moveaxis(values, 1 if axes == "CX" else -1, 0)[1]
    channel[:] = offset + scale * channel
    with pytest.raises(ValueError, match=f"{name} 1 of targets varies too little for float32"):
        pair_with_itself(values, axes=axes)


def test_constant_channel_and_resolved_offset_are_accepted():
    values = create_noise(30, 3) * [1, 1e-16, 1] + [0, 1, 2026]
    assert pair_with_itself(values).value_range == (values.min(), values.max())


def test_digest_depends_on_values_and_shape_but_not_on_storage(monkeypatch):
    def compute_digest(values):
        return checks.compute_digest(data.from_array(values, "values"))

    values = np.arange(96).reshape(4, 4, 6)
    # As version 0.2.0 stored it in run.json.
    expected = "a55cc80b1d4b02b4dee2ae0b07e6d7bba9e921b447b288322c09fa2ff325c72f"
    assert compute_digest(values) == expected
    assert compute_digest(np.asfortranarray(values, "float32")) == expected
    assert compute_digest(values.reshape(4, 6, 4)) != expected
    assert compute_digest(replace_entries(values.copy(), ((3, 3, 5), 0))) != expected
    small_chunks = functools.partial(storage.iterate_chunks, max_values=13)
    monkeypatch.setattr(checks, "iterate_chunks", small_chunks)
    assert compute_digest(values) == expected
