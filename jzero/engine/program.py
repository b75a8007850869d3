"""The compiled functions for one model, optimizer and parameter tree."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jzero.chain.chain import Chain, Key, bind
from jzero.chain.loss import Terms, weights_of
from jzero.config.schema import Config
from jzero.engine.gradients import Passes
from jzero.engine.optimize import ShardedOptimizer
from jzero.engine.state import State, best_copies, shardings_of, store, tilings_of, true_shapes
from jzero.layout.layout import Frozen, TensorRule, plan_layout
from jzero.layout.mesh import AXES, DATA, TENSOR
from jzero.layout.tiling import pad_axes, trim_axes
from jzero.optim.loss_scale import LossScaler
from jzero.optim.optimizers import build_optimizer
from jzero.paths import PyTree
from jzero.pipeline.partition import Partition, partition, waits_for_batch
from jzero.zero.segments import ShardedLink, traced_costs

_TRAINING_STREAM = 2**31 - 1  # keeps the steps' keys apart from those that `init` splits off


class Health(NamedTuple):
    stuck: jax.Array  # this step overflowed with no remedy left
    last_chance: jax.Array  # the next one would


class Recipe(NamedTuple):
    """What `initialize` was given."""

    chain: Chain
    optimizer: optax.GradientTransformation | None
    config: Config
    mesh: Mesh
    frozen: Frozen
    tensor_rule: TensorRule | None


class Program:
    def __init__(self, recipe: Recipe, shapes: PyTree) -> None:
        chain, optimizer, config, mesh, frozen, tensor_rule = recipe
        self.shapes, self._config, self._mesh = shapes, config, mesh
        self._partition = partition(bind(chain, shapes), config.pipeline)
        layout = plan_layout(
            shapes,
            self._partition.stacks(),
            self._partition.stores_by_layer,
            frozen,
            tensor_rule,
            config,
            mesh,
        )
        if optimizer is None:
            is_stack = layout.trainable_tree(t.parameter.stacked for t in layout.tensors)
            trained = layout.trainable_tree(jax.tree.leaves(shapes))
            optimizer = build_optimizer(config, trained, is_stack)
        self.optimizer = ShardedOptimizer(optimizer, layout, config.clip_norm)
        self.optimizer.warn_of_surprises()
        self.layout = self.optimizer.layout
        self._is_cut_late = waits_for_batch(self._partition.links, config.pipeline)
        if config.pipeline.stages > 1 and not self._is_cut_late:
            self._cut(self._partition)
        self.scaler = LossScaler(config)
        on_stage = [tensor.on_stage() for tensor in layout.tensors]
        self._links = [ShardedLink(k, on_stage, config.recompute) for k in self._partition.links]

        self.tilings = tilings_of(self.layout)
        self._specs = jax.tree.map(lambda tiling: tiling.manual_spec, self.tilings)
        self.shardings = state = shardings_of(self.tilings, mesh)
        self.rows, everywhere = NamedSharding(mesh, P(DATA)), NamedSharding(mesh, P())
        # This pass aborts the CPU backend on a bf16 sum, once `tensor` is left to XLA.
        is_at_risk = mesh.shape[TENSOR] > 1 and mesh.devices.flat[0].platform == "cpu"
        options = {"xla_disable_hlo_passes": "all-reduce-promotion"} if is_at_risk else None
        self.step = jax.jit(
            self._step,
            in_shardings=(state, self.rows),
            out_shardings=(state, everywhere, everywhere),
            static_argnums=2,
            donate_argnums=0,
            compiler_options=options,
        )
        self.evaluate = jax.jit(self._evaluate, static_argnums=(2, 3), compiler_options=options)
        self.apply = jax.jit(self._apply, static_argnums=1)
        fresh = dataclasses.replace(state, weights=(), master=())
        self._fresh = jax.jit(self._fresh_state, out_shardings=fresh)

    def store(self, fn: Callable[..., PyTree]) -> Any:
        """`fn`, compiled to return the parameters that it makes as sharded `(weights, master)`."""

        def stored(*args: Any) -> Any:
            # The barrier keeps casts from fusing into `fn`, where rounding could vary by layout.
            return store(self.layout, jax.tree.map(jax.lax.optimization_barrier, fn(*args)))

        return jax.jit(stored, out_shardings=(self.shardings.weights, self.shardings.master))

    def start(self, weights: tuple[Any, ...], master: tuple[Any, ...]) -> State:
        """The state before the first step."""
        blank: Any = None
        state = self._fresh(State(blank, blank, weights, master, (), blank))
        return dataclasses.replace(state, weights=weights, master=master)

    def abstract_state(self) -> State:
        state = jax.eval_shape(lambda p: self.start(*store(self.layout, p)), self.shapes)
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            state,
            self.shardings,
        )

    def master_leaves(self, state: State) -> list[jax.Array]:
        return true_shapes(best_copies(state), best_copies(self.tilings))

    def _fresh_state(self, stored: State) -> State:
        key = jax.random.fold_in(jax.random.key(self._config.seed), _TRAINING_STREAM)
        moments = self.optimizer.init(self.master_leaves(stored))
        return State(jnp.int32(0), jax.random.key_data(key), (), (), moments, self.scaler.init())

    def _per_shard(self, fn: Callable[..., Any], out_specs: Any) -> Callable[..., Any]:
        """`fn(state, batch)` on each device's shards, which look whole along `tensor`."""

        def unpadded(state: State, batch: PyTree) -> Any:
            return fn(self._along_tensor(trim_axes, state), batch)

        manual = set(AXES) - ({TENSOR} if self._mesh.shape[TENSOR] > 1 else set())
        return jax.shard_map(
            unpadded,
            mesh=self._mesh,
            in_specs=(self._specs, P(DATA)),
            out_specs=out_specs,
            axis_names=frozenset(manual),
            check_vma=False,
        )

    def _along_tensor(self, resize: Callable[..., jax.Array], state: State) -> State:
        return jax.tree.map(lambda x, tiling: resize(x, tiling.tensor_padding), state, self.tilings)

    def _cut(self, chosen: Partition) -> None:
        self._partition = chosen
        self.layout = dataclasses.replace(self.layout, stages=tuple(chosen.describe()))

    def _passes(self, state: State, batch: PyTree, micro: int, key: Key) -> Passes:
        if self._is_cut_late:
            costs = traced_costs(self._links, jax.tree.map(lambda x: x[:micro], batch), key)
            self._cut(partition(self._partition.links, self._config.pipeline, costs))
        batches = jax.tree.map(lambda x: x.reshape(len(x) // micro, micro, *x.shape[1:]), batch)
        return Passes(
            self._links, self._partition, self.layout.tensors, state.weights, batches, key
        )

    def _step(
        self, state: State, batch: PyTree, micro: int
    ) -> tuple[State, dict[str, Any], Health]:
        step = functools.partial(self._shard_step, micro)
        return self._per_shard(step, (self._specs, P(), P()))(state, batch)

    def _shard_step(self, micro: int, state: State, batch: PyTree) -> tuple[State, Any, Health]:
        passes = self._passes(state, batch, micro, _step_key(state))
        terms, grads = passes.backward(self._config.pipeline.schedule, state.scaling.scale)
        metrics = _loss_metrics(terms)
        new, report = self.optimizer.update(state, grads, metrics["loss"])
        scaling = self.scaler.update(state.scaling, report.skipped)
        health = Health(
            stuck=report.skipped & self.scaler.is_last_chance(state.scaling),
            last_chance=self.scaler.is_last_chance(scaling),
        )
        new = dataclasses.replace(new, step=state.step + 1, scaling=scaling)
        return (
            self._along_tensor(pad_axes, new),
            {**metrics, **report._asdict(), "loss_scale": scaling.scale},
            health,
        )

    def _evaluate(self, state: State, batch: PyTree, micro: int, keyed: bool) -> dict[str, Any]:
        def evaluate(state: State, batch: PyTree) -> dict[str, Any]:
            key = _step_key(state) if keyed else None
            return _loss_metrics(self._passes(state, batch, micro, key).forward())

        return self._per_shard(evaluate, P())(state, batch)

    def _apply(self, state: State, fn: Callable[[PyTree, PyTree], PyTree], batch: PyTree) -> PyTree:
        # `fn` is no chain, so XLA places the gathers.
        weights = true_shapes(state.weights, self.tilings.weights)
        return fn(self.layout.tree.unflatten(weights), batch)


def _step_key(state: State) -> jax.Array:
    return jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)


def _loss_metrics(terms: Terms) -> dict[str, Any]:
    return {"loss": jnp.sum(terms.totals * weights_of(terms.counts)), "aux": terms.aux}
