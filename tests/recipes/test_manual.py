"""The recipes in the manual work as users' files."""

import re
from pathlib import Path

import numpy as np
import pytest

import keras_cycle as kc

PAGE = Path(__file__).parents[2] / "docs" / "writing-a-recipe.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.mark.parametrize(("index", "term"), [(0, "huber"), (1, "latent_reconstruction")])
def test_example_trains_and_loads_without_its_file(index, term, tmp_path):
    file = tmp_path / "example.py"
    file.write_text(EXAMPLES[index])
    measurements, targets = np.random.default_rng(0).normal(size=(2, 16, 2))
    model = kc.build(file, measurements, targets, preset="tiny")
    model.run_eagerly = True
    assert model.fit(measurements, targets, batch_size=8, verbose=0).history[term][0] > 0
    model.save(tmp_path / "model.keras")
    file.unlink()
    loaded = kc.load(tmp_path / "model.keras")
    np.testing.assert_array_equal(*(m.sample(measurements, 2, seed=0) for m in (model, loaded)))
