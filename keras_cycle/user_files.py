"""Imports a Python file that the user names, such as a recipe or an operator."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def import_user_file(path: Path, kind: str) -> ModuleType:
    """Runs the file at `path`, which defines a `kind` such as "recipe", and returns its module.

    Raises:
        ValueError: If the file does not exist, or raises an exception.
    """
    try:
        source = path.read_bytes()
    except FileNotFoundError:
        raise ValueError(f"Cannot read the {kind} file: {path} does not exist.") from None
    specification = importlib.util.spec_from_loader(f"keras_cycle_{kind}_{path.stem}", None)
    assert specification is not None
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise ValueError(f"{path} failed with {type(error).__name__}: {error}") from error
    return module
