"""A recipe's settings: declared once, for `build`, the command line and the tuner alike."""

import dataclasses
import math
import numbers
import typing
from collections.abc import Mapping
from typing import Any, Literal

from keras_cycle.names import require_known

PRESETS = ("tiny", "small", "paper")
_WORDS = {"true": True, "false": False, "none": None}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def setting(
    default: Any,
    help: str,
    *,
    search: tuple[float, float] | list[Any] | None = None,
    least: float = 0,
    **presets: Any,
) -> Any:
    """Declares a setting as a field of a `Recipe`.

    Args:
        default: Its value in every preset that is not named.
        help: One sentence on what it does.
        search: What a tuner tries: a `(low, high)` range, or a list of choices.
        least: The minimum, for a number.
        **presets: Its values in other presets, as in `paper=100`.
    """
    for preset in presets:
        require_known("preset", preset, PRESETS)
    details = {"help": help, "search": search, "least": least, "presets": presets}
    return dataclasses.field(default=default, metadata=details)


@dataclasses.dataclass(frozen=True)
class Setting:
    """What is known about one setting. `type` is its annotation."""

    name: str
    type: Any
    default: Any
    help: str = ""
    search: tuple[float, float] | list[Any] | None = None
    least: float = 0
    presets: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def get_value(self, preset: str) -> Any:
        return self.presets.get(preset, self.default)

    def describe_values(self) -> str:
        """Returns the allowed values, in words."""
        return " or ".join(
            _KINDS[option] if option in _KINDS else str(option).lower()
            for option in _expand_annotation(self.type)
        )

    def parse(self, text: str) -> Any:
        """Returns the value that `text` on a command line stands for."""
        options = _expand_annotation(self.type)
        if text in options or (str in options and text.lower() != "none"):
            return text
        for number in (int, float):
            try:
                value = number(text)
            except ValueError:
                continue
            return self.validate(value)
        return self.validate(_WORDS.get(text.lower(), text))

    def validate(self, value: Any) -> Any:
        """Returns `value` as the setting's own type, or raises `ValueError`."""
        options = _expand_annotation(self.type)
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            if not self.least <= float(value) < math.inf:
                raise ValueError(f"{self.name} must be {self.least} or more. Received: {value}")
            if float in options:
                return float(value)
            if int in options and float(value).is_integer():
                return int(float(value))
        if type(value) in options or (isinstance(value, str | int | None) and value in options):
            return value
        raise ValueError(f"{self.name} must be {self.describe_values()}. Received: {value!r}")


def _expand_annotation(annotation: Any) -> list[Any]:
    """Returns the types and literal values in `annotation`, through unions and `type` aliases."""
    if isinstance(annotation, typing.TypeAliasType):
        return _expand_annotation(annotation.__value__)
    if typing.get_origin(annotation) is typing.Union:
        return [option for part in annotation.__args__ for option in _expand_annotation(part)]
    if typing.get_origin(annotation) is Literal:
        return list(annotation.__args__)
    return [None if annotation is type(None) else annotation]
