"""Recipes: what one is, finding one by name, and building its model."""

from keras_cycle.registry.building import build
from keras_cycle.registry.finding import find, recipes
from keras_cycle.registry.recipe import Recipe
from keras_cycle.registry.settings import PRESETS, Setting, setting
from keras_cycle.registry.task import Task

DEFAULT_RECIPE = "flow-matching"

__all__ = [
    "DEFAULT_RECIPE",
    "PRESETS",
    "Recipe",
    "Setting",
    "Task",
    "build",
    "find",
    "recipes",
    "setting",
]
