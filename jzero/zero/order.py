"""Keeps XLA's CPU backend from interleaving pieces of work, and holding all their temporaries."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

Operand = TypeVar("Operand")


def is_on_cpu() -> bool:
    """Inside `shard_map`."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.device_kind == "cpu"


def ignores_barriers() -> bool:
    return is_on_cpu() and jax.__version_info__ < (0, 11)


def in_one_go(fn: Callable[[Operand], Operand], operand: Operand) -> Operand:
    """`fn(operand)` as one operation: a branch that is always taken, which XLA cannot tell."""
    return lax.cond(lax.optimization_barrier(True), fn, lambda same: same, operand)
