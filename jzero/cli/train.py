"""The flags of `jzero train`."""

import argparse
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jzero.config import files
from jzero.errors import ConfigError, suggest
from jzero.offload.limits import raise_limits
from jzero.processes import job
from jzero.processes.launcher import RUN_AGAIN
from jzero.text import expanded
from jzero.training.loop import train

_OVERRIDE = "--config."
_FLAGS: dict[str, dict[str, Any]] = {
    "--workdir": {"metavar": "FOLDER", "help": "for logs and checkpoints; a run there resumes"},
    "--config": {
        "metavar": "FILE",
        "help": "a Python file whose get_config() gives a ConfigDict, or a resolved_config.json",
    },
    "--gin_file": {"metavar": "FILE.gin", "action": "append", "help": "a gin file; may repeat"},
    "--gin_param": {"metavar": "BINDING", "action": "append", "help": "such as 'Zero.stage=3'"},
    "--deepspeed": {"metavar": "FILE.json", "help": "a DeepSpeed config"},
    "--cpu_devices": {
        "metavar": "N",
        "type": int,
        "help": "simulate N CPU devices in each process",
    },
}


def add_command(commands: Any) -> None:
    settings = (
        f"  {_OVERRIDE}{name}={field.default!r}\n      {field.metadata['doc']}"
        for name, _, field in files.all_settings()
    )
    parser = commands.add_parser(
        "train",
        help="train a language model on text",
        description="Trains a language model on text. Of --config, gin, --deepspeed and "
        "--config.NAME=VALUE,\neach wins over those before it.",
        epilog="\n".join(["settings, with their defaults:", *settings]).replace("%", "%%"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for flag, options in _FLAGS.items():
        parser.add_argument(flag, **options)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace, rest: Sequence[str]) -> int:
    overrides = _overrides(rest)
    if not args.workdir:
        raise ConfigError("--workdir is missing. Name a folder for the run, such as runs/a.")
    gin = args.gin_file or (), args.gin_param or ()
    config = files.load(args.config, *gin, args.deepspeed, overrides)
    if args.cpu_devices is not None:
        if args.cpu_devices < 1:
            raise ConfigError(f"--cpu_devices is {args.cpu_devices}. Set it to 1 or more.")
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    raise_limits(config)
    job.join_processes(config)
    job.agree_on_config(config)
    with contextlib.ExitStack() as quiet:
        if not job.is_first():
            quiet.enter_context(
                contextlib.redirect_stdout(quiet.enter_context(Path(os.devnull).open("w")))
            )
        return 0 if train(config, expanded(args.workdir)) else RUN_AGAIN


def _overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Reads `--config.NAME=VALUE` and `--config.NAME VALUE`. A name alone means true."""
    overrides, left = {}, list(arguments)
    while left:
        flag, equals, value = left.pop(0).partition("=")
        if not flag.startswith(_OVERRIDE):
            known = [*_FLAGS, *(_OVERRIDE + name for name, _, _ in files.all_settings())]
            raise ConfigError(f"There is no flag {flag!r}. {suggest(flag, known)}")
        if not equals:
            value = left.pop(0) if left and not left[0].startswith("--") else "true"
        overrides[flag.removeprefix(_OVERRIDE)] = value
    return overrides
