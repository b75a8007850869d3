"""Times several training steps against the first, in turns, so that all meet the same machine."""

import time

import jax
import numpy as np

WARM_UP = 2


def compare(runs, rounds, rows, length, vocab_size):
    """`runs` maps names to `(step, state)`. Prints tokens/s, and returns each median ratio."""
    seconds = {name: [] for name in runs}
    for ids in np.random.default_rng(0).integers(vocab_size, size=(WARM_UP + rounds, rows, length)):
        losses = []
        for name, (step, state) in runs.items():
            start = time.perf_counter()
            state, metrics = jax.block_until_ready(step(state, {"input_ids": ids}))
            seconds[name].append(time.perf_counter() - start)
            runs[name] = step, state
            losses.append(float(metrics["loss"]))
        np.testing.assert_allclose(losses, losses[0], rtol=1e-4)

    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {rounds} rounds")
    baseline, ratios = next(iter(seconds.values())), {}
    for name, times in seconds.items():
        low, ratios[name], high = np.percentile(np.divide(baseline, times)[WARM_UP:], [25, 50, 75])
        speed = rows * length / np.median(times[WARM_UP:])
        print(f"{name:24}{speed:7,.0f} tokens/s  x{ratios[name]:.2f} ({low:.2f}-{high:.2f})")
    return ratios
