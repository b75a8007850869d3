"""The compiler's memory per device against the ZeRO formula, and compile time against depth.

python benchmarks/memory.py
"""

import time

import jax
import numpy as np

import jzero

DEVICES, LENGTH = 8, 8


def compiled_bytes(model, accumulation, stage, stages=1):
    """Per device, for micro-batches of one row."""
    batch = {"micro": 1, "accumulation": accumulation}
    pipeline = {"stages": stages}
    config = jzero.Config(zero={"stage": stage}, pipeline=pipeline, batch=batch, clip_norm=1)
    engine = jzero.initialize(model, config=config)
    ids = np.zeros((DEVICES // stages * accumulation, LENGTH), np.int32)
    m = engine.lower(engine.init(shapes(model)), {"input_ids": ids}).compile().memory_analysis()
    kept = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return kept + m.temp_size_in_bytes


def shapes(model):
    return jax.eval_shape(model.init, jax.random.key(0))


def count(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def formula(stage, shards):
    return [16, 8 + 8 / shards, 4 + 12 / shards, 16 / shards][stage]


def gpt2(layers):
    return jzero.models.named("gpt2-tiny", layers=layers, width=256)


def compile_seconds(layers, accumulation):
    start = time.perf_counter()
    compiled_bytes(gpt2(layers), accumulation, stage=3)
    return time.perf_counter() - start


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(f"JAX {jax.__version__}")
    for stage in range(4):
        used = compiled_bytes(gpt2(32), 2, stage) / count(shapes(gpt2(32)))
        print(f"stage {stage}: {used:.2f} bytes, x{used / formula(stage, DEVICES):.2f}")
    for name, model in {
        "deep GPT-2": gpt2(64),
        "Llama 3.1 70B": jzero.models.named("llama3.1-70b"),
        "Llama 3.1 8B": jzero.models.named("llama3.1-8b"),
    }.items():
        share = count(shapes(model)["blocks"]) / 4 + count(shapes(model)["embed"])
        ratios = (compiled_bytes(model, 8, s, stages=4) / share / formula(s, 2) for s in range(4))
        print(f"{name} on 4 pipeline stages:", *(f"x{ratio:.2f}" for ratio in ratios))
    base = compile_seconds(layers=4, accumulation=2)
    print(f"compile time at 4 layers and 2 micro-batches: {base:.1f} s")
    for layers, accumulation in ((128, 2), (1024, 2), (4, 64)):
        seconds = compile_seconds(layers, accumulation)
        print(f"at {layers} layers and {accumulation} micro-batches: x{seconds / base:.2f}")


if __name__ == "__main__":
    main()
