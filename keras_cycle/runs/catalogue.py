"""The installed recipes and their settings, as text."""

import textwrap

from keras_cycle import registry


def describe_recipes(name: str | None = None) -> str:
    """Lists every recipe with its default settings, or explains each setting of one."""
    if name is not None:
        recipe = registry.find(name)
        return "\n".join(
            [_format_heading(recipe), *map(_describe_setting, recipe.get_settings().values())]
        )
    paragraphs = []
    for recipe in registry.recipes().values():
        defaults = (
            f"{key}={_format_value(setting.get_value('small'))}"
            for key, setting in recipe.get_settings().items()
        )
        paragraphs.append(f"{_format_heading(recipe)}\n{_wrap_indented(' '.join(defaults))}")
    return "\n\n".join([*paragraphs, "`keras-cycle recipes --recipe NAME` explains each setting."])


def _format_heading(recipe: type[registry.Recipe]) -> str:
    tags = ["default"] * (recipe.name == registry.DEFAULT_RECIPE)
    tags.append("any size" if recipe.any_size else "one size")
    return f"{recipe.name} ({', '.join(tags)}): {recipe.get_summary()}"


def _describe_setting(setting: registry.Setting) -> str:
    presets = "".join(
        f", {_format_value(value)} in {name}" for name, value in setting.presets.items()
    )
    search = f" Tuned over {setting.search}." if setting.search else ""
    details = f"{setting.help} Takes {setting.describe_values()}.{search}"
    return f"  {setting.name}={_format_value(setting.default)}{presets}\n{_wrap_indented(details)}"


def _wrap_indented(text: str) -> str:
    return textwrap.indent(textwrap.fill(text, 94, break_on_hyphens=False), " " * 6)


def _format_value(value: object) -> str:
    """Formats a value as `--set` takes it."""
    return value if isinstance(value, str) else str(value).lower()
