"""Deep models as their owners write them, with nothing of jzero in them."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx


def gpt2_shapes(layers=32, width=256, vocab=256, length=64):
    """A flat dict, named as in Hugging Face's files."""
    shapes = {"wte": (vocab, width), "wpe": (length, width)}
    sizes = {"c_attn": (1, 3), "attn_proj": (1, 1), "c_fc": (1, 4), "mlp_proj": (4, 1)}
    norms = [f"h.{i}.ln_{n}" for i in range(layers) for n in (1, 2)]
    shapes |= {
        f"{norm}.{part}": (width,) for norm in [*norms, "ln_f"] for part in ("weight", "bias")
    }
    for i in range(layers):
        for name, (inputs, outputs) in sizes.items():
            shapes[f"h.{i}.{name}.weight"] = (inputs * width, outputs * width)
            shapes[f"h.{i}.{name}.bias"] = (outputs * width,)
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def gpt2_loss(p, batch, key, heads=4):
    def norm(name, x):
        return jax.nn.standardize(x) * p[f"{name}.weight"] + p[f"{name}.bias"]

    def dense(name, x):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    ids = batch["input_ids"]
    x = p["wte"][ids] + p["wpe"][: ids.shape[1]]
    for i in range(sum(name.endswith("c_fc.bias") for name in p)):
        qkv = jnp.split(dense(f"h.{i}.c_attn", norm(f"h.{i}.ln_1", x)), 3, -1)
        q, k, v = (each.reshape(*ids.shape, heads, -1) for each in qkv)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense(f"h.{i}.attn_proj", mixed.reshape(x.shape))
        x += dense(f"h.{i}.mlp_proj", jax.nn.gelu(dense(f"h.{i}.c_fc", norm(f"h.{i}.ln_2", x))))
    logits = norm("ln_f", x)[:, :-1] @ p["wte"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def scan_shapes(layers=32, width=256):
    shapes = {"up": (width, 4 * width), "bias": (4 * width,), "down": (4 * width, width)}
    return {name: jax.ShapeDtypeStruct((layers, *s), jnp.float32) for name, s in shapes.items()}


@jax.jit
def _scanned(params, x):
    def layer(x, p):
        return x + jax.nn.gelu(x @ p["up"] + p["bias"]) @ p["down"], None

    return jax.lax.scan(layer, x, params)[0]


def scan_loss(params, batch, key):
    return jnp.mean(_scanned(params, batch["x"]) ** 2)


def sequential(rngs, layers=64, width=256):
    linears = (nnx.Linear(width, width, rngs=rngs) for _ in range(layers))
    return nnx.Sequential(*(each for linear in linears for each in (linear, nnx.relu)))


def sequential_loss(module, batch):
    return jnp.mean(module(batch["x"]) ** 2)
