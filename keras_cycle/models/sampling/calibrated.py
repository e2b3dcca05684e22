"""A model's conformal intervals and out-of-distribution p-values."""

import math
import warnings
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.data.storage import iterate_chunks, select_evenly
from keras_cycle.diagnostics.cases import encode_groups
from keras_cycle.diagnostics.conformal import ConformalCalibrator, subsample_values
from keras_cycle.diagnostics.ood import OODDetector
from keras_cycle.models.inputs import check_arrays
from keras_cycle.models.sampling.posterior import Posterior

_NUM_DRAWS = 32
# The time to sample grows with the pixels: this allows 1,000 cases of 14 x 14.
_MAX_PIXELS, _CASE_COUNT_RANGE = 200_000, (32, 2000)
_VALUES_PER_CALL = 2**24


class CalibratedPosterior(Posterior):
    """A `Posterior` that can be calibrated on held-out cases. Training discards the calibration.

    Attributes:
        conformal_calibrator: The result of `calibrate`, or `None`.
        ood_detector: The same, if `calibrate` was given `training_measurements`.
    """

    conformal_calibrator: ConformalCalibrator | None = None
    ood_detector: OODDetector | None = None

    def calibrate(
        self,
        measurements: Any,
        targets: Any,
        groups: ArrayLike | None = None,
        training_measurements: Any = None,
        seed: int = 0,
        covariates: Any = (),
    ) -> None:
        """Calibrates `predict_interval` and `compute_ood_p_value`. The draws do not change.

        Args:
            measurements: Cases that neither training nor validation has used.
            targets: Their targets.
            groups: A label per case. Cases that share one count as one independent case.
            training_measurements: What `compute_ood_p_value` compares a measurement with.
            seed: Fixes the draws.
            covariates: Those of `measurements`, as for `sample`.
        """
        measurements, targets = check_arrays(self._check_measurements(measurements), targets)
        inputs = self.pack_inputs(measurements, covariates, targets)
        case_shape, rng = targets.shape[1:], np.random.default_rng(seed)
        pixel_count = math.prod(self.axes.get_spatial_shape(case_shape))
        indices = select_evenly(
            len(targets), np.clip(_MAX_PIXELS // pixel_count, *_CASE_COUNT_RANGE)
        )
        labels, batches = encode_groups(groups, len(targets))[indices], []
        for chunk in iterate_chunks(len(indices), (_NUM_DRAWS, *case_shape), _VALUES_PER_CALL):
            draws = self.sample(inputs[indices[chunk]], _NUM_DRAWS, rng)
            batches.append(subsample_values(targets[indices[chunk]], draws, len(indices), rng))
        values, draws = map(np.concatenate, zip(*batches, strict=True))
        if np.isinf(draws).any() or np.isnan(draws).all():
            raise FloatingPointError(
                "Training diverged: the draws for the calibration cases are NaN or infinite."
            )
        self.conformal_calibrator = ConformalCalibrator(self._get_bounds()).fit(
            values, draws, labels
        )
        self.ood_detector = None
        if training_measurements is not None:
            training = self._check_measurements(training_measurements)
            self.ood_detector = OODDetector.fit(training, measurements, self.measurement_axes)

    def predict_interval(
        self,
        measurements: Any,
        confidence_level: float = 0.9,
        num_draws: int = _NUM_DRAWS,
        seed: int | np.random.Generator | None = None,
        covariates: Any = (),
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `lower` and `upper`, each `(cases, *target_shape)`, from a calibrated model.

        It warns if there were too few independent calibration cases to guarantee this level.

        Args:
            measurements: An array, cases first.
            confidence_level: The expected fraction of values inside their interval, ends included.
            num_draws: Draws for each case, from 2. Up to 32, more give narrower intervals.
            seed, covariates: As for `sample`.
        """
        if (calibrator := self.conformal_calibrator) is None:
            raise ValueError(
                "The model has no conformal calibration. Call `model.calibrate(measurements, "
                "targets)` with cases that neither training nor validation has used."
            )
        if limitation := calibrator.describe_limitation(confidence_level):
            warnings.warn(limitation, stacklevel=2)
        draws = self.sample(measurements, num_draws, seed, covariates=covariates)
        return calibrator.compute_interval(draws, confidence_level)

    def compute_ood_p_value(self, measurements: Any) -> np.ndarray:
        """Returns a p-value for each case: small if it is out of the training distribution."""
        if self.ood_detector is None:
            raise ValueError(
                "The model has no out-of-distribution calibration. Call `model.calibrate` with "
                "held-out cases and `training_measurements`."
            )
        return self.ood_detector.compute_p_values(self._check_measurements(measurements))

    def discard_calibration(self) -> None:
        """Forgets the result of `calibrate`, which does not hold once the draws have changed."""
        self.conformal_calibrator = self.ood_detector = None

    def _get_bounds(self) -> list[Any]:
        """Returns the support's minimum and maximum, shaped to broadcast against one target."""
        shape = self.axes.replace_spatial(
            [-1] * len(self.target_shape), [1] * self.axes.spatial_rank
        )
        return [np.reshape(b, shape) if isinstance(b, list) else b for b in self.support.bounds]

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        if self.conformal_calibrator is not None:
            _write_arrays(store, "conformal_", self.conformal_calibrator.to_arrays())
        if self.ood_detector is not None:
            _write_arrays(store, "ood_", self.ood_detector.arrays)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        self.discard_calibration()
        if arrays := _read_arrays(store, "conformal_"):
            self.conformal_calibrator = ConformalCalibrator.from_arrays(arrays)
            self.conformal_calibrator.bounds = self._get_bounds()
        if arrays := _read_arrays(store, "ood_"):
            self.ood_detector = OODDetector(self.measurement_axes, arrays)


def _write_arrays(
    store: MutableMapping[str, np.ndarray], prefix: str, arrays: Mapping[str, np.ndarray]
) -> None:
    for name, array in arrays.items():
        store[prefix + name] = array


def _read_arrays(store: Mapping[str, Any], prefix: str) -> dict[str, np.ndarray]:
    keys = store.keys()  # Keras's store is not iterable.
    return {
        key.removeprefix(prefix): np.asarray(store[key]) for key in keys if key.startswith(prefix)
    }
