"""docs/reference.md has every public name and flag, and nothing that is gone."""

import collections
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from absl import flags

import keras_cycle as kc
from keras_cycle.cli import commands

PAGE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
MODULES = ["", ".data.problems", *(f".{n}" for n in kc.__all__ if inspect.ismodule(getattr(kc, n)))]


def rows(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line[:3] == "| `"]


@pytest.mark.parametrize("suffix", MODULES, ids="kc{}".format)
def test_names_and_their_arguments(suffix):
    module = importlib.import_module(f"keras_cycle{suffix}")
    cells = " ".join(row[0] for row in rows(f"kc{suffix}"))
    listed = dict(re.findall(r"`(\w+)\(?(.*?)\)?`", cells))
    assert set(listed) == {n for n in module.__all__ if not inspect.ismodule(getattr(module, n))}
    for name, arguments in listed.items():
        if arguments:
            real = inspect.signature(getattr(module, name)).parameters
            assert set(arguments.split(", ")) <= set(real), name


def test_flags_and_their_commands():
    real = collections.defaultdict(list)
    for command in pkgutil.iter_modules(commands.__path__):
        values = flags.FlagValues()
        importlib.import_module(f"{commands.__name__}.{command.name}").define_flags(values)
        for flag in values:
            real[f"`--{flag}`"].append(command.name)
    assert {flag: names.split(", ") for flag, names, _ in rows("Flags")} == real
