"""The reproduce job: Hyatt and Lee's experiments, their figures, and our findings beside theirs."""

from keras_cycle.runs.reproduction.job import reproduce

__all__ = ["reproduce"]
