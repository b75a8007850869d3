"""Runs a schedule's table: a loop over ticks, in which each stage looks its work up.

Without a pipeline, each tick is one micro-batch. Each segment runs as many of its layers as the
chunk has, so a stage does no arithmetic in an idle tick or for a segment that it lacks. ZeRO's
collectives may stand in there, since a stage's devices go round together. The permutes between
stages must stand outside.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jzero import backend
from jzero.pipeline import messages
from jzero.pipeline.schedules import Pass, Table
from jzero.sharding.axes import PIPE
from jzero.sharding.batch import MicroBatches
from jzero.step.binding import BoundStep
from jzero.step.buffers import LoopState
from jzero.step.layer import EvalLayer
from jzero.step.layer_loop import FEWEST_OVERLAPPED, LayerWork, Rounds
from jzero.step.segments import Job, SegmentPass, ShardedSegment
from jzero.zero.rows import Apart, Weight

STAGE_SCOPE = "stage"  # names, in the program, the work that differs between stages
LAYERS_SCOPE = "layers"  # and, with its position, a segment's loop
_FEW_SEGMENTS = 8  # so many may as well be gathered at once, which compiles faster
_LARGE_SEGMENT = 2**23  # parameters, as in a table of embeddings
_SENT = {Pass.FORWARD: "carries", Pass.BACKWARD: "d_carries"}

_Jobs = dict[Pass, jax.Array]  # a stage's cell of `Table.rows`, for each kind of pass
_with = dataclasses.replace


@dataclasses.dataclass(frozen=True)
class Executor:
    """Does each layer's `work` for each pass of `table`. `layer` has the loop's buffers."""

    step: BoundStep
    table: Table
    work: Mapping[Pass, Callable[[ShardedSegment], LayerWork | None]]
    layer: EvalLayer
    shards: Sequence[Weight]
    batches: MicroBatches

    def run(self) -> LoopState:
        """The state after the last tick, with this device's sums of terms and of gradients."""
        # Only the inputs of the segments with which a chunk starts are sent.
        shares, chunks = self.step.partition.shares, range(1, self.table.chunks)
        crossing = {next(i for i, s in enumerate(shares) if s.counts[chunk]) for chunk in chunks}
        loop = _with(self.layer.start(), carries=self.layer.carries.zeros(crossing))
        if Pass.BACKWARD in self.table.passes:
            loop = _with(loop, d_carries=self.layer.d_carries.zeros(crossing))
        inboxes = {
            name: messages.empty_inbox(self.table, kind, getattr(loop, name))
            for kind, name in _SENT.items()
            if kind in self.table.passes
        }
        rows = {kind: jnp.asarray(self.table.rows(kind)) for kind in self.table.passes}
        ticks = jnp.arange(self.table.ticks), rows
        return lax.scan(
            lambda x, row: (self._tick(x, *row), None), _with(loop, inboxes=inboxes), ticks
        )[0]

    def _tick(self, loop: LoopState, tick: jax.Array, rows: _Jobs) -> LoopState:
        jobs = {kind: row[lax.axis_index(PIPE)] for kind, row in rows.items()}
        if self.table.stages == 1:
            return self._passes(jobs, loop)
        if self.table.in_pairs:
            for kind, job in sorted(jobs.items()):  # a stage has one of them at most
                loop = self._if_busy({kind: job}, loop)
            sent = messages.send_in_pairs(self.table, tick, loop.carries, loop.d_carries)
            return _with(loop, carries=sent[0], d_carries=sent[1])
        is_split = backend.current().splits_tick and self.table.has_halves
        if self.step.overlap is False or not is_split:
            # As one operation, so that no permute makes the stages meet halfway through a tick.
            loop = self._if_busy(jobs, loop)
            return self._send(Pass.BACKWARD, tick, self._send(Pass.FORWARD, tick, loop))
        # The last tick's gradients travel during the forward pass, and its carries during the rest.
        loop = self._send(Pass.BACKWARD, tick - 1, loop)
        loop = self._beside("d_carries", {Pass.FORWARD: jobs.pop(Pass.FORWARD)}, loop)
        loop = self._send(Pass.FORWARD, tick, loop)
        # Without the barrier, XLA moves the permute to the start of the next tick.
        return lax.optimization_barrier(self._beside("carries", jobs, loop) if jobs else loop)

    def _send(self, kind: Pass, tick: jax.Array, loop: LoopState) -> LoopState:
        if kind not in self.table.passes:
            return loop
        name = _SENT[kind]
        sent, inbox = messages.send(self.table, kind, tick, getattr(loop, name), loop.inboxes[name])
        return _with(loop, inboxes=loop.inboxes | {name: inbox}, **{name: sent})

    def _beside(self, name: str, jobs: _Jobs, loop: LoopState) -> LoopState:
        """Runs `jobs` without waiting for the buffers `name`, which are on their way."""
        absent: dict = {name: {}, "inboxes": {}}
        done = self._if_busy(jobs, _with(loop, **absent))
        return _with(done, **{field: getattr(loop, field) for field in absent})

    def _if_busy(self, jobs: _Jobs, loop: LoopState) -> LoopState:
        is_busy = jnp.concatenate([rows[:, 0] for rows in jobs.values()]).max() >= 0
        with jax.named_scope(STAGE_SCOPE):
            return lax.fori_loop(0, jnp.int32(is_busy), lambda _, x: self._passes(jobs, x), loop)

    def _passes(self, jobs: _Jobs, start: LoopState) -> LoopState:
        """This stage's passes. The carries that are not sent last only as long."""

        def weight_pass(index: jax.Array, loop: LoopState) -> LoopState:
            return self._each_segment(Pass.WEIGHTS, jobs[Pass.WEIGHTS][index], True, loop)

        loop = _with(
            start,
            carries=self.layer.carries.zeros() | start.carries,
            d_carries=self.layer.d_carries.zeros() | start.d_carries,
        )
        for kind, rows in sorted(jobs.items()):
            if kind == Pass.WEIGHTS:
                loop = lax.fori_loop(0, jnp.sum(rows[:, 0] >= 0), weight_pass, loop)
            else:
                loop = self._each_segment(kind, rows[0], len(jobs) == 1, loop)
        return _with(
            loop,
            carries={name: loop.carries[name] for name in start.carries},
            d_carries={name: loop.d_carries[name] for name in start.d_carries},
        )

    def _each_segment(self, kind: Pass, row: jax.Array, is_due: bool, loop: LoopState) -> LoopState:
        chunk, micro, slot = row
        # A constant slot lets XLA pass activations on directly where there is one stage.
        job = Job(chunk, slot if self.table.slots > 1 else 0, *self.batches.at(micro), is_due)
        reverse = kind == Pass.BACKWARD
        for segment in reversed(self.step.segments) if reverse else self.step.segments:
            if work := self.work[kind](segment):
                share = self.step.partition.shares[segment.position]
                at = SegmentPass.of(segment, share, job, self.shards, reverse)
                loop = (self._repeated if segment.layers else self._single)(work, at, loop)
        return loop

    def _repeated(self, work: LayerWork, at: SegmentPass, loop: LoopState) -> LoopState:
        position, host_steers = at.segment.position, backend.current().host_steers_loops
        if position in self.step.unrolled:
            with jax.named_scope(f"{LAYERS_SCOPE}{position}"):
                return work.unrolled(at, at.segment.layers or 1, loop)
        counts, rounds = self.step.partition.shares[position].counts, Rounds(at.layers)
        if host_steers:
            fewest = min(filter(None, counts))
            rounds = Rounds(fewest if fewest == max(counts) else at.layers, fewest)
        overlaps = max(counts) >= FEWEST_OVERLAPPED and work.overlaps(self.step.overlap)
        run = functools.partial(work.overlapped if overlaps else work.plain, at, rounds)
        run = jax.named_scope(f"{LAYERS_SCOPE}{position}")(run)
        is_held = self.table.stages == 1 or (host_steers and at.job.is_due and all(counts))
        return _if_held(at, run, loop) if (overlaps or rounds.known) and not is_held else run(loop)

    def _single(self, work: LayerWork, at: SegmentPass, loop: LoopState) -> LoopState:
        """Runs a segment that is no loop. XLA would hoist its gathers and merge them."""
        segment, run = at.segment, functools.partial(work.once, at)
        if self.table.stages > 1:
            return _if_held(at, run, loop)
        takes_rows = any(isinstance(at.shards[leaf], Apart) for leaf in segment.leaves)
        makes_weights = segment.gathers or segment.widens or takes_rows
        size = sum(weight.size for weight in self.step.signatures[segment.position].args[0])
        if not self.step.tiled.isdisjoint(segment.leaves):
            # XLA would put off adding a tied table's gradient until it has the other term too.
            is_early = backend.current().allocates_early
            return backend.in_one_go(run, loop) if is_early else lax.optimization_barrier(run(loop))
        is_one_of_many = len(self.step.segments) > _FEW_SEGMENTS
        if makes_weights and (
            (is_one_of_many and backend.current().ignores_barriers)
            or (size > _LARGE_SEGMENT and backend.current().allocates_early)
        ):
            return backend.in_one_go(run, loop)
        # Its gathers wait for what flows into it.
        if at.reverse and not segment.is_last:
            field, names = "d_carries", self.layer.d_carries.names(segment.position + 1)
        else:
            field, names = "carries", self.layer.carries.names(segment.position)
        buffers = getattr(loop, field)
        tied, shards = segment.after({name: buffers[name] for name in names}, self.shards)
        return work.once(at._replace(shards=shards), _with(loop, **{field: buffers | tied}))


def _if_held(at: SegmentPass, run: Callable[[LoopState], LoopState], loop: LoopState) -> LoopState:
    # Not a loop of 0 or 1 rounds: XLA would hoist the arithmetic out to every stage.
    with jax.named_scope(f"holds{at.segment.position}"):
        return lax.cond(at.layers > 0, run, lambda same: same, loop)
