"""What the executor's loop carries: activations, residuals, and the sums that it makes."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import starmap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jzero import backend
from jzero.chain.loss import Terms
from jzero.paths import PyTree
from jzero.pipeline.partition import Share, share_buffers
from jzero.sharding import placement, tensor_axis
from jzero.sharding.slices import ShardSlice
from jzero.sharding.specs import Memory, ShardSpec
from jzero.step.pullback import Arrays, Shapes
from jzero.step.segments import SegmentPass
from jzero.zero import shards
from jzero.zero.reduce import Gradients
from jzero.zero.shards import Shard

Name = tuple[int, int]  # of a buffer: the segment and the place of the first array to take it
Buffers = dict[Name, Shard]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoopState:
    terms: dict[int, Terms]  # by the position of the segment that emits them
    carries: Buffers = dataclasses.field(default_factory=dict)  # activations between layers
    d_carries: Buffers = dataclasses.field(default_factory=dict)  # and their gradients
    stashes: dict[str, Buffers] = dataclasses.field(default_factory=dict)
    grads: Gradients = dataclasses.field(default_factory=dict)
    inboxes: dict[str, PyTree] = dataclasses.field(default_factory=dict)  # see pipeline/messages.py
    non_finite: Arrays = dataclasses.field(default_factory=list)  # see step/non_finite.py


class Transfer(NamedTuple):
    """A read, `run(at, loop) -> arrays`, or a write, `run(at, loop, arrays) -> loop`.

    Writing zeros ahead of the true arrays must do no harm.
    """

    run: Callable[..., Any]
    travels: bool  # between devices, or to or from the host
    is_collective: bool = False


class _Shared:
    """Buffers for each segment's arrays. Segments with no user in common may share them."""

    def __init__(self, lists: Sequence[Shapes], users: Sequence[Set[int]]) -> None:
        self._lists = lists
        arrays = {
            (position, place): ((like.shape, like.dtype), users[position])
            for position, shapes in enumerate(lists)
            for place, like in enumerate(shapes)
        }
        self._homes = share_buffers(arrays)

    def names(self, position: int) -> list[Name]:
        return [self._homes[position, place] for place in range(len(self._lists[position]))]

    def zeros(self, positions: Iterable[int] | None = None) -> Buffers:
        """Empty buffers for these segments, or for all."""
        positions = range(len(self._lists)) if positions is None else positions
        shapes = {n: self._lists[n[0]][n[1]] for each in positions for n in self.names(each)}
        return {name: self._empty(like) for name, like in shapes.items()}

    def _empty(self, like: jax.ShapeDtypeStruct) -> Shard:
        return jnp.zeros(like.shape, like.dtype)


class Carries(_Shared):
    """The carry into each segment, or its gradient. A stage has only one of them at a time."""

    def __init__(self, trees: Sequence[PyTree]) -> None:
        self._trees = [jax.tree.structure(tree) for tree in trees]
        super().__init__(list(map(jax.tree.leaves, trees)), [{i} for i in range(len(trees))])

    def get(self, buffers: Buffers, position: int) -> PyTree:
        return jax.tree.unflatten(self._trees[position], [buffers[n] for n in self.names(position)])

    def put(self, buffers: Buffers, position: int, carry: PyTree) -> Buffers:
        return buffers | dict(zip(self.names(position), jax.tree.leaves(carry), strict=True))


class Stash(_Shared):
    """What each segment keeps between two passes, with a row for each slot and layer of a chunk."""

    def __init__(
        self,
        name: str,
        lists: Sequence[Shapes],
        shares: Sequence[Share],
        slots: int,
        memory: Memory,
        has_carries: bool = False,  # and nothing else, so their second axis is usually tokens
        unrolled: Set[int] = frozenset(),  # these segments' layers have buffers of their own
    ) -> None:
        self._parts = tensor_axis.size() if has_carries else 1
        self._depths, self._unrolled = [max(share.counts) for share in shares], unrolled

        def stacked(position: int, shapes: Shapes) -> Shapes:
            rows = slots * self._depths[position]
            rows, copies = (1, rows) if position in unrolled else (rows, 1)
            return [jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for x in shapes] * copies

        super().__init__([*starmap(stacked, enumerate(lists))], [share.holders for share in shares])
        self.name, self._memory, travels = name, memory, memory is not Memory.DEVICE
        self.load, self.save = Transfer(self.get, travels), Transfer(self.put, travels)

    def _spec(self, like: jax.ShapeDtypeStruct) -> ShardSpec:
        memory = self._memory if math.prod(like.shape[1:]) > 1 else Memory.DEVICE
        spec = placement.moved(ShardSpec(like.shape, stacked=True), like.dtype, memory)
        parts = self._parts
        if spec.memory is Memory.DEVICE or parts == 1 or like.ndim < 3 or like.shape[2] < parts:
            return spec
        # XLA cannot choose how `tensor` splits a buffer on the host.
        return dataclasses.replace(spec, tensor_axis=2 - like.ndim, tensor_size=parts)

    def _empty(self, like: jax.ShapeDtypeStruct) -> Shard:
        if (spec := self._spec(like)).memory is Memory.DEVICE:
            return backend.empty(like.shape, like.dtype)  # XLA splits it like what is put in
        return shards.empty(spec, like.dtype)

    def get(self, at: SegmentPass, loop: LoopState) -> Arrays:
        buffers = loop.stashes[self.name]
        return [shards.read(buffers[name], *place)[0] for name, place in self._places(at).items()]

    def put(self, at: SegmentPass, loop: LoopState, new: Arrays) -> LoopState:
        buffers = dict(loop.stashes[self.name])
        for (name, place), x in zip(self._places(at).items(), new, strict=True):
            buffers[name] = shards.write(buffers[name], *place, jnp.asarray(x)[None])
        return dataclasses.replace(loop, stashes=loop.stashes | {self.name: buffers})

    def _places(self, at: SegmentPass) -> dict[Name, tuple[ShardSpec, ShardSlice]]:
        position = at.segment.position
        row = at.job.slot * self._depths[position] + at.layer.index
        pairs = list(zip(self.names(position), self._lists[position], strict=True))
        if position in self._unrolled:
            count = len(pairs) // self._depths[position]
            pairs, row = pairs[row * count : (row + 1) * count], 0
        return {name: (self._spec(like), ShardSlice(row)) for name, like in pairs}
