"""Users' files in, lazy arrays in their own units out; and problems with a known posterior.

>>> import numpy as np
>>> from keras_cycle import data, operators
>>> images = np.random.default_rng(0).integers(0, 65536, (3, 101, 75), dtype="uint16")
>>> dataset = data.split(data.pair(images, operator=operators.Downsample(2)))
>>> dataset.test.measurements.shape, dataset.test.targets.shape
((6, 16, 16), (6, 32, 32))
"""

import importlib
from types import ModuleType

from keras_cycle.data.pairs import Pairs, pair, read_pairs
from keras_cycle.data.reading import read, read_array
from keras_cycle.data.sources import Source, from_array
from keras_cycle.data.split_builder import Split
from keras_cycle.data.splits import Dataset, SplitPolicy, split

__all__ = [
    "Dataset",
    "Pairs",
    "Source",
    "Split",
    "SplitPolicy",
    "from_array",
    "pair",
    "problems",
    "read",
    "read_array",
    "read_pairs",
    "split",
]


def __getattr__(name: str) -> ModuleType:
    if name == "problems":  # Loads SciPy, which reading files does not need.
        return importlib.import_module(f"{__name__}.problems")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
