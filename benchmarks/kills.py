"""Kills a run again and again, and checks that it ends as the unbroken run does, bit for bit.

python benchmarks/kills.py [--kills 50] [--seed 0]

Each run is a new process, forked from one that has only done the imports.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from jzero.checkpoint import series
from jzero.checkpoint.files import Stored
from jzero.cli.main import main as jzero_main

EVERY = 3
SETTINGS = f"""zero.stage=3 model.layers=2 model.width=32 model.dropout=0.1 batch.size=8
    data.length=16 data.held_out=0 log.sample_tokens=0 checkpoint.every={EVERY} checkpoint.keep=2"""
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["jzero.cli.train", "orbax.checkpoint", "grain", "tensorboardX"])


def train(workdir, steps):
    jax.config.update("jax_compilation_cache_dir", str(workdir.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    flags = [f"--config.{setting}" for setting in [*SETTINGS.split(), f"steps={steps}"]]
    with contextlib.redirect_stdout(workdir.with_suffix(".log").open("a")):
        sys.exit(jzero_main(["train", f"--workdir={workdir}", "--cpu_devices=4", *flags]))


@contextlib.contextmanager
def running(workdir, steps):
    """Leaving it sends SIGKILL."""
    process = PROCESSES.Process(target=train, args=(workdir, steps))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def logged_steps(workdir):
    path = workdir / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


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
            before, began = set(broken.glob("checkpoints/*.partial")), time.monotonic()
            goal = logged_steps(broken) + rng.randint(1, EVERY)
            # The schedule does not depend on `steps`, so a run cannot finish before its kill.
            with running(broken, 10**6) as process:
                if is_early := start_up is not None and rng.random() < 0.15:
                    time.sleep(rng.random() * start_up)
                else:
                    while logged_steps(broken) < goal and process.is_alive():
                        time.sleep(0.02)
                    start_up = time.monotonic() - began
                    time.sleep(rng.uniform(0, 0.5))
            assert process.exitcode == -9, f"The run ended by itself, with {process.exitcode}."
            is_saving = set(broken.glob("checkpoints/*.partial")) - before
            moment = "saving" if is_saving else "starting" if is_early else "training"
            moments[moment] += 1
            newest = max(series.by_step(broken / "checkpoints"), default=0)
            print(f"kill {kill + 1}, while {moment}: the newest checkpoint is step {newest}")
        for workdir in (broken, unbroken):
            with running(workdir, newest + 2 * EVERY) as process:
                process.join()
            assert process.exitcode == 0
        assert not list(broken.glob("checkpoints/*.damaged-*"))
        np.testing.assert_equal(outcome(broken), outcome(unbroken))
    print(f"{dict(moments)}: after {newest + 2 * EVERY} steps, every tensor and loss is the same.")


if __name__ == "__main__":
    main()
