"""Conformal risk control of pointwise intervals, for one number of draws.

Each value has nested intervals, indexed by a half-width. Up to the extreme draws it counts ranks
from the median, so intervals follow skewed draws and atoms. Beyond them it counts spreads. A
target's conformity score is the half-width of the narrowest interval that holds it.

Reference: Angelopoulos, Bates, Fisch, Lei and Schuster, "Conformal risk control", 2022.
"""

import dataclasses
from typing import Self

import numpy as np

LEVELS = np.concatenate([np.arange(1, 95) / 100, np.arange(950, 1001) / 1000])

_ROUNDING_TOLERANCE = 1e-9
_MAX_STRATA = 10
_VALUES_PER_STRATUM, _MIN_VALUES_PER_STRATUM = 100, 20


@dataclasses.dataclass(frozen=True)
class IntervalTable:
    """The calibrated half-width of each stratum at each of `LEVELS`.

    Attributes:
        edges: The largest spread in each stratum, `(strata,)`. It is infinite from the last on.
        typical_spreads: Each stratum's mean spread, or 1 if that is zero.
        half_widths: Shaped `(strata, levels)`.
    """

    edges: np.ndarray
    typical_spreads: np.ndarray
    half_widths: np.ndarray

    @classmethod
    def fit(cls, targets: np.ndarray, draws: np.ndarray, groups: np.ndarray) -> Self:
        """Calibrates on finite `targets` and their `groups`, `(values,)`, and `(values, draws)`."""
        draws, spreads = _sort_draws(draws)
        edges = _choose_edges(spreads)
        strata = np.searchsorted(edges, spreads)
        selections = [strata == stratum for stratum in range(strata.max() + 1)]
        typical_spreads = np.ones(_MAX_STRATA)
        typical_spreads[: len(selections)] = [spreads[rows].mean() or 1 for rows in selections]
        units = spreads + typical_spreads[strata]
        scores = np.maximum(
            _compute_upper_scores(targets, draws, units),
            _compute_upper_scores(-targets, -draws[:, ::-1], units),
        ).clip(0)

        half_widths = np.zeros((_MAX_STRATA, len(LEVELS)))
        for stratum, rows in enumerate(selections):
            half_widths[stratum] = _control_risk(scores[rows], groups[rows])
        # At levels for which a stratum has too few groups, the guarantee is for all strata at once.
        min_group_count = min(len(np.unique(groups[rows])) for rows in selections)
        is_pooled = _has_guarantee(len(np.unique(groups))) & ~_has_guarantee(min_group_count)
        half_widths = np.maximum(half_widths, is_pooled * _control_risk(scores, groups))
        rounded = half_widths.astype(np.float32)
        rounded = np.where(rounded < half_widths, np.nextafter(rounded, np.inf), rounded)
        return cls(edges, typical_spreads, rounded)

    def compute_ends(self, draws: np.ndarray, level_index: int) -> np.ndarray:
        """Maps `(..., draws)` to the lower and upper ends, `(2, ...)`: NaN if a draw is NaN."""
        with np.errstate(invalid="ignore"):
            draws, spreads = _sort_draws(draws)
            strata = np.searchsorted(self.edges, np.nan_to_num(spreads))
            half_widths = self.half_widths[strata, level_index].astype(float)
            units = spreads + self.typical_spreads[strata]
            lower = -_compute_upper_ends(half_widths, -draws[..., ::-1], units)
            return np.stack([lower, _compute_upper_ends(half_widths, draws, units)]) + 0.0


def find_level_index(confidence_level: float) -> int:
    """Returns the index of the lowest of `LEVELS` that is at least `confidence_level`."""
    if not 0 < confidence_level < 1:
        raise ValueError(
            f"`confidence_level` must be in (0, 1), such as 0.9. Received: {confidence_level}"
        )
    return int(np.searchsorted(LEVELS, confidence_level - _ROUNDING_TOLERANCE))


def count_required_groups(levels: np.ndarray) -> np.ndarray:
    """Returns the number of independent cases that a guarantee takes: 9 at a level of 0.9."""
    with np.errstate(divide="ignore"):
        return np.ceil(levels / (1 - levels) - _ROUNDING_TOLERANCE)


def _has_guarantee(group_count: int) -> np.ndarray:
    return group_count >= count_required_groups(LEVELS)


def _control_risk(scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns a half-width for each level: the plain quantile where there are too few groups."""
    _, labels, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # A new group may miss with all its values, and the calibration groups must make up for that.
    levels = np.where(_has_guarantee(len(sizes)), LEVELS * (1 + 1 / len(sizes)), LEVELS)
    levels = levels - _ROUNDING_TOLERANCE
    # The guarantee weights each group equally, and a count of missed values weights each value.
    return np.maximum(
        np.quantile(scores, levels, method="inverted_cdf", weights=1 / sizes[labels]),
        np.quantile(scores, levels, method="inverted_cdf"),
    )


def _sort_draws(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(..., draws)` sorted, and their standard deviation: exactly 0 if all are equal."""
    draws = draws.astype(float, order="C")
    draws.sort()
    return draws, (draws - draws[..., :1]).std(axis=-1)


def _choose_edges(spreads: np.ndarray) -> np.ndarray:
    """Divides `spreads` into strata of equal size. Those after a large atom share what is left."""
    edges = np.full(_MAX_STRATA, np.inf)
    for index in range(_MAX_STRATA - 1):
        count = min(len(spreads) // _VALUES_PER_STRATUM, _MAX_STRATA - index)
        edge = np.quantile(spreads, 1 / max(count, 2), method="inverted_cdf")
        spreads = spreads[spreads > edge]
        if (index and count < 2) or len(spreads) < _MIN_VALUES_PER_STRATUM:
            break
        edges[index] = edge
    return edges


def _compute_upper_scores(targets: np.ndarray, draws: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Returns the smallest half-width at which `_compute_upper_ends` reaches each target."""
    draw_count = draws.shape[-1]
    below_counts = (draws < targets[:, None]).sum(axis=1)
    below, above = _take_neighbors(draws, (below_counts - 1).clip(0))
    steps = np.where(above > below, above - below, units)
    ranks = np.where(below_counts > 0, below_counts - 1 + (targets - below) / steps, 0)
    return ranks - (draw_count - 1) / 2


def _compute_upper_ends(
    half_widths: np.ndarray, draws: np.ndarray, units: np.ndarray
) -> np.ndarray:
    max_rank = draws.shape[-1] - 1
    ranks = max_rank / 2 + half_widths
    indices = ranks.clip(max=max_rank).astype(int)
    below, above = _take_neighbors(draws, indices)
    ends = below + (ranks - indices) * np.where(indices < max_rank, above - below, units)
    return np.where(np.isfinite(units), ends, np.nan)


def _take_neighbors(draws: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns the draws at `indices` and the next ones, `(2, ...)`. The last draw is repeated."""
    pairs = (indices[..., None] + [0, 1]).clip(max=draws.shape[-1] - 1)
    return np.moveaxis(np.take_along_axis(draws, pairs, axis=-1), -1, 0)
