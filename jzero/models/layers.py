"""The pieces that the built-in models share.

Matmuls run in the type of their weights. Norms and softmax are computed in fp32.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from jzero.config.model import Lora
from jzero.context import stripes
from jzero.context.attention import on_stripes
from jzero.kernels.mask import AttentionMask
from jzero.models import long_rows


def _cheap(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Keeps the inputs and sums of `fn` for the backward pass, which repeats the rest."""
    return jax.checkpoint(fn, prevent_cse=False, policy=_is_sum)


def _is_sum(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive is lax.reduce_sum_p


def first_lora_a(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """As PEFT starts it, for [..., width, rank]."""
    stacked = tuple(range(len(shape) - 2))
    uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", batch_axis=stacked)
    return uniform(key, shape)


class Dense(nn.Module):
    """A dense layer, `activation(*inputs) @ kernel + bias`, whose activation is recomputed."""

    features: int
    std: float = 0.02
    use_bias: bool = True
    activation: Callable[..., jax.Array] | None = None
    lora: Lora | None = None  # applies if its targets have this module's path
    split: Literal["inputs", "outputs"] | None = None  # which of its features `tensor` splits

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        width, lora = inputs[0].shape[-1], self.lora
        inputs = tuple(map(long_rows.by_feature, inputs)) if self.split == "inputs" else inputs
        kernel = self.param("kernel", nn.initializers.normal(self.std), (width, self.features))
        factors: tuple[jax.Array, ...] = ()
        if lora is not None and "/".join(self.path) in lora.targets:
            factors = (
                self.param("lora_a", first_lora_a, (width, lora.rank)),
                self.param("lora_b", nn.initializers.zeros, (lora.rank, self.features)),
            )

        drops = factors and lora and lora.dropout and self.has_rng("dropout")
        key = self.make_rng("dropout") if drops else None
        places = long_rows.places_of(self, inputs[0]) if drops else None

        def product(kernel: jax.Array, factors: tuple, *inputs: jax.Array) -> jax.Array:
            x = self.activation(*inputs) if self.activation else inputs[0]
            y = x.astype(kernel.dtype) @ kernel
            if lora is not None and factors:
                a, b = factors
                x = x if key is None else _dropout_by_token(key, places, x, lora.dropout)
                y += (lora.scale * (x.astype(a.dtype) @ a)) @ b
            return y

        y = (_cheap(product) if self.activation else product)(kernel, factors, *inputs)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        y = y.astype(inputs[0].dtype)
        return long_rows.by_feature(y) if self.split == "outputs" else y


class Norm(nn.Module):
    """Layer norm, or RMS norm if not `centred`."""

    eps: float
    centred: bool
    from_zero: bool = False  # the weight is the scale less 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        start = nn.initializers.zeros if self.from_zero else nn.initializers.ones
        scale = self.param("scale", start, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:]) if self.centred else 0

        @_cheap
        def normalize(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
            y = x.astype(jnp.float32)
            if self.centred:
                y -= y.mean(-1, keepdims=True)
            y *= lax.rsqrt((y * y).mean(-1, keepdims=True) + self.eps)
            scale = scale.astype(jnp.float32) + 1 if self.from_zero else scale
            return (y * scale + bias).astype(x.dtype)

        return normalize(x, scale, bias)


def gelu(x: jax.Array, exact: bool = False) -> jax.Array:
    y = x.astype(jnp.float32)  # its cube overflows fp16 from an input of 41
    if exact:
        return jax.nn.gelu(y, approximate=False).astype(x.dtype)
    # The usual (1 + tanh(z)) / 2 is sigmoid(2 z). On a GPU, XLA would store the tanh in fp32.
    return (y * jax.nn.sigmoid((8 / math.pi) ** 0.5 * (y + 0.044715 * y**3))).astype(x.dtype)


def dropout(module: nn.Module, x: jax.Array, rate: float, length: int) -> jax.Array:
    """Applies dropout if the module was given a key. It draws for whole rows of this length."""
    if not rate or not module.has_rng("dropout"):
        return x
    keep = jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, (len(x), length, x.shape[2]))
    return jnp.where(keep if x.shape[1] == length else stripes.own(keep), x / (1 - rate), 0)


def _dropout_by_token(key: jax.Array, places: Any, x: jax.Array, rate: float) -> jax.Array:
    """Dropout with a key for each place in a row, so a part draws the same as a whole row."""

    def draw(place: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, place), 1 - rate, x.shape[::2])

    return jnp.where(jax.vmap(draw, out_axes=1)(places), x / (1 - rate), 0)


def first_table_factors(key: jax.Array, rows: int, width: int, rank: int, is_head: bool) -> dict:
    """LoRA's [rows, rank] and [rank, width] for a table. As in PEFT, the first starts at zero."""
    shape = width, rank
    second = first_lora_a(key, shape) if is_head else jax.random.normal(key, shape)
    return {"lora_a": jnp.zeros((rows, rank)), "lora_b": second.T}


@jax.custom_jvp
def lookup(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids]


@lookup.defjvp
def _lookup_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    # Through fp32, since the gradient of a frequent token is a long sum. The rows themselves are
    # not, or those of a table that is split over `tensor` would travel in fp32.
    table, ids = primals
    return table[ids], tangents[0].astype(jnp.float32)[ids].astype(table.dtype)


class Cache(NamedTuple):
    """One layer's KV cache, and the position of the next tokens."""

    keys: jax.Array  # [rows, length, kv heads, head size]
    values: jax.Array
    start: jax.Array

    def add(self, keys: jax.Array, values: jax.Array) -> "Cache":
        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), self.start, axis=1)

        return Cache(put(self.keys, keys), put(self.values, values), self.start + keys.shape[1])


def attend(
    module: Any,
    qkv: tuple[jax.Array, jax.Array, jax.Array],
    mask: AttentionMask,
    cache: Cache | None,
    **extras: Any,
) -> tuple[jax.Array, Cache | None]:
    """Attends for `module.model`. With a cache, the tokens are the prompt or one token after it."""
    (q, k, v), dropout_rate = qkv, module.model.attention_dropout
    if cache is not None:
        cache = cache.add(k, v)
        k, v = (cache.keys, cache.values) if q.shape[1] == 1 else (k, v)
    key = module.make_rng("dropout") if dropout_rate and module.has_rng("dropout") else None
    options = {"dropout": dropout_rate, "key": key, "may_fuse": module.model.cudnn}
    return on_stripes(q, k, v, mask=mask, **options, **extras), cache
