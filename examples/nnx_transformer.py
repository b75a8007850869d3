"""A Flax NNX transformer with dropout learns a sentence, under ZeRO-3.

The model is made by a function, so it is never whole on one device.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jzero

TEXT = np.array(list(b"layout never changes the answer. " * 3))
LENGTH, WIDTH, LAYERS = 16, 64, 2


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x, mask):
        x += self.attention(self.norm1(x), mask=mask)
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm2(x)))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(128, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])

    def __call__(self, ids):
        x = self.tokens(ids) + self.positions(jnp.arange(ids.shape[1]))
        mask = nnx.make_causal_mask(ids)
        for block in self.blocks:
            x = block(x, mask)
        return self.tokens.attend(x)


def loss(module, ids):
    return optax.softmax_cross_entropy_with_integer_labels(module(ids[:, :-1]), ids[:, 1:]).mean()


def draw_batch(rng, rows=16):
    return TEXT[rng.integers(len(TEXT) - LENGTH, size=(rows, 1)) + np.arange(LENGTH + 1)]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)  # has no effect on a machine with GPUs
    model, init = jzero.from_nnx(Transformer, loss)
    engine = jzero.initialize(model, optax.adamw(3e-3), jzero.Config(zero={"stage": 3}))
    state, rng = engine.init(init), np.random.default_rng(0)
    for step in range(31):
        state, metrics = engine.step(state, draw_batch(rng))
        if step % 10 == 0:
            print(f"step {step}  loss {metrics.loss:.3f}")
    print(engine.layout)

    trained = model.merge(engine.params(state))  # a Transformer again
    trained.eval()
    guesses = nnx.jit(lambda module: module(TEXT[None, :LENGTH]).argmax(-1))(trained)
    print("It predicts:", bytes(guesses[0].tolist()).decode())
