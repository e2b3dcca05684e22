"""More training pairs for tomography and MRI: displaced targets, measured again by the operator.

Such an operator does not commute with flips or shifts, so each displaced target poses a new
problem. A network that sees a few hundred images only in their own pose memorises them instead.
"""

import itertools

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.data.augmentation import Transform
from keras_cycle.data.pairs import Pairs
from keras_cycle.data.split_builder import Split
from keras_cycle.data.views import Mapped, Noisy, View
from keras_cycle.operators import LinearOperator

# With more cases, their own pose is worth more than the variety.
_MAX_CASES = 1000
_MIN_SIDE = 32
_COPY_COUNT = 64
_MAX_SHIFT_FRACTION = 1 / 16
# Given measurements are replaced only if their residual is within this factor of the stated noise.
_MAX_NOISE_RATIO = 1.1
_RELATIVE_ROUNDING_ERROR = 1e-5
_COMPARED_CASES = 64


class Displaced(View):
    """Copies of `view`, each flipped, rotated by quarter turns and shifted as its index decides."""

    def __init__(self, view: View, axes: AxisSpec) -> None:
        self.view, self.axes = view, axes
        self.shape = (_COPY_COUNT * len(view), *view.shape[1:])
        self.sides = sides = axes.get_spatial_shape(view.shape[1:])
        self.transforms = [
            Transform(permutation, flips)
            for permutation in itertools.permutations(range(len(sides)))
            if tuple(sides[axis] for axis in permutation) == sides
            for flips in itertools.product((False, True), repeat=len(sides))
        ]

    def read_cases(self, indices: np.ndarray) -> np.ndarray:
        batch = np.array(self.view[indices % len(self.view)])
        for row, index in enumerate(indices):
            rng = np.random.default_rng(index)
            transform = self.transforms[rng.integers(len(self.transforms))]
            case = transform.apply(batch[row, None], self.axes)
            for axis, side in zip(self.axes.spatial_axes, self.sides, strict=True):
                limit = int(side * _MAX_SHIFT_FRACTION)
                shift = rng.integers(-limit, limit, endpoint=True)
                case = case.take(np.arange(side) + shift, axis, mode="clip")
            batch[row] = case[0]
        return batch


def resimulate(pairs: Pairs, train: Split, seed: tuple[int, int]) -> Split | None:
    """Returns the enlarged training split, or `None` if the data or the operator does not suit."""
    operator, target_shape = pairs.operator, train.targets.shape[1:]
    sides = pairs.axes.get_spatial_shape(target_shape)
    if not (
        isinstance(operator, LinearOperator)
        and operator.is_linear
        and len(sides) >= 2
        and min(sides) >= _MIN_SIDE
        and len(train) <= _MAX_CASES
        and not (pairs.covariates or pairs.incomplete_sources)
        and operator.get_strides() is None
        and operator.get_mask(target_shape) is None
        and (pairs.measurements is None or _is_faithful(operator, train.take(_COMPARED_CASES)))
    ):
        return None

    def measure(targets: np.ndarray) -> np.ndarray:
        return pairs.measure(targets).reshape(-1, *train.measurements.shape[1:])

    assert isinstance(train.targets, View)
    targets = Displaced(train.targets, pairs.axes)
    measurements = Mapped(targets, measure)
    return Split(
        Noisy(measurements, operator, seed) if operator.has_noise else measurements, targets
    )


def _is_faithful(operator: LinearOperator, cases: Split) -> bool:
    """Returns whether the stated noise explains how the measurements differ from the operator's."""
    expected = operator.measure_noise_free(cases.targets[:])
    error = np.square(cases.measurements[:].reshape(expected.shape) - expected).mean()
    tolerance = _MAX_NOISE_RATIO**2 * operator.compute_noise_variance(expected).mean()
    return bool(error <= tolerance + _RELATIVE_ROUNDING_ERROR**2 * expected.var())
