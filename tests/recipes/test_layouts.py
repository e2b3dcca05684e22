"""The calibrated recipes on signals, volumes and channels-first images."""

import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle.models.sampling import inference, tiles
from keras_cycle.operators import Downsample, Mask, Matrix

RNG = np.random.default_rng(0)


def build_randomized(recipe, operator, axes, case_shape, **options):
    """Returns a model whose networks, which start at zero, have an effect; and its data."""
    operator = operator.with_axes(axes)
    targets = np.random.default_rng(1).uniform(100, 300, (12, *case_shape)).astype("float32")
    measurements = operator(targets)
    options |= {"operator": operator, "axes": axes, "preset": "tiny", "seed": 0}
    model = kc.build(recipe, measurements, targets, **options)
    rng = np.random.default_rng(2)
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + 0.05 * rng.normal(size=weight.shape))
    return model, operator, measurements, targets


def assert_draws_match(model, operator, measurements):
    draws = model.sample(measurements, 2, seed=0)
    assert draws.std(axis=1).max() > 10
    np.testing.assert_allclose(
        operator(draws.reshape(-1, *draws.shape[2:])),
        measurements.repeat(2, axis=0),
        atol=1e-5 * np.abs(measurements).max(),
    )


@pytest.mark.backend
@pytest.mark.parametrize(
    ("recipe", "operator", "axes", "case_shape"),
    [
        ("invertible", Downsample(4), "X", (16,)),
        ("flow-matching", Downsample((4, 1, 1)), "ZYX", (8, 3, 2)),
        ("calibrated-cycle", Downsample((1, 2)), "CYX", (2, 4, 6)),
    ],
    ids=["signal", "volume", "channels-first"],
)
def test_model_trains_reloads_and_samples_other_sizes(recipe, operator, axes, case_shape, tmp_path):
    model, operator, measurements, targets = build_randomized(
        recipe, operator, axes, case_shape, patches=True
    )
    assert np.isfinite(model.fit(measurements, targets, verbose=0).history["loss"]).all()
    model.save(tmp_path / "model.keras")
    larger = np.concatenate([measurements[:1], measurements[1:2]], axis=-1)
    assert_draws_match(kc.load(tmp_path / "model.keras"), operator, larger)


@pytest.mark.parametrize(
    ("operator", "axes", "case_shape"),
    [
        (Mask(np.arange(48).reshape(2, 4, 6) % 5 > 1), "CYX", (2, 4, 6)),
        (Mask(np.arange(16) % 3 > 0), "X", (16,)),
        (Matrix(RNG.normal(size=(9, 48))), "CYX", (2, 4, 6)),
        (Matrix(RNG.normal(size=(4, 16))), "X", (16,)),
    ],
    ids=str,
)
def test_masks_and_matrices_follow_the_users_layout(operator, axes, case_shape):
    model, operator, measurements, _ = build_randomized(
        "calibrated-cycle", operator, axes, case_shape
    )
    assert_draws_match(model, operator, measurements)


@pytest.mark.parametrize(("axes", "shape"), [("YX", (171, 6)), ("X", (4201,))])
def test_tiled_invertible_draw_equals_the_untiled_draw(axes, shape, monkeypatch):
    model, *_ = build_randomized("invertible", Downsample(2), axes, (8,) * len(shape), patches=True)
    measurements = RNG.uniform(150, 250, (1, *shape)).astype("float32")
    tiled = model.sample(measurements, 1, seed=0)
    monkeypatch.setitem(tiles.WINDOW_SIZES, len(shape), (10_000,))
    np.testing.assert_allclose(tiled, model.sample(measurements, 1, seed=0), atol=1e-2)


def test_many_input_sizes_compile_few_functions(monkeypatch):
    def count_compilation(*arguments):
        compilations.append(arguments)
        return compile_with_seeds(*arguments)

    model, *_ = build_randomized("calibrated-cycle", Downsample(2), "X", (8,), patches=True)
    compile_with_seeds, compilations = inference.compile_with_seeds, []
    monkeypatch.setattr(inference, "compile_with_seeds", count_compilation)
    for length in range(300, 400):
        assert model.sample(np.full((1, length), 200.0), 1).shape == (1, 1, 2 * length)
    # Two functions for each of four exact lengths, and for an even and an odd standard length.
    assert len(compilations) == 2 * (4 + 2)


@pytest.mark.backend
def test_channels_first_in_the_keras_configuration_changes_no_draw():
    def sample():
        model, _, measurements, _ = build_randomized(
            "flow-matching", Downsample(2), "YXC", (4, 6, 3)
        )
        return model.sample(measurements, 1, seed=0)

    expected = sample()
    keras.config.set_image_data_format("channels_first")
    try:
        np.testing.assert_allclose(sample(), expected, rtol=1e-5)
    finally:
        keras.config.set_image_data_format("channels_last")


def test_build_asks_for_axes_where_the_shape_is_ambiguous():
    signals = RNG.normal(size=(8, 100, 2))
    with pytest.raises(ValueError, match=r"ambiguous.*XC"):
        kc.build("flow-matching", signals[:, ::2], signals)
