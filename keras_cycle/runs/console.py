"""Terminal output: progress bars, and a backend start without native log messages."""

import contextlib
import importlib
import os
import sys
from pathlib import Path

from tqdm import tqdm


def create_progress_bar(label: str, total: float, initial: float = 0) -> tqdm:
    """Returns a bar on standard output. In a log file it is redrawn only every 20 seconds."""
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        file=sys.stdout,
        mininterval=0.2 if sys.stdout.isatty() else 20,
        maxinterval=30,
        miniters=0,
        smoothing=0,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
    )


def start_backend() -> None:
    """Imports Keras, and discards standard error meanwhile if `TF_CPP_MIN_LOG_LEVEL` is 3.

    TensorFlow's native code writes some notices while it loads, before it has read that setting.
    """
    with contextlib.ExitStack() as stack:
        if "keras" not in sys.modules and os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3":
            standard_error = stack.enter_context(os.fdopen(os.dup(2), "wb"))
            stack.callback(os.dup2, standard_error.fileno(), 2)
            os.dup2(stack.enter_context(Path(os.devnull).open("wb")).fileno(), 2)
        importlib.import_module("keras")
