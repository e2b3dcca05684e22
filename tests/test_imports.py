"""The direction of imports between directories."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = [
    *["backend", "operators", "data", "diagnostics", "layers", "losses", "optimizers"],
    *["networks", "models", "callbacks", "registry", "runs", "cli"],
]


def list_imports(*paths):
    """Returns the dotted names that the files import, anywhere in them, as lists of parts."""
    names = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return [name.split(".") for name in names]


@pytest.mark.parametrize("directory", ORDER)
def test_a_directory_imports_only_from_those_above_it(directory):
    imports = list_imports(*(ROOT / "keras_cycle" / directory).rglob("*.py"))
    own = {name[1] for name in imports if name[0] == "keras_cycle" and len(name) > 1}
    assert not own & set(ORDER[ORDER.index(directory) + 1 :])
    assert directory == "backend" or not {name[0] for name in imports} & {
        "tensorflow",
        "jax",
        "torch",
    }


def test_recipes_use_the_public_interface_alone():
    imports = list_imports(*(ROOT / "recipes").glob("*.py"))
    assert [name for name in imports if name[0] == "keras_cycle" and len(name) > 2] == []


def test_no_module_is_in_an_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "keras_cycle").rglob("*.py")
    }

    def find_module(name):
        return next(m for m in (".".join(name[:n]) for n in range(len(name), 0, -1)) if m in paths)

    graph = {
        module: {find_module(name) for name in list_imports(path) if name[0] == "keras_cycle"}
        for module, path in paths.items()
    }
    del graph["keras_cycle"]  # It names every public module, and loads none until it is used.
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100
