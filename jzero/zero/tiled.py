"""Runs a matmul or a lookup with a weight that is never whole, as ZeRO-Infinity's tiling does.

A loop all-gathers one tile of the weight and uses it. The backward pass gathers each tile again,
and reduce-scatters its gradient at once. So the weight comes as a shard, and so does its gradient.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jzero import backend
from jzero.sharding.slices import Index
from jzero.sharding.specs import ParamSpec, ShardSpec, pad_axes
from jzero.tracing.jaxprs import floats, pull_back
from jzero.zero.gather import gather
from jzero.zero.reduce import as_sent, reduce_scatter

TILES = 16
_ALIGNED = 64  # a tile's rows are a multiple of this, if it has as many


class Along(NamedTuple):
    """An array's axis that runs along the weight's rows, and how many shards those lie in."""

    axis: int
    shards: int


class Tile(NamedTuple):
    """`size` of each shard's `length` rows. If ZeRO shards another axis, each has all rows."""

    start: Index
    size: int
    length: int

    def find(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether it has each of the weight's `rows`, and where."""
        shard, row = rows // self.length, rows % self.length - self.start
        return (row >= 0) & (row < self.size), shard * self.size + jnp.clip(row, 0, self.size - 1)

    def take(self, array: jax.Array, along: Along) -> jax.Array:
        part = lax.dynamic_slice_in_dim(array, self.start, self.size, along.axis + 1)
        return lax.collapse(part, along.axis, along.axis + 2)

    def put(self, array: jax.Array, along: Along, part: jax.Array) -> jax.Array:
        part = _by_shard(part, along, self.size)
        return lax.dynamic_update_slice_in_dim(array, part, self.start, along.axis + 1)


class TiledWeight:
    """A weight that is sharded at stage 3. Its rows are those of its longest `axis`."""

    def __init__(self, param: ParamSpec) -> None:
        self.param, spec = param, param.parameter
        self.axis = spec.shape.index(max(spec.shape))
        self._shards = spec.shards if spec.axis == self.axis - len(spec.shape) else 1
        self._length = spec.local_shape[self.axis]

    def apply(
        self,
        fn: Callable[..., jax.Array],
        shard: jax.Array,
        operands: Sequence[jax.Array],
        axes: Sequence[int | None],
        result: jax.ShapeDtypeStruct,
    ) -> jax.Array:
        """Joins or sums `fn(tile, its weights, *operands)` over the tiles.

        `axes` has each operand's and then the result's axis that runs along the rows, if any.
        Traffic: an all-gather of the weight, and in the backward pass another and a reduce-scatter.
        """
        *alongs, joined = (None if axis is None else Along(axis, self._shards) for axis in axes)
        alongs = [Along(self.axis, 1), *alongs]

        def forward(tile: Tile, part: jax.Array, *operands: jax.Array) -> dict[int, jax.Array]:
            return {0: fn(tile, gather(part, self._of(tile).parameter), *operands)}

        def backward(tile: Tile, part: jax.Array, *rest: jax.Array) -> dict[int, jax.Array]:
            param = self._of(tile)
            args = [gather(part, param.parameter), *rest[:-1]]
            grads = pull_back(lambda *xs: fn(tile, *xs), [*floats(args)], args, {0: rest[-1]})
            (summed,) = reduce_scatter([as_sent(grads[0], param)], [param])
            return grads | {0: summed.astype(part.dtype)}

        def gradients(args: Sequence[jax.Array], d_result: jax.Array) -> tuple[Any, ...]:
            wanted = {i: (x, alongs[i]) for i, x in floats(args).items()}
            grads = self._loop(backward, [*args, d_result], [*alongs, joined], wanted)
            return tuple(map(grads.get, range(len(args))))

        run = jax.custom_vjp(lambda *xs: self._loop(forward, xs, alongs, {0: (result, joined)})[0])
        run.defvjp(lambda *args: (run(*args), args), gradients)
        return run(shard, *operands)

    def _of(self, tile: Tile) -> ParamSpec:
        """The specs of one tile. Padding among its rows counts as rows, of zeros."""

        def cut(spec: ShardSpec) -> ShardSpec:
            shape = list(spec.shape)
            shape[self.axis] = self._shards * tile.size
            padding = spec.padding * (self._shards == 1)
            return dataclasses.replace(spec, shape=tuple(shape), padding=padding)

        return self.param.with_specs(cut)

    def _loop(
        self,
        fn: Callable[..., dict[int, jax.Array]],
        arrays: Sequence[jax.Array],
        alongs: Sequence[Along | None],
        results: dict[int, tuple[Any, Along | None]],
    ) -> dict[int, jax.Array]:
        """Gives `fn` each tile's part of `arrays`. `results` has the types of what it makes up."""
        length = self._length
        given = [
            (_by_shard(x, a, length) if a else x, a) for x, a in zip(arrays, alongs, strict=True)
        ]

        def start(like: Any, along: Along | None) -> jax.Array:
            if along is None:
                return jnp.zeros(like.shape, like.dtype if like.dtype.itemsize > 4 else jnp.float32)
            before, after = like.shape[: along.axis], like.shape[along.axis + 1 :]
            return backend.empty((*before, along.shards, length, *after), like.dtype)

        def add(tile: Tile, totals: dict[int, jax.Array]) -> dict[int, jax.Array]:
            new = fn(tile, *(tile.take(x, along) if along else x for x, along in given))
            new = {i: new[i].astype(total.dtype) for i, total in totals.items()}
            return {
                i: tile.put(totals[i], along, new[i]) if along else totals[i] + new[i]
                for i, (_, along) in results.items()
            }

        def finish(total: jax.Array, like: Any, along: Along | None) -> jax.Array:
            if along is None:
                return total.astype(like.dtype)
            whole = lax.collapse(total, along.axis, along.axis + 2)
            return lax.slice_in_dim(whole, 0, like.shape[along.axis], axis=along.axis)

        size = -(-length // TILES)
        size -= size % _ALIGNED if size > _ALIGNED else 0
        count, rest = divmod(length, size)
        totals = {i: start(*each) for i, each in results.items()}
        if rest:  # first, since the CPU would copy a full array to write to it outside a loop
            totals = add(Tile(count * size, rest, length), totals)
        totals = lax.fori_loop(0, count, lambda i, x: add(Tile(i * size, size, length), x), totals)
        return {i: finish(totals[i], *each) for i, each in results.items()}


def _by_shard(array: jax.Array, along: Along, length: int) -> jax.Array:
    """Pads that axis, and splits it in two: the shards, and the `length` rows of each."""
    axis, shards = along
    array = pad_axes(array, {axis - array.ndim: shards * length - array.shape[axis]})
    return array.reshape(*array.shape[:axis], shards, length, *array.shape[axis + 1 :])
