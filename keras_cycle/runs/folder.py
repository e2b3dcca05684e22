"""The run directory: its files, and which command may write them."""

import contextlib
import dataclasses
import importlib.metadata
import json
import platform
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_cycle.data import Split
from keras_cycle.data.formats import arrays
from keras_cycle.data.storage import atomic_write, lock_directory, remove_stale_temporary_files
from keras_cycle.migrations import RUN_FORMAT_VERSION, upgrade_run_record
from keras_cycle.operators import Operator, serialization
from keras_cycle.runs.plan import TrainingPolicy

_OUTPUT_NAMES = ("model.keras", "held_out.npz", "report.html", "audit.json")


@dataclasses.dataclass
class Progress:
    """How far training has come. It is kept inside model.keras, as the archive's comment."""

    seconds: float = 0.0
    finished: bool = False


class RunFolder:
    """The files of one training run. docs/run-folders.md describes the format."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model.keras"
        self.tensorboard = self.path / "tensorboard"
        self._record = self.path / "run.json"
        self._held_out = self.path / "held_out.npz"

    def read_record(self) -> dict[str, Any]:
        """Returns run.json, upgraded to the current format."""
        try:
            record = json.loads(self._record.read_bytes())
            version = int(record["format_version"])
        except FileNotFoundError, NotADirectoryError:
            cause = "has no run.json" if self.path.exists() else "does not exist"
            raise ValueError(
                f"Expected a run folder, made by `train`: {self.path} {cause}."
            ) from None
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self._record} is damaged, or is not from keras-cycle.") from error
        if version > RUN_FORMAT_VERSION:
            raise ValueError(
                f"This keras_cycle reads run folders up to format version {RUN_FORMAT_VERSION}; "
                f"upgrade it. Received: version {version} in {self._record}"
            )
        return upgrade_run_record(record)

    def read_policy(self, default: TrainingPolicy | None = None) -> TrainingPolicy:
        """Returns the policy that the directory's job started with, or `default` for a new job."""
        if not self._record.exists():
            return default or TrainingPolicy()
        return TrainingPolicy(**self.read_record().get("policy", {}))

    def read_progress(self) -> Progress | None:
        """Returns `None` if there is no checkpoint yet."""
        if not self.model.exists():
            return None
        try:
            with zipfile.ZipFile(self.model) as archive:
                comment = archive.comment
        except zipfile.BadZipFile as error:
            raise ValueError(f"{self.model} is truncated or damaged.") from error
        # A model that someone saved here themselves is not ours to train over.
        return Progress(**json.loads(comment)) if comment else Progress(finished=True)

    def require_usable(self, command: dict[str, Any]) -> None:
        """Refuses a folder that holds anything of another command's. It changes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out must be a folder. Received: the file {self.path}")
        if not self._record.exists():
            if existing := [name for name in _OUTPUT_NAMES if (self.path / name).exists()]:
                raise ValueError(f"{self.path} already holds {existing[0]}; choose another --out.")
            return
        stored, requested = _flatten(self.read_record()), _flatten(json.loads(json.dumps(command)))
        changes = [
            f"{name} was {stored.get(name)!s:.40}, not {value!s:.40}"
            for name, value in requested.items()
            if stored.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"{self.path} holds the run of a different command ({'; '.join(changes[:3])}). "
                "Repeat that command to resume it, or choose another --out."
            )

    @contextlib.contextmanager
    def acquire_directory(self, command: dict[str, Any], details: dict[str, Any]) -> Iterator[None]:
        """Locks the directory for this process, and writes run.json if the run is new.

        Args:
            command: Everything that decides the result. It must match a stored command.
            details: What else to record.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with lock_directory(self.path, f"Another process is training in {self.path}."):
            self.require_usable(command)
            remove_stale_temporary_files(self.path)
            if not self._record.exists():
                record = {"format_version": RUN_FORMAT_VERSION, **command, **details}
                with atomic_write(self._record) as partial:
                    partial.write_text(json.dumps(record, indent=2) + "\n")
            yield

    def write_held_out(self, cases: Split, operator: Operator | None) -> None:
        """Keeps test cases and a built-in operator, so that an audit needs no other file."""
        contents: dict[str, Any] = {"measurements": cases.measurements, "targets": cases.targets}
        if cases.groups is not None:
            contents["groups"] = cases.groups
        contents |= {f"covariate_{index}": array for index, array in enumerate(cases.covariates)}
        contents |= serialization.to_arrays(operator)
        with atomic_write(self._held_out) as partial:
            np.savez(partial, **contents)

    def read_held_out(self) -> tuple[Split, Operator | None]:
        """Returns what `write_held_out` kept."""
        path = self._held_out
        if not path.exists():
            raise ValueError(
                f"Cannot audit the run: {path} does not exist. `train` writes it unless it is "
                "given --audit_cases 0, and the same command writes it again."
            )
        contents = {name: arrays.read_npz(path, name) for name in arrays.list_npz_arrays(path)}
        covariates = tuple(
            array for name, array in contents.items() if name.startswith("covariate_")
        )
        cases = Split(
            contents["measurements"], contents["targets"], contents.get("groups"), covariates
        )
        return cases, serialization.from_arrays(contents)


def get_versions(backend: str) -> dict[str, str | None]:
    """Returns the versions that a run's result depends on."""
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in ("keras_cycle", "keras", "numpy", backend):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # Such as tensorflow-cpu's `tensorflow`.
            versions[package] = getattr(sys.modules.get(package), "__version__", None)
    return versions


def _flatten(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in record.items():
        is_nested = isinstance(value, dict)
        flat[prefix + name] = "given" if is_nested else value
        flat |= _flatten(value, f"{prefix}{name}.") if is_nested else {}
    return flat
