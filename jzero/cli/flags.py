"""The flags that several commands share."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from jzero.config import files
from jzero.config.schema import Config
from jzero.errors import ConfigError, JzeroError, suggest
from jzero.text import expanded

OVERRIDE = "--config."


def add_config(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config",
        metavar="FILE",
        help="a Python file whose get_config() gives a ConfigDict, a resolved_config.json, or one "
        f"of {', '.join(files.shipped())}",
    )
    add("--gin_file", metavar="FILE.gin", action="append", help="a gin file; may repeat")
    add("--gin_param", metavar="BINDING", action="append", help="such as 'Zero.stage=3'")
    add("--deepspeed", metavar="FILE.json", help="a DeepSpeed config")


def add_cpu_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu_devices", metavar="N", type=int, help="simulate N CPU devices in each process"
    )


def config_of(args: argparse.Namespace, changes: Mapping[str, str]) -> Config:
    return files.load(
        args.config, args.gin_file or (), args.gin_param or (), args.deepspeed, changes
    )


def overrides(args: argparse.Namespace, rest: Sequence[str]) -> dict[str, str]:
    """Reads `--config.NAME=VALUE` and `--config.NAME VALUE`. A name alone means true."""
    found, left = {}, list(rest)
    while left:
        flag, equals, value = left.pop(0).partition("=")
        if not flag.startswith(OVERRIDE):
            raise _unknown(flag, args, [OVERRIDE + name for name, _, _ in files.all_settings()])
        if not equals:
            value = left.pop(0) if left and not left[0].startswith("--") else "true"
        found[flag.removeprefix(OVERRIDE)] = value
    return found


def refuse(args: argparse.Namespace, rest: Sequence[str]) -> None:
    if rest:
        raise _unknown(rest[0].partition("=")[0], args, [])


def _unknown(flag: str, args: argparse.Namespace, others: list[str]) -> ConfigError:
    known = [f"--{name}" for name in vars(args) if name not in ("run", "workdirs")]
    return ConfigError(f"There is no flag {flag!r}. {suggest(flag, known + others)}")


def write(name: str, text: str) -> Path:
    try:
        (path := expanded(name)).write_text(text, encoding="utf-8", errors="replace")
    except OSError as cause:
        raise JzeroError(f"Cannot write {name}: {cause.strerror}. Choose another path.") from cause
    return path
