"""Tokens/s of a 2-stage pipeline with 16 micro-batches, against data parallelism on 2 devices.

python benchmarks/pipeline.py [--rounds 10]
"""

import argparse

import jax
from timing import compare

import jzero

MICRO, MICRO_BATCHES, LENGTH, TARGET = 2, 16, 128, 0.8
MODEL = jzero.models.GPT2(vocab_size=8192, max_length=LENGTH, width=256, layers=4, heads=4)


def contender(micro=MICRO, **pipeline):
    config = jzero.Config(batch={"size": MICRO * MICRO_BATCHES, "micro": micro}, pipeline=pipeline)
    engine = jzero.initialize(MODEL, config=config)
    return engine.step, engine.init(MODEL.init)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    runs = {"data parallel": contender(), "data parallel, one pass": contender(micro=None)}
    for schedule in ("1f1b", "gpipe", "interleaved", "zero_bubble"):
        runs[schedule] = contender(stages=2, schedule=schedule)
    ratios = compare(runs, rounds, MICRO * MICRO_BATCHES, LENGTH, MODEL.vocab_size)
    if ratios["1f1b"] < TARGET:
        raise SystemExit(f"1F1B is below {TARGET} times data parallelism.")


if __name__ == "__main__":
    main()
