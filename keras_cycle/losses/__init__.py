"""Losses, each usable alone in any `compile`. All compute in float32 under mixed precision."""

from keras_cycle.losses.batch_kl_divergence import BatchKLDivergence
from keras_cycle.losses.downsample_consistency import DownsampleConsistency
from keras_cycle.losses.gradient_penalty import GradientPenalty
from keras_cycle.losses.logistic_mixture import LogisticMixtureLikelihood
from keras_cycle.losses.scoring_rules import (
    CRPS,
    EnergyScore,
    MomentMatching,
    NegativeLogLikelihood,
)
from keras_cycle.losses.variational import GaussianReconstruction, VariationalKLDivergence
from keras_cycle.losses.wasserstein import Wasserstein

__all__ = [
    "CRPS",
    "BatchKLDivergence",
    "DownsampleConsistency",
    "EnergyScore",
    "GaussianReconstruction",
    "GradientPenalty",
    "LogisticMixtureLikelihood",
    "MomentMatching",
    "NegativeLogLikelihood",
    "VariationalKLDivergence",
    "Wasserstein",
]
