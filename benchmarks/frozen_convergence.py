"""What a quantised base costs LoRA on SmolLM2-135M-Instruct: the loss of held-out text.

python benchmarks/frozen_convergence.py TEXT [--frozen nf4 int8] [--steps 200] [--seeds 3]
                                             [--calibration 64]

It exits with an error if one ends over 2% above LoRA on bf16, averaged over the seeds. A seed
decides the rows, the held-out ones too, and the adapters' first weights. The base is calibrated on
so many of the first training rows, or with 0 on none.
"""

import argparse
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jzero
from jzero import models
from jzero.data import tokenizer
from jzero.models import hub
from jzero.processes.devices import keep_memory_on_cpu

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LENGTH, HELD_OUT, RANK = 2, 128, 16, 16
MOST = 0.02


def rows_of(path, count, seed):
    """i32[count, LENGTH] from places all over the text. No two overlap."""
    text, size = Path(path).read_text(), 8 * LENGTH
    starts = size * np.random.default_rng(seed).permutation(len(text) // size)[:count]
    rows = tokenizer.load(NAME, hub.find).encode_all([text[i : i + size] for i in starts])
    return np.array([row[:LENGTH] for row in rows], np.int32)


def losses(frozen, held_out, batches, seed, calibration):
    """Before and after training."""
    base = models.from_pretrained(NAME, jnp.bfloat16, stream=True)
    model, params = models.with_lora(*base, RANK, 2 * RANK, seed=seed)
    config = jzero.Config(
        precision={"dtype": "bf16", "frozen": frozen},
        optimizer={"name": "adamw", "lr": 1e-3},
        schedule={"name": "warmup_decay", "warmup_steps": 4, "warmup_shape": "linear"},
        steps=len(batches),
        clip_norm=1,
    )
    engine = jzero.initialize(model, config=config)
    sample = {"input_ids": np.vstack(batches)[:calibration]} if frozen and calibration else None
    state = engine.init(params, calibration=sample)
    before = engine.evaluate(state, {"input_ids": held_out}).loss
    for batch in batches:
        state, _ = engine.step(state, {"input_ids": batch})
    return float(before), float(engine.evaluate(state, {"input_ids": held_out}).loss)


def compared(name, own, wide):
    pairs = zip(own, wide, strict=True)
    before, after = (f"{x:.4f} ({x / other - 1:+.2%})" for x, other in pairs)
    return f"{name or 'bf16'}: from {before} to {after}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("text")
    parser.add_argument("--frozen", nargs="+", default=["nf4"], choices=["nf4", "int8"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--calibration", type=int, default=64)
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("Ask for 1 seed or more.")
    keep_memory_on_cpu()
    found = {frozen: [] for frozen in (None, *args.frozen)}
    for seed in range(args.seeds):
        rows = rows_of(args.text, HELD_OUT + ROWS * args.steps, seed)
        held_out, batches = rows[:HELD_OUT], rows[HELD_OUT:].reshape(-1, ROWS, LENGTH)
        for frozen, runs in found.items():
            runs.append(losses(frozen, held_out, batches, seed, args.calibration))
            print(f"seed {seed}, {compared(frozen, runs[-1], found[None][-1])}", flush=True)
    means = {frozen: np.mean(runs, axis=0) for frozen, runs in found.items()}
    for frozen, mean in means.items():
        print(f"mean, {compared(frozen, mean, means[None])}")
    print(f"{time.process_time() / 60:.0f} CPU-minutes")
    if missed := [x for x in args.frozen if not means[x][1] <= (1 + MOST) * means[None][1]]:
        raise SystemExit(f"These lose over {MOST:.0%}: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
