"""Chooses among the variables, datasets or columns of a file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from keras_cycle.data.formats.errors import UnsupportedFileError
from keras_cycle.names import suggest_name


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What to read from a file.

    Attributes:
        selector: The text after the colon of `FILE:NAME` or `FILE:NAME,NAME`.
        default_names: What to read without a selector, if the file has all of these.
        scratch: The directory whose disk holds decoded values.
    """

    selector: str | None = None
    default_names: Sequence[str] = ()
    scratch: Path | None = None

    def select_names(self, available: Sequence[str], kind: str) -> list[str]:
        """Returns the requested names among `available`, or none if nothing was requested."""
        if self.selector is None:
            return list(self.default_names) if set(self.default_names) <= set(available) else []
        names = [self.selector] if self.selector in available else self.selector.split(",")
        for name in map(str.strip, names):
            if name not in available:
                raise UnsupportedFileError(
                    f"it has no {kind} named {name!r}.{suggest_name(name, available)} "
                    f"Received: {_format_names(available)}"
                )
        return [name.strip() for name in names]


def require_one_candidate(candidates: Sequence[str], kind: str) -> list[str]:
    """Returns `candidates` if there is exactly one, and otherwise asks for a selector."""
    if len(candidates) != 1:
        raise UnsupportedFileError(
            f"select a {kind} by appending :NAME to the path. Received: {_format_names(candidates)}"
        )
    return list(candidates)


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + ", ..." * (len(names) > 20) or "none"
