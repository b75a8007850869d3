"""The arguments of `jzero launch`."""

import argparse
from collections.abc import Sequence

from jzero.errors import ConfigError
from jzero.processes.launcher import launch

_USAGE = "jzero launch --processes N [--restarts N] -- COMMAND ..."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.description = "Runs COMMAND as one job of several processes. When one fails, all end."
    parser.add_argument("--processes", metavar="N", type=int, required=True, help="how many")
    parser.add_argument(
        "--restarts", metavar="N", type=int, default=0, help="run it again after up to N failures"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: jzero train ...")


def run(args: argparse.Namespace, rest: Sequence[str]) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if rest or not command:
        problem = f"{rest[0]!r} is unexpected" if rest else "The command is missing"
        raise ConfigError(f"{problem}. Use: {_USAGE}")
    for flag, value, least in [
        ("--processes", args.processes, 1),
        ("--restarts", args.restarts, 0),
    ]:
        if value < least:
            raise ConfigError(f"{flag} is {value}. Set it to {least} or more.")
    return launch(command, args.processes, args.restarts)
