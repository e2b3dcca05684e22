"""Composes the lazy arrays of one split from the regions of the data that it holds."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from keras_cycle.data import missing
from keras_cycle.data.augmentation import Augmented, Transform
from keras_cycle.data.covariates import Covariate
from keras_cycle.data.geometry import Geometry
from keras_cycle.data.packing import collect_static_arrays
from keras_cycle.data.pairs import Pairs
from keras_cycle.data.patches import MeasuredPatches, Patches, PatchGrid, Regions
from keras_cycle.data.storage import Cases, select_evenly
from keras_cycle.data.views import Mapped, Noisy, Subset, View
from keras_cycle.operators.agreement import require_agreement

MAX_AUGMENTED_CASES = 2**16
_AGREEMENT_CASES = 64


@dataclasses.dataclass(frozen=True)
class Split:
    """Lazy float32 arrays in the data's units and layout, ready for `build` and `fit`.

    Attributes:
        measurements: Shaped `(cases, *measurement_shape)`.
        targets: Whole cases or patches, shaped `(cases, *target_shape)`.
        groups: For held-out cases that depend on each other, such as the patches of one image, an
            integer label for each. Otherwise `None`.
        covariates: An array for each covariate, with an entry for each case even if it is static.
    """

    measurements: Cases
    targets: Cases
    groups: np.ndarray | None = None
    covariates: tuple[Cases, ...] = ()

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, count: int) -> Split:
        """Reads at most `count` evenly spaced cases into memory."""
        indices = select_evenly(len(self), count)
        groups = None if self.groups is None else self.groups[indices]
        covariates = tuple(array[indices] for array in self.covariates)
        return Split(self.measurements[indices], self.targets[indices], groups, covariates)


@dataclasses.dataclass(frozen=True)
class SplitBuilder:
    """Composes the views that read regions of `pairs`."""

    pairs: Pairs
    geometry: Geometry
    measure_with_halo: bool

    def build_held_out(self, regions: Regions, seed: tuple[int, int]) -> Split:
        grid = self._create_grid(regions, steps=None)
        measurements, targets, *covariates = self._create_views(regions, grid)
        groups = regions.groups if grid is None else grid.compute_groups()
        return self._create_split(self._add_noise(measurements, seed), targets, groups, covariates)

    def build_training(
        self,
        regions: Regions,
        seed: tuple[int, int],
        steps: np.ndarray | None,
        transforms: Sequence[Transform] = (),
    ) -> Split:
        """Returns whole cases, or patches at most `steps` cells apart, under `transforms`."""
        pairs, grid = self.pairs, self._create_grid(regions, steps)
        measurements, targets, *covariates = self._create_views(regions, grid)
        if len(transforms) > 1:
            copy_count = min(len(transforms), MAX_AUGMENTED_CASES // len(targets))
            measurements = Augmented(measurements, pairs.measurement_axes, transforms, copy_count)
            targets = Augmented(targets, pairs.axes, transforms, copy_count)
            covariates = [
                Augmented(view, covariate.source.get_axes(), transforms, copy_count)
                for view, covariate in zip(covariates, pairs.covariates, strict=True)
            ]
        return self._create_split(self._add_noise(measurements, seed), targets, None, covariates)

    def reduce_steps(self, regions: Regions, steps: np.ndarray, max_count: int) -> np.ndarray:
        """Returns the smallest distances between patches that give at most `max_count`."""
        assert self.geometry.patch_shape is not None
        while steps.max() > 1:
            smaller_steps = np.minimum(steps, steps.max() - 1)
            if len(PatchGrid(regions, self.geometry.patch_shape, smaller_steps)) > max_count:
                break
            steps = smaller_steps
        return steps

    def require_agreement(self, cases: Split) -> None:
        """Raises `ValueError` if given measurements differ from the given operator's."""
        operator, source = self.pairs.operator, self.pairs.measurements
        if operator is not None and source is not None:
            batch = cases.take(_AGREEMENT_CASES)
            require_agreement(operator, batch.measurements[:], batch.targets[:], source.label)

    def collect_static_arrays(self) -> dict[str, np.ndarray]:
        """Returns the static covariates and the targets' domain, for whole cases."""
        pairs, domain = self.pairs, None
        if "targets" in pairs.incomplete_sources and not pairs.targets.has_mixed_sizes:
            sizes = self.geometry.count_cells(pairs)
            _, targets = self._select_cases(Regions(np.arange(len(sizes)), 0 * sizes, sizes))
            domain = missing.find_domain(targets)
        return collect_static_arrays(pairs.covariates, domain, pairs.axes)

    def _create_split(
        self, measurements: View, targets: View, groups: np.ndarray | None, covariates: list[View]
    ) -> Split:
        """States which arrays may hold NaN, since `build` reads only some of the cases."""
        names = frozenset().union(
            *(pairs.incomplete_sources for pairs in self.pairs.list_subsets())
        )
        targets.has_missing_values = "targets" in names
        measured_name = "targets" if self.pairs.measurements is None else "measurements"
        measurements.has_missing_values = measured_name in names
        for index, view in enumerate(covariates):
            view.has_missing_values = f"covariate_{index}" in names
        return Split(measurements, targets, groups, tuple(covariates))

    def _create_grid(self, regions: Regions, steps: np.ndarray | None) -> PatchGrid | None:
        """Returns the patches with a valid measurement and target, or `None` for whole cases."""
        if self.geometry.patch_shape is None:
            return None
        grid = PatchGrid(regions, self.geometry.patch_shape, steps)
        if not self.pairs.incomplete_sources & {"targets", "measurements"}:
            return grid
        is_nonempty = np.logical_and(*map(missing.find_nonempty_cases, self._cut_patches(grid)))
        if not is_nonempty.any():
            raise ValueError(
                "Each split needs a patch with valid values: crop the missing regions, or try "
                f"another --seed. Received: only empty patches of {self.pairs.targets.label}"
            )
        return grid.select(np.flatnonzero(is_nonempty))

    def _create_views(self, regions: Regions, grid: PatchGrid | None) -> list[View]:
        """Returns the noise-free measurements, the targets, and then each covariate."""
        views = self._select_cases(regions) if grid is None else self._cut_patches(grid)
        return [*views, *(self._cut_covariate(c, regions, grid) for c in self.pairs.covariates)]

    def _cut_covariate(
        self, covariate: Covariate, regions: Regions, grid: PatchGrid | None
    ) -> View:
        source, indices = covariate.source, regions.case_indices
        if grid is not None:
            if covariate.grid != "vector":
                is_fine = covariate.grid == "target"
                return Patches(source, grid, np.array(self.geometry.strides) if is_fine else 1)
            indices, _ = grid.locate_patches(np.arange(len(grid)))
        crop: tuple[slice, ...] = ()
        if covariate.grid == "measurement" and max(self.geometry.strides, default=1) > 1:
            crop = source.get_axes().index_spatial([*map(slice, regions.sizes[0])])
        return Subset(source.array, covariate.map_case_indices(indices), crop)

    def _select_cases(self, regions: Regions) -> tuple[View, View]:
        """Returns whole measurements and targets, without any edge that fills no whole cell."""
        pairs, indices, cell_counts = self.pairs, regions.case_indices, regions.sizes[0]
        target_sides = cell_counts * self.geometry.get_target_scales(pairs)
        crop = pairs.axes.index_spatial([*map(slice, target_sides)])
        targets = self._pool(Subset(pairs.targets.array, indices, crop))
        if pairs.measurements is None:
            return Mapped(targets, pairs.measure), targets
        is_strided = any(stride > 1 for stride in self.geometry.strides)
        crop = (
            pairs.measurement_axes.index_spatial([*map(slice, cell_counts)]) if is_strided else ()
        )
        return Subset(pairs.measurements.array, indices, crop), targets

    def _cut_patches(self, grid: PatchGrid) -> tuple[View, View]:
        """Returns the measurement and target patches of `grid`."""
        pairs, geometry = self.pairs, self.geometry
        stored_targets = Patches(pairs.targets, grid, geometry.get_target_scales(pairs))
        targets, halo = self._pool(stored_targets), geometry.get_halo_cells(pairs)
        if pairs.measurements is not None:
            return Patches(pairs.measurements, grid), targets
        if not (self.measure_with_halo and halo.any()):
            return Mapped(targets, pairs.measure), targets
        measurements = MeasuredPatches(
            stored_targets,
            self._measure_stored_targets,
            pairs.measurement_axes,
            geometry.count_cells(pairs),
            halo,
        )
        return measurements, targets

    def _measure_stored_targets(self, targets: np.ndarray) -> np.ndarray:
        return self.pairs.measure(self.pairs.pool_targets(targets))

    def _pool(self, targets: View) -> View:
        return Mapped(targets, self.pairs.pool_targets) if self.pairs.pool > 1 else targets

    def _add_noise(self, measurements: View, seed: tuple[int, int]) -> View:
        operator = self.pairs.operator
        if self.pairs.measurements is None and operator is not None and operator.has_noise:
            return Noisy(measurements, operator, seed)
        return measurements
