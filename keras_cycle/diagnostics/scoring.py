"""Proper scores and summaries of a sampler's accuracy, with standard errors."""

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.axes import AxisSpec
from keras_cycle.diagnostics.cases import Batch, Cases
from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.ranks import Ranks


def scores(
    targets: ArrayLike,
    draws: ArrayLike,
    *,
    axes: str | AxisSpec | None = None,
    mask: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> dict[str, Estimate]:
    """Scores draws against their targets, in the data's units. No tests are run.

    >>> result = scores(targets=[[0.0], [0.0]], draws=[[[1.0], [3.0]], [[-1.0], [1.0]]])
    >>> result["crps"].value
    0.5

    Args:
        targets: The true values, `(cases, ...)`.
        draws: The sampler's draws, `(cases, draws, ...)`.
        axes: The axes of one target, as for `audit`. They say how a mask without channels
            applies; the scores do not depend on them.
        mask: True where a target's value is missing. NaN in `targets` needs no mask.
        groups: A label per case; cases that share one are not independent.

    Returns:
        `crps`: the continuous ranked probability score per value, unbiased. Lower is better.
        `energy`: the energy score per case, unbiased. Lower is better.
        `rmse`: the root mean squared error of the draws' mean.
        `spread_skill`: the draws' spread over that error, corrected for their number. Ideally 1.
        `rank_gap`: how far from uniform the target's rank is, by distance to the mean of target
            and draws together. Ideally 0.
        `diversity`: the root mean squared difference between two draws, per value.
    """
    cases = Cases(targets, draws, mask, groups, axes)
    accumulator = ScoreAccumulator(cases)
    for batch in cases.iterate_batches(cases.usable_indices):
        accumulator.update(batch)
    return accumulator.compute_scores()


class ScoreAccumulator:
    """Accumulates the scores batch by batch, so that the audit reads its input once."""

    def __init__(self, cases: Cases) -> None:
        self._cases = cases
        self._sums = np.zeros((5, len(cases)))
        self._ranks: list[Ranks] = []

    def update(self, batch: Batch) -> None:
        """Scores one batch of cases."""
        case_count, num_draws = len(batch.case_indices), self._cases.num_draws
        members = batch.members.reshape(case_count, 1 + num_draws, -1)
        errors = members[:, 1:] - members[:, :1]
        mean_error = errors.mean(1)
        squared_error = np.vecdot(mean_error, mean_error)
        squared_distances = np.vecdot(errors, errors)

        # Sorting turns the sum over pairs of draws into a weighted sum.
        sorted_errors = errors.swapaxes(1, 2).copy()
        sorted_errors.sort()
        weights = np.arange(1 - num_draws, num_draws, 2) / (num_draws * (num_draws - 1))
        crps = -(sorted_errors.sum(1) @ weights)
        crps += np.abs(sorted_errors, out=sorted_errors).sum((1, 2)) / num_draws

        # From the mean of target and draws together, where the target's error is zero.
        centre = mean_error * (num_draws / (num_draws + 1))
        shifts = squared_distances - 2 * np.vecdot(errors, centre[:, None])
        self._ranks.append(Ranks.from_values(np.insert(shifts, 0, 0, axis=1), batch.case_indices))

        errors -= mean_error[:, None]
        variance = np.vecdot(errors, errors).sum(1) / (num_draws - 1)
        compared_count = batch.thin_draws().members.shape[1] - 1
        if compared_count < num_draws:
            errors = errors[:, np.linspace(0, num_draws - 1, compared_count).astype(int)]
        pair_distances = np.sqrt(compute_squared_distances(errors @ errors.swapaxes(1, 2)))
        pair_count = compared_count * (compared_count - 1)
        energy = np.sqrt(squared_distances).mean(1) - pair_distances.sum((1, 2)) / (2 * pair_count)

        value_counts = (~batch.missing).reshape(case_count, -1).sum(1)
        self._sums[:, batch.case_indices] = crps, energy, squared_error, variance, value_counts

    @property
    def case_crps(self) -> np.ndarray:
        """Each case's CRPS, summed over its values."""
        return self._sums[0]

    def compute_scores(self) -> dict[str, Estimate]:
        """Returns the scores of all cases, once each has been added."""
        crps, energy, squared_error, variance, value_counts = self._sums
        groups, inflation = self._cases.groups, 1 + 1 / self._cases.num_draws
        return {
            "crps": Estimate.from_ratio(crps, value_counts, groups),
            "energy": Estimate.from_ratio(energy, value_counts > 0, groups),
            "rmse": Estimate.from_ratio(squared_error, value_counts, groups).sqrt(),
            "spread_skill": Estimate.from_ratio(variance * inflation, squared_error, groups).sqrt(),
            "rank_gap": Ranks.concatenate(self._ranks).compute_gap(groups),
            "diversity": Estimate.from_ratio(2 * variance, value_counts, groups).sqrt(),
        }


def compute_squared_distances(gram: np.ndarray) -> np.ndarray:
    """Returns pairwise squared distances from inner products, both `(cases, members, members)`."""
    norms = gram.diagonal(axis1=1, axis2=2)
    return np.maximum(norms[:, :, None] + norms[:, None] - 2 * gram, 0)
