"""Posterior samplers for ill-posed inverse problems, and an audit of whether to trust them.

Names load on first use, so the command line's help and `audit` start no Keras backend.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras_cycle import (
        callbacks,
        data,
        diagnostics,
        layers,
        losses,
        models,
        networks,
        operators,
        optimizers,
        registry,
        runs,
    )
    from keras_cycle.axes import AxisSpec
    from keras_cycle.diagnostics import ConformalCalibrator, audit
    from keras_cycle.models import Apply, CycleModel, Gradient, Table, Term, Update
    from keras_cycle.registry import Recipe, Task, build, setting
    from keras_cycle.runs import load
    from keras_cycle.runs.tuning.hypermodel import RecipeHyperModel
    from keras_cycle.support import Support

__version__ = "0.2.0"
__all__ = [
    "Apply",
    "AxisSpec",
    "ConformalCalibrator",
    "CycleModel",
    "Gradient",
    "Recipe",
    "RecipeHyperModel",
    "Support",
    "Table",
    "Task",
    "Term",
    "Update",
    "audit",
    "build",
    "callbacks",
    "data",
    "diagnostics",
    "layers",
    "load",
    "losses",
    "models",
    "networks",
    "operators",
    "optimizers",
    "registry",
    "runs",
    "setting",
]

_HOMES = {
    "AxisSpec": "axes",
    "Support": "support",
    **dict.fromkeys(["ConformalCalibrator", "audit"], "diagnostics"),
    "load": "runs",
    "RecipeHyperModel": "runs.tuning.hypermodel",
    **dict.fromkeys(["Apply", "CycleModel", "Gradient", "Table", "Term", "Update"], "models"),
    **dict.fromkeys(["Recipe", "Task", "build", "setting"], "registry"),
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


# Where Keras is already loaded, let plain `keras.saving.load_model` find this package's classes.
if "keras" in sys.modules:
    importlib.import_module(f"{__name__}.models")
