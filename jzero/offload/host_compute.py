"""Runs part of a compiled program on the host. JAX releases spell this differently."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import compute_on

_compute_on: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)


def run(
    fn: Callable[[Sequence[jax.Array]], list[jax.Array]], arrays: Sequence[jax.Array]
) -> list[jax.Array]:
    """The results stay in host memory."""
    host = jax.memory.Space.Host
    on_host = _compute_on(fn, compute_type="device_host", out_memory_spaces=host)
    return on_host(
        [x if jax.typeof(x).memory_space == host else jax.device_put(x, host) for x in arrays]
    )
