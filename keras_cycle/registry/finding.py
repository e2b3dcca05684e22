"""Finds recipes in installed packages and in users' files."""

import functools
import importlib
import importlib.metadata
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from keras_cycle.names import require_known
from keras_cycle.registry.recipe import Recipe
from keras_cycle.user_files import import_user_file

ENTRY_POINT_GROUP = "keras_cycle.recipes"


@functools.cache
def recipes() -> dict[str, type[Recipe]]:
    """Every installed recipe, by name. An entry point names a recipe, a module or a package."""
    installed: dict[str, type[Recipe]] = {}
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        loaded = entry_point.load()
        for recipe in _list_recipes(loaded) if isinstance(loaded, ModuleType) else [loaded]:
            if installed.setdefault(recipe.name, recipe) is not recipe:
                raise ValueError(
                    f"Two installed recipes are named {recipe.name!r}, in "
                    f"{installed[recipe.name].__module__} and {recipe.__module__}."
                )
    return dict(sorted(installed.items()))


def find(recipe: str | os.PathLike | type[Recipe]) -> type[Recipe]:
    """The recipe of this name, or the one that this Python file defines."""
    if isinstance(recipe, type):
        return recipe
    if Path(recipe).suffix.lower() == ".py":
        return _load_recipe_file(Path(recipe))
    require_known("recipe", str(recipe), recipes())
    return recipes()[str(recipe)]


def _load_recipe_file(path: Path) -> type[Recipe]:
    defined = list(_list_recipes(import_user_file(path, "recipe")))
    if len(defined) != 1:
        raise ValueError(
            f"{path} must define one subclass of keras_cycle.Recipe with a `name`. "
            f"Received: {len(defined)}"
        )
    return defined[0]


def _list_recipes(module: ModuleType) -> Iterator[type[Recipe]]:
    for member in vars(module).values():
        is_recipe = isinstance(member, type) and issubclass(member, Recipe)
        if is_recipe and member.__module__ == module.__name__ and "name" in vars(member):
            yield member
    for submodule in pkgutil.iter_modules(getattr(module, "__path__", [])):
        yield from _list_recipes(importlib.import_module(f"{module.__name__}.{submodule.name}"))
