"""The time and memory of tokenising two sizes of text, and the rate of loading from the cache.

    python benchmarks/data.py [--megabytes 50 500] [--tokenizer bytes] [--format txt]

Each size is tokenised in a process of its own, so that its peak memory is its own.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tokenizers

import jzero
from jzero.data import tokenizer
from jzero.data.sources import python_reference
from jzero.models import hub
from jzero.training.feed import Feed

MOST_TIME_RATIO, MOST_MEMORY_RATIO, LEAST_TOKENS_PER_S = 1.25, 1.25, 1e6
LENGTHS, ROWS, LOADED_TOKENS = (128, 1024), 32, 2**22


def write_corpus(path, megabytes):
    """Documents of 1 to 30 paragraphs of English, drawn at random."""
    paragraphs, rng = python_reference().split("\n\n"), random.Random(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            text = "\n\n".join(rng.choices(paragraphs, k=rng.randint(1, 30)))
            line = json.dumps({"text": text}) if path.suffix == ".jsonl" else text
            file.write(line.encode() + b"\n")


def feed_maker(path, tokenizer_name, length):
    data = {"path": path, "cache": path.parent / "cache", "length": length}
    config, loaded = jzero.Config(steps=1, data=data), tokenizer.load(tokenizer_name, hub.find)
    return lambda: Feed(config, loaded, ROWS)


def timed(work):
    """CPU seconds, of all threads, and seconds on the clock."""
    cpu, clock = time.process_time(), time.perf_counter()
    work()
    return time.process_time() - cpu, time.perf_counter() - clock


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def tokenise(path, tokenizer_name):
    make = feed_maker(path, tokenizer_name, LENGTHS[0])
    before = peak_megabytes()
    return *timed(make), before, peak_megabytes()


def loading_rates(path, tokenizer_name, length):
    with feed_maker(path, tokenizer_name, length)().batches(0) as batches:
        next(batches)  # it waits for Grain's start
        taken = itertools.islice(batches, LOADED_TOKENS // (ROWS * length))
        return [LOADED_TOKENS / seconds for seconds in timed(lambda: sum(1 for _ in taken))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, nargs=2, default=[50, 500])
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
    parser.add_argument("--format", choices=["jsonl", "txt"], default="jsonl")
    args = parser.parse_args()
    print(f"{args.tokenizer}, tokenizers {tokenizers.__version__}, .{args.format}")

    costs, rates, fresh = [], [], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in args.megabytes:
            write_corpus(path := Path(folder, f"{megabytes:g}MB.{args.format}"), megabytes)
            with ProcessPoolExecutor(1, fresh) as process:
                cpu, clock, before, peak = process.submit(tokenise, path, args.tokenizer).result()
            costs.append((cpu / megabytes, peak))
            print(
                f"{megabytes:g} MB: {cpu:.1f} CPU seconds, {clock:.1f} on the clock. "
                f"Peak memory {peak:.0f} MB, from {before:.0f} MB before",
                flush=True,
            )
        time_ratio, memory_ratio = (large / small for small, large in zip(*costs, strict=True))
        print(f"CPU seconds per MB x{time_ratio:.2f}, peak memory x{memory_ratio:.2f}")
        for length in LENGTHS:
            by_cpu, by_clock = loading_rates(path, args.tokenizer, length)
            rates.append(by_cpu)
            print(
                f"Loading {ROWS} x {length}: {by_cpu:,.0f} tokens per CPU second, "
                f"{by_clock:,.0f} per second on the clock"
            )
    if time_ratio > MOST_TIME_RATIO or memory_ratio > MOST_MEMORY_RATIO:
        sys.exit("Tokenising more text costs too much more time or memory.")
    if min(rates) < LEAST_TOKENS_PER_S:
        sys.exit(f"Loading is under {LEAST_TOKENS_PER_S:,.0f} tokens per CPU second.")


if __name__ == "__main__":
    main()
