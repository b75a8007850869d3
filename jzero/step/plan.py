"""`plan`: from the parameters' shapes, the config and the mesh to where everything lives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax
from jax.sharding import Mesh

from jzero.backend import Backend
from jzero.chain.chain import Chain, LossFunction, bind
from jzero.compress.limits import compressed_spec
from jzero.compress.workers import Workers
from jzero.compress.zero_plus import CompressedGather
from jzero.config.schema import Compress, Config, Pipeline
from jzero.errors import warn
from jzero.optim.loss_scale import LossScaler
from jzero.optim.optimizers import build_optimizer, one_bit_rule, taken_for_experts
from jzero.paths import PyTree
from jzero.pipeline.partition import Partition, partition, waits_for_batch
from jzero.sharding import placement, stacking
from jzero.sharding.layout import Layout
from jzero.sharding.mesh import data_devices
from jzero.sharding.overwritten import overwritten_spec
from jzero.sharding.specify import Rules, specify
from jzero.sharding.specs import Memory, ParamSpec, trainable_tree
from jzero.update.optimizer import ShardedOptimizer
from jzero.zero.gather import WeightGather


class Plan(NamedTuple):
    """All that follows before any batch is seen."""

    chain: Chain
    config: Config
    layout: Layout
    partition: Partition
    optimizer: ShardedOptimizer
    scaler: LossScaler
    workers: Workers | None  # of a 1-bit optimizer


def plan(
    chain: Chain,
    optimizer: optax.GradientTransformation | None,
    config: Config,
    mesh: Mesh,
    rules: Rules,
    shapes: PyTree,
) -> Plan:
    """Plans the state of a model. It traces the optimizer, and allocates nothing."""
    # A plain loss function has no segments yet, so its layout owes nothing to them.
    is_plain = isinstance(chain, LossFunction)
    pipeline = Pipeline() if is_plain else config.pipeline
    chunks = partition(bind(chain, shapes), pipeline)
    stacks = None if is_plain else chunks.stacks()
    params = specify(shapes, rules, config, mesh.shape, stacks, chunks.stores_by_layer)
    params = tuple(overwritten_spec(param, config) for param in params)
    if config.compress != Compress() or config.optimizer.is_one_bit:
        params = tuple(compressed_spec(param, config, mesh) for param in params)
    params = tuple(placement.place_param(param, config) for param in params)

    leaves, tree = jax.tree.flatten(shapes)
    trained = trainable_tree(tree, params, leaves)
    is_stack = trainable_tree(tree, params, (param.is_stack for param in params))
    # An offloaded state is made and restored leaf by leaf. A 1-bit optimizer packs its own.
    is_by_leaf = placement.moves_state(config.offload) or config.optimizer.is_one_bit
    guessed = stacking.guess(params, chain.state) if is_plain and not is_by_leaf else ()
    settled = _with_by_expert(config, chain, trained, is_stack) if optimizer is None else config
    optimizer = build_optimizer(settled, trained, is_stack) if optimizer is None else optimizer
    sharded = ShardedOptimizer(optimizer, tree, params, guessed, config)
    params, opt_state = placement.place_optimizer(params, sharded.opt_state, config.offload)

    workers = None
    if config.optimizer.is_one_bit:
        rule_at = functools.partial(one_bit_rule, settled, trained, is_stack)
        workers = Workers(config, mesh, params, rule_at, sharded.state_tree)
    is_cut = pipeline.stages > 1 and not waits_for_batch(chunks.segments, pipeline)
    layout = Layout(
        mesh,
        config.zero.stage,
        tree,
        params,
        opt_state,
        *sharded.stacks,
        buffers=workers.buffers if workers else {},
        copies=weight_gather(config, mesh, params).copies,
        stages=tuple(chunks.describe()) if is_cut else (),
        segments=("cut at the first step",) if is_plain else (),
    )
    return Plan(chain, config, layout, chunks, sharded, LossScaler(config), workers)


def deepest_unrolled(plan: Plan, record: Backend) -> int:
    """The most layers that a stack may have to run without a loop."""
    config, mesh, params = plan.config, plan.layout.mesh, plan.layout.tensors
    specs = [spec for param in params for spec in (param.parameter, param.gradient)]
    # A loop hides transfers, and under full remat it has little to stack.
    travels = any(spec.over or spec.split or spec.memory is not Memory.DEVICE for spec in specs)
    travels |= config.offload.activations != "none" or data_devices(mesh) < mesh.size
    return config.unroll if record.unrolls and not travels and config.recompute != "full" else 0


def unrolls_all(plan: Plan, record: Backend) -> bool:
    """Whether the step is sure to have no loop over layers. A plain function is not yet cut."""
    depths = [segment.layers or 1 for segment in plan.partition.segments]
    is_cut = not isinstance(plan.chain, LossFunction)
    return is_cut and max(depths) <= deepest_unrolled(plan, record)


def _with_by_expert(config: Config, chain: Chain, trained: PyTree, is_stack: PyTree) -> Config:
    """A built-in model's experts are known. Of others there is only the name, which may mislead."""
    settings = config.optimizer
    if settings.by_expert is not None or not (
        paths := taken_for_experts(settings, trained, is_stack)
    ):
        return config
    if chain._knows_experts:
        return dataclasses.replace(config, optimizer=dataclasses.replace(settings, by_expert=True))
    warn(
        f"The optimizer takes {paths[0]!r} as one tensor. If it stacks experts, set "
        "optimizer.by_expert=True. If not, or if this run must go on as it began, set False."
    )
    return config


def weight_gather(config: Config, mesh: Mesh, params: Sequence[ParamSpec]) -> WeightGather:
    settings = config.compress
    if settings.weights == settings.frozen_weights == "none" and not settings.second_copy:
        return WeightGather(params)
    return CompressedGather(params, config, mesh)
