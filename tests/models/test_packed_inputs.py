"""Missing values and covariates, from `build` to `sample`."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_cycle as kc
from keras_cycle.operators import Downsample, Inpainting

pytestmark = pytest.mark.backend

RNG = np.random.default_rng(0)
IS_LAND = np.add(*np.indices((8, 12))) < 5
FIELDS = RNG.normal(size=(3, 40, 8, 12)).astype("float32")
TOPOGRAPHY, SEASONS = RNG.normal(size=(8, 12)), RNG.normal(size=40)
PREVIOUS = np.where(IS_LAND, np.nan, FIELDS[0])
MAPS = 290 + PREVIOUS + 0.05 * FIELDS[1]
COARSE = Downsample(2)(MAPS)


def build(*arrays, recipe="flow-matching", **arguments):
    return kc.build(recipe, *arrays, preset="tiny", seed=0, **arguments)


@pytest.fixture(scope="module", params=["flow-matching", "autoregressive"])
def ocean_model(request):
    covariates = [PREVIOUS, TOPOGRAPHY, SEASONS]
    model = build(COARSE, MAPS, recipe=request.param, operator=Downsample(2), covariates=covariates)
    history = model.fit(COARSE, MAPS, covariates=covariates[::2], validation_split=0.3, verbose=0)
    assert np.isfinite(list(history.history.values())).all()
    return model


@pytest.fixture(scope="module")
def ocean_draws(ocean_model):
    return ocean_model.sample(COARSE[:4], 8, seed=0, covariates=[PREVIOUS[:4], SEASONS[:4]])


def test_draws_are_missing_on_land_and_match_the_valid_block_means(ocean_draws):
    assert (np.isnan(ocean_draws) == IS_LAND).all()
    for draws, measurement in zip(ocean_draws, COARSE, strict=False):
        np.testing.assert_allclose(Downsample(2)(draws), [measurement] * 8, atol=1e-4)


def test_covariate_explains_the_detail(ocean_draws):
    # Without it, the error within a block would be sqrt(3 / 4).
    assert np.nanstd(ocean_draws.mean(axis=1) - MAPS[:4]) < 0.3


def test_saved_model_keeps_its_static_arrays(ocean_model, ocean_draws, tmp_path):
    ocean_model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    draws = model.sample(COARSE[:4], 8, seed=0, covariates=[PREVIOUS[:4], SEASONS[:4]])
    np.testing.assert_array_equal(draws, ocean_draws)
    np.testing.assert_allclose(model.frame.packing.static_arrays["1"][0, ..., 0], TOPOGRAPHY)


@pytest.mark.parametrize(
    ("measurements", "covariates", "cause"),
    [
        (COARSE, [], r"--covariates\) must give .*: 2, or 3 with the static ones. Received: 0"),
        (COARSE, [SEASONS, PREVIOUS], "covariate 0 must be a field of 8 x 12 with 1 channel"),
        (COARSE, [PREVIOUS[:7], SEASONS], "one for each of the 40 cases"),
        (COARSE, [PREVIOUS, np.nan * SEASONS], r"covariates\[1\] must have no missing values"),
        (np.nan * COARSE[:1], [PREVIOUS[0], SEASONS[:1]], "only missing values in case 0"),
    ],
)
def test_wrong_inputs_of_sample_are_refused(ocean_model, measurements, covariates, cause):
    with pytest.raises(ValueError, match=cause):
        ocean_model.sample(measurements, covariates=covariates)


def test_model_of_complete_data_refuses_gaps_and_covariates():
    model = build(FIELDS[0], FIELDS[1])
    with pytest.raises(ValueError, match="measurements must have no missing values"):
        model.sample(PREVIOUS)
    with pytest.raises(ValueError, match="targets must have no missing values"):
        model.fit(FIELDS[0], np.ma.masked_invalid(PREVIOUS))
    with pytest.raises(ValueError, match=r"in the same order: 0\. Received: 1"):
        model.sample(FIELDS[0], covariates=SEASONS)


def test_missing_values_are_left_out_of_scaling_and_losses():
    targets = np.where(RNG.random(FIELDS[1].shape) < 0.5, np.nan, 7 + 3 * FIELDS[1])
    model = build(FIELDS[0], targets, recipe="invertible")
    expected = [np.nanmean(targets), np.nanstd(targets)]
    np.testing.assert_allclose(model.frame.target_scaling.ravel(), expected, rtol=1e-5)
    inputs = model.pack_inputs(FIELDS[0], targets=targets)[:]
    losses = [
        model.evaluate(inputs, np.nan_to_num(targets, nan=fill), verbose=0) for fill in (0, 50)
    ]
    assert losses[0] == losses[1]
    draws = model.sample(FIELDS[0], 8, seed=0)
    assert draws.std() == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("recipe", ["flow-matching", "autoregressive", "calibrated-cycle", "cvae"])
def test_draws_keep_the_observed_values(recipe):
    signals = FIELDS[0].reshape(40, 96).cumsum(axis=1)
    measurements = Inpainting(10).with_axes("X")(signals, seed=0)
    model = build(measurements, signals, recipe=recipe, axes="X")
    draws = model.sample(measurements, 2, seed=0).swapaxes(0, 1)
    is_observed = ~np.isnan(measurements)
    assert (draws == measurements)[:, is_observed].all()
    assert np.isfinite(draws).all() and (draws[0] != draws[1])[~is_observed].all()


@pytest.mark.parametrize("recipe", ["flow-matching", "autoregressive"])
def test_bounded_draws_match_the_valid_block_means(recipe):
    targets = np.clip(PREVIOUS, 0, 1)
    measurements = Downsample(2)(targets)
    model = build(measurements, targets, recipe=recipe, operator=Downsample(2))
    draws = model.sample(measurements, 1)[:, 0]
    assert (np.nanmin(draws), np.nanmax(draws)) == (0, 1)
    np.testing.assert_allclose(Downsample(2)(draws), measurements, atol=1e-5)


@pytest.mark.parametrize(
    ("axes", "measurement_shape", "target_shape", "covariate_shape"),
    [
        ("F", (3,), (5,), (2,)),
        ("CYX", (2, 2, 3), (2, 4, 6), (3, 4, 6)),
        ("ZYX", (1, 4, 6), (2, 4, 6), (1, 4, 6)),
        ("YX", (5,), (4, 6), (4, 6)),
        ("YX", (3, 5), (4, 6), (4, 6)),
    ],
)
def test_every_layout_restores_its_targets(axes, measurement_shape, target_shape, covariate_shape):
    measurements, targets, covariates = (
        np.where(RNG.random((40, *shape)) < 0.05, np.nan, RNG.normal(size=(40, *shape)))
        for shape in (measurement_shape, target_shape, covariate_shape)
    )
    model = build(measurements, targets, axes=axes, covariates=covariates)
    inputs = model.pack_inputs(measurements, covariates, targets)[:]
    assert inputs.shape[1:] == model.packed_shape
    values = model.preprocess_inputs(inputs, targets)
    assert all(np.isfinite(ops.convert_to_numpy(value)).all() for value in values.values())
    restored = ops.convert_to_numpy(model.postprocess_outputs(inputs, values["target"]))
    np.testing.assert_allclose(restored, targets, atol=1e-5)


def test_model_of_patches_tiles_large_inputs_with_their_covariates():
    model = build(COARSE, MAPS, operator=Downsample(2), covariates=PREVIOUS, patches=True)
    previous = RNG.normal(size=(1, 8, 401))
    previous[..., 333:350] = np.nan
    targets = 290 + previous[..., :400]
    draws = model.sample(Downsample(2)(targets), 4, seed=0, covariates=previous)
    assert (
        np.isnan(draws[..., 334:350]).all()
        and np.isfinite(np.delete(draws, np.s_[334:350], -1)).all()
    )
    assert np.nanstd(draws.mean(axis=1) - targets) < 0.3
