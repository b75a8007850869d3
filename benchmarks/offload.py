"""Step time of each offload mode against none, or with --memory, peak memory with and without NVMe.

python benchmarks/offload.py [--rounds 10] [--memory] [--folder FOLDER]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time

import jax
import numpy as np
from timing import compare

import jzero

ROWS, LENGTH, TARGET, GB = 16, 128, 1.15, 1e9
SMALL = jzero.models.GPT2(vocab_size=8192, max_length=LENGTH, width=256, layers=4, heads=4)
LARGE = jzero.models.GPT2(vocab_size=8192, max_length=LENGTH, width=1024, layers=22, heads=16)


def engine_for(model, offload, folder, devices, **settings):
    offload = offload | ({"nvme_path": folder} if "nvme" in offload.values() else {})
    config = jzero.Config(zero={"stage": 3}, offload=offload, **settings)
    return jzero.initialize(model, config=config, devices=devices)


def step_times(rounds, folder):
    modes = {
        "none": {},
        "optimizer": {"optimizer": "cpu"},
        "optimizer, on the host": {"optimizer": "cpu", "update": "host"},
        "optimizer, gradients": {"optimizer": "cpu", "gradients": "cpu"},
        "and parameters": {"optimizer": "cpu", "gradients": "cpu", "params": "cpu"},
        "activations": {"activations": "cpu"},
        "NVMe optimizer": {"optimizer": "nvme"},
        "NVMe and parameters": {"optimizer": "nvme", "params": "nvme"},
    }
    engines = {name: engine_for(SMALL, mode, folder, 2) for name, mode in modes.items()}
    runs = {name: (engine.step, engine.init(SMALL.init)) for name, engine in engines.items()}
    ratios = compare(runs, rounds, ROWS, LENGTH, SMALL.vocab_size)
    if slow := [name for name in modes if "NVMe" not in name and 1 / ratios[name] > TARGET]:
        raise SystemExit(f"Over {TARGET} times the step without offload: {slow}")


def peak_memory(offload, folder):
    """In a process of its own, since a peak cannot be reset."""
    jax.config.update("jax_platforms", "cpu")
    engine = engine_for(LARGE, offload, folder, 1)
    state, batch = engine.init(LARGE.init), {"input_ids": np.arange(LENGTH)[None]}
    for _ in range(3):
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(engine.step(state, batch))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return peak, time.perf_counter() - start, float(metrics.loss)


def memory(folder):
    count = sum(leaf.size for leaf in jax.tree.leaves(LARGE.param_shapes()))
    print(f"JAX {jax.__version__}, {count:,} parameters, {8 * count / GB:.2f} GB of moments")
    modes = {
        "none": {},
        "NVMe optimizer": {"optimizer": "nvme", "buffer_mib": 128},
        "NVMe and parameters": {"optimizer": "nvme", "params": "nvme", "buffer_mib": 128},
    }
    losses = []
    for name, offload in modes.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak, seconds, loss = pool.apply(peak_memory, (offload, folder))
        print(f"{name:24}peak {peak / GB:.2f} GB, {seconds:.1f} s a step")
        losses.append(loss)
    np.testing.assert_allclose(losses, losses[0], rtol=1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--folder", help="where the swap files go; not a tmpfs")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        memory(folder) if flags.memory else step_times(flags.rounds, folder)


if __name__ == "__main__":
    main()
