"""Reads and validates targets with their measurements, or with the operator that makes them."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_cycle.axes import AxisSpec
from keras_cycle.data import checks, layout, missing, reading, sources
from keras_cycle.data.covariates import (
    Covariate,
    Grid,
    GridName,
    Paths,
    insert_static_covariates,
    list_covariates,
    read_covariates,
    resolve_covariate,
)
from keras_cycle.data.pairing import sort_like
from keras_cycle.data.sources import Source
from keras_cycle.operators import Downsample, Operator

_MNIST_SHAPE = (28, 28)


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Everything that a model is to learn from.

    Attributes:
        targets: The targets as stored.
        measurements: Their measurements in the same order, or `None` if `operator` makes them.
        operator: Maps a pooled target to its measurement, if that is known. It is bound to `axes`.
        pool: Targets are first averaged over blocks of this side.
        value_range: The minimum and maximum of the targets.
        digests: SHA-256 of the content of each input, which identifies it on resuming.
        groups: The group of each case, numbered from 0, if the user labelled them.
        test: The user's own test split.
        covariates: The further inputs.
        incomplete_sources: Those of `targets`, `measurements` and `covariate_0` onwards with NaN.
        fill_value: The value that was replaced by NaN.
    """

    targets: Source
    measurements: Source | None
    operator: Operator | None
    pool: int
    value_range: tuple[float, float]
    digests: dict[str, str | None]
    groups: np.ndarray | None = None
    test: Pairs | None = None
    covariates: tuple[Covariate, ...] = ()
    incomplete_sources: frozenset[str] = frozenset()
    fill_value: float | None = None

    @property
    def axes(self) -> AxisSpec:
        """The axes of one target."""
        return self.targets.get_axes()

    @functools.cached_property
    def measurement_axes(self) -> AxisSpec:
        """The axes of one measurement."""
        if self.measurements is not None:
            return self.measurements.get_axes()
        assert self.operator is not None
        # A shift-invariant operator takes any size, so a small box shows its output's rank.
        strides = self.operator.get_strides() if self.axes.spatial_rank else None
        sides = self.targets.get_spatial_shapes()[0] // self.pool
        if strides is not None:
            sides = np.clip(sides // strides, 1, 32) * strides
        shape = self.axes.replace_spatial(self.targets.shapes[0], sides)
        return self.axes.derive_for_rank(self.measure(np.ones((1, *shape), np.float32)).ndim - 1)

    @property
    def published_test_count(self) -> int:
        """The number of trailing cases that are the test split, as in Fashion-MNIST."""
        return self.targets.test_case_count if self.test is None and self.groups is None else 0

    @property
    def has_test_split(self) -> bool:
        return self.test is not None or self.published_test_count > 0

    @property
    def requires_split_by_position(self) -> bool:
        """Whether there are too few cases to give each split one."""
        return len(self.targets) - self.published_test_count < 3 - self.has_test_split

    def list_subsets(self) -> list[Pairs]:
        """Returns these pairs, followed by `test` if there is one."""
        return [self] if self.test is None else [self, self.test]

    def pool_targets(self, targets: np.ndarray) -> np.ndarray:
        """Averages a float batch of stored targets over blocks of side `pool`."""
        if self.pool == 1:
            return targets
        return Downsample(self.pool).with_axes(self.axes).measure_noise_free(targets)

    def measure(self, targets: np.ndarray) -> np.ndarray:
        """Returns the noise-free measurements of a float batch of pooled targets."""
        assert self.operator is not None
        return self.operator.measure_noise_free(targets)

    def create_case_count_error(self) -> ValueError:
        return ValueError(
            f"Training needs at least {3 - self.has_test_split} cases, so that each split has "
            "one, or a signal, image or volume that is several patches long. Received: "
            f"{len(self.targets) - self.published_test_count} of "
            f"{sources.format_shape(self.targets.shapes[0])} in {self.targets.label}"
        )


def read_pairs(
    targets: str | Path,
    measurements: str | Path | None = None,
    *,
    operator: Operator | None = None,
    pool: int | None = None,
    scratch: Path | None = None,
    axes: str | AxisSpec | None = None,
    groups: Any = None,
    test_data: str | Path | None = None,
    test_measurements: str | Path | None = None,
    covariates: Paths = None,
    test_covariates: Paths = None,
    fill_value: float | None = None,
) -> Pairs:
    """Reads and validates a user's files, as `keras-cycle train` does.

    Targets, measurements and covariates are anything that `read` opens. A .npz file of targets may
    hold its own `measurements`. The arguments are otherwise those of `pair`.
    """

    # The test files are read by the names of the training files' variables or columns.
    names: dict[str, Sequence[str]] = {}

    def read_source(path: str | Path, role: str) -> Source:
        source = reading.read(path, role, scratch, axes, names.get(role, ()))
        names.setdefault(role, source.variable_names)
        return source

    def read_sources(*paths: str | Path | None) -> list[Source | None]:
        target_path, measurement_path = paths
        if measurement_path is None and target_path and reading.holds_pairs(target_path):
            measurement_path = target_path
        return [
            None if path is None else read_source(path, role)
            for role, path in {"targets": target_path, "measurements": measurement_path}.items()
        ]

    target_source, measurement_source = read_sources(targets, measurements)
    test_target_source, test_measurement_source = read_sources(test_data, test_measurements)
    return pair(
        target_source,
        measurement_source,
        operator=operator,
        pool=pool,
        axes=axes,
        groups=groups,
        test_data=test_target_source,
        test_measurements=test_measurement_source,
        covariates=read_covariates(covariates, scratch, axes),
        test_covariates=read_covariates(test_covariates, scratch, axes),
        fill_value=fill_value,
        scratch=scratch,
    )


def pair(
    targets: Any,
    measurements: Any = None,
    *,
    operator: Operator | None = None,
    pool: int | None = None,
    axes: str | AxisSpec | None = None,
    groups: Any = None,
    test_data: Any = None,
    test_measurements: Any = None,
    covariates: Any = (),
    test_covariates: Any = (),
    fill_value: float | None = None,
    scratch: Path | None = None,
) -> Pairs:
    """Validates open sources or arrays, and resolves their axes.

    Args:
        targets: A `Source`, or an array with its cases first.
        measurements: Likewise, in the same order.
        operator: Makes the measurements if there are none, and must agree with them otherwise.
        pool: Targets are first averaged over blocks of this side. The default is 1, except that
            28 x 28 images in IDX files, with no measurements given, are pooled to the 14 x 14 at
            which Hyatt and Lee use Fashion-MNIST.
        axes: The axes of one target, such as `"XC"` or `"ZYX"`. An array with no further axis is
            a single case.
        groups: A label for each case, or a file of them. Each group stays within one split.
        test_data: Targets that are the test split.
        test_measurements: Their measurements, if `measurements` is given.
        covariates: Further inputs: a source or an array, or a list of them. Each is a field on the
            targets' or the measurements' grid, or a vector; one for each case, or one for all.
        test_covariates: Those of the test data. Static ones may be left out.
        fill_value: Marks missing values in all these inputs, as NaN and masks do.
        scratch: The directory whose disk holds decoded and converted data, as for `read`.
    """

    def to_source(values: Any, label: str) -> Any:
        if values is not None and not isinstance(values, Source):
            values = sources.from_array(values, label)
        return values and missing.mark_missing(values, fill_value, scratch)

    def list_sources(arrays: Any) -> list[Source]:
        return [to_source(source, source.label) for source in list_covariates(arrays)]

    pairs = _create_pairs(
        to_source(targets, "targets"), to_source(measurements, "measurements"), operator, pool, axes
    )
    pairs = _add_covariates(
        dataclasses.replace(pairs, fill_value=fill_value), list_sources(covariates)
    )
    if test_data is not None:
        test = _create_test_pairs(
            pairs,
            to_source(test_data, "test targets"),
            to_source(test_measurements, "test measurements"),
        )
        static = [entry.source if entry.is_static else None for entry in pairs.covariates]
        test = _add_covariates(
            test,
            insert_static_covariates(list_sources(test_covariates), static, "--test_covariates"),
        )
        extremes = (*pairs.value_range, *test.value_range)
        digests = pairs.digests | {f"test_{name}": value for name, value in test.digests.items()}
        pairs = dataclasses.replace(
            pairs, value_range=(min(extremes), max(extremes)), digests=digests, test=test
        )
    elif test_measurements is not None or list_covariates(test_covariates):
        flag = "--test_covariates" if test_measurements is None else "--test_measurements"
        raise ValueError(f"{flag} needs --test_data. Received: no test data")
    if groups is not None:
        labels = _encode_groups(groups, pairs)
        digests = pairs.digests | {"groups": hashlib.sha256(labels.astype("<i8").data).hexdigest()}
        pairs = dataclasses.replace(pairs, digests=digests, groups=labels)
    if pairs.requires_split_by_position and not pairs.axes.spatial_rank:
        raise pairs.create_case_count_error()
    return pairs


def _create_pairs(
    targets: Source,
    measurements: Source | None,
    operator: Operator | None,
    pool: int | None,
    axes: str | AxisSpec | None,
) -> Pairs:
    targets = layout.resolve_axes(targets, axes)
    if measurements is not None:
        measurements = layout.derive_measurement_axes(measurements, targets)
        measurements = sort_like(measurements, targets)
        if len(targets) > 1 and bool(targets.files) != bool(measurements.files):
            raise ValueError(
                "Targets and measurements must be two directories, paired by name, or two arrays, "
                f"paired by index. Received: {targets.label} and {measurements.label}"
            )
    elif operator is None:
        raise ValueError(
            "Training needs --measurements, or an --operator such as downsample:2 that makes "
            "them from the data. Received: neither"
        )
    if pool is None:
        is_mnist = targets.is_idx and tuple(targets.shapes[0]) == _MNIST_SHAPE
        pool = 2 if is_mnist and measurements is None else 1
    if pool < 1 or (pool > 1 and not targets.get_axes().spatial_rank):
        raise ValueError(
            f"`pool` must be 1, or a larger integer for data with spatial axes. Received: {pool}"
        )
    value_range = checks.scan_training_source(targets)
    digests = {"targets": checks.compute_digest(targets), "measurements": None}
    incomplete_sources = {"targets"} if value_range.has_missing_values else set()
    if measurements is not None:
        if checks.scan_training_source(measurements).has_missing_values:
            incomplete_sources.add("measurements")
        digests["measurements"] = checks.compute_digest(measurements)
    operator = None if operator is None else operator.with_axes(targets.get_axes())
    extremes = value_range.minimum, value_range.maximum
    return Pairs(
        targets,
        measurements,
        operator,
        pool,
        extremes,
        digests,
        incomplete_sources=frozenset(incomplete_sources),
    )


def _add_covariates(pairs: Pairs, covariate_sources: Sequence[Source]) -> Pairs:
    sizes = pairs.targets.get_spatial_shapes()
    grids: dict[GridName, Grid] = {"target": Grid(pairs.axes, sizes)}
    if pairs.measurements is not None:
        grids["measurement"] = Grid(pairs.measurement_axes, pairs.measurements.get_spatial_shapes())
    elif covariate_sources and pairs.operator and (strides := pairs.operator.get_strides()):
        grids["measurement"] = Grid(pairs.axes, sizes // pairs.pool // strides)
    for index, source in enumerate(covariate_sources):
        name, covariate = f"covariate_{index}", resolve_covariate(source, len(sizes), grids)
        if covariate.grid == "target" and pairs.pool > 1:
            raise ValueError(
                f"A covariate on the targets' grid needs --pool 1. "
                f"Received: --pool {pairs.pool} with {source.label}"
            )
        covariate = covariate.match_cases(pairs.targets)
        value_range = checks.scan_source(covariate.source)
        checks.require_float32_precision(covariate.source, value_range)
        pairs = dataclasses.replace(
            pairs,
            covariates=(*pairs.covariates, covariate),
            digests=pairs.digests | {name: checks.compute_digest(covariate.source)},
            incomplete_sources=pairs.incomplete_sources
            | ({name} if value_range.has_missing_values else set()),
        )
    return pairs


def _create_test_pairs(pairs: Pairs, targets: Source, measurements: Source | None) -> Pairs:
    if (measurements is None) != (pairs.measurements is None):
        raise ValueError(
            "--test_data needs --test_measurements if, and only if, the training data has "
            f"measurements. Received: {'no ' * (measurements is None)}test measurements"
        )
    test = _create_pairs(targets, measurements, pairs.operator, pairs.pool, pairs.axes)
    if test.digests["targets"] == pairs.digests["targets"]:
        raise ValueError(f"--test_data must differ from --data. Received: {test.targets.label}")
    expected, actual = (pairs.axes.get_channel_count(p.targets.shapes[0]) for p in (pairs, test))
    if actual != expected:
        raise ValueError(
            f"Test cases must have the training cases' {expected} channels or features. "
            f"Received: {actual} in {test.targets.label}"
        )
    return test


def _encode_groups(groups: Any, pairs: Pairs) -> np.ndarray:
    """Returns the index of each case's label among the distinct labels."""
    is_path = isinstance(groups, str | os.PathLike)
    labels = reading.read_labels(groups) if is_path else np.asarray(groups)
    name, case_count = groups if is_path else "`groups`", len(pairs.targets)
    if labels.shape not in ((case_count,), (case_count, 1)):
        raise ValueError(
            f"--groups must hold one label for each of the {case_count} cases. "
            f"Received: shape {labels.shape} in {name}"
        )
    distinct_labels, indices = np.unique(labels.ravel(), return_inverse=True)
    if len(distinct_labels) < (minimum := 3 if pairs.test is None else 2):
        raise ValueError(
            f"--groups must hold at least {minimum} distinct labels, so that each split has one. "
            f"Received: {len(distinct_labels)} in {name}"
        )
    return indices
