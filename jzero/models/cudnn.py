"""cuDNN's fused attention, for a step on a GPU that has it.

What it takes varies with the card and the release. So each kind of call is first tried on the card,
and used only if its result and gradients are those of the plain form.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzero.errors import warn
from jzero.layout import tensor_axis
from jzero.layout.mesh import TENSOR
from jzero.models.sight import Sight

Plain = Callable[[jax.Array, jax.Array, jax.Array, Sight], jax.Array]

_IMPLEMENTATION: Any = "cudnn"
_DTYPES = (jnp.bfloat16, jnp.float16)
_TOLERANCE = 0.03  # of the norm. Rounding to bf16 comes to under 0.01.
_BY_HEAD = jax.P(None, None, TENSOR)


def suits(q: jax.Array, k: jax.Array, sight: Sight, plain: Plain) -> bool:
    """The arrays are [rows, length, heads, head size]."""
    (_, length, heads, size), mesh = q.shape, jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes or q.dtype not in _DTYPES or length != k.shape[1]:
        return False
    card, parts = _card_like(mesh.abstract_device), mesh.shape.get(TENSOR, 1)
    if card is None or size % 8 or size > _largest_head(card) or k.shape[2] % parts:
        return False
    # Beyond this length a mask would outgrow four activations, and memory would not be linear.
    if sight.is_masked and (length % 2 or length > 4 * heads * size):
        return False
    shape = length, heads // k.shape[2], size
    return _is_right(card, shape, q.dtype, sight.is_masked, plain)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight) -> jax.Array:
    """[rows, length, heads, head size] -> [rows, length, all heads]."""
    mixed = tensor_axis.by_hand(_fused, (_BY_HEAD,) * 3 + (jax.P(),), _BY_HEAD)(q, k, v, sight)
    return mixed.reshape(*q.shape[:2], -1)


def _fused(q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight) -> jax.Array:
    causal = functools.partial(
        jax.nn.dot_product_attention, q, k, v, is_causal=True, implementation=_IMPLEMENTATION
    )
    if not sight.is_masked:
        return causal()
    visible = sight.mask(jnp.arange(q.shape[1]), 1)
    # A mask that the rows share, as a sliding window's, would be another call than the one tried.
    visible = jnp.broadcast_to(visible, (len(q), *visible.shape[1:]))
    sees = visible.any(-1, keepdims=True)
    # A token that sees nothing could get a NaN for its gradient. Its result is dropped.
    return jnp.where(sees.swapaxes(1, 2), causal(mask=visible | ~sees), 0)


def _card_like(device: Any) -> jax.Device | None:
    """A device of this process, if the step is for its kind. One that is only described is not."""
    kind = device and device.device_kind
    return next((d for d in jax.local_devices() if d.device_kind == kind), None)


def _largest_head(card: Any) -> int:
    """cuDNN needs an Ampere or later."""
    major = str(getattr(card, "compute_capability", "")).partition(".")[0]
    return 0 if not major.isdigit() or int(major) < 8 else 128 if int(major) == 8 else 256


@functools.cache
def _is_right(card: Any, shape: tuple[int, ...], dtype: Any, is_masked: bool, plain: Plain) -> bool:
    # Another thread is outside the trace and the mesh of the caller.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_error, card, shape, dtype, is_masked, plain)
    if trial.exception() is None and trial.result() <= _TOLERANCE:
        return True
    failure = trial.exception()
    cause = f"fails ({failure!s:.200})" if failure else f"is off by {trial.result():.0%}"
    warn(
        f"On the {card.device_kind}, cuDNN's attention {cause}, so the slower one in plain JAX "
        "runs. Upgrade jax and cuDNN, or set the model's cudnn=False."
    )
    return False


def _error(card: Any, shape: tuple[int, ...], dtype: Any, is_masked: bool, plain: Plain) -> float:
    """The largest relative error of the result and the three gradients."""
    (length, group, size), rng = shape, np.random.default_rng(0)
    shapes = [(2, length, 2 * n, size) for n in (group, 1, 1)] + [(2, length, 2 * group * size)]
    *qkv, d_mixed = (rng.normal(size=each).astype(dtype) for each in shapes)
    places = np.arange(length, dtype=np.int32)[None]
    # Two sequences in each row, and padding at the start of the second row.
    first, is_real = places // (length // 2 + 1) * (length // 2 + 1), places >= [[0], [length // 4]]
    sight: Any = Sight(places, first, is_real) if is_masked else Sight(places)  # type: ignore[arg-type]

    @functools.partial(jax.jit, static_argnums=0)
    def results(fn: Plain, qkv: list[jax.Array], sight: Sight, d_mixed: jax.Array) -> jax.Array:
        mixed, pullback = jax.vjp(lambda q, k, v: fn(q, k, v, sight), *qkv)
        return jax.tree.map(lambda x: x.astype(jnp.float32), (mixed, *pullback(d_mixed)))

    args = jax.device_put((qkv, sight, d_mixed), card)
    pairs = zip(results(attention, *args), results(plain, *args), strict=True)
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]))
