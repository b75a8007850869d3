"""The compiler's memory per device against the ZeRO formula, and compile time against depth.

python benchmarks/memory.py
"""

import time

import jax
import numpy as np

import jzero

DEVICES, LENGTH = 8, 8
FORMULA = {0: 16, 1: 8 + 8 / DEVICES, 2: 4 + 12 / DEVICES, 3: 16 / DEVICES}


def compile_step(stage, layers, accumulation):
    """Bytes per parameter and device, and the seconds taken to trace and compile."""
    model = jzero.models.named("gpt2-tiny", layers=layers, width=256)
    batch = {"micro": 1, "accumulation": accumulation}
    config = jzero.Config(zero={"stage": stage}, batch=batch, clip_norm=1)
    engine = jzero.initialize(model, config=config)
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    ids = np.zeros((DEVICES * accumulation, LENGTH), np.int32)
    start = time.perf_counter()
    m = engine.lower(engine.init(shapes), {"input_ids": ids}).compile().memory_analysis()
    seconds = time.perf_counter() - start
    kept = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return (kept + m.temp_size_in_bytes) / sum(x.size for x in jax.tree.leaves(shapes)), seconds


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(f"JAX {jax.__version__}")
    for stage, formula in FORMULA.items():
        used, _ = compile_step(stage, layers=32, accumulation=2)
        print(f"stage {stage}: {used:.2f} bytes, formula {formula:.2f}, x{used / formula:.2f}")
    _, base = compile_step(3, layers=4, accumulation=2)
    print(f"compile time at 4 layers and 2 micro-batches: {base:.1f} s")
    for layers, accumulation in ((128, 2), (4, 64)):
        _, seconds = compile_step(3, layers, accumulation)
        print(f"at {layers} layers and {accumulation} micro-batches: x{seconds / base:.2f}")


if __name__ == "__main__":
    main()
