import numpy as np
import pytest
from keras import ops
from scipy import optimize

import keras_cycle as kc
from keras_cycle.operators import Blur, Downsample, Mask, Matrix
from keras_cycle.support import infer_support

pytestmark = pytest.mark.backend
RANDOM = np.random.default_rng(0)
TARGETS = (1000 + RANDOM.uniform(0, [50, 200], (20, 12, 12, 2))).astype("float32")
EXACT = {
    "haar": Downsample(2),
    "thirds": Downsample(3),
    "mask": Mask(RANDOM.random((12, 12)) < 0.5),
    "matrix": Matrix(RANDOM.normal(size=(30, 288))[[*range(30), 0]]),
}
OTHERS = {"noisy": Downsample(2, noise=1.0), "blur": Blur(1.0)}


def run(method, *arrays):
    return ops.convert_to_numpy(method(*(ops.convert_to_tensor(a, "float32") for a in arrays)))


@pytest.mark.parametrize("kind", ["range_frame", "residual_frame", "null_space_frame"])
@pytest.mark.parametrize("name", EXACT | OTHERS)
def test_restore_inverts_code(name, kind):
    operator = (EXACT | OTHERS)[name]
    measurements = operator(TARGETS, seed=0)
    frame = getattr(kc.Task(measurements, TARGETS, operator), kind)()
    codes = run(frame.code, measurements, TARGETS)
    assert 0.1 < codes.std() < 1.1
    np.testing.assert_allclose(run(frame.restore, measurements, codes), TARGETS, rtol=1e-5)


@pytest.mark.parametrize("bounds", [None, (1000, 1200), (1000, None)])
@pytest.mark.parametrize("name", EXACT)
def test_any_code_reproduces_the_measurement(name, bounds):
    operator = EXACT[name]
    measurements = operator(TARGETS)
    task = kc.Task(measurements, TARGETS, operator, bounds=bounds)
    frame = task.null_space_frame()
    codes = 2 * np.random.default_rng(1).normal(size=(20, *task.shapes(frame)[1]))
    draws = run(frame.restore, measurements, codes)
    np.testing.assert_allclose(
        operator(draws), measurements, atol=2e-6 * np.abs(measurements).max()
    )
    assert (draws.min() >= 1000) == bool(bounds)
    assert (draws.max() <= 1200) == (bounds == (1000, 1200))


@pytest.mark.parametrize("name", EXACT | OTHERS)
def test_targets_moved_beyond_their_bounds_are_restored_to_them(name):
    operator, targets = (EXACT | OTHERS)[name], TARGETS.clip(1010, 1150)
    measurements = operator(targets, seed=0)
    frame = kc.Task(measurements, targets, operator, bounds=(1010, 1150)).null_space_frame()
    moved = run(frame.unclip_targets, targets)
    assert (np.sign(moved - targets) == (targets == 1150) * 1 - (targets == 1010)).mean() > 0.999
    restored = run(frame.restore, measurements, run(frame.code, measurements, moved))
    np.testing.assert_allclose(restored, targets, rtol=1e-5)


def test_bounds_take_the_nearest_block():
    frame = kc.layers.DetailFrame(([0], [1]), ([0], [1]), target_fold=2, bounds=(0, 1))
    block, mean = np.array([1.6, 0.7, -0.4, 0.1]), np.full((1, 1, 1, 1), 0.5)
    nearest = optimize.minimize(
        lambda point: np.square(point - block).sum(),
        np.full(4, 0.5),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda point: point.mean() - 0.5},
    ).x
    restored = run(frame.restore, mean, run(frame.code, mean, block.reshape(1, 2, 2, 1)))
    np.testing.assert_allclose(restored.ravel(), nearest, atol=1e-5)


def test_the_papers_code_is_the_residual_of_the_repeated_measurement():
    targets = np.random.default_rng(0).uniform(-1, 1, (9, 4, 4, 3)).astype("float32")
    targets[0], targets[1] = -1, 1
    measurements = Downsample(2)(targets)
    frame = kc.Task(measurements, targets, Downsample(2)).residual_frame()
    expected = targets - measurements.repeat(2, 1).repeat(2, 2)
    np.testing.assert_allclose(run(frame.code, measurements, targets), expected, atol=1e-6)


def test_noisy_measurements_are_not_taken_for_exact_ones():
    measurements = Downsample(2, noise=3.0)(TARGETS, seed=0)
    with pytest.raises(ValueError, match="state their noise"):
        kc.Task(measurements, TARGETS, Downsample(2)).null_space_frame()


DISCRETE = {
    "steps": (TARGETS * 4).round().clip(4040, 4600) / 4,
    "interior_atom": np.where(RANDOM.random(TARGETS.shape) < 0.4, 1025, TARGETS),
}


@pytest.mark.parametrize("name", ["haar", "mask", "noisy"])
@pytest.mark.parametrize("kind", DISCRETE)
def test_dequantized_targets_are_restored_to_their_support(kind, name):
    operator, targets = (EXACT | OTHERS)[name], DISCRETE[kind]
    measurements = operator(targets, seed=0)
    task = kc.Task(measurements, targets, operator, support=infer_support(targets))
    frame = task.null_space_frame()
    moved = run(frame.unclip_targets, targets)
    assert len(np.unique(moved)) > 0.9 * moved.size
    restored = run(frame.restore, measurements, run(frame.code, measurements, moved))
    np.testing.assert_allclose(restored, targets, rtol=1e-6)


def test_rounded_blocks_match_any_measurement_even_beyond_inferred_bounds():
    targets = DISCRETE["steps"]
    measurements = Downsample(2)(targets)
    task = kc.Task(measurements, targets, Downsample(2), support=infer_support(targets))
    frame = task.null_space_frame()
    codes = np.random.default_rng(1).normal(size=(20, *task.shapes(frame)[1]))
    draws = run(frame.restore, measurements, codes)
    assert (draws % 0.25 == 0).all() and draws.min() == 1010
    for shift in (0, 0.03, -100):
        draws = run(frame.restore, measurements + shift, codes)
        np.testing.assert_allclose(Downsample(2)(draws), measurements + shift, atol=4e-3)
