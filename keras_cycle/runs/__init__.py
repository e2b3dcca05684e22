"""Run directories, and the jobs that write and read them. A backend starts only when needed."""

import importlib
from typing import TYPE_CHECKING, Any

from keras_cycle.runs.auditing import audit_files, audit_run
from keras_cycle.runs.console import start_backend
from keras_cycle.runs.folder import RunFolder
from keras_cycle.runs.loading import load
from keras_cycle.runs.plan import TrainingPlan
from keras_cycle.runs.sampling import sample
from keras_cycle.runs.training import TrainingJob, train

if TYPE_CHECKING:
    from keras_cycle.runs.reproduction import reproduce
    from keras_cycle.runs.tuning.hypermodel import RecipeHyperModel
    from keras_cycle.runs.tuning.job import tune

__all__ = [
    "RecipeHyperModel",
    "RunFolder",
    "TrainingJob",
    "TrainingPlan",
    "audit_files",
    "audit_run",
    "load",
    "reproduce",
    "sample",
    "train",
    "tune",
]

_LAZY_MODULES = {
    "RecipeHyperModel": "tuning.hypermodel",
    "reproduce": "reproduction",
    "tune": "tuning.job",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    start_backend()
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
