"""Validation of names that a user chooses from a known set."""

import difflib
from collections.abc import Iterable


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean NAME?" for the closest of `choices`, or "" if none is close."""
    matches = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def require_known(kind: str, name: str, choices: Iterable[str]) -> None:
    """Raises `ValueError` unless `name`, the name of a `kind`, is among `choices`."""
    choices = list(choices)
    if name not in choices:
        hint = suggest_name(str(name), choices) or f" Choose from: {', '.join(choices)}."
        raise ValueError(f"There is no {kind} named {name!r}.{hint}")
