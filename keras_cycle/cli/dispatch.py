"""Finds the command, parses its flags, and reports each error or warning as one line."""

import contextlib
import importlib
import logging
import os
import pkgutil
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType

from absl import flags

import keras_cycle
from keras_cycle.cli import commands
from keras_cycle.names import suggest_name

_PROGRAM = "keras-cycle"
_HELP_FLAGS = {"-h", "--help", "-help"}
# What a user's input, machine or choice of backend can cause. Anything else is a bug.
_USER_ERRORS = (
    flags.Error,
    ValueError,
    OSError,
    FloatingPointError,
    MemoryError,
    ModuleNotFoundError,
    NotImplementedError,
)
_BACKEND_LOGGERS = ("tensorflow", "jax._src.xla_bridge")
# These skip or pad the damaged parts of a file, and report that only in their logs.
_DECODER_LOGGERS = ("tifffile", "imagecodecs")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    _silence_backend_logs()
    try:
        with _print_warnings_as_lines(), _report_decoder_logs():
            _run_command(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt as interrupt:
        _print_error("interrupted", interrupt)
        return 130
    except _USER_ERRORS as error:
        if os.environ.get("KERAS_CYCLE_TRACEBACK"):
            raise
        _print_error("error", str(error) or type(error).__name__)
        return 2 if isinstance(error, flags.Error) else 1
    return 0


def import_command(name: str) -> ModuleType:
    """Returns the module of a command, with its `define_flags` and `run`."""
    return importlib.import_module(f"{commands.__name__}.{name}")


def parse_flags(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Parses `arguments` into `values`. `--num-draws` means `--num_draws`."""
    normalized_arguments = [
        re.sub(r"^--([\w-]+)", lambda match: f"--{match[1].replace('-', '_')}", argument)
        for argument in arguments
    ]
    values.set_gnu_getopt()
    try:
        _, *positional_arguments = values([_PROGRAM, *normalized_arguments])
    except flags.UnrecognizedFlagError as error:
        flag = f"--{error.flagname}"
        suggestion = suggest_name(flag, (f"--{name}" for name in values))
        raise flags.Error(f"There is no flag {flag}.{suggestion}") from error
    if positional_arguments:
        raise flags.Error(
            f"Every argument must follow a flag. Received: {positional_arguments[0]!r}"
        )


def _run_command(arguments: list[str]) -> None:
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    name, *flag_arguments = arguments or ["--help"]
    if name == "--version":
        return print(_PROGRAM, keras_cycle.__version__)
    if name in (*_HELP_FLAGS, "help"):
        return print(_format_overview(names))
    if name not in names:
        raise flags.Error(
            f"The command must be one of {', '.join(names)}. Received: {name!r}."
            + suggest_name(name, names)
        )
    command, values = import_command(name), flags.FlagValues()
    command.define_flags(values)
    if _HELP_FLAGS & set(flag_arguments):
        return print(_format_usage(command, values))
    parse_flags(values, flag_arguments)
    _configure_tensorflow()
    command.run(values)


def _configure_tensorflow() -> None:
    """Sets TensorFlow's fastest CPU options, unless the user has. It must not have run yet."""
    # oneDNN speeds TensorFlow up. Other backends may load it too, and only get its notice.
    is_tensorflow = os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1" if is_tensorflow else "0")
    # The default allocator returns each step's memory to the system and faults it in again.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**22))


def _format_overview(names: list[str]) -> str:
    summaries = {name: str(import_command(name).__doc__).splitlines()[0] for name in names}
    rows = "".join(f"  {name:<10}{summary}\n" for name, summary in summaries.items())
    return (
        "Draw samples of what could have produced a measurement, and test whether to trust them."
        f"\n\nUsage: {_PROGRAM} COMMAND [FLAGS]\n\n{rows}\n"
        f"`{_PROGRAM} COMMAND --help` lists a command's flags. KERAS_BACKEND picks the backend."
    )


def _format_usage(command: ModuleType, values: flags.FlagValues) -> str:
    rows = []
    for flag in (values[name] for name in values):
        default = "" if flag.default in (None, []) else f" Default: {flag.default}."
        help_text = str(flag.help).split(";\n")[0]  # absl appends a line for repeatable flags.
        name = f"  --{flag.name}".ljust(24)
        rows.append(
            textwrap.fill(help_text + default, 100, initial_indent=name, subsequent_indent=" " * 24)
        )
    return "\n".join([str(command.__doc__).strip(), "", *rows]).rstrip()


def _silence_backend_logs() -> None:
    """Backends log what they also raise, or what only their developers can act on."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in _BACKEND_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)


@contextlib.contextmanager
def _report_decoder_logs() -> Iterator[None]:
    """Prints each distinct message of the image decoders, unless an error supersedes them."""
    messages: dict[str, None] = {}

    def collect_message(record: logging.LogRecord) -> bool:
        messages[f"{record.name}: {record.getMessage()}"] = None
        return False

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _DECODER_LOGGERS):
            logger.addFilter(collect_message)
            stack.callback(logger.removeFilter, collect_message)
        try:
            yield
        except _USER_ERRORS:
            messages.clear()
            raise
        finally:
            for message in messages:
                _print_error("warning", message)


@contextlib.contextmanager
def _print_warnings_as_lines() -> Iterator[None]:
    printed_origins: set[object] = set()

    def print_warning(message: Warning | str, *origin: object) -> None:
        if origin not in printed_origins:  # Once, and not for each of a thousand images.
            printed_origins.add(origin)
            _print_error("warning", message)

    with warnings.catch_warnings():
        warnings.showwarning = print_warning  # type: ignore[assignment]
        yield


def _print_error(severity: str, message: object) -> None:
    sys.stdout.flush()
    line = " ".join(re.sub(r"\x1b\[\d*m", "", str(message)).split())
    print(f"{_PROGRAM}: {severity}{': ' if line else ''}{line}", file=sys.stderr)
