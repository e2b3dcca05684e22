"""Samples validated measurements and writes their results, in bounded memory and resumably."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from keras_cycle.data import checks, results, writing
from keras_cycle.data.covariates import (
    Covariate,
)
from keras_cycle.data.formats.preview import write_preview
from keras_cycle.data.sources import Source
from keras_cycle.data.storage import DiskArray, iterate_chunks
from keras_cycle.diagnostics.summaries import Summarizer
from keras_cycle.runs import sampling_output
from keras_cycle.runs.console import create_progress_bar
from keras_cycle.runs.sampling_checkpoint import SamplingCheckpoint, open_checkpoint
from keras_cycle.runs.sampling_output import OutputFormat, OutputPart

# Small cases are sampled together up to the first size, and a case's draws up to the second.
_VALUES_PER_BATCH = 2**20
_VALUES_PER_CALL = 2**24


@dataclasses.dataclass(frozen=True)
class SamplingJob:
    """Samples and writes one segment at a time: one part, or several small parts of one size."""

    model: Any
    source: Source
    covariates: Sequence[Covariate]
    summarizer: Summarizer
    num_draws: int
    seed: int | None
    settings: Mapping[str, Any]
    output_path: Path
    output_format: OutputFormat

    def compute_digest(self, parts: Sequence[OutputPart], region_labels: np.ndarray | None) -> str:
        """Returns the SHA-256 of everything that decides the results."""
        names = [part.name for part in parts]
        options = self.num_draws, self.seed, self.settings, names, _VALUES_PER_BATCH
        digest = hashlib.sha256(f"{options}{checks.compute_digest(self.source)}".encode())
        for covariate in self.covariates:
            digest.update(checks.compute_digest(covariate.source).encode())
        for array in [*self.model.get_weights(), *[region_labels] * (region_labels is not None)]:
            digest.update(np.asarray(array).tobytes())
        return digest.hexdigest()

    def run(self, parts: Sequence[OutputPart], digest: str) -> None:
        segments, is_directory = self._group_parts(parts), self.output_format == "directory"
        with open_checkpoint(self.output_path, is_directory, digest) as checkpoint:
            if checkpoint.segment_index or checkpoint.count_stored_values():
                print("Resuming.", flush=True)
            remaining = segments[checkpoint.segment_index :]
            first_case = remaining[0][0].cases.start if remaining else len(self.source)
            total, initial = len(self.source) * self.num_draws, first_case * self.num_draws
            with create_progress_bar("Sampling", total, initial) as progress_bar:
                for segment in remaining:
                    cases = range(segment[0].cases.start, segment[-1].cases.stop)
                    draws = self._sample_segment(cases, checkpoint, progress_bar)
                    self._write_segment(segment, cases, draws, checkpoint)
                    checkpoint.finish_segment()

    def _group_parts(self, parts: Sequence[OutputPart]) -> list[list[OutputPart]]:
        segments: list[list[OutputPart]] = []
        first, shapes = 0, self.source.shapes
        for part in parts:
            value_count = (part.cases.stop - first) * self.num_draws * self._count_values(first)
            has_same_size = np.array_equal(shapes[first], shapes[part.cases.start])
            if not (segments and has_same_size and value_count <= _VALUES_PER_BATCH):
                segments.append([])
                first = part.cases.start
            segments[-1].append(part)
        return segments

    def _get_target_shape(self, case_index: int) -> tuple[int, ...]:
        return self.model.compute_target_shape(tuple(self.source.shapes[case_index].tolist()))

    def _count_values(self, case_index: int) -> int:
        """Returns the size of a case's measurement or target, whichever is larger."""
        shapes = self.source.shapes[case_index].tolist(), self._get_target_shape(case_index)
        return max(map(math.prod, shapes))

    def _iterate_calls(self, cases: range) -> Iterator[tuple[range, slice]]:
        """Yields the cases and draws of each call: many small cases, or some draws of one."""
        value_count = self._count_values(cases.start)
        max_values = min(_VALUES_PER_BATCH, _VALUES_PER_CALL)
        for batch in iterate_chunks(len(cases), (self.num_draws, value_count), max_values):
            for draws in iterate_chunks(self.num_draws, (value_count,), _VALUES_PER_CALL):
                yield cases[batch], draws

    def _sample_segment(
        self, cases: range, checkpoint: SamplingCheckpoint, progress_bar: tqdm
    ) -> DiskArray:
        """Completes the stored draws of `cases`, shaped `(cases, num_draws, *target_shape)`."""
        target_shape = self._get_target_shape(cases.start)
        stored_count, offset = checkpoint.count_stored_values(), 0
        for batch, chunk in self._iterate_calls(cases):
            draw_count = chunk.stop - chunk.start
            end = offset + len(batch) * draw_count * math.prod(target_shape)
            if end > stored_count:
                seed = self._derive_seed(batch.start, chunk.start)
                covariates = [covariate.read_cases(batch) for covariate in self.covariates]
                draws = self.model.sample(
                    self._read_batch(batch), num_draws=draw_count, seed=seed, covariates=covariates
                )
                checkpoint.store_draws(draws, offset)
            offset = end
            progress_bar.update(len(batch) * draw_count)
        return checkpoint.open_draws((len(cases), self.num_draws, *target_shape))

    def _read_batch(self, cases: range) -> np.ndarray:
        """Returns the measurements of `cases`."""
        return self.source.read_cases(cases).astype(np.float32)

    def _derive_seed(self, case_index: int, draw_index: int) -> int | None:
        """The first call uses `seed` itself, so that a small job equals `model.sample`."""
        if self.seed is None or case_index == draw_index == 0:
            return self.seed
        return int(np.random.default_rng([self.seed, case_index, draw_index]).integers(2**31))

    def _write_segment(
        self,
        segment: Sequence[OutputPart],
        cases: range,
        draws: DiskArray,
        checkpoint: SamplingCheckpoint,
    ) -> None:
        def summarize_further(chunk: slice) -> Mapping[str, np.ndarray]:
            chunk_draws = np.asarray(draws.select_cases(chunk.start, chunk.stop))
            return self.summarizer.summarize_batch(self._read_batch(cases[chunk]), chunk_draws)

        path, is_directory = self.output_path, self.output_format == "directory"
        arrays, names = results.summarize_draws(draws, summarize_further, path), self.source.names
        with checkpoint.stage_files(path if is_directory else path.parent) as staging:
            for part in segment:
                start, stop = part.cases.start - cases.start, part.cases.stop - cases.start
                part_results = writing.Results(
                    {name: array.select_cases(start, stop) for name, array in arrays.items()},
                    part.grid,
                    self.model.axes,
                    names[part.cases.start : part.cases.stop],
                    self.settings,
                    self.summarizer.region_labels,
                )
                if is_directory:
                    writing.write_directory(staging, part.name, part_results)
                    self._write_preview(staging / f"{part.name}_preview.png", part, part_results)
                elif self.output_format == "npz":
                    writing.write_npz(staging / path.name, part_results)
                else:
                    writing.write_netcdf(staging / path.name, part_results)
            if is_directory and not checkpoint.segment_index:
                sampling_output.remove_earlier_results(path)

    def _write_preview(self, path: Path, part: OutputPart, outputs: writing.Results) -> None:
        """Shows the part's central case."""
        index, arrays = len(part.cases) // 2, outputs.arrays
        measurement = self.source.read_cases(part.cases[index : index + 1]).astype(np.float32)
        targets = np.stack([arrays["draws"][index, 0], arrays["mean"][index], arrays["std"][index]])
        write_preview(
            path,
            self.source.get_axes().to_canonical(measurement, np)[0],
            *self.model.axes.to_canonical(targets, np),
        )
