"""Built-in operators as JSON values and as plain arrays. Reading them runs no user code."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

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

# The stored name of each class, and the attribute that holds its first argument.
_BUILT_INS: dict[str, tuple[Any, str]] = {
    "blur": (Blur, "sigma"),
    "downsample": (Downsample, "factor"),
    "fourier": (Fourier, "mask"),
    "inpainting": (Inpainting, "length"),
    "mask": (Mask, "observed"),
    "matrix": (Matrix, "matrix"),
    "psf_blur": (PSFBlur, "psf"),
    "radon": (Radon, "angle_count"),
}
_NAMES = {operator_class: name for name, (operator_class, _) in _BUILT_INS.items()}


def serialize(operator: Operator | None) -> list[dict[str, Any]]:
    """Returns the name and the config of each stage, or `[]` if any stage is a user's own."""
    if type(operator) is Compose:
        stages = [serialize(stage) for stage in operator.operators]
        return [entry for stage in stages for entry in stage] if all(stages) else []
    if operator is None or type(operator) not in _NAMES:
        return []
    return [{"name": _NAMES[type(operator)], "arguments": operator.get_config()}]


def deserialize(stages: list[dict[str, Any]]) -> Any:
    """Inverts `serialize`."""
    operators = [_BUILT_INS[stage["name"]][0].from_config(stage["arguments"]) for stage in stages]
    return operators[0] if len(operators) == 1 else Compose(operators)


def to_arrays(operator: Operator | None) -> dict[str, np.ndarray]:
    """Returns the arrays that define a built-in operator, and none for any other."""
    if type(operator) is Compose and (stages := serialize(operator)):
        name, argument = "compose", json.dumps(stages).encode()
    elif operator is not None and type(operator) in _NAMES:
        name = _NAMES[type(operator)]
        argument = getattr(operator, _BUILT_INS[name][1])
    else:
        return {}
    entries = {
        "operator": name,
        "operator_argument": argument,
        "operator_noise": operator.noise,
        "operator_poisson_gain": operator.poisson_gain or None,
        "operator_axes": operator.axis_spec and str(operator.axis_spec),
    }
    return {key: np.array(value) for key, value in entries.items() if value is not None}


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Operator | None:
    """Inverts `to_arrays`."""
    name = str(arrays.get("operator"))
    if name == "compose":
        operator = deserialize(json.loads(arrays["operator_argument"].item()))
    elif name in _BUILT_INS:
        keys = [key for key in ("noise", "poisson_gain") if f"operator_{key}" in arrays]
        options = {
            key: float(arrays[f"operator_{key}"]) for key in keys if arrays[f"operator_{key}"]
        }
        operator = _BUILT_INS[name][0](arrays["operator_argument"][()], **options)
    else:
        return None
    if "operator_axes" in arrays:
        return operator.with_axes(str(arrays["operator_axes"]))
    return operator
