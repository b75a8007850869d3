"""The flags of `jzero train`."""

import argparse
from collections.abc import Sequence

from jzero.cli import flags
from jzero.config import files
from jzero.errors import ConfigError
from jzero.processes.launcher import RUN_AGAIN
from jzero.text import expanded
from jzero.training import start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings = (
        f"  {flags.OVERRIDE}{name}={field.default!r}\n      {field.metadata['doc']}"
        for name, _, field in files.all_settings()
    )
    parser.description = (
        "Trains a language model on text. Of --config, gin, --deepspeed and "
        "--config.NAME=VALUE,\neach wins over those before it."
    )
    parser.epilog = "\n".join(["settings, with their defaults:", *settings]).replace("%", "%%")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--workdir", metavar="FOLDER", help="for logs and checkpoints; a run there resumes")
    flags.add_config(parser)
    flags.add_cpu_devices(parser)
    add("--profile", metavar="FIRST:LAST", help="trace these steps into WORKDIR/profile")


def run(args: argparse.Namespace, rest: Sequence[str]) -> int:
    changes = flags.overrides(args, rest)
    if not args.workdir:
        raise ConfigError("--workdir is missing. Name a folder for the run, such as runs/a.")
    config, profiled = flags.config_of(args, changes), _steps(args.profile)
    if args.cpu_devices is not None:
        start.simulate_devices(args.cpu_devices)
    return 0 if start.run(config, expanded(args.workdir), profiled) else RUN_AGAIN


def _steps(window: str | None) -> range:
    if window is None:
        return range(0)
    first, _, last = window.partition(":")
    if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last)):
        raise ConfigError(f"--profile is {window!r}. Give the first and last step, such as 10:12.")
    return range(int(first), int(last) + 1)
