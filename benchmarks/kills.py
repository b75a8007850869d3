"""Kills a run again and again, and checks that it ends as the unbroken run does, bit for bit.

python benchmarks/kills.py [--kills 50] [--seed 0]
"""

import argparse
import collections
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jzero.checkpoint import series
from jzero.checkpoint.files import Stored

ROOT = Path(__file__).parent.parent
EVERY = 3


def start(workdir, steps):
    flags = {"steps": steps, "checkpoint.every": EVERY, "checkpoint.keep": 2, "model.dropout": 0.1}
    command = [sys.executable, ROOT / "scripts" / "train.py", "--cpu_devices=4"]
    command += [f"--config={ROOT / 'configs' / 'tiny.py'}", f"--workdir={workdir}"]
    command += [f"--config.{name}={value}" for name, value in flags.items()]
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(workdir.parent / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    env = os.environ | cache | {"PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def seconds_to_train(process):
    began = time.monotonic()
    if not any(line.startswith("step ") for line in process.stdout):
        sys.exit(f"The run ended with code {process.wait()} before it could be killed.")
    return time.monotonic() - began


def outcome(workdir):
    stored = Stored(series.find(workdir))
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return dict(stored.read(stored.tensors)), [(row["step"], row["loss"]) for row in rows]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, moments = random.Random(args.seed), collections.Counter()
    with tempfile.TemporaryDirectory() as name:
        broken, unbroken = Path(name) / "broken", Path(name) / "unbroken"
        start_up = None
        for kill in range(args.kills):
            # The schedule does not depend on `steps`, so a run cannot finish before its kill.
            with start(broken, 10**6) as process:
                before = set(broken.glob("checkpoints/*.partial"))
                if is_early := start_up is not None and rng.random() < 0.15:
                    time.sleep(rng.uniform(0.5, 1) * start_up)
                else:
                    start_up = seconds_to_train(process)
                    time.sleep(rng.uniform(0, 4))
                process.kill()
            is_saving = set(broken.glob("checkpoints/*.partial")) - before
            moment = "saving" if is_saving else "starting" if is_early else "training"
            moments[moment] += 1
            newest = max(series.by_step(broken / "checkpoints"), default=0)
            print(f"kill {kill + 1}, while {moment}: the newest checkpoint is step {newest}")
        for workdir in (broken, unbroken):
            with start(workdir, newest + 2 * EVERY) as process:
                process.communicate()
            assert process.returncode == 0
        assert not list(broken.glob("checkpoints/*.damaged-*"))
        np.testing.assert_equal(outcome(broken), outcome(unbroken))
    print(f"{dict(moments)}: after {newest + 2 * EVERY} steps, every tensor and loss is the same.")


if __name__ == "__main__":
    main()
