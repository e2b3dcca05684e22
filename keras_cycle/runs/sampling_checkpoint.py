"""The hidden directory in which `sample` keeps its finished work until the job is complete."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_cycle.axes import Shape
from keras_cycle.data.storage import (
    DiskArray,
    atomic_write,
    lock_directory,
    replace_file,
    wrap_write_errors,
)

_DIRECTORY_SUFFIX = ".sampling"


class SamplingCheckpoint:
    """A job is a sequence of segments, each of which is sampled and then written.

    Attributes:
        segment_index: The first segment that is not yet written.
    """

    def __init__(self, directory: Path, output_path: Path, digest: str) -> None:
        self._directory, self._output_path, self._digest = directory, output_path, digest
        self._state_path = directory / "state.json"
        state = {}
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            state = json.loads(self._state_path.read_bytes())
        self.segment_index: int = state["segment_index"] if state.get("digest") == digest else 0
        if state.get("digest") != digest:
            self._save_state()

    @property
    def _draws_path(self) -> Path:
        return self._directory / f"{self._digest[:16]}-{self.segment_index}.draws"

    def count_stored_values(self) -> int:
        """Returns the number of float32 values that the current segment has so far."""
        return self._draws_path.stat().st_size // 4 if self._draws_path.exists() else 0

    def store_draws(self, draws: np.ndarray, value_offset: int) -> None:
        """Writes `draws` after the first `value_offset` values, in place of an unfinished write."""
        try:
            with wrap_write_errors(self._output_path), self._draws_path.open("ab") as file:
                file.truncate(4 * value_offset)
                file.write(np.ascontiguousarray(draws, np.float32).data)
        except OSError:
            with contextlib.suppress(OSError):  # On a full disk, this gives the space back.
                os.truncate(self._draws_path, 4 * value_offset)
            raise

    def open_draws(self, shape: Shape) -> DiskArray:
        return DiskArray(self._draws_path, shape, np.dtype(np.float32))

    @contextlib.contextmanager
    def stage_files(self, destination: Path) -> Iterator[Path]:
        """Yields a directory, whose files move to `destination` once all of them are complete."""
        staging = self._directory / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            with wrap_write_errors(self._output_path):
                staging.mkdir()
                yield staging
            for path in sorted(staging.iterdir()):
                with wrap_write_errors(destination / path.name):
                    _move_file(path, Path(os.path.realpath(destination / path.name)))
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def finish_segment(self) -> None:
        self.segment_index += 1
        self._save_state()

    def _save_state(self) -> None:
        """Records the position, and deletes draws that are written or are another job's."""
        state = {"digest": self._digest, "segment_index": self.segment_index}
        with wrap_write_errors(self._output_path):
            with atomic_write(self._state_path, durable=False) as temporary:
                temporary.write_text(json.dumps(state))
            for path in self._directory.glob("*.draws"):
                path.unlink()


@contextlib.contextmanager
def open_checkpoint(
    output_path: Path, is_directory: bool, digest: str
) -> Iterator[SamplingCheckpoint]:
    """Locks the checkpoint of `output_path`, and deletes it unless there is work to resume.

    Args:
        output_path: The job's file or directory.
        is_directory: Whether it is a directory, which then holds the checkpoint.
        digest: Identifies the job. The checkpoint of another job is discarded.
    """
    path = Path(os.path.realpath(output_path))
    directory = (
        path / _DIRECTORY_SUFFIX
        if is_directory
        else path.with_name(f".{path.name}{_DIRECTORY_SUFFIX}")
    )
    with wrap_write_errors(output_path):
        directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory, f"Another process is writing {output_path}."):
        checkpoint = SamplingCheckpoint(directory, output_path, digest)
        try:
            yield checkpoint
        except BaseException as error:
            if not (checkpoint.segment_index or checkpoint.count_stored_values()):
                shutil.rmtree(directory)
            elif isinstance(error, KeyboardInterrupt):
                raise KeyboardInterrupt("the same command resumes the job.") from None
            raise
        shutil.rmtree(directory)


def _move_file(path: Path, destination: Path) -> None:
    if path.stat().st_dev == destination.parent.stat().st_dev:
        replace_file(path, destination)
    else:  # A symbolic link leads to another file system.
        with atomic_write(destination) as temporary:
            shutil.copyfile(path, temporary)
