import importlib.metadata
import random
from typing import Literal

import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import registry

TARGETS = np.random.default_rng(0).uniform(100, 900, (16, 4, 4, 1))
MEASUREMENTS = kc.operators.Downsample(2)(TARGETS)
RECIPE_FILE = '''
from keras_cycle_recipes.two_cycle import TwoCycle

class Mine(TwoCycle):
    """A shorter latent."""

    name = "mine"
    latent_size: int = 3
'''


class Example(kc.Recipe):
    """Sums it up.

    Says more.
    """

    name = "example"
    width: int = kc.setting(8, "Width.", least=1, search=(4, 16), paper=64)
    rate: float | None = kc.setting(0.1, "Rate.")
    kind: Literal["a", "b"] = kc.setting("a", "Kind.")
    flag: bool = False

    def build(self, task):
        raise NotImplementedError


class Narrow(Example):
    width: int = 2


def test_presets_fill_in_what_is_not_given():
    assert Example.get_summary() == "Sums it up."
    assert (Example.configure().width, Example.configure("paper").width) == (8, 64)
    assert Example.configure("paper", width=np.int64(3)).width == 3
    assert Narrow.configure("paper").width == 2
    assert Narrow.get_settings()["width"].search == (4, 16)


def test_text_becomes_each_settings_type():
    parsed = Example.parse({"width": "1e2", "rate": "2", "kind": "b", "flag": "True"})
    assert [(value, type(value)) for value in parsed.values()] == [
        (100, int),
        (2.0, float),
        ("b", str),
        (True, bool),
    ]
    assert Example.parse({"rate": "none"}) == {"rate": None}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("widht", "3", "Did you mean width"),
        ("width", "2.5", "a whole number"),
        ("width", "true", "a whole number"),
        ("width", "0", "1 or more"),
        ("rate", "nan", "0 or more"),
        ("kind", "c", "a or b"),
        ("flag", "maybe", "true or false"),
    ],
)
def test_bad_settings_are_named(name, text, message):
    with pytest.raises(ValueError, match=message):
        Example.parse({name: text})


def test_a_misspelt_recipe_or_preset_suggests_the_nearest():
    with pytest.raises(ValueError, match="Did you mean two-cycle"):
        registry.find("two_cycle")
    with pytest.raises(ValueError, match="Did you mean small"):
        Example.configure("smal")


def test_asking_for_a_count_of_critic_steps_overrides_the_papers_patience():
    recipe = registry.find("two-cycle")
    assert recipe.configure("paper").critic_patience == 5
    assert recipe.configure("paper", critic_steps=2).critic_patience is None


def test_a_model_loads_without_its_recipes_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(RECIPE_FILE)
    kc.build(path, MEASUREMENTS, TARGETS, preset="tiny").save(tmp_path / "model.keras")
    path.unlink()
    assert kc.load(tmp_path / "model.keras").latent_shape() == (3,)


@pytest.mark.parametrize(("text", "message"), [("x = 1", "define one"), ("x = (", "SyntaxError")])
def test_a_broken_recipe_file_is_named(tmp_path, text, message):
    (tmp_path / "broken.py").write_text(text)
    with pytest.raises(ValueError, match=rf"broken\.py.*{message}"):
        registry.find(tmp_path / "broken.py")


def test_another_installed_package_adds_recipes(tmp_path, monkeypatch):
    (tmp_path / "their_recipes.py").write_text(RECIPE_FILE)
    metadata = tmp_path / "theirs-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[keras_cycle.recipes]\nmine = their_recipes:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.metadata.version("theirs") == "1.0"
    assert {"mine", "two-cycle"} <= registry.recipes.__wrapped__().keys()


def test_the_seed_fixes_the_model_and_leaves_pythons_generator_alone():
    state = random.getstate()
    models = [kc.build("cvae", MEASUREMENTS, TARGETS, preset="tiny", seed=s) for s in (1, 1, 2)]
    kernels = [model.generator.get_weights()[0] for model in models]
    assert random.getstate() == state
    assert np.array_equal(kernels[0], kernels[1])
    assert not np.array_equal(kernels[0], kernels[2])
    assert models[0].position == models[1].position != models[2].position


def test_units_change_nothing_but_the_draws_units():
    def draws(scale, offset):
        pairs = (scale * MEASUREMENTS + offset, scale * TARGETS + offset)
        operator = kc.operators.Downsample(2)
        model = kc.build("two-cycle", *pairs, operator=operator, preset="tiny", seed=0)
        return (model.sample(pairs[0], 2, seed=0) - offset) / scale

    np.testing.assert_allclose(draws(1e-9, -1e-6), draws(1, 0), atol=0.05)


def test_bounds_must_contain_the_targets():
    with pytest.raises(ValueError, match=r"must contain the targets.*Received: \(0, 1\)"):
        kc.build("cvae", MEASUREMENTS, TARGETS, bounds=(0, 1))


def test_settings_accept_type_aliases_and_names_imported_for_type_checking(tmp_path):
    (tmp_path / "annotated.py").write_text(
        "from typing import TYPE_CHECKING, ClassVar, Literal\n"
        "import keras_cycle as kc\n"
        "from keras_cycle_recipes.cvae import ConditionalVAE\n"
        "if TYPE_CHECKING:\n"
        "    from decimal import Decimal\n"
        "type Rate = float\n"
        "type Mode = Literal['a', 'b'] | None\n"
        "class Annotated(ConditionalVAE):\n"
        "    name = 'annotated'\n"
        "    precision_type: ClassVar[Decimal | None] = None\n"
        "    rate: Rate | None = kc.setting(0.1, 'Rate.')\n"
        "    mode: Mode = kc.setting('a', 'Mode.')\n"
    )
    recipe = registry.find(tmp_path / "annotated.py")
    assert recipe.parse({"rate": "2", "mode": "b"}) == {"rate": 2.0, "mode": "b"}
    with pytest.raises(ValueError, match="rate must be a number or none"):
        recipe.parse({"rate": "fast"})


def test_fit_defaults_to_the_epochs_given_to_build():
    model = kc.build("cvae", MEASUREMENTS[:, 0, 0], TARGETS[:, 0, 0], preset="tiny", epochs=3)
    assert model.fit(MEASUREMENTS[:, 0, 0], TARGETS[:, 0, 0], verbose=0).epoch == [0, 1, 2]


@pytest.mark.parametrize("recipe", ["invertible", "flow-matching", "cvae"])
def test_sample_refuses_a_misspelt_argument(recipe):
    model = kc.build(recipe, MEASUREMENTS[:, 0, 0], TARGETS[:, 0, 0], preset="tiny")
    for name, suggestion in {"sed": "seed", "num_samples": "num_draws"}.items():
        with pytest.raises(ValueError, match=f"named '{name}'.*{suggestion}"):
            model.sample(MEASUREMENTS[:, 0, 0], **{name: 1})


@pytest.mark.parametrize(
    ("shape", "expected"), [((20,), 256), ((7, 7, 1), 64), ((16, 16, 3), 16), ((8, 8, 8, 1), 8)]
)
def test_default_batch_size_falls_with_the_size_of_a_case(shape, expected):
    defaults = registry.find("flow-matching").choose_defaults("small", shape, shape)
    assert defaults == {"batch_size": expected}
