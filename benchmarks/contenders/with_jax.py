"""GPT-2 and Llama as one would train them by hand, with a Python loop over separate layers.

This is the baseline, so it shares no code with jzero. At stage 0 it is data-parallel. Above, it
gives each tensor a sharding and leaves the rest to XLA. Offload puts Adam's moments on the host.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from contenders.task import LR, NORM_EPS, ROPE_THETA, WEIGHT_DECAY

VERSION = f"JAX {jax.__version__}"
OPTIMIZER = optax.adamw(LR, weight_decay=WEIGHT_DECAY)


def norm(p, x):
    y = x.astype(jnp.float32)
    if "bias" in p:
        return (jax.nn.standardize(y, epsilon=NORM_EPS) * p["scale"] + p["bias"]).astype(x.dtype)
    y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + NORM_EPS)
    return (y * p["scale"]).astype(x.dtype)


def dense(p, x):
    return x @ p["kernel"] + p["bias"] if "bias" in p else x @ p["kernel"]


def rotate(x):
    _, length, _, size = x.shape
    angles = jnp.arange(length)[:, None, None] * ROPE_THETA ** -(jnp.arange(0, size, 2) / size)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def block(task, p, x):
    y, by_head = norm(p["attn_norm"], x), (*x.shape[:2], task.model.heads)
    if task.model.is_llama:
        q, k, v = (dense(p["attn"][name], y).reshape(*by_head, -1) for name in "qkv")
        q, k = rotate(q), rotate(k)
    else:
        q, k, v = jnp.unstack(dense(p["attn"]["qkv"], y).reshape(*by_head, 3, -1), axis=3)
    kernel = "cudnn" if task.on_gpu else None
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
    x += dense(p["attn"]["out"], mixed.reshape(x.shape))
    y = norm(p["mlp_norm"], x)
    up = dense(p["mlp"]["up"], y)
    up = jax.nn.silu(dense(p["mlp"]["gate"], y)) * up if task.model.is_llama else jax.nn.gelu(up)
    return x + dense(p["mlp"]["down"], up)


def loss_of(task, params, ids, by_rows=lambda x: x):
    if task.bf16:
        params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    x = params["embed"]["tokens"][ids]
    if not task.model.is_llama:
        x += params["embed"]["positions"]
    layer = functools.partial(block, task)
    for p in params["blocks"]:
        x = (jax.checkpoint(layer) if task.recompute else layer)(p, by_rows(x))
    table = params.get("lm_head", params["embed"]["tokens"])
    logits = by_rows(norm(params["final_norm"], x)[:, :-1] @ table.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def updated(params, moments, grads):
    updates, moments = OPTIMIZER.update(grads, moments, params)
    return optax.apply_updates(params, updates), moments


def data_parallel(task, mesh, params):
    def step(state, ids):
        loss, grads = jax.value_and_grad(loss_of, argnums=1)(task, state[0], ids)
        loss, grads = jax.lax.pmean((loss, grads), "data")
        return updated(*state, grads), loss

    step = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
    state = jax.device_put((params, OPTIMIZER.init(params)), NamedSharding(mesh, P()))
    return jax.jit(step, donate_argnums=0), state


def sharded(task, mesh, params):
    def sharding(x, memory="device"):
        axes = [axis for axis, size in enumerate(x.shape) if size % mesh.size == 0]
        if x.ndim < 2 or not axes:
            return NamedSharding(mesh, P())
        return NamedSharding(mesh, P(*[None] * axes[0], "data"), memory_kind=memory)

    def by_rows(x):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("data")))

    def step(state, ids):
        params, moments = state
        loss, grads = jax.value_and_grad(loss_of, argnums=1)(task, params, ids, by_rows)
        return updated(
            params, jax.device_put(moments, jax.tree.map(sharding, moments)), grads
        ), loss

    moments = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(OPTIMIZER.init, params)
    )
    home = functools.partial(sharding, memory="pinned_host" if task.uses_host else "device")
    shardings = jax.tree.map(sharding, params), jax.tree.map(home, moments)
    step = jax.jit(step, donate_argnums=0, out_shardings=(shardings, NamedSharding(mesh, P())))
    return step, jax.device_put((params, moments), shardings)


def train(task, facts):
    model, mesh = task.model, jax.sharding.Mesh(np.array(jax.devices()[: task.devices]), ("data",))
    params = model.weights() | {"blocks": [model.weights(i) for i in range(model.layers)]}
    step, state = (sharded if task.stage else data_parallel)(task, mesh, params)
    del params
    for ids in task.batches():
        state, loss = step(state, jax.device_put(ids, NamedSharding(mesh, P("data"))))
        yield loss if task.on_gpu else jax.block_until_ready((state, loss))[1]


def wait_for_gpu():
    """Returns the most bytes that any GPU has held."""
    jax.block_until_ready(jax.live_arrays())
    return max(device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices())
