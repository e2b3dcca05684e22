import numpy as np
import pytest
from keras import ops
from scipy import stats

from keras_cycle import layers

pytestmark = pytest.mark.backend
numpy = ops.convert_to_numpy
CASES = 4000


def follows(values, distribution):
    return stats.kstest(np.ravel(values), distribution.cdf).pvalue > 1e-3


def test_latent_noise_is_standard_normal_and_fresh():
    layer, images = layers.LatentNoise((None, None, 2), seed=0), np.zeros((500, 2, 3, 1))
    first, second = numpy(layer(images)), numpy(layer(images))
    assert first.shape == (500, 2, 3, 2)
    assert follows(first, stats.norm())
    assert not np.array_equal(first, second)


def test_reparameterization_has_the_given_moments():
    moments = np.tile([3.0, np.log(4.0)], (CASES, 1))
    assert follows(numpy(layers.Reparameterize(seed=0)(moments)), stats.norm(3, 2))
    assert (numpy(layers.Reparameterize(sample=False)(moments)) == 3).all()


@pytest.mark.parametrize(("epoch", "share"), [(0, 1.0), (3, 0.25)])
def test_instance_noise_anneals(epoch, share):
    inputs = [np.full((CASES, 1), 5.0), np.full(CASES, float(epoch))]
    noisy = numpy(layers.InstanceNoise(epochs=4, seed=0)(inputs, training=True))
    assert follows(noisy, stats.uniform((1 - share) * 5 - share, 2 * share))


def test_instance_noise_ends_and_is_off_outside_training():
    layer, values = layers.InstanceNoise(epochs=4), np.full((3, 2), 5.0)
    assert (numpy(layer([values, np.full(3, 4.0)], training=True)) == 5).all()
    assert (numpy(layer(values)) == 5).all()


def test_blend_takes_one_uniform_point_for_each_case():
    blend = numpy(layers.RandomBlend(seed=0)([np.full((CASES, 3), 4.0), np.full((CASES, 3), 2.0)]))
    assert np.ptp(blend, axis=1).max() == 0
    assert follows(blend[:, 0], stats.uniform(2, 2))


def test_times_fall_one_in_each_stratum():
    times = numpy(layers.RandomTime(seed=0)(np.zeros((10, 1))))
    assert sorted((10 * times).astype(int)) == list(range(10))
