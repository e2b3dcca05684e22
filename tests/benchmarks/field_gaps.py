"""The field benchmark's problems with missing values and covariates."""

import numpy as np
from field_problems import Problem, find_wheel_file, register
from scipy import linalg, ndimage

from keras_cycle.operators import Inpainting


@register
def create_signal_gaps(rng):
    """5,000 draws of a Matern 5/2 process of 128 samples, with a length scale of 12."""
    lags = np.sqrt(5) * np.arange(128) / 12
    covariance = linalg.toeplitz((1 + lags + lags**2 / 3) * np.exp(-lags))
    signals = rng.multivariate_normal(np.zeros(128), covariance, 5000)

    def krige(measurements, _):
        """With the true covariance, this is the exact posterior mean."""
        estimates = measurements.astype(float)
        for estimate, is_observed in zip(estimates, np.isfinite(measurements), strict=True):
            weights = np.linalg.solve(
                covariance[is_observed][:, is_observed], estimate[is_observed]
            )
            estimate[:] = covariance[:, is_observed] @ weights
        return estimates

    return Problem(signals, operator=Inpainting(24), axes="X", solve=krige, max_error_ratio=1.15)


@register
def create_sea_with_land(rng):
    """53 monthly OSTIA maps (Met Office) of 18 x 432, each with the month before it."""
    import h5py

    with h5py.File(find_wheel_file("iris-sample-data", "ostia_monthly.nc")) as file:
        kelvins = np.ma.masked_greater(file["surface_temperature"][:], 1e10)

    def interpolate(measurements, _):
        """Cubic interpolation, after land has taken the nearest sea temperature."""
        options = {"order": 3, "mode": "reflect", "grid_mode": True}
        nearest = (
            ndimage.distance_transform_edt(is_land, return_distances=False, return_indices=True)
            for is_land in np.isnan(measurements)
        )
        pairs = zip(measurements, nearest, strict=True)
        return np.stack([ndimage.zoom(field[*indices], 2, **options) for field, indices in pairs])

    return Problem(
        kelvins[1:],
        factor=2,
        covariates=(kelvins[:-1],),
        scores_whole_cases=True,
        solve=interpolate,
        max_error_ratio=0.7,
    )
