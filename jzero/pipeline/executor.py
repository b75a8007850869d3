"""Runs any table: a loop over ticks, in which each stage looks its work up.

`jax.grad` over the whole model would hold every full gradient, and let XLA gather every layer at
once. These loops gather one layer's weights when it runs, and reduce its gradient right after.

Each segment runs as many of its layers as the chunk has, so a stage does no arithmetic in an idle
tick or for a segment that it lacks. Collectives over `shard` may stand in there, since a stage's
devices go round together. The permutes over `pipe` must stand outside.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jzero.chain.chain import Key
from jzero.chain.loss import Terms
from jzero.chain.pullback import Arrays, Pullback, SplitBackward, is_float
from jzero.graph import Graph
from jzero.layout.mesh import PIPE
from jzero.layout.tiling import Memory
from jzero.paths import PyTree
from jzero.pipeline.buffers import Buffers, Carries, Stash
from jzero.pipeline.partition import Partition
from jzero.pipeline.schedules import Pass, Table
from jzero.zero import order
from jzero.zero.reduction import DenseReduction, Gradients
from jzero.zero.segments import Layer, ShardedLink, Shards, carry_shapes

STAGE_SCOPE = "stage"  # names, in the program, the work that differs between stages
_FEW_SEGMENTS = 8  # so many may as well be gathered at once, which compiles faster


class _Job(NamedTuple):
    """One pass of one micro-batch over one chunk."""

    chunk: Any  # -1 when the stage is idle
    slot: Any
    batch: PyTree
    key: Key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Loop:
    carries: Buffers
    d_carries: Buffers
    saved: Buffers  # from a forward pass, for the backward pass
    handed: Buffers  # from a backward pass, for the weight pass
    sums: Gradients
    terms: Terms
    turn: order.Turn = None  # of the latest reduction


_with = dataclasses.replace


class Executor:
    """Runs a table's forward passes. The arrays of `batches` are [micro-batches, rows, ...]."""

    def __init__(
        self,
        links: Sequence[ShardedLink],
        partition: Partition,
        table: Table,
        shards: Shards,
        batches: PyTree,
        keys: Key,
    ) -> None:
        self._links, self._shares, self._table = links, partition.shares, table
        self._shards, self._items = shards, (batches, keys)
        self._item = jax.eval_shape(lambda items: jax.tree.map(lambda x: x[0], items), self._items)
        *self._inputs, self._terms = carry_shapes(links, *self._item)
        self._carries = Carries(self._inputs)
        self._d_carries = Carries.of_gradients(self._inputs)
        # The links with which some chunk after the first starts. Only their inputs are sent.
        self._crossing = {
            next(i for i, share in enumerate(self._shares) if share.counts[chunk])
            for chunk in range(1, table.chunks)
        }

    def run(self) -> tuple[Terms, Gradients]:
        """This device's sums, over its micro-batches, of the loss terms and of the gradients."""
        rows = {kind: jnp.asarray(self._table.rows(kind)) for kind in self._table.passes}
        loop, _ = lax.scan(self._tick, self._start(), rows)
        return loop.terms, loop.sums

    def _start(self) -> _Loop:
        terms = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), self._terms)
        return _Loop(self._carries.zeros(self._crossing), {}, {}, {}, {}, terms)

    def _tick(self, loop: _Loop, rows: dict[Pass, jax.Array]) -> tuple[_Loop, None]:
        stages = self._table.stages
        own = {kind: row[lax.axis_index(PIPE)] for kind, row in rows.items()}

        def work(_: Any, start: _Loop) -> _Loop:
            loop = _with(
                start,
                carries=self._carries.zeros() | start.carries,
                d_carries=self._d_carries.zeros() | start.d_carries,
            )
            loop = self._work(loop, own)
            return _with(
                loop,
                carries={name: loop.carries[name] for name in start.carries},
                d_carries={name: loop.d_carries[name] for name in start.d_carries},
            )

        if stages == 1:
            return work(0, loop), None
        # As one operation, so that no permute makes the stages meet halfway through a tick.
        is_busy = jnp.concatenate([row[:, 0] for row in own.values()]).max() >= 0
        with jax.named_scope(STAGE_SCOPE):
            loop = lax.fori_loop(0, is_busy.astype(jnp.int32), work, loop)
        # Only an interleaved model goes on from the last stage to the first.
        senders = range(stages if self._table.chunks > stages else stages - 1)
        down = [(stage, (stage + 1) % stages) for stage in senders]
        with jax.named_scope("permute"):
            carries = lax.ppermute(loop.carries, PIPE, down)
            d_carries = lax.ppermute(loop.d_carries, PIPE, [(b, a) for a, b in down])
        return _with(loop, carries=carries, d_carries=d_carries), None

    def _work(self, loop: _Loop, rows: dict[Pass, jax.Array]) -> _Loop:
        return self._each_layer(self._forward, self._job(rows[Pass.FORWARD][0]), loop)

    def _job(self, row: jax.Array) -> _Job:
        chunk, micro, slot = row
        item = jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(x, micro, keepdims=False), self._items
        )
        # A constant slot lets XLA pass activations on directly where there is one stage.
        return _Job(chunk, slot if self._table.slots > 1 else 0, *item)

    def _each_layer(
        self, body: Callable[..., _Loop], job: _Job, loop: _Loop, reverse: bool = False
    ) -> _Loop:
        """Calls `body(link, job, shards, layer, loop)` for each layer of the job's chunk."""

        def run(link: ShardedLink, loop: _Loop) -> _Loop:
            share, shards = self._shares[link.position], self._shards
            tables = (share.counts, share.first_layers, share.first_rows)
            count, first, row = (
                t[0] if len(t) == 1 else jnp.array([*t, 0])[job.chunk] for t in tables
            )

            def one_layer(step: Any, loop: _Loop) -> _Loop:
                index = count - 1 - step if reverse else step
                return body(link, job, shards, Layer(index, first + index, row + index), loop)

            if link.layers:
                return lax.fori_loop(0, count, one_layer, loop)
            if self._table.stages > 1:
                # Not a loop of 0 or 1 rounds: XLA would hoist the arithmetic out to every stage.
                return lax.cond(count > 0, lambda: one_layer(0, loop), lambda: loop)
            is_one_of_many = len(self._links) > _FEW_SEGMENTS and (
                link.gathers or link.takes_rows(shards)
            )
            reduces_beside_a_loop = reverse and loop.turn is not None and link.trained
            if reduces_beside_a_loop or (is_one_of_many and order.ignores_barriers()):
                return order.in_one_go(functools.partial(one_layer, 0), loop)
            loop, shards = self._in_order(link, loop, reverse)
            return one_layer(0, loop)

        for link in reversed(self._links) if reverse else self._links:
            loop = run(link, loop)
        return loop

    def _in_order(self, link: ShardedLink, loop: _Loop, reverse: bool) -> tuple[_Loop, Shards]:
        """Makes the gathers of a segment that is not in a loop wait for what flows into it."""
        if reverse and not link.is_last:
            names = self._d_carries.names(link.position + 1)
            tied, shards = link.after({name: loop.d_carries[name] for name in names}, self._shards)
            return _with(loop, d_carries=loop.d_carries | tied), shards
        names = self._carries.names(link.position)
        tied, shards = link.after({name: loop.carries[name] for name in names}, self._shards)
        return _with(loop, carries=loop.carries | tied), shards

    def _forward(
        self, link: ShardedLink, job: _Job, shards: Shards, layer: Layer, loop: _Loop
    ) -> _Loop:
        carry = self._carries.get(loop.carries, link.position)
        # Traced on the true carry, since a buffer forgets that a scalar was weakly typed.
        graph = Graph(link.apply, link.weight_shapes, self._inputs[link.position], *self._item)
        outputs = graph(link.weights(shards, layer), carry, job.batch, link.key(job.key, layer))
        return self._pass_on(link, graph.out_tree.unflatten(outputs), loop)

    def _pass_on(self, link: ShardedLink, output: PyTree, loop: _Loop) -> _Loop:
        if link.is_last:
            terms = jax.tree.map(lambda total, x: total + x.astype(total.dtype), loop.terms, output)
            return _with(loop, terms=terms)
        # A repeated segment's input and output have one type, and so the same buffers.
        return _with(loop, carries=self._carries.put(loop.carries, link.position + 1, output))


class GradientExecutor(Executor):
    """Also runs the backward passes, from the gradients `d_terms` of the totals and the counts.

    The last segment runs forward and backward in one go, in the backward pass. So a slot holds
    only its input, and not something the size of the vocabulary.
    """

    def __init__(
        self, *args: Any, reduction: DenseReduction, d_terms: Arrays, saves_to: Memory
    ) -> None:
        super().__init__(*args)
        self._reduction, self._d_terms = reduction, d_terms
        self._pullbacks: list[Pullback] = [
            link.pullback(carry, *self._item)
            for link, carry in zip(self._links, self._inputs, strict=True)
        ]
        inner = self._pullbacks[:-1]
        self._splits = list(map(SplitBackward, inner)) if Pass.WEIGHTS in self._table.passes else []

        def stash(lists: list[Any]) -> Stash:
            shares = self._shares[: len(lists)]
            depths = [max(share.counts) for share in shares]
            users = [share.holders for share in shares]
            return Stash(lists, users, depths, self._table.slots, saves_to)

        self._saved = stash([p.saved for p in inner] + [jax.tree.leaves(self._inputs[-1])])
        self._handed = stash([split.handed for split in self._splits])

    def _start(self) -> _Loop:
        reduces = any(tensor.gradient.over for tensor in self._reduction.tensors)
        return _with(
            super()._start(),
            d_carries=self._d_carries.zeros(self._crossing),
            saved=self._saved.zeros(),
            handed=self._handed.zeros(),
            sums=self._reduction.start(),
            turn=order.first_turn() if reduces and len(self._links) > 1 else None,
        )

    def _work(self, loop: _Loop, rows: dict[Pass, jax.Array]) -> _Loop:
        loop = super()._work(loop, rows)
        loop = self._each_layer(self._backward, self._job(rows[Pass.BACKWARD][0]), loop, True)
        if Pass.WEIGHTS not in rows:
            return loop

        def weight_pass(index: jax.Array, loop: _Loop) -> _Loop:
            return self._each_layer(self._weights, self._job(rows[Pass.WEIGHTS][index]), loop)

        return lax.fori_loop(0, jnp.sum(rows[Pass.WEIGHTS][:, 0] >= 0), weight_pass, loop)

    def _forward(
        self, link: ShardedLink, job: _Job, shards: Shards, layer: Layer, loop: _Loop
    ) -> _Loop:
        carry = self._carries.get(loop.carries, link.position)
        if link.is_last:
            saved = jax.tree.leaves(carry)
        else:
            args = link.weights(shards, layer), carry, job.batch, link.key(job.key, layer)
            output, saved = self._pullbacks[link.position].forward(*args)
            loop = self._pass_on(link, output, loop)
        stash = self._saved.put(loop.saved, link.position, job.slot, layer.index, saved)
        return _with(loop, saved=stash)

    def _backward(
        self, link: ShardedLink, job: _Job, shards: Shards, layer: Layer, loop: _Loop
    ) -> _Loop:
        position, pullback = link.position, self._pullbacks[link.position]
        weights = link.weights(shards, layer)
        saved = self._saved.get(loop.saved, position, job.slot, layer.index)
        if link.is_last:
            carry = jax.tree.unflatten(jax.tree.structure(self._inputs[-1]), saved)
            terms, saved = pullback.forward(weights, carry, job.batch, link.key(job.key, layer))
            loop = self._pass_on(link, terms, loop)
            unused = filter(is_float, jax.tree.leaves(terms.aux))
            d_output = [*self._d_terms, *map(jnp.zeros_like, unused)]
        else:
            d_output = self._d_carries.get(loop.d_carries, position + 1)
        if self._splits and not link.is_last:
            d_carry, handed = self._splits[position].to_carry(weights, saved, job.batch, d_output)
            stash = self._handed.put(loop.handed, position, job.slot, layer.index, handed)
            loop = _with(loop, handed=stash)
        else:
            d_weights, d_carry = pullback.backward(weights, saved, job.batch, d_output)
            loop = self._add(link, layer, d_weights, loop)
        return _with(loop, d_carries=self._d_carries.put(loop.d_carries, position, d_carry))

    def _weights(
        self, link: ShardedLink, job: _Job, shards: Shards, layer: Layer, loop: _Loop
    ) -> _Loop:
        if link.is_last:
            return loop
        place = link.position, job.slot, layer.index
        saved, handed = self._saved.get(loop.saved, *place), self._handed.get(loop.handed, *place)
        split = self._splits[link.position]
        d_weights = split.to_weights(link.weights(shards, layer), saved, job.batch, handed)
        return self._add(link, layer, d_weights, loop)

    def _add(self, link: ShardedLink, layer: Layer, d_weights: Arrays, loop: _Loop) -> _Loop:
        new = dict(zip(link.trained, d_weights, strict=True))
        rows = {leaf: link.row_of(leaf, layer) for leaf in new}
        if filled := [leaf for leaf in new if new[leaf].size]:
            smallest = min(filled, key=lambda leaf: new[leaf].size)
            new[smallest] = order.after(loop.turn, new[smallest])
        sums = self._reduction.add(loop.sums, new, rows)
        return _with(loop, sums=sums, turn=order.next_turn(loop.turn))
