"""The ranges that recipes declare, as KerasTuner hyperparameters."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras_tuner

from keras_cycle import registry
from keras_cycle.names import require_known

type RecipeLike = str | os.PathLike | type[registry.Recipe]

# A range this wide is searched on a logarithmic scale.
_LOG_SCALE_RATIO = 10


class SearchSpace:
    """A choice of `recipe`, and for each a hyperparameter `<recipe>.<setting>` for each range.

    Args:
        recipes: Names, files or classes.
        preset: Gives each hyperparameter its default.
        fixed_settings: Settings that are not searched. Each goes to the recipes that have it.
    """

    def __init__(
        self, recipes: Sequence[RecipeLike], preset: str, fixed_settings: Mapping[str, Any]
    ) -> None:
        classes = [registry.find(recipe) for recipe in recipes]
        self.recipes = {recipe.name: recipe for recipe in classes}
        if not classes or len(self.recipes) < len(classes):
            names = [recipe.name for recipe in classes]
            raise ValueError(f"A search needs recipes, each of them once. Received: {names}")
        setting_names = dict.fromkeys(name for recipe in classes for name in recipe.get_settings())
        for name in fixed_settings:
            require_known(f"setting of {' or '.join(self.recipes)}", name, setting_names)
        self.preset = preset
        self.fixed_settings = {
            recipe.name: {
                name: fixed_settings[name]
                for name in recipe.get_settings()
                if name in fixed_settings
            }
            for recipe in classes
        }

    def declare(self, hp: keras_tuner.HyperParameters) -> tuple[str, dict[str, Any]]:
        """Declares the whole space in `hp`, and returns its recipe with the searched settings.

        A hyperparameter that `hp` already has, named `<recipe>.<setting>` or `<setting>`, replaces
        the declared range, or adds that setting to the search.
        """
        recipe_name, settings = hp.Choice("recipe", list(self.recipes)), {}
        require_known("recipe of this search", recipe_name, self.recipes)
        for name in self.recipes:
            settings[name] = self._read_overrides(hp, name)
            with hp.conditional_scope("recipe", [name]):
                settings[name] |= {
                    setting.name: _declare_setting(
                        hp, f"{name}.{setting.name}", setting, self.preset
                    )
                    for setting in self.list_searched_settings(name)
                    if setting.name not in settings[name]
                }
        return recipe_name, settings[recipe_name]

    def reset_to_defaults(self, hp: keras_tuner.HyperParameters, recipe: str) -> None:
        """Selects `recipe` in `hp`, with the default of each declared range."""
        hp.values["recipe"] = recipe
        hp.values |= {entry.name: entry.default for entry in hp.space if self._is_declared(entry)}
        hp.ensure_active_values()

    def require_known_names(self, hp: keras_tuner.HyperParameters) -> None:
        """Raises `ValueError` for a hyperparameter that would have no effect."""
        known = {"recipe"}
        for recipe, recipe_class in self.recipes.items():
            names = recipe_class.get_settings().keys() - self.fixed_settings[recipe].keys()
            known |= {*names, *(f"{recipe}.{name}" for name in names)}
        for entry in hp.space:
            require_known("searchable setting", entry.name, sorted(known))

    def _is_declared(self, entry: Any) -> bool:
        """Returns whether `declare` could have added `entry`, a `HyperParameter`."""
        recipe, _, name = entry.name.rpartition(".")
        searched = self.list_searched_settings(recipe) if recipe in self.recipes else []
        return bool(entry.conditions) and any(setting.name == name for setting in searched)

    def _read_overrides(self, hp: keras_tuner.HyperParameters, recipe: str) -> dict[str, Any]:
        """Returns the values of the user's own hyperparameters, by the name of the setting."""
        user_names = {entry.name for entry in hp.space if not self._is_declared(entry)}
        overrides = {}
        for name, setting in self.recipes[recipe].get_settings().items():
            for key in (name, f"{recipe}.{name}"):
                if key in user_names and key in hp.values:
                    value = hp.values[key]
                    overrides[name] = setting.parse(value) if isinstance(value, str) else value
        return {
            name: overrides[name] for name in overrides if name not in self.fixed_settings[recipe]
        }

    def list_searched_settings(self, recipe: str) -> list[registry.Setting]:
        settings = self.recipes[recipe].get_settings().values()
        return [
            setting
            for setting in settings
            if setting.search and setting.name not in self.fixed_settings[recipe]
        ]


def _declare_setting(
    hp: keras_tuner.HyperParameters, name: str, setting: registry.Setting, preset: str
) -> Any:
    default, search = setting.get_value(preset), setting.search
    assert search is not None
    if isinstance(search, list):
        # As text, because KerasTuner takes neither `None` nor choices of mixed types.
        choices = {str(choice): choice for choice in search}
        default_choice = str(default) if str(default) in choices else None
        return choices.get(hp.Choice(name, list(choices), default=default_choice))
    minimum, maximum = map(setting.validate, search)
    sampling = "log" if 0 < _LOG_SCALE_RATIO * minimum <= maximum else "linear"
    declare_range = hp.Int if isinstance(minimum, int) else hp.Float
    clipped_default = None if default is None else min(max(default, minimum), maximum)
    return declare_range(name, minimum, maximum, sampling=sampling, default=clipped_default)
