"""Trains a residual MLP of your own with ZeRO-3, bf16 and any optax optimizer.

The model is a chain, so only one of its 16 layers is ever whole on a device.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jzero

jax.config.update("jax_num_cpu_devices", 8)  # has no effect on a machine with GPUs
FEATURES, WIDTH, LAYERS, ROWS = 8, 64, 16, 64


def init(key):
    first, stack = jax.random.split(key)
    return {
        "input": jax.random.normal(first, (FEATURES, WIDTH)) / FEATURES**0.5,
        "layers": jax.random.normal(stack, (LAYERS, WIDTH, WIDTH)) / WIDTH,
        "output": jnp.zeros(WIDTH),
    }


def enter(params, _, batch, key):
    return batch["x"].astype(params["input"].dtype) @ params["input"]


def layer(params, x, batch, key):
    return x + jax.nn.gelu(x @ params["layers"])  # one layer of the stack


def loss(params, x, batch, key):
    return jnp.mean((x @ params["output"] - batch["y"]) ** 2)


model = jzero.Chain(
    [
        jzero.Segment(enter, reads="input"),
        jzero.Segment(layer, repeat="layers"),
        jzero.Segment(loss, reads="output"),
    ]
)
config = jzero.Config(zero={"stage": 3}, precision={"dtype": "bf16"}, batch={"size": ROWS})
engine = jzero.initialize(model, optax.adamw(3e-3), config)
state = engine.init(init)
print(engine.layout)

rng = np.random.default_rng(0)
for step in range(301):
    x = rng.normal(size=(ROWS, FEATURES))
    state, metrics = engine.step(state, {"x": x, "y": np.sin(x[:, 0]) + x[:, 1] * x[:, 2]})
    if step % 50 == 0:
        print(f"step {step}  loss {metrics.loss:.3f}")
