"""The `jzero` command. It turns jzero's errors and warnings into plain messages."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from jzero.cli import export, launch, train
from jzero.errors import InputError, JzeroError, JzeroWarning
from jzero.processes import job


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jzero", description="ZeRO training in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train.add_command(commands)
    launch.add_command(commands)
    export.add_command(commands)
    args, overrides = parser.parse_known_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # generated text may not fit the locale
    show_as_usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any) -> None:
        if not issubclass(category, JzeroWarning):
            show_as_usual(message, category, *where)
        elif job.is_first():
            print(f"warning: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            return args.run(args, overrides)
    except JzeroError as error:
        message, code = f"error: {error}", 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        message, code = "interrupted", 130
    job.fail(message.removeprefix("error: "), code)
    print(message, file=sys.stderr)
    return code
