"""Callbacks for `CycleModel.fit`.

Those that a model may run by default are defined beside the training loop.
"""

from typing import TYPE_CHECKING, Any

from keras_cycle.callbacks.checkpoint import Checkpoint
from keras_cycle.models.training.calibration import Calibration
from keras_cycle.models.training.callback import TrainingCallback
from keras_cycle.models.training.divergence import DivergenceRecovery
from keras_cycle.models.training.scores import RestoreBestWeights, ValidationScores
from keras_cycle.models.training.spread_controller import SpreadController
from keras_cycle.models.training.stopping import (
    EarlyStoppingOnPlateau,
    EarlyStoppingWithCooldown,
    TimeLimit,
)

if TYPE_CHECKING:
    from keras_cycle.callbacks.latent_statistics import LatentStatistics

__all__ = [
    "Calibration",
    "Checkpoint",
    "DivergenceRecovery",
    "EarlyStoppingOnPlateau",
    "EarlyStoppingWithCooldown",
    "LatentStatistics",
    "RestoreBestWeights",
    "SpreadController",
    "TimeLimit",
    "TrainingCallback",
    "ValidationScores",
]


def __getattr__(name: str) -> Any:
    # Recipes import this package, and must work without TensorBoard and matplotlib.
    if name == "LatentStatistics":
        from keras_cycle.callbacks.latent_statistics import LatentStatistics

        return LatentStatistics
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
