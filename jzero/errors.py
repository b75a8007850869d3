"""The errors and warnings that jzero addresses to its user."""

import difflib
import warnings
from collections.abc import Iterable
from typing import Any


class JzeroError(Exception):
    """The message holds the cause and the fix, so the command line prints it and nothing else."""


class InputError(JzeroError, ValueError):
    """A batch, a model or a file cannot be used as it is."""


class ConfigError(InputError):
    """A setting is unknown, out of range, or at odds with another one."""


class DivergedError(JzeroError, FloatingPointError):
    """Steps can only be skipped. `state` is the state after the last one."""

    def __init__(self, message: str, state: Any = None) -> None:
        super().__init__(message)
        self.state = state


class JzeroWarning(UserWarning):
    """The run goes on, but something may not be what the user meant."""


def warn(message: str) -> None:
    warnings.warn(message, JzeroWarning, stacklevel=2)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else the first few."""
    names = list(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"Choose from: {', '.join(names[:20])}{more}."
