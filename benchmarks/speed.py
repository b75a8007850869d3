"""Tokens/s of each ZeRO stage against a hand-written data-parallel JAX step, in one run.

    python benchmarks/speed.py [--stages 3] [--rounds 15] [--gpu]

The contenders take turns, start from the same weights, and must reach the same losses.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from timing import compare

import jzero

LAYERS, WIDTH, HEADS, LENGTH, VOCAB, ROWS, DEVICES = 4, 256, 4, 128, 8192, 16, 2
TARGET = 0.9
OPTIMIZER = optax.adamw(1e-3)


def plain_loss(params, ids):
    """GPT-2 as one would write it by hand: a Python loop over separate layers."""

    def norm(p, x):
        return jax.nn.standardize(x, epsilon=1e-5) * p["scale"] + p["bias"]

    def dense(p, x):
        return x @ p["kernel"] + p["bias"]

    x = params["embed"]["tokens"][ids] + params["embed"]["positions"]
    for p in params["blocks"]:
        qkv = dense(p["attn"]["qkv"], norm(p["attn_norm"], x)).reshape(*ids.shape, HEADS, 3, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=3), is_causal=True)
        x += dense(p["attn"]["out"], mixed.reshape(x.shape))
        x += dense(p["mlp"]["down"], jax.nn.gelu(dense(p["mlp"]["up"], norm(p["mlp_norm"], x))))
    logits = norm(params["final_norm"], x)[:, :-1] @ params["embed"]["tokens"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def hand_written(params, devices):
    mesh = jax.sharding.Mesh(np.array(devices), ("data",))
    blocks = [jax.tree.map(lambda x, i=i: x[i], params["blocks"]) for i in range(LAYERS)]
    params = {**params, "blocks": blocks}

    def step(state, batch):
        params, moments = state
        loss, grads = jax.value_and_grad(plain_loss)(params, batch["input_ids"])
        loss, grads = jax.lax.pmean((loss, grads), "data")
        updates, moments = OPTIMIZER.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), {"loss": loss}

    step = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
    state = jax.device_put((params, OPTIMIZER.init(params)), NamedSharding(mesh, P()))
    return jax.jit(step, donate_argnums=0), state


def with_jzero(model, params, devices, stage):
    config = jzero.Config(zero={"stage": stage}, batch={"size": ROWS})
    engine = jzero.initialize(model, OPTIMIZER, config, devices)
    return engine.step, engine.init(params)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--gpu", action="store_true", help="use up to 2 GPUs, not 2 CPU devices")
    args = parser.parse_args()
    if not args.gpu:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", DEVICES)
    devices = jax.devices()[:DEVICES]

    model = jzero.models.GPT2(
        vocab_size=VOCAB, max_length=LENGTH, width=WIDTH, layers=LAYERS, heads=HEADS
    )
    params = jax.device_get(model.init(jax.random.key(0)))
    runs = {"hand-written": hand_written(params, devices)}
    runs |= {f"ZeRO-{stage}": with_jzero(model, params, devices, stage) for stage in args.stages}
    ratios = compare(runs, args.rounds, ROWS, LENGTH, VOCAB)
    if ratios.get("ZeRO-3", TARGET) < TARGET:
        raise SystemExit(f"ZeRO-3 is below {TARGET} times the hand-written step.")


if __name__ == "__main__":
    main()
