"""The `jzero` command. It turns jzero's errors and warnings into plain messages."""

import argparse
import functools
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jzero.cli import export, train
from jzero.errors import InputError, JzeroError, JzeroWarning


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jzero", description="ZeRO training in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train.add_command(commands)
    export.add_command(commands)
    args, overrides = parser.parse_known_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # generated text may not fit the locale
    sys.unraisablehook = functools.partial(_unless_from_orbax, sys.unraisablehook)
    show_as_usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any) -> None:
        if issubclass(category, JzeroWarning):
            print(f"warning: {message}", file=sys.stderr)
        else:
            show_as_usual(message, category, *where)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            return args.run(args, overrides)
    except JzeroError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _unless_from_orbax(report: Callable[[Any], Any], event: Any) -> None:
    """After a failed save, each write still under way would bury the error in a traceback."""
    if str(event.exc_value) != "Event loop is closed":
        report(event)
