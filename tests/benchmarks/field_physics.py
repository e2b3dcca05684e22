"""The field benchmark's problems with real measurement physics, and their classical solutions."""

import numpy as np
from field_problems import (
    Problem,
    create_head_volume,
    create_microscopy,
    create_photographs,
    register,
)
from scipy import fft, ndimage
from skimage import transform

from keras_cycle.operators import Blur, Fourier, Radon

SIDE = 64
ANGLES = np.linspace(0, 180, 14, endpoint=False)
# The stack's mean is 11,000, which is then 11 photons.
PHOTON_GAIN = 1000


def read_head_slices(rng):
    """The axial, coronal and sagittal slices of the Colin 27 head, resized to 64 x 64."""
    volume = create_head_volume(rng).targets
    stacks = (np.moveaxis(volume, axis, 0) for axis in range(3))
    slices = np.concatenate(
        [transform.resize(stack, (len(stack), SIDE, SIDE), preserve_range=True) for stack in stacks]
    )
    return slices[slices.any(axis=(1, 2))]


def select_best(estimates, targets):
    """Returns the estimate with the least error, which favours the classical method."""
    return min(estimates, key=lambda estimate: np.linalg.norm(estimate - targets))


@register
def create_mri(rng):
    """A quarter of k-space's lines: the 6 central ones, and 10 others at random."""
    lines = np.arange(SIDE) - SIDE // 2
    is_measured = (lines >= -3) & (lines < 3)
    is_measured[rng.choice(np.flatnonzero(~is_measured), 10, replace=False)] = True

    def fill_with_zeros(measurements, targets):
        spectra = fft.ifftshift(measurements[..., 0] + 1j * measurements[..., 1], (1, 2))
        return abs(fft.fftshift(fft.ifft2(spectra, norm="ortho"), (1, 2)))

    operator = Fourier(np.tile(is_measured, (SIDE, 1)))
    return Problem(
        read_head_slices(rng), operator=operator, solve=fill_with_zeros, max_error_ratio=0.40
    )


@register
def create_ct(rng):
    """14 projections from scikit-image, with noise of 10."""
    slices = read_head_slices(rng)
    sinograms = np.stack([transform.radon(x, ANGLES, circle=False) for x in slices])

    def back_project(measurements, targets):
        return np.stack([transform.iradon(y, ANGLES, SIDE, circle=False) for y in measurements])

    return Problem(
        slices,
        rng.normal(sinograms, 10),
        operator=Radon(len(ANGLES), noise=10),
        solve=back_project,
        max_error_ratio=0.28,
    )


@register
def create_deblurring(rng):
    """The photographs under a Gaussian blur of 1.5 with noise of 2, scored as whole images."""
    photographs, blur = create_photographs(rng), Blur(1.5, noise=2)

    def apply_wiener_filter(measurements, targets):
        """With scikit-image's Laplacian prior, and reflected edges as in the blur."""
        rows, columns = (np.pi * np.arange(side) / side for side in targets.shape[1:])
        gains = np.exp(-(blur.sigma**2) / 2 * np.add.outer(rows**2, columns**2))
        laplacian = 4 - 2 * np.add.outer(np.cos(rows), np.cos(columns))
        spectra = fft.dctn(measurements, axes=(1, 2))
        filters = (
            gains / (gains**2 + balance * laplacian**2) for balance in np.logspace(-4, 1, 31)
        )
        return select_best((fft.idctn(spectra * f, axes=(1, 2)) for f in filters), targets)

    return Problem(
        photographs.targets,
        operator=blur,
        test_targets=photographs.test_targets,
        solve=apply_wiener_filter,
        max_error_ratio=0.75,
        scores_whole_images=True,
    )


@register
def create_denoising(rng):
    """The nuclei with simulated photon noise, as pairs with no operator."""
    targets = create_microscopy(rng).targets

    def apply_gaussian_filter(measurements, targets):
        sigmas = np.geomspace(0.4, 5, 30)
        return select_best(
            (ndimage.gaussian_filter(measurements, s, axes=(1, 2)) for s in sigmas), targets
        )

    measurements = PHOTON_GAIN * rng.poisson(targets / PHOTON_GAIN)
    return Problem(targets, measurements, solve=apply_gaussian_filter, max_error_ratio=0.80)
