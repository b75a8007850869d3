"""Llama: rotary positions, RMS norm, grouped-query attention and a gated feed-forward."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jzero.errors import ConfigError
from jzero.models import layers
from jzero.models.decoder import Decoder
from jzero.models.layers import Cache, attend
from jzero.models.tokens import Context

Dense = functools.partial(layers.Dense, use_bias=False)


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's longer context: slow rotations slow down by `factor`, and fast ones stay."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_length: int = 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama(Decoder):
    hidden: int  # of the feed-forward
    kv_heads: int | None = None  # by default as many as heads
    head_size: int | None = None  # by default width / heads
    tied: bool = False
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None

    learns_positions = False
    centred_norm = False

    def __post_init__(self) -> None:
        super().__post_init__()
        kv_heads, head_size = self.kv_shape
        if self.heads % kv_heads:
            raise ConfigError(
                f"The model's {self.heads} heads do not split into groups for its {kv_heads} "
                f"key heads. Use a multiple of {kv_heads}."
            )
        if head_size % 2:
            raise ConfigError(
                f"Rotary positions turn pairs of features, but a head has {head_size}. "
                f"Use a width that is a multiple of {2 * self.heads}."
            )

    @property
    def kv_shape(self) -> tuple[int, int]:
        return self.kv_heads or self.heads, self.head_size or self._head_size()

    def sublayers(self) -> tuple[nn.Module, nn.Module]:
        return Attention(self, name="attn"), FeedForward(self, name="mlp")

    def frequencies(self) -> np.ndarray:
        """Radians per position, for each pair of a head's features."""
        size = self.kv_shape[1]
        frequencies = self.rope_theta ** -(np.arange(0, size, 2) / size)
        if (scaling := self.rope_scaling) is not None:
            turns = scaling.original_length * frequencies / (2 * np.pi)
            band = (scaling.low_freq_factor, scaling.high_freq_factor)
            frequencies *= np.interp(turns, band, (1 / scaling.factor, 1))
        return frequencies.astype(np.float32)


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Pairs feature i with feature i + size / 2, as Hugging Face's weights expect."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class Attention(nn.Module):
    model: Llama

    @nn.compact
    def __call__(
        self, x: jax.Array, context: Context, cache: Cache | None
    ) -> tuple[jax.Array, Cache | None]:
        model = self.model
        kv_heads, size = model.kv_shape
        q, k, v = (
            Dense(heads * size, name=name)(x).reshape(*x.shape[:2], heads, size)
            for name, heads in (("q", model.heads), ("k", kv_heads), ("v", kv_heads))
        )
        angles = context.positions[:, :, None, None].astype(jnp.float32) * model.frequencies()
        qkv = rotate(q, angles), rotate(k, angles), v
        x, cache = attend(self, qkv, context.visible, cache, model.attention_dropout)
        return Dense(model.width, model.residual_std, name="out")(x), cache


class FeedForward(nn.Module):
    model: Llama

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        model = self.model
        gate, up = Dense(model.hidden, name="gate")(x), Dense(model.hidden, name="up")(x)
        return Dense(model.width, model.residual_std, activation=_gated, name="down")(gate, up)


def _gated(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up
