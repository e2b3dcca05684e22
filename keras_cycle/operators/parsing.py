"""Operators as text, for `--operator`."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_cycle.names import suggest_name
from keras_cycle.operators import (
    Blur,
    Compose,
    Downsample,
    Fourier,
    Inpainting,
    Mask,
    Matrix,
    Operator,
    PSFBlur,
    Radon,
)
from keras_cycle.user_files import import_user_file


def _parse_factor(text: str) -> int | tuple[int, ...]:
    factors = tuple(map(int, text.lower().split("x")))
    return factors if len(factors) > 1 else factors[0]


def _read_array(text: str) -> np.ndarray:
    """Reads a .npy file, a TIFF file, or any other image in grey."""
    path = Path(text).expanduser()
    if path.suffix.lower() == ".npy":
        return np.array(np.lib.format.open_memmap(path, "r"))
    import tifffile
    from PIL import Image

    if path.suffix.lower() in (".tif", ".tiff"):
        with tifffile.TiffFile(path) as file:
            if not file.series[0].axes.endswith("S"):
                return file.asarray()
    with Image.open(path) as image:
        return np.asarray(image.convert("F"))


def _read_mask(text: str) -> np.ndarray:
    values = _read_array(text)
    return values / values.max() if values.any() else values


def _parse_blur(text: str) -> float | np.ndarray:
    try:
        return float(text)
    except ValueError:
        return _read_array(text)


def _create_blur(kernel: float | np.ndarray, **options: float) -> Operator:
    return Blur(kernel, **options) if isinstance(kernel, float) else PSFBlur(kernel, **options)


class _Syntax(NamedTuple):
    """How a built-in operator is written: its one argument, and the options that it takes."""

    create_operator: Callable[..., Operator]
    parse_argument: Callable[[str], Any]
    usage: str
    option_names: tuple[str, ...] = ("noise", "poisson_gain")


_SYNTAXES = {
    "downsample": _Syntax(Downsample, _parse_factor, "downsample:FACTOR"),
    "blur": _Syntax(_create_blur, _parse_blur, "blur:SIGMA or blur:PSF_FILE"),
    "mask": _Syntax(Mask, _read_mask, "mask:FILE"),
    "inpainting": _Syntax(Inpainting, int, "inpainting:LENGTH"),
    "matrix": _Syntax(Matrix, _read_array, "matrix:FILE.npy"),
    "fourier": _Syntax(Fourier, _read_mask, "fourier:MASK.npy", ("noise",)),
    "radon": _Syntax(Radon, int, "radon:ANGLES"),
}


def parse(*texts: str) -> Operator:
    """Returns the operator that a text names, or the composition of several.

    The forms are `NAME:ARGUMENT` for a built-in operator, and `FILE.py` or `FILE.py:NAME`, which
    runs that file. Each may end in `,noise=STD` and `,poisson_gain=GAIN`.

    >>> parse("downsample:4x1x1")
    Downsample((4, 1, 1), noise=0.0)
    >>> parse("blur:1", "downsample:4,noise=0.05")
    Compose(Blur(1.0, noise=0.0), Downsample(4, noise=0.05))
    """
    operators = [_parse_operator(text) for text in texts]
    return operators[0] if len(operators) == 1 else Compose(operators)


def _parse_operator(text: str) -> Operator:
    body, options = _split_options(text)
    if match := re.fullmatch(r"(?i)(.+\.py)(?::(\w+))?", body):
        operator = _load_user_operator(Path(match[1]).expanduser(), match[2])
        if options:
            own_options = {"noise": operator.noise, "poisson_gain": operator.poisson_gain}
            Operator.__init__(operator, **own_options | options)
        return operator

    name, _, argument_text = body.partition(":")
    if (syntax := _SYNTAXES.get(name.lower())) is None:
        usages = ", ".join(syntax.usage for syntax in _SYNTAXES.values())
        raise ValueError(
            f"The operator must be {usages} or FILE.py. "
            f"Received: {text!r}.{suggest_name(name, _SYNTAXES)}"
        )
    try:
        if unknown_names := options.keys() - set(syntax.option_names):
            raise ValueError(f"it takes no {unknown_names.pop()}")
        argument = syntax.parse_argument(argument_text)
    except (ValueError, OSError) as error:
        usage = syntax.usage + "".join(f"[,{option}=VALUE]" for option in syntax.option_names)
        raise ValueError(
            f"The operator must be written {usage}. Received: {text!r} ({error})"
        ) from error
    return syntax.create_operator(argument, **options)


def _split_options(text: str) -> tuple[str, dict[str, float]]:
    """Returns `text` without its noise options, and their values."""
    body, *fields = re.split(r"\s*[,:]\s*(noise|poisson_gain)\s*=", text.strip())
    options = {}
    for name, value in zip(fields[::2], fields[1::2], strict=True):
        try:
            options[name] = float(value)
        except ValueError:
            raise ValueError(f"`{name}` must be a number. Received: {value!r}") from None
    return body, options


def _load_user_operator(path: Path, name: str | None) -> Operator:
    """Returns the file's one operator: an instance if it has one, or else one of its class."""
    module = import_user_file(path, "operator")
    members = [value for key, value in vars(module).items() if name in (None, key)]
    try:
        operators = [member for member in members if isinstance(member, Operator)] or [
            member()
            for member in members
            if inspect.isclass(member)
            and issubclass(member, Operator)
            and member.__module__ == module.__name__
        ]
    except Exception as error:
        raise ValueError(f"{path} failed with {type(error).__name__}: {error}") from error
    if len(operators) != 1:
        raise ValueError(
            f"{path} must define one subclass or instance of keras_cycle.operators.Operator"
            + (f" named {name}" if name else f", or be given as {path}:NAME")
            + f". Received: {len(operators)}"
        )
    return operators[0]
