"""The time of a step in two processes whose link is limited, with and without compression.

python benchmarks/slow_link.py [--rounds 7] [--mbit 100 1000 10000]

Needs Linux with `unshare`, `ip` and `tc`. Each process has a network namespace of its own, and a
veth pair joins just those two. All of it ends with the processes, and the machine's network is
never touched.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import jzero

ROWS, LENGTH, TARGET, TARGET_MBIT = 4, 32, 3, 100
MODEL = jzero.models.GPT2(vocab_size=256, max_length=LENGTH, width=256, layers=4, heads=4)
RUNS = {
    "AdamW": {},
    "1-bit Adam": {"optimizer": {"name": "onebit_adam", "freeze_step": 1}},
    "ZeRO 3": {"zero": {"stage": 3}},
    "ZeRO 3, int8 and int4": {
        "zero": {"stage": 3},
        "compress": {"weights": "int8", "gradients": "int4"},
    },
}
ADDRESSES = "192.0.2.1", "192.0.2.2"  # reserved for examples


def run(*words):
    subprocess.run(list(map(str, words)), check=True)


def as_rank(rank, *namespaces):
    return ["unshare", *namespaces, sys.executable, *sys.argv, "--rank", str(rank)]


def connect(rank):
    """Process 0 starts process 1 and returns it. Each gets its end of the link."""
    if subprocess.run(["ip", "link", "show", "up"], check=True, capture_output=True).stdout:
        raise SystemExit("This is not a fresh network namespace. Leave out --rank.")
    peer = None
    if rank == 0:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        peer = subprocess.Popen(as_rank(1, "--net", "--uts"), **pipes)
        peer.stdout.readline()
        run("ip", "link", "add", "link0", "type", "veth", "peer", "link1", "netns", peer.pid)
        peer.stdin.close()
    else:
        print("in a namespace", flush=True)
        sys.stdin.read()
    run("ip", "address", "add", f"{ADDRESSES[rank]}/30", "dev", f"link{rank}")
    for name in ("lo", f"link{rank}"):
        run("ip", "link", "set", name, "up")
    socket.sethostname(ADDRESSES[rank])  # gloo listens where the host name resolves to
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=ADDRESSES[0], MASTER_PORT="29500")
    return peer


def bytes_sent(rank):
    """By the kernel's count, with headers and acknowledgements."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return int(next(x for x in lines if f"link{rank}:" in x).partition(":")[2].split()[8])


def measure(rank, rates, rounds):
    """Prints a table. Returns the gain of 1-bit Adam at each rate."""
    jax.config.update("jax_platforms", "cpu")
    jzero.join_processes(jzero.Config(processes={"timeout_seconds": 120}))
    batch = {"input_ids": np.random.default_rng(0).integers(256, size=(ROWS, LENGTH))}
    engines, states, gains = {}, {}, {}
    for name, settings in RUNS.items():
        engines[name] = engine = jzero.initialize(MODEL, config=jzero.Config(**settings))
        states[name] = engine.init(MODEL.init)
        for _ in range(2):  # to compile both phases
            states[name], _ = jax.block_until_ready(engine.step(states[name], batch))
    for mbit in rates:
        limit = ["tbf", "rate", f"{mbit}mbit", "burst", max(2**15, 250 * mbit), "latency", "200ms"]
        run("tc", "qdisc", "replace", "dev", f"link{rank}", "root", *limit)
        seconds, sent = ({name: [] for name in RUNS} for _ in range(2))
        for _ in range(rounds):
            for name, engine in engines.items():
                start, before = time.perf_counter(), bytes_sent(rank)
                states[name], _ = jax.block_until_ready(engine.step(states[name], batch))
                seconds[name].append(time.perf_counter() - start)
                sent[name].append(bytes_sent(rank) - before)
        ratios = {name: np.median(np.divide(seconds["AdamW"], x)) for name, x in seconds.items()}
        gains[mbit] = ratios["1-bit Adam"]
        for name, engine in engines.items() if rank == 0 else ():
            print(
                f"{mbit:6} Mbit/s  {name:22}{np.median(seconds[name]):6.3f} s  x{ratios[name]:5.2f}"
                f"  {engine.traffic(states[name], batch).total / 1e6:5.2f} MB in the program,"
                f" {np.median(sent[name]) / 1e6:5.2f} on the link"
            )
    return gains


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--mbit", type=int, nargs="+", default=[TARGET_MBIT, 1000, 10000])
    parser.add_argument("--rank", type=int, choices=(0, 1), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank is None:
        os.execvp("unshare", as_rank(0, "--user", "--map-root-user", "--net", "--uts"))
    peer = connect(args.rank)
    try:
        gains = measure(args.rank, args.mbit, args.rounds)
    except BaseException:
        if peer:
            peer.kill()
        raise
    if peer and gains.get(TARGET_MBIT, TARGET) < TARGET:
        raise SystemExit(f"1-bit Adam is not {TARGET} times as fast at {TARGET_MBIT} Mbit/s.")


if __name__ == "__main__":
    main()
