"""Loading a trained model."""

import importlib
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from keras_cycle.data.storage import path_exists
from keras_cycle.runs.console import start_backend
from keras_cycle.runs.folder import RunFolder


def load(path: str | Path, recipe: str | Path | None = None) -> Any:
    """Loads a `.keras` file or a run directory, and returns the model, ready to sample or train.

    No code in the file is run, even after `keras.config.enable_unsafe_deserialization()`: a model
    that holds any, such as a `Lambda` layer, is refused.

    Args:
        path: The file or the directory.
        recipe: The Python file of the model's recipe, if that registers layers of its own. It is
            run. Its losses are needed only to train or evaluate.
    """
    if recipe is not None:
        start_backend()
        importlib.import_module("keras_cycle.registry").find(recipe)
    path = Path(path).expanduser()
    if not path_exists(path):
        raise ValueError(f"Expected a run folder or a .keras file: {path} does not exist.")
    if not path.is_dir():
        return load_file(path)
    run_directory = RunFolder(path)
    run_directory.read_record()
    if (progress := run_directory.read_progress()) is None:
        raise ValueError(f"{path} has no model yet: run its `train` command again.")
    if not progress.finished:
        warnings.warn(
            f"Training in {path} is unfinished; this is its latest checkpoint.", stacklevel=2
        )
    return load_file(run_directory.model)


def load_file(path: Path) -> Any:
    """Loads a `.keras` file in safe mode, and returns the model."""
    with path.open("rb") as file:  # Given a path, `is_zipfile` would hide a PermissionError.
        if path.suffix != ".keras" or not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is truncated, damaged or not a .keras file.")
    start_backend()
    import keras

    from keras_cycle.backend.keras_internals import SafeModeScope

    importlib.import_module("keras_cycle.models")  # Registers this package's classes with Keras.
    try:
        with SafeModeScope(True):  # The global setting overrides `load_model`'s argument.
            return keras.saving.load_model(path.absolute(), safe_mode=True)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        # Keras quotes the whole configuration first, and gives the cause last.
        cause = str(error).rpartition("Exception encountered: ")[2]
        if missing := re.search(r"Could not locate (?:class|function) '[^']+'", cause):
            cause = (
                f"{missing[0]}. If a recipe's file defines it, register it there with "
                "`keras.saving.register_keras_serializable`, and give `--recipe FILE.py`."
            )
        raise ValueError(f"{path} could not be loaded: {cause[:300]}") from error
