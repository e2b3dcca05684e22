"""Each loss and its gradient against NumPy or a closed form."""

import keras
import numpy as np
import pytest
from keras import ops
from scipy import special, stats

from keras_cycle import backend, losses

pytestmark = pytest.mark.backend
RNG = np.random.default_rng(0)


def compute_batch_kl(_, latents):
    mean, spread = latents.mean(0), latents.std(0)
    return np.mean((mean**2 + spread**2 - 1) / 2 - np.log(spread))


def compute_variational_kl(_, moments):
    mean, log_variance = np.split(moments, 2, -1)
    entropy = stats.norm(mean, np.exp(log_variance / 2)).entropy()
    cross_entropy = (np.log(2 * np.pi) + mean**2 + np.exp(log_variance)) / 2
    return (cross_entropy - entropy).sum(-1).mean()


def pool(values, block_shape):
    for axis, factor in enumerate(block_shape, 1):
        values = np.add.reduceat(values, range(0, values.shape[axis], factor), axis) / factor
    return values


def create_consistency_example(factor, block_shape, true_shape, predicted_shape):
    def compute_reference(y_true, y_pred):
        measurements = pool(y_true, block_shape) if true_shape == predicted_shape else y_true
        return abs(pool(y_pred, block_shape) - measurements).mean()

    return losses.DownsampleConsistency(factor), true_shape, predicted_shape, compute_reference


def compute_norms(gradients):
    return np.linalg.norm(gradients.reshape(len(gradients), -1), axis=1)


def create_kernel_score(distance):
    def score(y_true, draws):
        count = draws.shape[1]
        between = distance(draws[:, :, None] - draws[:, None]).sum((1, 2)) / (count * (count - 1))
        return np.mean(distance(draws - y_true[:, None]).mean(1) - between / 2)

    return score


def create_patch_example(shape, window):
    rank = len(window)

    def compute_distance(differences):
        squares, axes = np.square(differences).sum(-1), tuple(range(-rank, 0))
        patches = np.lib.stride_tricks.sliding_window_view(squares, window, axis=axes)
        return np.sqrt(patches.sum(axes)).mean(axes)

    return losses.EnergyScore(2), shape, (2, *shape), create_kernel_score(compute_distance)


IMAGE, POOLED_IMAGE = (4, 4, 2), (2, 2, 2)
EXAMPLES = {
    "batch_kl": (losses.BatchKLDivergence(), (), (3,), compute_batch_kl),
    "variational_kl": (losses.VariationalKLDivergence(), (), (6,), compute_variational_kl),
    "penalty": (
        losses.GradientPenalty(),
        (),
        (2, 1),
        lambda _, g: np.mean((compute_norms(g) - 1) ** 2),
    ),
    "one_sided": (
        losses.GradientPenalty(one_sided=True),
        (),
        (2,),
        lambda _, g: np.mean(np.maximum(compute_norms(g) - 1, 0) ** 2),
    ),
    "wasserstein": (
        losses.Wasserstein(),
        (),
        (1,),
        lambda t, s: -np.mean(np.sign(t - 0.5) * s[:, 0]),
    ),
    "consistency": create_consistency_example(2, (2, 2), POOLED_IMAGE, IMAGE),
    "consistency_full_size": create_consistency_example(2, (2, 2), IMAGE, IMAGE),
    "consistency_signal": create_consistency_example((3,), (3,), (2, 2), (6, 2)),
    "consistency_volume": create_consistency_example((1, 2, 1), (1, 2, 1), (2, 2, 2), (2, 4, 2)),
    "gaussian": (
        losses.GaussianReconstruction(0.5),
        (3,),
        (2, 3),
        lambda t, p: 2 * ((p - t[:, None]) ** 2).sum(-1).mean(),
    ),
    "crps": (
        losses.CRPS(),
        (2,),
        (3, 2),
        create_kernel_score(lambda differences: abs(differences).mean(-1)),
    ),
    "energy": (
        losses.EnergyScore(),
        (2,),
        (3, 2),
        create_kernel_score(lambda differences: np.linalg.norm(differences, axis=-1)),
    ),
    "patches": create_patch_example((3, 3, 2), (2, 2)),
    "patches_signal": create_patch_example((4, 2), (2,)),
    "patches_thin_volume": create_patch_example((1, 3, 2, 1), (1, 2, 2)),
}


def create_arguments(true_shape, predicted_shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=(6, *true_shape)), rng.normal(size=(6, *predicted_shape))


@pytest.mark.parametrize("name", EXAMPLES)
def test_value_and_gradient_match_reference(name):
    loss, *shapes, reference = EXAMPLES[name]
    y_true, y_pred = create_arguments(*shapes)
    assert float(loss(y_true, y_pred)) == pytest.approx(reference(y_true, y_pred), rel=1e-5)

    point = ops.convert_to_tensor(y_pred, "float32")
    gradient = ops.convert_to_numpy(backend.input_gradient(lambda p: loss(y_true, p), point))
    steps = 1e-6 * np.eye(y_pred.size).reshape(-1, *y_pred.shape)
    increments = [reference(y_true, y_pred + h) - reference(y_true, y_pred - h) for h in steps]
    np.testing.assert_allclose(gradient.ravel(), np.array(increments) / 2e-6, atol=2e-5)


@pytest.mark.parametrize("name", EXAMPLES)
def test_sample_weight_of_two_counts_a_case_twice(name):
    loss, *shapes, reference = EXAMPLES[name]
    y_true, y_pred = create_arguments(*shapes)
    weights = np.array([2, 0, 1, 2, 0, 1])
    expected = reference(y_true.repeat(weights, 0), y_pred.repeat(weights, 0))
    weighted = loss(y_true, y_pred, sample_weight=weights.astype("float32"))
    assert float(weighted) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("case_count", [1, 4])
@pytest.mark.parametrize("name", EXAMPLES)
def test_value_and_gradient_are_finite_on_constant_predictions(name, case_count):
    loss, true_shape, predicted_shape, _ = EXAMPLES[name]
    y_true, flat = np.zeros((case_count, *true_shape)), ops.zeros((case_count, *predicted_shape))
    gradient = backend.input_gradient(lambda p: loss(y_true, p), flat)
    assert np.isfinite(float(loss(y_true, flat)))
    assert np.isfinite(ops.convert_to_numpy(gradient)).all()


@pytest.mark.parametrize("case_count", [2, 3, 10, 100, 101, 5000])
def test_batch_kl_subtracts_its_expected_value(case_count):
    expected = (np.log(case_count / 2) - special.digamma((case_count - 1) / 2)) / 2
    latents = RNG.normal(size=(case_count, 2))
    plain = float(losses.BatchKLDivergence()(None, latents))
    corrected = float(losses.BatchKLDivergence(subtract_expected=True)(None, latents))
    assert plain - corrected == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("subtract_expected", [False, True])
def test_batch_kl_is_zero_for_batch_of_one(subtract_expected):
    assert float(losses.BatchKLDivergence(subtract_expected)(None, [[3.0, -2.0]])) == 0


def test_true_moments_minimize_moment_matching():
    y_true = RNG.exponential(2.0, (500, 1))
    moments = ops.convert_to_tensor([y_true.mean(), y_true.std()], "float32")

    def loss(point):
        return losses.MomentMatching()(y_true, ops.ones((500, 1)) * point)

    assert float(loss(moments)) == pytest.approx(y_true.std(), rel=1e-5)
    assert np.abs(ops.convert_to_numpy(backend.input_gradient(loss, moments))).max() < 1e-5


def test_wasserstein_treats_smoothed_labels_as_their_nearest_class():
    assert float(losses.Wasserstein()([0.9, 0.1, -0.9], [[8.0], [3.0], [2.0]])) == pytest.approx(-1)


def test_consistency_accepts_both_resolutions_with_dynamic_sides():
    loss, rng = losses.DownsampleConsistency((1, 2)), np.random.default_rng(0)
    model = keras.Sequential([keras.Input((None, None, 1)), keras.layers.Identity()])
    model.compile(loss=loss)
    for height, width in [(2, 4), (3, 2), (1, 6)]:  # TensorFlow relaxes the shapes on retracing.
        targets, outputs = rng.normal(size=(2, 2, height, width, 1)).astype("float32")
        expected = abs(pool(outputs - targets, (1, 2))).mean()
        for y_true in (targets, pool(targets, (1, 2))):
            assert model.test_on_batch(outputs, y_true) == pytest.approx(expected, rel=1e-5)
            model.reset_metrics()


def test_consistency_raises_value_error_on_incompatible_shapes():
    with pytest.raises(ValueError, match=r"Received: \(1, 4, 4, 1\) and \(1, 1, 1, 1\)"):
        losses.DownsampleConsistency(2)(np.zeros((1, 1, 1, 1)), np.zeros((1, 4, 4, 1)))
