"""The same as `jzero train`. See `python scripts/train.py --help`."""

import sys

from jzero.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
