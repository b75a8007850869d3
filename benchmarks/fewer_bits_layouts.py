"""How far a whole run under `mesh.tensor=2` ends from one device's, with fewer bits and without.

python benchmarks/fewer_bits_layouts.py TEXT [--seeds 3] [--steps 500]

The models and the optimizer are those of `fewer_bits.py`. For each setting it prints the distance
between the two runs' weights, as a share of how far they moved, and the gap between their held-out
losses. Both are means over the seeds.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from convergence import ADAM, COMMON, STEPS, batches_of
from fewer_bits import FULL, HELD_OUT, MODELS, ROWS, RUNS
from jax.flatten_util import ravel_pytree

import jzero


def make_engine(model, run, steps, tensor):
    config = jzero.Config(
        **COMMON | {"steps": steps},
        optimizer=ADAM | run.optimizer,
        precision={"dtype": "bf16"} | run.precision,
        mesh={"tensor": tensor},
    )
    return jzero.initialize(model, config=config, devices=tensor)


def flat(params):
    return np.asarray(ravel_pytree(params)[0], "f4")


def trained(engine, params, rows):
    """The weights after all but the held-out batches, and the loss of those."""
    state = engine.init(params)
    for ids in rows[:-HELD_OUT]:
        state, _ = engine.step(state, {"input_ids": ids})
    held_out = engine.evaluate(state, {"input_ids": np.vstack(rows[-HELD_OUT:])})
    return flat(engine.params(state)), float(held_out.loss)


def gaps(engines, params, rows):
    (weights, loss), (others, other_loss) = (trained(x, params, rows) for x in engines)
    distance = np.linalg.norm(others - weights) / np.linalg.norm(weights - flat(params))
    return distance, abs(other_loss / loss - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    names = [name for name, run in RUNS.items() if FULL in (name, run.baseline)]
    seeds = range(args.seeds)
    rows = [batches_of(args.text, seed, args.steps + HELD_OUT, ROWS) for seed in seeds]
    for title, model in MODELS.items():
        for name in names:
            engines = [make_engine(model, RUNS[name], args.steps, tensor) for tensor in (1, 2)]
            found = [gaps(engines, model.init(jax.random.key(s)), rows[s]) for s in seeds]
            distance, gap = np.mean(found, axis=0)
            each = ", ".join(f"{x:.2%}" for _, x in found)
            print(
                f"{title + ', ' + name:22}weights {distance:6.1%}, loss {gap:.2%} ({each})",
                flush=True,
            )


if __name__ == "__main__":
    main()
