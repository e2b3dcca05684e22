"""The few cases that a report shows."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.diagnostics.cases import Cases, to_canonical_members
from keras_cycle.diagnostics.statistics.fixed import DISTANCE
from keras_cycle.diagnostics.statistics.informed import Measurements
from keras_cycle.diagnostics.statistics.ranking import RankStatistics

_CRPS_FRACTIONS = (0.2, 0.4, 0.6, 0.8)
_MAX_ROWS = 9


@dataclasses.dataclass(frozen=True)
class Example:
    """One case, in the canonical layout.

    Attributes:
        label: Names the case by its index.
        members: Its target and draws, `(members, *spatial, channels)`, with NaN where missing.
        measurement: Its measurement, `(*spatial, channels)`.
        axes: The axes of the target.
        measurement_axes: The axes of the measurement.
    """

    label: str
    members: np.ndarray
    measurement: np.ndarray
    axes: AxisSpec
    measurement_axes: AxisSpec


def select_examples(
    cases: Cases, measurements: Measurements, statistics: RankStatistics
) -> list[Example]:
    """Returns copies of cases from easy to hard, then of one whose target is far from its draws.

    The first are quantiles of the CRPS, weighted by the CRPS, so that no blank case is among them.
    """
    ranks = statistics.ranks[DISTANCE]
    crps = statistics.case_crps[ranks.case_indices].clip(0)
    outlier_index = ranks.case_indices[np.lexsort([crps, ranks.below_counts])[-1]]
    order = np.argsort(crps)
    positions = np.searchsorted(crps[order].cumsum(), np.multiply(_CRPS_FRACTIONS, crps.sum()))
    typical_indices = ranks.case_indices[order[np.unique(positions)]]
    indices = np.append(typical_indices[typical_indices != outlier_index], outlier_index)
    labels = [f"case {index}" for index in indices]
    labels[-1] += " (outlier)"
    batch = cases.read_batch(indices).thin_draws()
    np.copyto(batch.members, np.nan, where=batch.missing[:, None])
    members = to_canonical_members(batch.members, cases.axes)
    measured = measurements.axes.to_canonical(measurements.values[indices].astype(np.float64), np)
    return [
        Example(*fields, cases.axes, measurements.axes)
        for fields in zip(labels, members, measured, strict=True)
    ]


def list_rows[View](
    examples: Sequence[Example], views: Sequence[View]
) -> list[tuple[Example, View]]:
    """Pairs each view with as many examples as fit. The last example, the outlier, is kept."""
    return list(itertools.product(examples[-(_MAX_ROWS // len(views)) :], views))
