"""What a recipe is."""

import abc
import dataclasses
import inspect
import typing
from annotationlib import Format, get_annotations
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from keras_cycle.models import CycleModel
from keras_cycle.names import require_known
from keras_cycle.registry.settings import PRESETS, Setting, setting
from keras_cycle.registry.task import Task


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class _Declarative(abc.ABC):  # noqa: B024
    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


class Recipe(_Declarative):
    """A named way to build a model, with its settings as fields.

    A subclass has a `name`, a docstring whose first line sums it up, settings declared with
    `setting`, and a `build` method. A subclass without a name of its own only shares code. To
    change just the default of an inherited setting, declare it again with a plain value.

    Attributes:
        name: What `build` and `--recipe` call it.
        any_size: Whether, trained on patches, it samples inputs of any size.
    """

    name: ClassVar[str]
    any_size: ClassVar[bool] = False

    batch_size: int = setting(64, "Cases in a batch.", least=1, tiny=32, paper=200)
    epochs: int = setting(
        20, "The maximum number of passes over the data.", least=1, tiny=1, paper=1000
    )

    @abc.abstractmethod
    def build(self, task: Task) -> CycleModel:
        """Returns a compiled model for the task."""

    @classmethod
    def choose_defaults(
        cls, preset: str, measurement_shape: tuple, target_shape: tuple
    ) -> dict[str, Any]:
        """Returns settings that replace the preset's for cases of these canonical shapes."""
        return {}

    @classmethod
    def get_summary(cls) -> str:
        return (inspect.getdoc(cls) or "").partition("\n")[0]

    @classmethod
    def get_settings(cls) -> dict[str, Setting]:
        annotations = typing.get_type_hints(cls, format=Format.FORWARDREF)
        settings: dict[str, Setting] = {}
        for base in reversed(cls.__mro__):
            fields = vars(base).get("__dataclass_fields__", {})
            for name in get_annotations(base, format=Format.FORWARDREF):
                if name in fields and typing.get_origin(annotations[name]) is not ClassVar:
                    details: dict[str, Any] = dict(vars(settings[name])) if name in settings else {}
                    details.update(type=annotations[name], default=fields[name].default, presets={})
                    details.update(fields[name].metadata, name=name)
                    settings[name] = Setting(**details)
        return settings

    @classmethod
    def parse(cls, texts: Mapping[str, str]) -> dict[str, Any]:
        """The values of settings given as text."""
        return {name: cls._get_setting(name).parse(text) for name, text in texts.items()}

    @classmethod
    def configure(cls, preset: str = "small", **settings: Any) -> Self:
        """The recipe with a preset's values, and `settings` over them."""
        require_known("preset", preset, PRESETS)
        values = {name: entry.get_value(preset) for name, entry in cls.get_settings().items()}
        return cls(
            **values | {name: cls._get_setting(name).validate(v) for name, v in settings.items()}
        )

    @classmethod
    def _get_setting(cls, name: str) -> Setting:
        settings = cls.get_settings()
        require_known(f"setting of {cls.name}", name, settings)
        return settings[name]
