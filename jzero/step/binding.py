"""Binds a plan to one shape of batch. All that a step needs to know is decided here, beforehand."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import cast

import jax
from jax import lax

from jzero import backend
from jzero.chain.chain import BoundSegment, LossFunction
from jzero.compress.workers import Workers
from jzero.compress.zero_plus import quantised_collectives
from jzero.kernels.attention import Choice, recording
from jzero.optim.phases import Phase
from jzero.paths import PyTree
from jzero.pipeline.exchange import Exchange
from jzero.pipeline.partition import Partition, partition, waits_for_batch, wants_costs
from jzero.pipeline.schedules import Table, make_table, runs_ahead
from jzero.sharding import axes
from jzero.sharding.batch import MicroBatches, micro_batches
from jzero.sharding.layout import Layout
from jzero.sharding.specs import ParamSpec
from jzero.sharding.state import State
from jzero.step.cuts import cut_loss
from jzero.step.fp8 import Fp8Model, read_only_in_fp8
from jzero.step.means import MaskedMeans, with_global_means
from jzero.step.plan import Plan, deepest_unrolled, weight_gather
from jzero.step.regrouping import Regrouping
from jzero.step.segments import ShardedSegment, Signature, signatures
from jzero.step.split_rows import on_own_tokens, warning_of_gathers
from jzero.step.tiling import with_tiles
from jzero.tracing.graph import Graph
from jzero.tracing.jaxprs import Body
from jzero.tracing.marks import ALL_ROWS
from jzero.zero.fp8_gather import Fp8Gather
from jzero.zero.gather import WeightGather
from jzero.zero.overwritten import GradientSumWithState
from jzero.zero.reduce import Collectives, Gradients, GradientSum
from jzero.zero.rows import Weight
from jzero.zero.shards import Shard


@dataclasses.dataclass(frozen=True, eq=False)
class BoundStep:
    """What `train_step` reads, besides the state and the batch."""

    plan: Plan
    layout: Layout  # the plan's, with this step's segments and stages
    micro: int  # rows in a micro-batch
    has_key: bool
    phase: Phase
    workers: Workers | None  # if a 1-bit optimizer compresses in this phase
    regrouping: Regrouping | None  # of a plain loss function
    means: MaskedMeans
    segments: Sequence[ShardedSegment]
    signatures: Sequence[Signature]  # one for each segment
    partition: Partition
    table: Table
    forward_table: Table
    overlap: bool | None
    unrolled: frozenset[int]  # the positions of the stacks that run without a loop
    exchange: Exchange
    gather: WeightGather
    tiled: frozenset[int]  # the leaves that segments take as shards: see step/tiling.py
    gradient_sum: GradientSum
    kernels: Sequence[Choice]
    warnings: dict[str, str]  # by topic

    def micro_batches(self, state: State, batch: PyTree) -> MicroBatches:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        batches = micro_batches(batch, self.micro, key if self.has_key else None)
        return self.means.with_counts(batches)

    def stage_shards(self, stored: Sequence[Shard]) -> Sequence[Weight]:
        """The state's weights as this stage's layers read them. Mostly, they are just those."""
        weights = self.regrouping.weights(stored) if self.regrouping else stored
        fetched = cast(list[Shard], self.exchange.fetch(weights))  # any that a gather copies is one
        weights = self.gather.once_a_step(fetched, self.exchange.home)
        return self.regrouping.with_views(weights) if self.regrouping else weights

    def traded_back(self, state: State, shards: Sequence[Weight], earlier: PyTree) -> State:
        """`state` with the weights that `stage_shards` moved in place, after their last use."""
        if not self.regrouping:
            return state
        weights = list(state.weights)
        for index, stack in self.exchange.trade_back(shards, earlier).items():
            weights[self.regrouping.leaf_of(index)] = stack
        return dataclasses.replace(state, weights=tuple(weights))

    def stored_gradients(self, grads: Gradients) -> Gradients:
        """The way back: from a stage's gradients to those of the state's leaves."""
        grads = self.exchange.hand_back(grads)
        return self.regrouping.gradients(grads) if self.regrouping else grads


def bind_step(
    plan: Plan,
    micro: int,
    has_key: bool,
    phase: Phase,
    batch: PyTree,
    means: MaskedMeans | None = None,
) -> BoundStep:
    """Traces the model on a device's part of a batch, under `eval_shape` and `shard_map`.

    If it has masked means or is to run in fp8, it is bound again as rewritten, with `means` given.
    """
    config, mesh, settings = plan.config, plan.layout.mesh, plan.config.pipeline
    workers = plan.workers if plan.workers and plan.workers.act_in(phase) else None
    params: Sequence[ParamSpec] = workers.params if workers else plan.layout.tensors
    key = jax.random.key(0) if has_key else None
    batches = micro_batches(batch, micro, key)
    sample = means.sample(batches) if means else batches.shapes()
    chunks, regrouping, warnings = plan.partition, None, dict[str, str]()

    def sharded(bound: Sequence[BoundSegment]) -> tuple[WeightGather, list[ShardedSegment]]:
        gather = weight_gather(config, mesh, params)
        return gather, [ShardedSegment(each, gather.params, config.recompute) for each in bound]

    def costs(segments: Sequence[ShardedSegment]) -> list[int]:
        pairs = zip(segments, signatures(segments, *sample), strict=True)
        return [Graph(segment.apply, *each.args).multiply_adds() for segment, each in pairs]

    with recording(kernels := list[Choice]()):
        if isinstance(plan.chain, LossFunction):
            regrouping, bound, warnings = cut_loss(plan.chain, plan.layout, params, config, sample)
            params = regrouping.params
            traced = costs(sharded(bound)[1]) if wants_costs(settings) else None
            chunks = partition(bound, settings, traced)
            may_trade = not plan.workers and config.compress.gradients == "none"
            regrouping.place(chunks, bool(plan.layout.copies), may_trade)
            params = regrouping.params
        gather, segments = sharded(chunks.segments)
        if not regrouping and waits_for_batch(chunks.segments, settings):
            chunks = partition(chunks.segments, settings, costs(segments))
        shapes = signatures(segments, *sample)  # this trace chooses a chain's kernels
        rewritten, found = (
            (plan, means) if means else with_global_means(plan, segments, shapes, batches)
        )
    if config.precision.matmul == "fp8" and not means:
        model = Fp8Model(rewritten, found.sample(batches))
        step = bind_step(model.plan, micro, has_key, phase, batch, found)
        running = model.kernels([*kernels, *step.kernels])
        return dataclasses.replace(step, kernels=running, warnings=step.warnings | model.warnings)
    if found.counts and not means:
        step = bind_step(rewritten, micro, has_key, phase, batch, found)
        return dataclasses.replace(step, kernels=kernels)

    tiled = list[int]()
    if regrouping:
        bound, params, tiled = with_tiles(plan, regrouping, chunks.segments, shapes)
    if tiled:
        gather, segments = sharded(bound)
        shapes = signatures(segments, *sample)
    if mesh.shape[axes.CONTEXT] > 1:
        bound, splitter = on_own_tokens(chunks.segments, segments, sample)
        gather, segments = sharded(bound)
        shapes = signatures(segments, *sample)
        warnings |= warning_of_gathers(splitter)
    warnings |= found.warnings | _warning_of_split_rows(segments, shapes, batches.length, micro)
    is_coded = (config.compress.weights, config.compress.frozen_weights) != ("none", "none")
    if config.precision.matmul == "fp8" and not is_coded:
        gather = Fp8Gather(gather, read_only_in_fp8(segments, shapes))
    views = regrouping.views if regrouping else {}
    exchange = Exchange(params, chunks, views)
    is_exact = config.compress.gradients == "none"
    collectives = Collectives() if is_exact else quantised_collectives(config.compress, mesh)
    one_term = _one_term(segments) if batches.length == chunks.stages == 1 else set()
    summing = GradientSumWithState if any(p.is_overwritten for p in params) else GradientSum
    overlap = config.overlap if backend.current().overlaps else bool(config.overlap)
    deepest = deepest_unrolled(plan, backend.current())
    size = chunks.stages, chunks.chunks, batches.length
    stages = tuple(chunks.describe()) if chunks.stages > 1 else ()
    names = tuple(map(_describe, chunks.segments)) if regrouping else ()
    layout = dataclasses.replace(plan.layout, stages=stages, segments=names, means=found.places)
    return BoundStep(
        plan=plan,
        layout=dataclasses.replace(layout, tiled=tuple(sorted(params[i].path for i in tiled))),
        micro=micro,
        has_key=has_key,
        phase=phase,
        workers=workers,
        regrouping=regrouping,
        means=found,
        segments=segments,
        signatures=shapes,
        partition=chunks,
        table=make_table(settings.schedule, *size, ahead=_runs_ahead(plan, overlap)),
        forward_table=make_table(settings.schedule, *size, forward_only=True),
        overlap=overlap,
        unrolled=frozenset(x.position for x in segments if 0 < (x.layers or 0) <= deepest),
        exchange=exchange,
        gather=gather,
        tiled=frozenset(tiled),
        gradient_sum=summing(exchange.params, exchange.home, collectives, one_term, views),
        kernels=kernels,
        warnings=warnings,
    )


def _runs_ahead(plan: Plan, overlap: bool | None) -> bool:
    if plan.config.pipeline.stages > 2 and not backend.current().card:
        return True  # a CPU's permute waits for every device, so pairs of stages would idle more
    return runs_ahead(overlap, plan.config.recompute)


def _describe(segment: BoundSegment) -> str:
    layers = f"{segment.layers} layers of " if segment.layers else ""
    return segment.name + f" ({layers}{segment.size:,} parameters)" * bool(segment.size)


def _one_term(segments: Sequence[ShardedSegment]) -> set[int]:
    """The leaves whose gradient for one micro-batch comes from a single layer."""
    terms = collections.Counter[int]()
    for segment in segments:
        terms.update({leaf: segment.uses(leaf) for leaf in segment.trained})
    return {leaf for leaf, count in terms.items() if count == 1}


def _warning_of_split_rows(
    segments: Sequence[ShardedSegment], shapes: Sequence[Signature], count: int, micro: int
) -> dict[str, str]:
    """For a model that asks for `all_rows`, and gets only some: one of `count` micro-batches."""
    pairs = zip(segments, shapes, strict=True)
    bodies = (Body.of(segment.apply, *signature.args)[0] for segment, signature in pairs)
    if count == 1 or not any(ALL_ROWS in body.names for body in bodies):
        return {}
    rows = micro * lax.axis_size(axes.row_axes())
    return {
        "all_rows": f"jzero.all_rows joins {rows} of the batch's {rows * count} rows: "
        f"each device runs {count} micro-batches one after another, and these cannot "
        "meet. For the loss of the whole batch, make batch.micro a device's whole share of it."
    }
