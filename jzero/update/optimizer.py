"""From summed gradients to new weights: unscale, clip, update, or skip."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import PyTreeDef

from jzero.config.schema import Config
from jzero.errors import InputError, warn
from jzero.optim import rounding
from jzero.optim.calls import CheckedOptimizer
from jzero.optim.optimizers import learning_rate_in
from jzero.paths import PyTree
from jzero.sharding import local, stacking
from jzero.sharding.layout import Layout
from jzero.sharding.slices import WHOLE
from jzero.sharding.specs import FP32, ParamSpec, ShardSpec, trainable_tree
from jzero.sharding.stacking import LeafStacks
from jzero.sharding.state import State, master_params, specs_of, stacked
from jzero.tracing.graph import Graph, Value
from jzero.update.dataflow import Dataflow, group
from jzero.update.equivalence import LeafEquivalence
from jzero.update.narrow import Narrowing, find_moments, leaf_bits, step_salt
from jzero.update.passes import Update
from jzero.update.rate import traced_rate
from jzero.zero import shards
from jzero.zero.reduce import Arrays, Gradients

_SCALAR = jax.ShapeDtypeStruct((), FP32)
_SALT = jax.ShapeDtypeStruct((), jnp.uint32)


class Report(NamedTuple):
    """The metrics of an update."""

    grad_norm: jax.Array
    skipped: jax.Array
    learning_rate: jax.Array | None


class _Arrays(NamedTuple):
    """The arrays that the update overwrites, or their shapes or specs. The keys are leaves."""

    master: dict[int, Any]
    weights: dict[int, Any]  # the 16-bit copies
    opt_state: tuple[Any, ...]


class _Traced(NamedTuple):
    """An update as a graph. `old` and `report` hold its `Value`s."""

    flow: Dataflow
    old: _Arrays
    results: dict[Value, Value]  # for each of `old`, the output that overwrites it
    report: Report
    gradients: dict[int, ShardSpec]


class ShardedOptimizer:
    """An optax optimizer, traced once on the user's tree and then run on shards."""

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        tree: PyTreeDef,
        params: Sequence[ParamSpec],
        guessed_stacks: LeafStacks,
        config: Config,
    ) -> None:
        self._optimizer = CheckedOptimizer(optimizer)
        self._step_optimizer = jax.jit(self._optimizer.update)  # so that it is traced only once
        self._clip_norm, self._offload = config.clip_norm, config.offload
        self._tree, self._params = tree, params
        self._trained = trained = {i: p for i, p in enumerate(params) if p.trainable}

        def shape(leaf: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(trained[leaf].parameter.shape, dtype)

        master = {i: shape(i, FP32) for i in trained}
        like = self._as_tree(master)
        state = jax.eval_shape(self._optimizer.init, like)
        self.state_tree: Any = jax.tree.structure(state)
        # The types that `update` gives, as `init` may start a float from the integer 0.
        _, later = jax.eval_shape(self._step_optimizer, like, state, like, _SCALAR)
        opt_state = tuple(map(_settled, jax.tree.leaves(state), jax.tree.leaves(later)))
        self._rate = None  # if the state does not record it
        if learning_rate_in(state) is None:
            settled = jax.tree.unflatten(self.state_tree, opt_state)
            self._rate = traced_rate(self._step_optimizer, like, settled, _SCALAR)
        copies = {i: shape(i, t.dtype) for i, t in trained.items() if t.has_master}
        self._shapes = _Arrays(master, copies, opt_state)
        grads = {i: shape(i, t.grad_dtype) for i, t in trained.items()}
        by_leaf = _trace(self._update_plainly, self._shapes, grads, _specs(trained))
        self._flow = by_leaf.flow
        self._state_dtype = config.optimizer.state_dtype
        self.narrowing = Narrowing(opt_state, self._moments(by_leaf, like), self._state_dtype)
        stored = self.narrowing.shapes(opt_state)
        # Each array of the state is split like the parameter that it follows.
        specs = [self._flow.spec(x) for x in by_leaf.old.opt_state]
        specs += [ShardSpec(scale.shape) for scale in stored[len(specs) :]]
        self.opt_state = tuple((spec, x.dtype) for spec, x in zip(specs, stored, strict=True))
        # Those of the parameters' guessed stacks that hold, and the state's to go with them.
        (kept, of_state), wide = self._stacked(by_leaf, guessed_stacks)
        self.stacks = kept, self.narrowing.with_scales(of_state)
        self._rounds = bool(self.narrowing.narrow) or any(p.is_rounded for p in trained.values())
        self._from_sums = self._with_rounding(wide) if self._rounds else wide

    def _moments(self, traced: _Traced, params: PyTree) -> dict[int, ParamSpec]:
        """The leaves of the state that `state_dtype` narrows, and the parameter of each."""
        if self._state_dtype == "fp32":
            return {}
        flow, old, results, *_ = traced
        init, trained = Graph(self._optimizer.init, params), list(self._trained.values())
        found = find_moments(init, flow, old.opt_state, old.master.values(), results)
        return {i: trained[leaf] for i, leaf in found.items()}

    def _with_rounding(self, wide: _Traced) -> _Traced:
        """The same update on arrays of fewer bits: it widens them, and rounds them at random."""
        graph, (leaf_stacks, state_stacks) = wide.flow.graph, self.stacks
        old, grads, *_ = graph.in_tree.unflatten(
            jax.ShapeDtypeStruct(x.shape, x.dtype) for x in graph.inputs
        )
        params = {i: self._trained[i] for i in wide.gradients}
        rounded = [i for i, param in params.items() if param.is_rounded]

        def update(old: _Arrays, grads: Arrays, *scalars: jax.Array) -> tuple[_Arrays, Report]:
            *others, salt = scalars
            master = old.master | {i: old.master[i].astype(FP32) for i in rounded}
            widened = _Arrays(master, old.weights, self.narrowing.widened(old.opt_state))
            new, report = graph.out_tree.unflatten(graph(widened, grads, *others))
            for i in rounded:
                bits = leaf_bits(~salt, i, leaf_stacks, new.master[i].shape)
                new.master[i] = rounding.to_bf16(new.master[i], bits)
            opt_state = self.narrowing.narrowed(
                new.opt_state, lambda i: leaf_bits(salt, i, state_stacks, new.opt_state[i].shape)
            )
            return new._replace(opt_state=opt_state), report

        master = old.master | {i: old.master[i].update(dtype=params[i].dtype) for i in rounded}
        stored = _Arrays(master, old.weights, self.narrowing.shapes(old.opt_state))
        return _trace(update, stored, grads, wide.gradients, _SALT)

    @functools.cached_property
    def _from_clipped(self) -> _Traced:
        specs = _specs(self._trained)
        return _trace(self._update_clipped, self._shapes, self._shapes.master, specs)

    def _stacked(
        self, by_leaf: _Traced, guessed: LeafStacks
    ) -> tuple[tuple[LeafStacks, LeafStacks], _Traced]:
        """Keeps the stacks whose leaves the optimizer treats alike, and traces it on those."""
        if not guessed:
            return ((), ()), by_leaf
        flow, old, results, report, _ = by_leaf
        new = jax.tree.map(results.get, old)
        _, grads, *scalars = flow.graph.in_tree.unflatten(flow.graph.inputs)
        following = group(range(len(old.opt_state)), lambda i: flow.leaf(old.opt_state[i]))
        opt_state = {leaf: following[place] for place, leaf in enumerate(self._trained)}

        def arrays_of(arrays: _Arrays, leaf: int) -> list[Value]:
            weights = arrays.master[leaf], arrays.weights.get(leaf)
            return jax.tree.leaves([weights, [arrays.opt_state[i] for i in opt_state[leaf]]])

        inputs = {leaf: [grads[leaf], *arrays_of(old, leaf)] for leaf in self._trained}
        alike = LeafEquivalence(flow, inputs, {leaf: arrays_of(new, leaf) for leaf in inputs})
        kept = alike.refined(guessed)
        if not kept:
            return ((), ()), by_leaf
        of_state = tuple(
            rows for ids in kept for rows in zip(*(opt_state.get(i, ()) for i in ids), strict=True)
        )

        def joined(arrays: _Arrays, stack: Callable[..., object]) -> _Arrays:
            pairs = zip(arrays, (kept, kept, of_state), strict=True)
            return _Arrays(*(stacking.join(items, which, stack) for items, which in pairs))

        first = operator.itemgetter(0)
        given = jax.tree.leaves((joined(old, first), stacking.join(grads, kept, first), scalars))
        wanted, out_tree = jax.tree.flatten((joined(new, first), report))

        def update(*args: PyTree) -> PyTree:
            known = dict(zip(given, jax.tree.leaves(args), strict=True))
            return jax.tree.unflatten(out_tree, alike.run(kept, known, wanted))

        shapes = (
            joined(old, stacking.stack_shapes),
            stacking.join(grads, kept, stacking.stack_shapes),
        )
        params = stacking.join(self._trained, kept, stacking.stack_params)
        return (kept, of_state), _trace(update, *shapes, _specs(params))

    def _as_tree(self, arrays: Mapping[int, object]) -> PyTree:
        return trainable_tree(self._tree, self._params, map(arrays.get, range(len(self._params))))

    def _update_plainly(
        self, old: _Arrays, grads: Arrays, loss: jax.Array, scale: jax.Array
    ) -> tuple[_Arrays, Report]:
        """The whole update, as it would run on one device."""
        state = {i: g for i, g in grads.items() if self._params[i].is_overwritten}
        grads = {i: _total(g, self._params[i]) / scale for i, g in grads.items() if i not in state}
        norm = jnp.sqrt(sum(jnp.sum(g * g) for g in grads.values()))
        if self._clip_norm:
            grads = optax.tree.scale(jnp.minimum(1, self._clip_norm / (norm + 1e-6)), grads)
        return self._update_clipped(old, grads | state, loss, norm)

    def _update_clipped(
        self, old: _Arrays, grads: Arrays, loss: jax.Array, norm: jax.Array
    ) -> tuple[_Arrays, Report]:
        params, state = self._as_tree(old.master), self.state_tree.unflatten(old.opt_state)
        updates, state = self._step_optimizer(self._as_tree(grads), state, params, loss)
        new = {i: g for i, g in grads.items() if self._params[i].is_overwritten}
        finite = jnp.isfinite(norm) & jnp.isfinite(loss)
        if new:  # an fp8 layer clips a gradient that overflows, so only its state shows that
            finite &= jnp.isfinite(sum(jnp.sum(jnp.abs(x)) for x in new.values()))

        def unless_skipped(after: jax.Array, before: jax.Array) -> jax.Array:
            return jnp.where(finite, after, before).astype(before.dtype)

        stepped = jax.tree.leaves(optax.apply_updates(params, updates))
        new |= zip([i for i in old.master if i not in new], stepped, strict=True)
        master = {i: unless_skipped(new[i], before) for i, before in old.master.items()}
        weights = {i: master[i].astype(copy.dtype) for i, copy in old.weights.items()}
        opt_state = tuple(map(unless_skipped, self.state_tree.flatten_up_to(state), old.opt_state))
        rate = self._rate(old.opt_state, loss) if self._rate else learning_rate_in(state)
        return _Arrays(master, weights, opt_state), Report(norm, ~finite, rate)

    def warn_of_surprises(self) -> None:
        params = list(self._trained.values())
        paths = [param.path for param in params]
        joined = sorted(self._flow.joined_leaves())
        if joined and any(param.optimizer.spec for param in params):
            warn(
                f"The optimizer joins {len(joined)} parameters, such as {paths[joined[0]]!r} and "
                f"{paths[joined[1]]!r}, in one operation, so that part runs whole on every device. "
                "The result is right, but ZeRO saves no memory there. optax.flatten does this."
            )
        if self._state_dtype != "fp32" and not self.narrowing.narrow:
            warn(
                f"optimizer.state_dtype={self._state_dtype} has no effect: this optimizer keeps no "
                "wider moments in the shapes of the parameters that bear rounding. Leave it out."
            )
        if stacks := sorted(i for i in self._flow.unlayered_leaves() if params[i].is_stack):
            warn(
                f"The optimizer treats {len(stacks)} stacks of layers, such as "
                f"{paths[stacks[0]]!r}, each as one tensor, so all its layers share a norm or a "
                "ratio. For one per layer, use the config's lamb or muon."
            )

    def init(self, master: list[jax.Array]) -> tuple[jax.Array, ...]:
        """The stored optimizer state for the parameters `master`, all in true shapes."""
        state = self._optimizer.init(trainable_tree(self._tree, self._params, master))
        pairs = zip(jax.tree.leaves(state), self.narrowing.leaves, strict=True)
        return self.narrowing.initial([jnp.asarray(x, like.dtype) for x, like in pairs])

    def unflatten(self, stored: Sequence[Any]) -> PyTree:
        """The optimizer's state as optax made it, from the stored arrays in true shapes."""
        return self.state_tree.unflatten(self.narrowing.widened(stored))

    def update(
        self, layout: Layout, state: State, grads: Gradients, metrics: dict, norm: jax.Array | None
    ) -> tuple[State, Report]:
        """Updates this device's shards. `grads` are scaled, and split like the optimizer state.

        A reduction that has unscaled and clipped them already passes the `norm` that it found.
        """
        traced = self._from_sums if norm is None else self._from_clipped
        chex.assert_equal(grads.keys(), traced.gradients.keys())
        number = state.scaling.scale if norm is None else norm
        scalars = [metrics["loss"], number]
        scalars += [step_salt(state.key, state.step)] if self._rounds else []
        args = (self._arrays(state), grads, scalars)
        kept = stacked(specs_of(layout), layout, stacking.stack_specs)
        specs = (self._arrays(kept), traced.gradients, [ShardSpec(())] * len(scalars))
        inputs = zip(jax.tree.leaves(args, shards.is_away), jax.tree.leaves(specs), strict=True)
        given = dict(zip(traced.flow.graph.inputs, inputs, strict=True))
        with jax.named_scope("update"):
            update = Update(traced.flow, given, traced.results, self._offload)
            report = jax.tree.map(update.whole, traced.report)
            written = update.write(earlier=(metrics, report))
        new = jax.tree.unflatten(jax.tree.structure(specs[0]), written)
        weights = new.master | new.weights
        master = {i: new.master[i] for i in new.weights}
        return dataclasses.replace(
            state,
            weights=tuple(weights.get(i, old) for i, old in enumerate(state.weights)),
            master=tuple(map(master.get, range(len(state.master)))),
            opt_state=new.opt_state,
        ), report

    def _arrays(self, state: State) -> _Arrays:
        master = master_params(state)
        copies = {i: state.weights[i] for i, t in self._trained.items() if t.has_master}
        return _Arrays({i: master[i] for i in self._trained}, copies, state.opt_state)


def _total(grad: jax.Array, param: ParamSpec) -> jax.Array:
    """A summed gradient in fp32. Where some layouts store it in bf16, all must round it so."""
    grad = grad.astype(FP32)
    # XLA would drop a cast there and back.
    return jax.lax.reduce_precision(grad, 8, 7) if param.rounds_sum else grad


def _specs(params: Mapping[int, ParamSpec | None]) -> dict[int, ShardSpec]:
    return {i: param.optimizer for i, param in params.items() if param}


def _trace(
    update: Callable[..., PyTree],
    old: _Arrays,
    grads: PyTree,
    specs: dict[int, ShardSpec],
    *more: PyTree,
) -> _Traced:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (old, grads))
    graph = Graph(update, *shapes, _SCALAR, _SCALAR, *more)
    old, grads, *_ = graph.in_tree.unflatten(graph.inputs)
    new, report = graph.out_tree.unflatten(graph.outputs)
    results = dict(zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True))
    leaves = [(grads[i], old.master[i]) for i in specs]
    flow = Dataflow(graph, leaves, list(specs.values()), same=results.items())
    return _Traced(flow, old, results, report, specs)


def _settled(first: jax.ShapeDtypeStruct, later: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if first.shape != later.shape:
        raise InputError(
            f"The optimizer turns an array of shape {first.shape} into {later.shape}. "
            "Its `init` must give the shapes that `update` returns."
        )
    return jax.ShapeDtypeStruct(later.shape, later.dtype)


def with_changes(
    state: State, layout: Layout, changes: Mapping[str, jax.Array], report: Report
) -> State:
    """Adds the micro-batches' mean changes to this device's shards, unless the step is skipped."""
    weights = list(state.weights)
    params = enumerate(layout.tensors)
    leaves = {p.path: i for i, p in params if not (p.trainable or p.split or p.quantised)}
    for path, change in changes.items():
        if path not in leaves:
            raise InputError(
                f"A segment changes {path!r}, which is not a frozen, unsplit leaf at full width."
            )
        leaf, spec = leaves[path], layout.tensors[leaves[path]].parameter
        if change.ndim > len(spec.shape):  # each layer moves a leaf that they all share
            change = change.sum(0)
        old, change = shards.read(weights[leaf], spec), local.cut(change, spec)
        is_float = jnp.issubdtype(old.dtype, jnp.floating)
        new = old + (change if is_float else jnp.round(change).astype(jnp.int32))
        new = jnp.where(report.skipped, old, new.astype(old.dtype))
        weights[leaf] = shards.write(shards.after(weights[leaf], report), spec, WHOLE, new)
    return dataclasses.replace(state, weights=tuple(weights))
