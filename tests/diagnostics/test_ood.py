import numpy as np
import pytest
from scipy import ndimage, stats

from keras_cycle.diagnostics import OODDetector

pytestmark = pytest.mark.filterwarnings("error")


def create_images(count, side=12, seed=0):
    """Returns smooth blobs on a background of zero."""
    noise = np.random.default_rng(seed).normal(size=(count, side + 8, side + 8))
    return 5 * ndimage.gaussian_filter(noise, (0, 1.5, 1.5), mode="wrap")[:, :side, :side].clip(0)


@pytest.fixture(scope="module")
def detector():
    return OODDetector.fit(create_images(500), create_images(999, seed=1))


def test_ordinary_measurements_get_uniform_p_values_in_any_batch(detector):
    images = create_images(500, seed=2)
    p_values = detector.compute_p_values(images)
    assert stats.kstest(p_values, "uniform").statistic < 0.08
    assert detector.compute_p_values(images[7:8]) == p_values[7]


@pytest.mark.parametrize("side", [8, 12, 40])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda images: images + np.random.default_rng(0).normal(0, 0.4, images.shape),
        lambda images: 4 - images,
        lambda images: 255 * images,
    ],
    ids=["noisy", "inverted", "other units"],
)
def test_corrupted_measurements_of_any_size_are_flagged(detector, corrupt, side):
    images = create_images(100, 40, seed=2)[:, :side, :side]
    assert (detector.compute_p_values(corrupt(images)) < 0.02).mean() > 0.85
    assert (detector.compute_p_values(images) < 0.02).mean() < 0.1


def test_scalar_between_two_modes_gets_the_smallest_p_value():
    rng = np.random.default_rng(0)
    values = rng.choice([-5, 5], (599, 1)) + rng.uniform(-1, 1, (599, 1))
    detector = OODDetector.fit(values[:500], values[500:])
    outlier, ordinary = detector.compute_p_values(np.array([[0.0], [5.0]]))
    assert outlier == pytest.approx(1 / 100) and ordinary > 0.05


def test_complex_missing_and_constant_measurements_are_accepted():
    spectra = np.fft.fft2(create_images(300))
    spectra[:, 0], spectra[::2] = np.nan, 0
    detector = OODDetector.fit(spectra[:100], spectra[100:200], "YX")
    p_values = detector.compute_p_values(spectra[200:])
    assert (p_values[::2] == 1).all() and (p_values < 0.05).mean() < 0.15
    assert (detector.compute_p_values(1j * 20 * spectra[201::2]) < 0.02).all()
