"""Inverse problems whose posterior is known, for testing samplers and the audit itself."""

from keras_cycle.data.problems.counter_example import CounterExample
from keras_cycle.data.problems.four_arcs import FourArcs
from keras_cycle.data.problems.gaussian import GaussianField, GaussianMixture
from keras_cycle.data.problems.problem import Problem
from keras_cycle.data.problems.samplers import inverse_cdf_sample, rejection_sample

__all__ = [
    "CounterExample",
    "FourArcs",
    "GaussianField",
    "GaussianMixture",
    "Problem",
    "inverse_cdf_sample",
    "rejection_sample",
]
