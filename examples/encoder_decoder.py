"""An encoder-decoder in plain JAX learns to reverse a sequence, in a 2-stage pipeline.

Each half is a `lax.scan` over stacked weights. One table embeds both inputs and makes the logits.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jzero

VOCAB, LENGTH, WIDTH, LAYERS = 8, 4, 64, 2


def init(seed):
    rng = np.random.default_rng(seed)

    def stack(*attentions):
        shapes = {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
        shapes |= dict.fromkeys(attentions, (4, WIDTH, WIDTH))
        return {name: rng.normal(0, 0.05, (LAYERS, *shape)) for name, shape in shapes.items()}

    return {
        "tokens": rng.normal(0, 0.1, (VOCAB, WIDTH)),
        "positions": rng.normal(0, 0.1, (LENGTH, WIDTH)),
        "encoder": stack("self"),
        "decoder": stack("self", "cross"),
    }


def attend(weights, x, source, is_causal=False):
    query, key, value, out = weights
    x, source = jax.nn.standardize(x), jax.nn.standardize(source)
    scores = (x @ query) @ (source @ key).mT / WIDTH**0.5
    return jax.nn.softmax(scores, where=np.tri(LENGTH) >= is_causal) @ (source @ value) @ out


def feed_forward(p, x):
    return jax.nn.relu(jax.nn.standardize(x) @ p["up"]) @ p["down"]


def loss_fn(params, batch, key):
    def encode(x, p):
        x += attend(p["self"], x, x)
        return x + feed_forward(p, x), None

    def decode(x, p):
        x += attend(p["self"], x, x, is_causal=True)
        x += attend(p["cross"], x, memory)
        return x + feed_forward(p, x), None

    def embed(ids):
        return params["tokens"][ids] + params["positions"]

    memory, _ = jax.lax.scan(encode, embed(batch["source"]), params["encoder"])
    shifted = jnp.pad(batch["target"][:, :-1], ((0, 0), (1, 0)))
    x, _ = jax.lax.scan(decode, embed(shifted), params["decoder"])
    logits = x @ params["tokens"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["target"]).mean()


def draw_batch(rng, rows=32):
    source = rng.integers(1, VOCAB, (rows, LENGTH))
    return {"source": source, "target": source[:, ::-1]}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)  # has no effect on a machine with GPUs
    config = jzero.Config(pipeline={"stages": 2}, batch={"size": 32, "micro": 8})
    engine = jzero.initialize(loss_fn, optax.adam(2e-3), config)
    state, rng = engine.init(init(0)), np.random.default_rng(0)
    for step in range(31):
        state, metrics = engine.step(state, draw_batch(rng))
        if step % 10 == 0:
            print(f"step {step}  loss {metrics.loss:.3f}")
    print(engine.layout)
