"""The arguments of `jzero report`."""

import argparse
from collections.abc import Sequence

from jzero.cli import flags
from jzero.text import expanded
from jzero.training.report import page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Writes one HTML page, which needs no other file, about these runs."
    parser.add_argument("workdirs", metavar="WORKDIR", nargs="+", help="the --workdir of a run")
    parser.add_argument("--out", metavar="FILE", default="report.html", help="default: report.html")


def run(args: argparse.Namespace, rest: Sequence[str]) -> int:
    flags.refuse(args, rest)
    print(f"Wrote {flags.write(args.out, page(list(map(expanded, args.workdirs))))}")
    return 0
