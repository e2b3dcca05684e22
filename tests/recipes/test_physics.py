"""Models whose conditioner runs their linear operator."""

import keras
import numpy as np
import pytest
from scipy import ndimage

import keras_cycle as kc
from keras_cycle.layers import regularized_inverse
from keras_cycle.operators import (
    Blur,
    Compose,
    Downsample,
    Fourier,
    Matrix,
    Operator,
    PSFBlur,
    Radon,
)
from keras_cycle.registry import pseudoinverse

RNG = np.random.default_rng(0)
MASK = np.tile(RNG.random(20) < 0.3, (18, 1))


class Projections(Operator):
    """Linear, but with no adjoint, and in NumPy only."""

    def forward(self, targets):
        return np.fft.rfft(np.concatenate([targets.sum(1), targets.sum(2)], axis=1))


class Squares(Projections):
    def forward(self, targets):
        return super().forward(targets**2)


def create_targets(*shape):
    noise = np.random.default_rng(1).normal(size=(24, *shape))
    return 50 + 100 * ndimage.gaussian_filter(noise, (0, *[1] * len(shape)))


def build(operator, targets, axes=None, **options):
    measurements = (operator.with_axes(axes) if axes else operator)(targets, seed=0)
    options = {"preset": "tiny", "conditioner_blocks": 2, "seed": 0, **options}
    model = kc.build(
        "flow-matching", measurements, targets, operator=operator, axes=axes, **options
    )
    return model, measurements


@pytest.mark.backend
@pytest.mark.parametrize("operator", [Fourier(MASK), Projections()])
def test_trained_draws_match_the_measurement_after_loading(operator, tmp_path):
    targets = create_targets(18, 20)
    model, measurements = build(operator, targets)
    model.fit(measurements, targets, batch_size=8, validation_split=0.25, verbose=0)
    model.save(tmp_path / "model.keras")
    draws = kc.load(tmp_path / "model.keras").sample(measurements[:2], 2, seed=0)
    np.testing.assert_allclose(draws, model.sample(measurements[:2], 2, seed=0), atol=1e-3)
    tolerance = 1e-5 * abs(measurements).max()
    np.testing.assert_allclose(operator(draws[:, 0]), measurements[:2], atol=tolerance)
    assert draws.std(axis=1).mean() > 1


@pytest.mark.parametrize(
    ("operator", "axes", "shape"),
    [
        (Radon(3), "CYX", (2, 13, 11)),
        (Fourier(np.arange(33) % 3 == 1), "X", (33,)),
        (Fourier(RNG.random((8, 8, 8)) < 0.3), "ZYXC", (8, 8, 8, 2)),
        (Compose(PSFBlur(RNG.random((3, 3))), Downsample(2)), "YX", (18, 20)),
        (Matrix(RNG.normal(size=(30, 360))), "YX", (18, 20)),
        (Blur(2.0), "YX", (18, 20)),
    ],
)
def test_draws_match_the_measurement_in_any_layout(operator, axes, shape):
    model, measurements = build(operator, create_targets(*shape), axes)
    draws = model.sample(measurements[:2], 1, seed=0)[:, 0]
    tolerance = 1e-4 * abs(measurements).max()
    np.testing.assert_allclose(operator.with_axes(axes)(draws), measurements[:2], atol=tolerance)


def test_draws_keep_stated_bounds_and_match_the_measurement():
    operator, targets = Fourier(MASK), np.clip(create_targets(18, 20), 30, 80)
    model, measurements = build(operator, targets, bounds=(30, 80))
    draws = model.sample(measurements[:2], 1, seed=0)[:, 0]
    assert (draws.min(), draws.max()) == (30, 80)
    np.testing.assert_allclose(operator(draws), measurements[:2], atol=0.01)


@pytest.mark.parametrize("max_matrix_size", [10**6, pytest.param(0, marks=pytest.mark.backend)])
def test_correction_is_the_ridge_solution_of_the_residual(max_matrix_size, monkeypatch):
    monkeypatch.setattr(pseudoinverse, "_MAX_MATRIX_SIZE", max_matrix_size)
    monkeypatch.setattr(regularized_inverse, "_PROJECTION_STEPS", 16)
    operator, targets = Radon(2, noise=20), create_targets(17, 17)
    measurements = operator(targets, seed=0).astype("float32")
    task = kc.Task(
        measurements[..., None],
        targets[..., None].astype("float32"),
        operator,
        axes=kc.AxisSpec("YX"),
    )
    frame = task.null_space_frame()
    center, scale = frame.target_scaling
    matrix = operator.forward(np.eye(17**2).reshape(-1, 17, 17)).reshape(17**2, -1).T

    def solve_ridge(rows, penalty):
        return np.linalg.solve(matrix.T @ matrix + penalty * np.eye(17**2), (rows @ matrix).T).T

    conditions = frame.condition(keras.ops.array(task.measurements))
    expected = (
        solve_ridge(measurements.reshape(24, -1) - center * matrix.sum(1), frame.penalty) / scale
    )
    np.testing.assert_allclose(
        keras.ops.convert_to_numpy(conditions).reshape(24, -1), expected, atol=1e-3
    )

    consistency, codes = task.fit_baseline(frame), RNG.normal(size=(24, 17**2)).astype("float32")
    corrections = consistency([keras.ops.array(codes.reshape(24, 17, 17, 1)), conditions])
    expected = solve_ridge((expected - codes) @ matrix.T, consistency.penalty)
    np.testing.assert_allclose(
        keras.ops.convert_to_numpy(corrections).reshape(24, -1), expected, atol=0.02
    )


def test_nonlinear_operator_stays_outside_the_model():
    model, _ = build(Squares(), create_targets(18, 20))
    assert type(model.frame) is kc.layers.ScaledFrame


def test_only_a_noise_free_operator_must_agree_with_the_measurements():
    targets = create_targets(18, 20)
    measurements = Blur(1, noise=5)(targets, seed=0)
    model = kc.build("flow-matching", measurements, targets, operator=Blur(1, 0.1), preset="tiny")
    assert model.frame.penalty == pytest.approx(0.25 * 5**2 / targets.var(), rel=0.1)
    with pytest.raises(ValueError, match="state their noise"):
        kc.build("flow-matching", measurements, targets, operator=Blur(1))


def test_covariates_change_draws_that_still_match_the_measurement():
    operator, targets, covariates = Fourier(MASK), create_targets(18, 20), RNG.normal(size=(24, 3))
    model, measurements = build(operator, targets, covariates=covariates)
    model.fit(measurements, targets, covariates=covariates, batch_size=8, verbose=0)
    first, second = (
        model.sample(measurements[:2], 1, seed=0, covariates=sign * covariates[:2])[:, 0]
        for sign in (1, -1)
    )
    assert abs(first - second).max() > 0.01
    np.testing.assert_allclose(operator(first), measurements[:2], atol=0.01)


def test_sinogram_with_swapped_axes_is_refused_with_the_cause():
    operator, targets = Radon(3, noise=1), create_targets(18, 20)
    model, sinograms = build(operator, targets)
    swapped = sinograms.swapaxes(1, 2)
    for action in (
        lambda: kc.data.split(kc.data.pair(targets, swapped, operator=operator)),
        lambda: kc.build("flow-matching", swapped, targets, operator=operator),
        lambda: model.sample(swapped),
    ):
        with pytest.raises(ValueError, match="axes are swapped"):
            action()


@pytest.mark.backend
@pytest.mark.parametrize("sides", [(37,), (9, 14), (5, 6, 7)])
def test_multiscale_conditioner_takes_any_size(sides):
    shape = (*[None] * len(sides), 1)
    network = kc.networks.conditioner(shape, shape, kc.networks.Size(6, 1), 2, multiscale=True)
    inputs = np.zeros((2, *sides, 1), "float32")
    inputs[1, *[0] * len(sides)] = 1
    outputs = network.predict_on_batch(inputs)
    assert outputs.shape == (2, *sides, 4)
    # Its two blocks at full resolution reach 3 samples from the impulse.
    assert abs(outputs[1] - outputs[0])[4:].max() > 0


# Not marked `backend`: JAX takes minutes to compile the conjugate gradients.
def test_operator_too_large_for_a_dense_matrix_trains_and_loads(monkeypatch, tmp_path):
    monkeypatch.setattr(pseudoinverse, "_MAX_MATRIX_SIZE", 0)
    operator, targets = Radon(2), create_targets(2, 13, 12)
    model, measurements = build(operator, targets, "CYX")
    assert np.isfinite(model.train_on_batch(measurements, targets)).all()
    model.save(tmp_path / "model.keras")
    draws = kc.load(tmp_path / "model.keras").sample(measurements[:2], 1, seed=0)[:, 0]
    np.testing.assert_allclose(operator.with_axes("CYX")(draws), measurements[:2], atol=0.5)


@pytest.mark.parametrize("recipe", ["autoregressive", "invertible"])
def test_other_calibrated_recipes_match_the_measurement(recipe):
    operator, targets = Fourier(MASK), np.maximum(create_targets(18, 20), 30)
    measurements = operator(targets)
    model = kc.build(recipe, measurements, targets, operator=operator, preset="tiny")
    assert np.isfinite(model.train_on_batch(measurements, targets)).all()
    draws = model.sample(measurements[:2], 1, seed=0)[:, 0]
    np.testing.assert_allclose(operator(draws), measurements[:2], atol=0.01)
