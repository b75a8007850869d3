"""Direct preference optimization teaches a tiny language model to prefer counting upwards.

The reference model is frozen: it is sharded, but has no gradient and no optimizer state.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jzero

VOCAB, LENGTH, WIDTH, LAYERS, BETA = 16, 6, 160, 3, 0.1
FROZEN = {"policy": False, "reference": True}


def init(seed):
    rng = np.random.default_rng(seed)
    model = {
        "embed": rng.normal(0, 0.3, (VOCAB, WIDTH)),
        "layers": [rng.normal(0, 0.05, (WIDTH, WIDTH)) for _ in range(LAYERS)],
        "head": rng.normal(0, 0.05, (WIDTH, VOCAB)),
    }
    return {"policy": model, "reference": model}


def log_likelihood(model, ids):
    x = model["embed"][ids[..., :-1]]
    for w in model["layers"]:
        x += jnp.tanh(x @ w)
    return -optax.softmax_cross_entropy_with_integer_labels(x @ model["head"], ids[..., 1:]).sum(-1)


def loss_fn(params, batch, key):
    pairs = jnp.stack([batch["chosen"], batch["rejected"]])
    ratios = log_likelihood(params["policy"], pairs) - log_likelihood(params["reference"], pairs)
    margins = BETA * (ratios[0] - ratios[1])
    return -jax.nn.log_sigmoid(margins).mean(), {"margin": margins.mean()}


def draw_batch(rng, rows=16):
    first, steps = rng.integers(VOCAB, size=(rows, 1)), np.arange(LENGTH)
    return {"chosen": (first + steps) % VOCAB, "rejected": (first - steps) % VOCAB}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # has no effect on a machine with GPUs
    config = jzero.Config(zero={"stage": 3}, offload={"optimizer": "cpu"})
    engine = jzero.initialize(loss_fn, optax.adam(1e-3), config, frozen=FROZEN)
    state, rng = engine.init(init(0)), np.random.default_rng(0)
    for step in range(21):
        state, metrics = engine.step(state, draw_batch(rng))
        if step % 5 == 0:
            print(f"step {step}  loss {metrics.loss:.3f}  margin {metrics.aux['margin']:.2f}")
    print(engine.layout)
