"""`CycleModel`, and the table of networks, values, terms and updates that it trains."""

from keras_cycle.models.cycle_model import CycleModel
from keras_cycle.models.table.entries import Apply, Gradient, Term, Update
from keras_cycle.models.table.table import Table
from keras_cycle.models.table.two_cycles import (
    Contest,
    critic_update,
    two_cycles,
    wasserstein_contest,
)
from keras_cycle.models.training import spread_controller  # noqa: F401 (saved models need it)
from keras_cycle.optimizers.muon import Muon

__all__ = [
    "Apply",
    "Contest",
    "CycleModel",
    "Gradient",
    "Muon",
    "Table",
    "Term",
    "Update",
    "critic_update",
    "two_cycles",
    "wasserstein_contest",
]
