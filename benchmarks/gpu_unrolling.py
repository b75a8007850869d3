"""What unrolling its layers gains a model on one H100, and what it costs in compile time.

python benchmarks/gpu_unrolling.py

The steps' times are estimates from the compiled program. It needs the gpu-compiler extra, no GPU.
"""

import time

import jax
import jax.numpy as jnp

import jzero
from jzero.gpu import compile_step

BATCHES = {"gpt2-124m": (16, 1024), "llama3.2-1b": (4, 2048)}


def main():
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}")
    for name, shape in BATCHES.items():
        model = jzero.models.named(name)
        batch = {"input_ids": jax.ShapeDtypeStruct(shape, jnp.int32)}
        for unroll in 0, model.layers:
            config = jzero.Config(precision={"dtype": "bf16"}, unroll=unroll)
            start = time.perf_counter()
            step = compile_step(model, model.init, batch, config=config)
            print(
                f"{name}, unroll={unroll}: {step.roofline.seconds * 1e3:.1f} ms a step in "
                f"{step.device_bytes / 2**30:.1f} GiB, after {time.perf_counter() - start:.0f} s"
            )


if __name__ == "__main__":
    main()
