"""The values that a target can take, and their inference from data. Nothing here imports Keras."""

from keras_cycle.support.inference import infer_support
from keras_cycle.support.support import ChannelSupport, Support

__all__ = ["ChannelSupport", "Support", "infer_support"]
