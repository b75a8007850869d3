"""Two Equinox towers learn to match two views of a point, with an EMA of their weights.

Every other row of the batch is a negative, on whichever device it is. Needs: pip install equinox
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jzero

FEATURES = 8


def make_towers(key):
    towers = [eqx.nn.MLP(FEATURES, 16, 256, 2, jnp.tanh, key=own) for own in jax.random.split(key)]
    params, static = eqx.partition(towers, eqx.is_array)

    def loss_fn(params, batch, key):
        towers = eqx.combine(params, static)
        views = [jax.vmap(tower)(view) for tower, view in zip(towers, batch, strict=True)]
        left, right = jzero.all_rows([x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in views])
        labels = jnp.arange(len(left))
        return optax.softmax_cross_entropy_with_integer_labels(10 * left @ right.T, labels).mean()

    return loss_fn, params


def with_ema(optimizer, decay=0.9):
    """The average is optimizer state, so it is sharded, offloaded and saved with the rest."""

    def update(updates, average, params):
        new = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(new, average, 1 - decay)

    return optax.chain(optimizer, optax.GradientTransformation(lambda params: params, update))


def draw_batch(rng, rows=32):
    points = rng.normal(size=(rows, FEATURES))
    return points, np.sin(points[:, ::-1])


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # has no effect on a machine with GPUs
    loss_fn, params = make_towers(jax.random.key(0))
    engine = jzero.initialize(loss_fn, with_ema(optax.adam(1e-3)), jzero.Config(zero={"stage": 3}))
    state, rng = engine.init(params), np.random.default_rng(0)
    for step in range(41):
        state, metrics = engine.step(state, draw_batch(rng))
        if step % 10 == 0:
            print(f"step {step}  loss {metrics.loss:.3f}")

    _, average = engine.optimizer_state(state)
    print(f"the average: loss {jax.jit(loss_fn)(average, draw_batch(rng), None):.3f}")
