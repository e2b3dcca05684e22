"""The output directory of a job that trains several models."""

from pathlib import Path
from typing import Any

from keras_cycle.data.storage import path_exists
from keras_cycle.runs.folder import RunFolder


class StudyDirectory(RunFolder):
    """A directory whose command is stored in the file `record_name`, in place of run.json."""

    def __init__(self, path: str | Path, record_name: str) -> None:
        super().__init__(path)
        self._run_record, self._record = self._record, self.path / record_name

    def require_usable(self, command: dict[str, Any]) -> None:
        if path_exists(self._run_record) and not path_exists(self._record):
            raise ValueError(f"{self.path} already holds a training run; choose another --out.")
        super().require_usable(command)

    def require_acquired(self, command: dict[str, Any]) -> None:
        """Raises `ValueError` unless another process has recorded this same `command` here."""
        if not path_exists(self._record):
            raise ValueError(
                f"The chief and its workers must share one --out. Received: {self.path}, which "
                f"has no {self._record.name}"
            )
        self.require_usable(command)
