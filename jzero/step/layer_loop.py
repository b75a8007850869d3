"""A loop over layers whose transfers can run beside its arithmetic.

Within one round, a layer's matmuls wait for its gather, and its reduction waits for them. So the
overlapped loop reads for the next layer, and writes for the one before, while this one computes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jzero.sharding import tensor_axis
from jzero.sharding.slices import Index
from jzero.step.buffers import LoopState, Transfer
from jzero.step.pullback import Arrays
from jzero.step.segments import SegmentPass
from jzero.zero.fp8_gather import widened

# The first round writes zeros and the last reads in vain, which a shorter loop would not earn back.
FEWEST_OVERLAPPED = 4

T = TypeVar("T")
_InFlight = list[Arrays | None]  # for each read or write: its arrays, if it travels


class Rounds(NamedTuple):
    """How often a loop goes round. In a pipeline `total` is known only when it runs."""

    total: Index
    known: int = 0  # it is at least this

    def loop(self, body: Callable[[jax.Array, T], T], carry: T, unroll: int = 1) -> T:
        if isinstance(self.total, int):
            return lax.fori_loop(0, self.total, body, carry, unroll=unroll)
        # A GPU waits for the host before each round of a loop whose length XLA does not know.
        if known := self.known - self.known % unroll:
            carry = lax.fori_loop(0, known, body, carry, unroll=unroll)
        return lax.fori_loop(known, self.total, body, carry)


class LayerWork(NamedTuple):
    """What one pass does for one layer."""

    reads: Sequence[Transfer]  # the weights, and then what an earlier pass saved
    # (at, loop, the arrays of each read) -> (loop, the arrays for each write)
    compute: Callable[..., tuple[LoopState, list[Arrays]]]
    writes: Sequence[Transfer] = ()

    def overlaps(self, setting: bool | None) -> bool:
        """Whether to overlap. Without collectives, XLA's plain loop hides more, in less memory."""
        transfers = (*self.reads, *self.writes)
        if setting is None:
            return any(transfer.is_collective for transfer in transfers)
        return setting and any(transfer.travels for transfer in transfers)

    def once(self, at: SegmentPass, loop: LoopState) -> LoopState:
        return self._finish(at, loop, [read.run(at, loop) for read in self.reads])

    def _finish(self, at: SegmentPass, loop: LoopState, inputs: Sequence[Arrays]) -> LoopState:
        loop, results = self.compute(at, loop, *map(widened, inputs))
        for write, arrays in zip(self.writes, results, strict=True):
            loop = write.run(at, loop, arrays)
        return loop

    def plain(self, at: SegmentPass, rounds: Rounds, loop: LoopState) -> LoopState:
        return rounds.loop(lambda step, loop: self.once(at.after(step), loop), loop)

    def unrolled(self, at: SegmentPass, layers: int, loop: LoopState) -> LoopState:
        """As `plain`, with each layer written out. Residuals then need no copy into a stack."""
        fields = ("d_carries", "grads") if at.reverse else ("carries",)
        fixed = {leaf: at.shards[leaf] for leaf in at.segment.leaves}, at.first
        for step in range(layers):
            flowing = {field: getattr(loop, field) for field in fields}
            saved = [read.run(at.after(step), loop) for read in self.reads[1:]]
            # The barrier keeps the layers apart, as a loop does. Otherwise XLA would hold on to
            # what is meant to be recomputed, and put off adding the gradients to their sums.
            flowing, saved, (own, first) = lax.optimization_barrier((flowing, saved, fixed))
            shards = [own.get(leaf, shard) for leaf, shard in enumerate(at.shards)]
            here, loop = at._replace(step=step, shards=shards), dataclasses.replace(loop, **flowing)
            # A matmul reads its weights in place from a row that XLA knows. But to add to such a
            # row, XLA would copy the whole stack.
            weights = self.reads[0].run(here, loop)
            loop = self._finish(here._replace(first=first), loop, [weights, *saved])
        return loop

    def overlapped(self, at: SegmentPass, rounds: Rounds, loop: LoopState) -> LoopState:
        """As `plain`, for at least one round."""

        def read_ahead(step: Index, loop: LoopState) -> _InFlight:
            return [read.run(at.after(step), loop) if read.travels else None for read in self.reads]

        def write_behind(step: Index, loop: LoopState, behind: _InFlight) -> LoopState:
            for write, arrays in zip(self.writes, behind, strict=True):
                loop = write.run(at.after(step), loop, arrays) if write.travels else loop
            return loop

        def compute(step: Index, loop: LoopState, ahead: _InFlight) -> tuple[LoopState, _InFlight]:
            here, pairs = at.after(step), zip(self.reads, ahead, strict=True)
            inputs = [arrays if read.travels else read.run(here, loop) for read, arrays in pairs]
            loop, results = self.compute(here, loop, *map(widened, inputs))
            behind: _InFlight = []
            for write, arrays in zip(self.writes, results, strict=True):
                loop = loop if write.travels else write.run(here, loop, arrays)
                behind.append(arrays if write.travels else None)
            return loop, behind

        def one_round(step: jax.Array, carry: tuple) -> tuple[LoopState, _InFlight, _InFlight]:
            step, (loop, ahead, behind) = lax.optimization_barrier((step, carry))
            following = read_ahead(jnp.minimum(step + 1, rounds.total - 1), loop)
            if takes_turns:
                loop, new = compute(step, loop, ahead)
                behind, new = _after_half_of(behind, new)
                return write_behind(jnp.maximum(step - 1, 0), loop, behind), following, new
            loop = write_behind(jnp.maximum(step - 1, 0), loop, behind)
            loop, behind = compute(step, loop, ahead)
            return loop, following, behind

        sides = self.reads, self.writes
        takes_turns = tensor_axis.is_in_use() and all(
            any(t.is_collective for t in s) for s in sides
        )

        first, loop = lax.optimization_barrier((jnp.int32(0), loop))
        ahead = read_ahead(first, loop)
        behind = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute, first, loop, ahead)[1])
        # With two layers in a round, two sets of buffers take turns, and nothing is copied.
        loop, _, behind = rounds.loop(one_round, (loop, ahead, behind), unroll=2)
        # Given a known row, XLA would copy the whole stack to write it.
        last, loop = lax.optimization_barrier((jnp.int32(rounds.total - 1), loop))
        return write_behind(last, loop, behind)


def _after_half_of(behind: _InFlight, new: _InFlight) -> tuple[_InFlight, _InFlight]:
    """Holds the last layer's gradients back until half of this layer's are made.

    XLA keeps one collective in flight. Between those of `tensor`, only the matmuls that make the
    weights' gradients can hide ZeRO's, and it would put them all beside the reduce-scatter.
    """
    leaves, tree = jax.tree.flatten(new)
    half = {i: leaves[i] for i in sorted(range(len(leaves)), key=lambda i: -leaves[i].size)[1::2]}
    behind, half = lax.optimization_barrier((behind, half))
    return behind, jax.tree.unflatten(tree, [half.get(i, leaf) for i, leaf in enumerate(leaves)])
