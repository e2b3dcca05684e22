"""Flips and rotations of training cases, used only where the data supports them.

A transform is valid if it commutes with the operator, and if a local regression of targets on
measurements, fitted to transformed training cases, predicts the validation cases about as well as
one fitted to the original cases.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.data.local_regression import Batch, LocalRegression
from keras_cycle.data.pairs import Pairs
from keras_cycle.data.storage import select_evenly
from keras_cycle.data.views import View

_MAX_ERROR_RATIO = 1.02
_COMMUTATION_CASES = 16
_MIN_SCALAR_CORRELATION = 0.7


@dataclasses.dataclass(frozen=True, order=True)
class Transform:
    """A symmetry of the grid: a permutation of the spatial axes, followed by flips.

    Attributes:
        permutation: The input axis of each spatial axis of the output.
        flips: Whether each spatial axis of the output is reversed.
    """

    permutation: tuple[int, ...]
    flips: tuple[bool, ...]

    def apply(self, batch: np.ndarray, axes: AxisSpec) -> np.ndarray:
        """Returns a transformed view of `batch`, whose cases have `axes`."""
        spatial_axes = axes.spatial_axes
        permuted = np.moveaxis(batch, [spatial_axes[i] for i in self.permutation], spatial_axes)
        return np.flip(permuted, tuple(itertools.compress(spatial_axes, self.flips)))

    def compose(self, first: Self) -> Transform:
        """Returns the transform that applies `first`, and then this one."""
        flips = zip(self.permutation, self.flips, strict=True)
        return Transform(
            tuple(first.permutation[axis] for axis in self.permutation),
            tuple(first.flips[axis] != flip for axis, flip in flips),
        )


class Augmented(View):
    """`copy_count` copies of `view`, in which each case takes the `transforms` in turn."""

    def __init__(
        self, view: View, axes: AxisSpec, transforms: Sequence[Transform], copy_count: int
    ) -> None:
        self.view, self.axes, self.transforms = view, axes, transforms
        self.shape = (copy_count * len(view), *view.shape[1:])

    def read_cases(self, indices: np.ndarray) -> np.ndarray:
        copy_indices, case_indices = np.divmod(indices, len(self.view))
        batch = np.array(self.view[case_indices])
        choices = (copy_indices + case_indices) % len(self.transforms)
        for choice in set(choices.tolist()):
            rows = choices == choice
            batch[rows] = self.transforms[choice].apply(batch[rows], self.axes)
        return batch


def find_valid_transforms(
    pairs: Pairs, train: Batch, validation: Batch, are_patches: bool
) -> list[Transform]:
    """Returns the group of transforms that the data supports, starting with the identity.

    Args:
        pairs: Supplies the operator.
        train: Some training cases.
        validation: Some validation cases.
        are_patches: Whether the cases are patches. Whole cases may also have a typical layout,
            such as upright faces, which a transform must preserve.
    """
    axes = AxisSpec("ZYXC"[1 - train.targets.ndim :])
    identity = Transform(tuple(range(axes.spatial_rank)), (False,) * axes.spatial_rank)
    regression = LocalRegression(train, validation)
    is_local = pairs.operator is not None or regression.is_local
    if regression.is_exact or not is_local:
        return [identity]
    mean_target = np.ma.masked_invalid(train.targets).mean(axis=0, keepdims=True, dtype=float)
    is_absent = np.ma.getmaskarray(mean_target)
    mean_target = mean_target.filled(np.nanmean(train.targets))

    def compute_layout_error(transform: Transform) -> float:
        return np.nanmean(np.square(validation.targets - transform.apply(mean_target, axes)))

    def is_valid(transform: Transform) -> bool:
        if not (are_patches or np.array_equal(transform.apply(is_absent, axes), is_absent)):
            return False  # It would move the land.
        error = regression.compute_error(lambda batch: transform.apply(batch, axes))
        return _are_close(error, regression.error) and (
            are_patches or _are_close(*map(compute_layout_error, (transform, identity)))
        )

    sides = zip(train.measurements.shape[1:-1], train.targets.shape[1:-1], strict=True)
    generators = [
        transform
        for transform in _list_generators(list(sides))
        if _commutes_with_operator(transform, pairs, train.targets) and is_valid(transform)
    ]
    group = {identity}
    while products := {g.compose(member) for g in generators for member in group} - group:
        group |= products
    return sorted(group)


def are_covariates_scalar(
    pairs: Pairs, targets: np.ndarray, covariates: Sequence[np.ndarray]
) -> bool:
    """Returns whether flips keep the meaning of these cases' covariates, which a wind's changes.

    A field that correlates with the targets point by point must transform as they do.
    """
    targets = pairs.axes.to_canonical(targets, np)
    for covariate, values in zip(pairs.covariates, covariates, strict=True):
        values = covariate.source.get_axes().to_canonical(values, np)
        if covariate.grid != "target" or values.shape[:-1] != targets.shape[:-1]:
            return False
        columns = np.concatenate([values, targets], -1).reshape(
            -1, values.shape[-1] + targets.shape[-1]
        )
        correlations = np.ma.corrcoef(np.ma.masked_invalid(columns), rowvar=False).filled(0)
        strongest = abs(correlations[: values.shape[-1], values.shape[-1] :]).max(axis=1)
        if strongest.min() < _MIN_SCALAR_CORRELATION:
            return False
    return True


def _list_generators(sides: Sequence[tuple[int, int]]) -> list[Transform]:
    """Returns each flip, the flip of all axes, and each swap of two axes with equal `sides`."""
    indices = tuple(range(len(sides)))
    flips = {tuple(index == axis for index in indices) for axis in indices} | {(True,) * len(sides)}
    swaps = [
        tuple({first: second, second: first}.get(index, index) for index in indices)
        for first, second in itertools.combinations(indices, 2)
        if sides[first] == sides[second]
    ]
    return [Transform(indices, flip) for flip in sorted(flips)] + [
        Transform(swap, (False,) * len(sides)) for swap in swaps
    ]


def _are_close(error: float, baseline: float) -> bool:
    # A much lower error is evidence against a symmetry too.
    return max(error, baseline) <= _MAX_ERROR_RATIO * min(error, baseline)


def _commutes_with_operator(transform: Transform, pairs: Pairs, targets: np.ndarray) -> bool:
    if pairs.operator is None:
        return True
    targets = pairs.axes.from_canonical(
        np.nan_to_num(targets[select_evenly(len(targets), _COMMUTATION_CASES)]), np
    )
    expected = transform.apply(pairs.measure(targets), pairs.measurement_axes)
    actual = pairs.measure(np.ascontiguousarray(transform.apply(targets, pairs.axes)))
    tolerance = 1e-4 * np.ptp(expected) + 1e-6 * abs(expected).max()
    return bool(abs(actual - expected).max() <= tolerance)
