"""One contract for every installed recipe, on every backend."""

import re
from pathlib import Path

import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle_recipes.shared import ResNeXtRecipe

DOCS = Path(__file__).parents[2] / "docs" / "recipes.md"
BATCH_SIZE = 8
DETERMINISTIC = {"pix2pix", "cycle-gan"}
UNCONDITIONAL = {"gan", "vae"}
# Compilation takes most of a short fit's time. These recipes cover every kind of table entry,
# and the others, which rewire the same layers, train eagerly.
COMPILED = {"two-cycle", "cvae", "flow-matching"}
RESNEXT_RECIPES = [
    name for name, recipe in kc.registry.recipes().items() if issubclass(recipe, ResNeXtRecipe)
]


def read_documented_terms(recipe):
    """Returns the terms in a recipe's row of the manual's first table."""
    row = next(line for line in DOCS.read_text().splitlines() if line.startswith(f"| `{recipe}` |"))
    return set(re.findall(r"`(\w+)`", row.split("|")[3]))


def build_model(recipe, measurements, targets, **options):
    if "critic_steps" in kc.registry.find(recipe).get_settings():
        options["critic_steps"] = 1
    return kc.build(recipe, measurements, targets, preset="tiny", seed=0, **options)


@pytest.mark.backend
@pytest.mark.parametrize("recipe", kc.registry.recipes())
def test_recipe_trains_samples_and_reloads(recipe, tmp_path):
    operator = kc.operators.Downsample(2)
    targets = np.random.default_rng(0).normal(5, 2, (4 * BATCH_SIZE, 6, 6, 1)).astype("float32")
    measurements = operator(targets)
    model = build_model(recipe, measurements, targets, operator=operator)
    model.run_eagerly = recipe not in COMPILED
    networks = model.table.networks
    initial_weights = {name: network.get_weights() for name, network in networks.items()}

    logs = model.fit(measurements, targets, batch_size=BATCH_SIZE, verbose=0).history

    totals = {f"{update}_{kind}" for update in model.table.updates for kind in ("loss", "steps")}
    assert set(logs) - totals - {"loss"} == read_documented_terms(recipe)
    assert np.isfinite(list(logs.values())).all()
    for name, network in networks.items():
        assert not all(
            map(np.array_equal, initial_weights[name], network.get_weights(), strict=True)
        ), name

    draws = model.sample(measurements[:2], num_draws=4, seed=0)
    assert draws.shape == (2, 4, 6, 6, 1)
    assert np.isfinite(draws).all()
    assert np.allclose(draws, draws[:, :1], atol=1e-5) == (recipe in DETERMINISTIC)
    other_draws = model.sample(measurements[2:4], num_draws=4, seed=0)
    assert np.allclose(draws, other_draws) == (recipe in UNCONDITIONAL)

    model.save(tmp_path / "model.keras")
    loaded = kc.load(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.sample(measurements[:2], 4, seed=0), draws, atol=1e-5)
    assert loaded.table.updates == model.table.updates
    assert loaded.position == model.position


@pytest.mark.parametrize("recipe", RESNEXT_RECIPES)
@pytest.mark.parametrize(
    ("axes", "shape", "factor"), [("CX", (2, 12), 4), ("ZYX", (4, 3, 2), (2, 1, 1))]
)
def test_recipe_builds_for_signals_and_volumes(recipe, axes, shape, factor):
    operator = kc.operators.Downsample(factor).with_axes(axes)
    targets = np.random.default_rng(0).normal(size=(3 * BATCH_SIZE, *shape)).astype("float32")
    measurements = operator(targets)
    model = build_model(recipe, measurements, targets, operator=operator, axes=axes)
    assert model(measurements[:2]).shape == (2, *shape)
    if recipe == "two-cycle":  # It has every layer and loss that depends on the rank.
        model.run_eagerly = True
        logs = model.fit(measurements, targets, batch_size=BATCH_SIZE, verbose=0).history
        assert read_documented_terms(recipe) <= set(logs)
        assert np.isfinite(list(logs.values())).all()
