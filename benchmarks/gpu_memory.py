"""The memory that XLA plans for large models with offload. It needs the gpu-compiler extra, no GPU.

python benchmarks/gpu_memory.py
"""

import jax
import jax.numpy as jnp

import jzero
from jzero.gpu import compile_step

LENGTH, GIB = 2048, 2**30
STATE = {"optimizer": "cpu", "gradients": "cpu"}
CASES = [
    ("llama2-13b", "h100", 2, STATE),
    ("llama2-13b", "h100", 2, STATE | {"update": "host"}),
    ("llama2-70b", "h100", 3, STATE | {"params": "cpu"}),
    ("llama2-7b", "t4", 3, STATE | {"params": "cpu", "activations": "cpu"}),
]


def main():
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}")
    batch = {"input_ids": jax.ShapeDtypeStruct((1, LENGTH), jnp.int32)}
    for name, gpu, stage, offload in CASES:
        model = jzero.models.named(name)
        config = jzero.Config(
            zero={"stage": stage},
            offload=offload,
            precision={"dtype": "bf16"},
            recompute="full",
            clip_norm=1,
        )
        step = compile_step(model, model.init, batch, gpu, config=config)
        count = sum(leaf.size for leaf in jax.tree.leaves(model.param_shapes()))
        print(
            f"{name} on {gpu}, {offload}: device {step.device_bytes / GIB:.1f} of "
            f"{step.card_bytes / GIB:.1f} GiB, host {step.host_bytes / GIB:.0f} GiB, "
            f"{step.host_bytes / count:.2f} bytes a parameter"
        )


if __name__ == "__main__":
    main()
