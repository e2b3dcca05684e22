"""The program that `keras-cycle` and `python -m keras_cycle` start.

Unlike `cli.main` it has the process to itself, and uses that to start and end sooner.
"""

import gc
import os
import sys

from keras_cycle import cli


def run() -> int:
    """Runs the command line, and returns its exit status."""
    runs_users_code = any(".py" in argument.lower() for argument in sys.argv[1:])
    if os.environ.get("KERAS_BACKEND") in ("jax", "torch") and not runs_users_code:
        # Keras would spend seconds importing TensorFlow, only to learn its types.
        sys.modules.setdefault("tensorflow", None)  # type: ignore[arg-type]
    status = cli.main()
    # Skip the final collection, which visits every object of the backend. torch needs it: its
    # extension modules report every object that is still alive at exit as leaked.
    if "torch" not in sys.modules:
        gc.freeze()
    return status


if __name__ == "__main__":
    sys.exit(run())
