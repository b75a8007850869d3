"""The part of a shard that one round of a loop works on: a layer, or a piece of one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jzero.layout.tiling import Tiling


class Window(NamedTuple):
    """None takes them all. The part keeps the rank of the array."""

    row: Any = None  # of a stack
    piece: Any = None  # along `Tiling.piece_axis`


WHOLE = Window()


def count(tiling: Tiling) -> int:
    return (tiling.layers or 1) * tiling.pieces


def rounds(tiling: Tiling) -> tuple[int | None, int]:
    """Equal for shards that can go round one loop."""
    return tiling.layers, tiling.pieces


def nth(tiling: Tiling, index: Any) -> Window:
    if tiling.pieces == 1:
        return Window(index if tiling.stacked else None)
    return Window(index // tiling.pieces if tiling.stacked else None, index % tiling.pieces)


def shape_of(shape: tuple[int, ...], tiling: Tiling, window: Window) -> tuple[int, ...]:
    sizes = list(shape)
    if window.row is not None:
        sizes[0] = 1
    if window.piece is not None and tiling.piece_axis is not None:
        sizes[tiling.piece_axis] //= tiling.pieces
    return tuple(sizes)


def take(array: jax.Array, tiling: Tiling, window: Window) -> jax.Array:
    sizes = shape_of(array.shape, tiling, window)
    if sizes == array.shape:
        return array
    return lax.dynamic_slice(array, _corner(sizes, tiling, window), sizes)


def put(array: jax.Array, tiling: Tiling, window: Window, part: jax.Array) -> jax.Array:
    if part.shape == array.shape:
        return part
    return lax.dynamic_update_slice(array, part, _corner(part.shape, tiling, window))


def _corner(sizes: tuple[int, ...], tiling: Tiling, window: Window) -> list[jax.Array]:
    corner = [0] * len(sizes)
    if window.row is not None:
        corner[0] = window.row
    if window.piece is not None and tiling.piece_axis is not None:
        corner[tiling.piece_axis] = window.piece * sizes[tiling.piece_axis]
    return [jnp.int32(index) for index in corner]


def split(array: Any, tiling: Tiling) -> Any:
    """Whole layers -> their windows, in order along a new first axis. NumPy stays NumPy."""
    parts = array[:, None] if tiling.stacked else array[None]
    if tiling.piece_axis is None:
        return parts
    axis = parts.ndim + tiling.piece_axis
    parts = parts.reshape(*parts.shape[:axis], tiling.pieces, -1, *parts.shape[axis + 1 :])
    parts = parts.transpose(0, axis, *range(1, axis), *range(axis + 1, parts.ndim))
    return parts.reshape(-1, *parts.shape[2:])


def join(parts: Any, tiling: Tiling) -> Any:
    """The inverse of `split`."""
    if tiling.piece_axis is not None:
        axis = parts.ndim + tiling.piece_axis
        parts = parts.reshape(-1, tiling.pieces, *parts.shape[1:])
        parts = parts.transpose(0, *range(2, axis + 1), 1, *range(axis + 1, parts.ndim))
        parts = parts.reshape(*parts.shape[:axis], -1, *parts.shape[axis + 2 :])
    return parts[:, 0] if tiling.stacked else parts[0]
