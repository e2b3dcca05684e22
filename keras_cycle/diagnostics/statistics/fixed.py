"""The statistics that need no learning. Each gives one number to every member of every case."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from keras_cycle.diagnostics.scoring import compute_squared_distances
from keras_cycle.diagnostics.statistics.deviations import Deviations, divide_no_nan, flatten_members

_MAX_CHANNELS = 12  # Tested one by one; beyond this, only together.
_MAX_OCTAVES = 5
_OUTLIER_RATIO = 1.5  # Times as far from its nearest neighbour as any other member is.
_DUPLICATE_SQUARED_DISTANCE = 1e-5  # A squared distance that float32 cannot tell from zero.
_EXTREME_STEP = 0.05  # Of the spread: overshooting a bound by less than this is no fault.
_RIDGE = 0.02  # Keeps a case's own covariance invertible.
ELEMENT_NAMES = ("value", "sample", "pixel", "voxel")  # By spatial rank.


@dataclasses.dataclass(frozen=True)
class Statistic:
    """A quantity by which the target is ranked among its draws, and what a wrong rank means.

    Attributes:
        name: Completes "the truth's ...".
        family: The kind of fault that it looks for.
        high_diagnosis: The diagnosis when the truth ranks too high.
        low_diagnosis: The diagnosis when the truth ranks too low.
        is_nonspecific: Whether many kinds of fault disturb it, so that it names no cause.
        model_name: For a learned statistic, what was learned.
    """

    name: str
    family: str
    high_diagnosis: str
    low_diagnosis: str
    is_nonspecific: bool = False
    model_name: str = ""

    @classmethod
    def for_level(cls, name: str, family: str = "bias") -> Self:
        """Describes a signed quantity, which the draws may put too low or too high."""
        return cls(name, family, "the draws run too low", "the draws run too high")

    @classmethod
    def for_spread(cls, name: str) -> Self:
        """Describes a distance from the centre of the draws."""
        return cls(name, "spread", "the draws are too narrow", "the draws are too wide")

    @classmethod
    def for_correlation(cls, name: str, between: str) -> Self:
        """Describes a measure of how strongly errors are correlated."""
        weak, strong = (f"{between} vary together too {word}" for word in ("little", "much"))
        return cls(name, "correlation", weak, strong)


type StatisticValues = Iterator[tuple[Statistic, np.ndarray]]

DISTANCE = Statistic.for_spread("distance from the centre")
STANDARDIZED_DISTANCE = Statistic.for_spread("standardised distance from the centre")
TOTAL = Statistic.for_level("total")
KURTOSIS = Statistic(
    "share of error in a few values",
    "tails",
    "the draws' tails are too light",
    "the draws' tails are too heavy",
)
SKEWNESS = Statistic(
    "skewness of error",
    "tails",
    "the draws lack large upward errors",
    "the draws lack large downward errors",
    is_nonspecific=True,
)
NEAREST_NEIGHBOR_DISTANCE = Statistic(
    "distance to the nearest draw",
    "modes",
    "the truth lies where draws are scarce, as when a mode is missing",
    "draws fall where the truth does not, as between modes",
    is_nonspecific=True,
)
NEAREST_NEIGHBOR_OUTLIER = Statistic(
    "lying far from all the draws",
    "modes",
    "the draws sometimes miss the truth altogether, as when a mode is dropped",
    "some draws stray where the truth never is",
)
DUPLICATES = Statistic(
    "number of exact twins",
    "repeats",
    "the draws never hit the truth's exact values",
    "the draws repeat one another",
)
MAHALANOBIS_DISTANCE = Statistic(
    "distance given the case's own covariance",
    "correlation",
    "the truth varies in ways that the draws do not",
    "the draws vary in ways that the truth does not",
    is_nonspecific=True,
)
CONTRAST = Statistic(
    "contrast",
    "measurement",
    "the draws are pulled towards the average target",
    "the draws exaggerate what sets each case apart",
    is_nonspecific=True,
)
ROUGHNESS = Statistic(
    "roughness",
    "correlation",
    "the draws are too smooth",
    "the draws are too rough",
    is_nonspecific=True,
)
MAXIMUM = Statistic(
    "highest value",
    "tails",
    "the draws' peaks are too low",
    "the draws overshoot",
    is_nonspecific=True,
)
MINIMUM = Statistic(
    "lowest value",
    "tails",
    "the draws undershoot",
    "the draws' troughs are too high",
    is_nonspecific=True,
)


def compute_fixed_statistics(deviations: Deviations) -> StatisticValues:
    """Yields each statistic that applies to the data's axes, with values `(cases, members)`."""
    values = flatten_members(deviations.values)
    energy = np.vecdot(values, values)
    yield DISTANCE, np.sqrt(energy)
    yield from _compute_totals(deviations)
    yield from _compute_shape_statistics(deviations.standardized)
    yield CONTRAST, np.vecdot(values, flatten_members(deviations.centre))
    yield from _compute_correlations(deviations, energy)
    if deviations.spatial_axes:
        yield from _compute_scale_statistics(deviations, energy)
        yield from _compute_appearance_statistics(deviations)


def average_blocks(members: np.ndarray, factors: Sequence[int]) -> np.ndarray:
    """Averages blocks of `(cases, members, *spatial, channels)`, dropping incomplete ones."""
    for axis, factor in enumerate(factors, start=2):
        lines = np.moveaxis(members, axis, 0)
        end = len(lines) - len(lines) % factor
        total = functools.reduce(np.add, (lines[start:end:factor] for start in range(factor)))
        members = np.moveaxis(total / factor, 0, axis)
    return members


def _compute_totals(deviations: Deviations) -> StatisticValues:
    means = deviations.exact.mean(deviations.spatial_axes, np.float64, keepdims=True)
    means = flatten_members(deviations.quantize(means))
    channel_count = means.shape[-1]
    yield TOTAL, means.sum(-1)
    if 1 < channel_count <= _MAX_CHANNELS:
        label = "total in channel" if deviations.spatial_axes else "entry"
        for channel in range(channel_count):
            yield Statistic.for_level(f"{label} {channel}"), means[..., channel]


def _compute_shape_statistics(standardized: np.ndarray) -> StatisticValues:
    member_count, value_count = standardized.shape[1:]
    gram = (standardized @ standardized.swapaxes(1, 2)).astype(np.float64) / value_count
    squared_distances = compute_squared_distances(gram)
    squared_distances[:, range(member_count), range(member_count)] = np.inf
    nearest_squared = squared_distances.min(-1)
    distances = np.sqrt(nearest_squared) * (nearest_squared > _DUPLICATE_SQUARED_DISTANCE)
    second_largest = np.sort(distances)[:, -2:-1]
    is_outlier = (distances > _OUTLIER_RATIO * second_largest) & (second_largest > 0)
    yield NEAREST_NEIGHBOR_DISTANCE, distances
    yield DUPLICATES, distances == 0
    yield NEAREST_NEIGHBOR_OUTLIER, is_outlier
    if value_count == 1:
        return
    squares = np.square(standardized)
    energy = gram.diagonal(axis1=1, axis2=2)
    yield STANDARDIZED_DISTANCE, np.sqrt(energy)
    yield KURTOSIS, divide_no_nan(np.vecdot(squares, squares), energy**2)
    yield SKEWNESS, divide_no_nan(np.vecdot(squares, standardized), energy**1.5)
    # A member's leverage orders it as its Mahalanobis distance from the others would.
    inverse = np.linalg.inv(gram + _RIDGE * np.eye(member_count) + 1)
    yield MAHALANOBIS_DISTANCE, -inverse.diagonal(axis1=1, axis2=2)


def _compute_correlations(deviations: Deviations, energy: np.ndarray) -> StatisticValues:
    """Yields the lag-one autocorrelation along each spatial axis, and along the channels."""
    values, spatial_axes = deviations.values, deviations.spatial_axes
    neighbors = f"neighbouring {ELEMENT_NAMES[len(spatial_axes)]}s"
    statistics = [
        Statistic.for_correlation(f"correlation along axis {index}", neighbors)
        for index in range(len(spatial_axes))
    ]
    channels = "channels" if spatial_axes else "adjacent entries"
    statistics.append(Statistic.for_correlation(f"correlation between {channels}", channels))
    for axis, statistic in enumerate(statistics, start=2):
        if values.shape[axis] > 1:
            yield statistic, divide_no_nan(np.vecdot(*_pair_neighbors(values, axis)), energy)


def _compute_scale_statistics(deviations: Deviations, energy: np.ndarray) -> StatisticValues:
    """Yields the fraction of the error's energy that survives each halving of the resolution."""
    pooled, element_name = deviations.exact, ELEMENT_NAMES[len(deviations.spatial_axes)]
    for octave in range(1, _MAX_OCTAVES + 1):
        spatial_shape = pooled.shape[2:-1]
        if max(spatial_shape) < 4:
            return
        pooled = average_blocks(pooled, [min(2, side) for side in spatial_shape])
        quantized = flatten_members(deviations.quantize(pooled))
        finer_energy, energy = energy, np.vecdot(quantized, quantized)
        scale = f"at the {2**octave}-{element_name} scale"
        diagnoses = [f"the draws vary too {amount} {scale}" for amount in ("little", "much")]
        statistic = Statistic(f"share of error {scale}", "scale", diagnoses[0], diagnoses[1])
        yield statistic, divide_no_nan(energy, finer_energy)


def _compute_appearance_statistics(deviations: Deviations) -> StatisticValues:
    """Yields each member's total variation, maximum and minimum."""
    members = deviations.values + deviations.centre
    steps = (np.subtract(*_pair_neighbors(members, axis)) for axis in deviations.spatial_axes)
    yield ROUGHNESS, np.sum([np.abs(step, out=step).sum(-1) for step in steps], axis=0)
    values = flatten_members(members)
    for statistic, extremes in (MAXIMUM, values.max(-1)), (MINIMUM, values.min(-1)):
        yield statistic, np.rint((extremes - extremes.mean(1, keepdims=True)) / _EXTREME_STEP)


def _pair_neighbors(members: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two flat views, one step apart along `axis`. Pairs that wrap around are harmless."""
    stride = math.prod(members.shape[axis + 1 :])
    values = flatten_members(members)
    return values[..., stride:], values[..., :-stride]
