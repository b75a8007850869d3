"""ZeRO's reduce-scatter, and how gradients add up over micro-batches and devices."""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jzero import backend
from jzero.sharding import local, slices, tensor_axis
from jzero.sharding.axes import AxisNames
from jzero.sharding.slices import Index, ShardSlice
from jzero.sharding.specs import FP32, Memory, ParamSpec
from jzero.zero import shards
from jzero.zero.gather import messages
from jzero.zero.rows import View
from jzero.zero.shards import Shard
from jzero.zero.unsharded import Unsharded

Gradients = dict[int, Shard]  # by the index of the leaf
Arrays = dict[int, jax.Array]  # likewise
Collective = Callable[[Sequence[jax.Array], Sequence[ParamSpec]], list[jax.Array]]


def reduce_scatter(grads: Sequence[jax.Array], params: Sequence[ParamSpec]) -> list[jax.Array]:
    """Sums gradients over `zero_over`, and leaves each device its optimizer state's shard of them.

    Traffic: for N shards, a device sends (N - 1) / N of each gradient's bytes. Where the optimizer
    state is not sharded, as at stage 0, it is an all-reduce of twice that. Gradients that are
    narrower than their sum go by an all-to-all of as many elements, and are added on arrival.
    """
    specs = [param.optimizer for param in params]

    def reduce(wholes: Sequence[jax.Array]) -> list[jax.Array]:
        unsharded = {i: p.scatters_over for i, p in enumerate(params) if not specs[i].over}
        sums = _summed(wholes, {i: over for i, over in unsharded.items() if wholes[i].size})
        for over in dict.fromkeys(spec.over for spec in specs if spec.over):
            for message in messages({i: x for i, x in enumerate(wholes) if specs[i].over == over}):
                parts = [local.by_device(wholes[i], specs[i]) for i in message]
                sent = jnp.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
                dtype = params[message[0]].reduce_dtype
                if sent.dtype != dtype or backend.current().reduce_scatters_slowly:
                    received = lax.all_to_all(sent, over, 0, 0).sum(0, dtype)
                else:
                    received = lax.psum_scatter(sent.ravel(), over, tiled=True)
                pieces = lax.split(received, [part[0].size for part in parts])
                for i, piece, part in zip(message, pieces, parts, strict=True):
                    sums[i] = piece.reshape(part.shape[1:])
        return sums

    with jax.named_scope("reduce"):
        return tensor_axis.on_local_parts(reduce, grads, specs)


def _summed(arrays: Sequence[jax.Array], axes: Mapping[int, AxisNames]) -> list[jax.Array]:
    """All-reduces those that have axes. Where each message costs much, small ones share one."""
    if not backend.current().has_slow_messages:
        return [lax.psum(x, axes[i]) if i in axes else x for i, x in enumerate(arrays)]
    sums = dict(enumerate(arrays))
    for over in filter(None, dict.fromkeys(axes.values())):
        for message in messages({i: arrays[i] for i in axes if axes[i] == over}):
            flat, unravel = ravel_pytree({i: arrays[i] for i in message})
            sums |= unravel(lax.psum(flat, over))
    return list(sums.values())


def all_reduce(grads: Sequence[jax.Array], params: Sequence[ParamSpec]) -> list[jax.Array]:
    """Sums gradient shards over the rest of `sum_over`, whose devices hold the same shard.

    Traffic: for R such replicas, a device sends 2 (R - 1) / R of each shard's bytes.
    """
    return [lax.psum(x, param.replicas_over) for x, param in zip(grads, params, strict=True)]


def _cast(grad: jax.Array, param: ParamSpec, dtype: np.dtype) -> jax.Array:
    """`grad.astype(dtype)`. With `rounds_sum`, a 16-bit term has the same bits in every layout."""
    if not param.rounds_sum or grad.dtype == FP32:
        return grad.astype(dtype)
    # cuBLAS would add its unrounded result to an fp32 sum, even with XLA's excess precision off.
    return lax.reduce_precision(grad.astype(FP32), 8, jnp.finfo(grad.dtype).nmant).astype(dtype)


def as_sent(grad: jax.Array, param: ParamSpec) -> jax.Array:
    """A gradient in the type in which it travels."""
    return grad if grad.dtype == param.term_dtype else _cast(grad, param, param.reduce_dtype)


class Collectives(NamedTuple):
    """The two collectives that sum gradients. ZeRO++ puts quantised ones in their place."""

    reduce_scatter: Collective = reduce_scatter
    all_reduce: Collective = all_reduce


@dataclasses.dataclass(frozen=True)
class GradientSum:
    """Sums gradients. A sharded one is reduce-scattered as it is made; a whole one at the end."""

    params: Sequence[ParamSpec]
    home: Callable[[int], int]  # leaves on different stages may share one sum
    collectives: Collectives
    one_term: Container[int]  # leaves for which `add` is called just once for each row
    views: Mapping[int, View]

    def start(self) -> Gradients:
        return {
            leaf: (shards.empty if self._overwrites(leaf) else shards.zeros)(
                param.gradient, self._dtype(leaf)
            )
            for leaf, param in enumerate(self.params)
            if param.trainable and self.home(leaf) == leaf and leaf not in self.views
        }

    def add(self, sums: Gradients, new: Arrays, rows: dict[int, Index | None]) -> Gradients:
        """Adds this device's gradients in place, each to its row of a stack, or for None to all."""
        sharded = {leaf: g for leaf, g in new.items() if self.params[leaf].gradient.over}
        sums = dict(sums)
        for leaf, gradient in (new | self._send(self.collectives.reduce_scatter, sharded)).items():
            if view := self.views.get(leaf):
                view, layer = view._replace(stack=self.home(view.stack)), rows[leaf]
                added = view.gradient.add(view.of(sums), 0 if layer is None else layer, gradient)
                sums |= (
                    dict(zip(view.traded, added, strict=True))
                    if view.traded
                    else {view.stack: added}
                )
                continue
            home, spec, at = self.home(leaf), self.params[leaf].gradient, ShardSlice(rows[leaf])
            chex.assert_shape(gradient, spec.local_shape[at.row is not None :])
            total = _cast(gradient, self.params[leaf], sums[home].dtype)
            total = total.reshape(slices.shape_of(spec.local_shape, spec, at))
            if not self._overwrites(leaf):
                total = shards.read(sums[home], spec, at) + total
            sums[home] = shards.write(sums[home], spec, at, total)
        return sums

    def finish(self, sums: Gradients) -> Gradients:
        """The sums over all devices of the stage, split like the optimizer state.

        At stage 1 a stack's shard stays inside the whole array: read it with `local.narrow`.
        """
        sums = sums | self._scatter_traded(sums)
        done, by_depth = dict(sums), dict[int | None, Gradients]()
        for leaf, total in sums.items():
            param = self.params[leaf]
            if param.replicas_over or (param.scatters_over and not param.gradient.over):
                by_depth.setdefault(param.gradient.layers, {})[leaf] = total
            elif isinstance(total, jax.Array):
                done[leaf] = total.astype(param.grad_dtype)  # as the update reads it
        unstacked = by_depth.pop(None, {})
        for layers, stacks in by_depth.items():
            done |= self._finish_by_layer(stacks, layers or 0)
        arrays = {leaf: shards.read(x, self.params[leaf].gradient) for leaf, x in unstacked.items()}
        finished = self._finish(arrays)
        return done | {i: shards.of(x, self.params[i].reduced) for i, x in finished.items()}

    def _scatter_traded(self, sums: Gradients) -> Gradients:
        """At stage 1, reduce-scatters the stacks that a pipeline's stages trade in place."""

        def scatter(leaf: int, whole: jax.Array) -> jax.Array:
            return self._send(self.collectives.reduce_scatter, {leaf: whole})[leaf]

        done: Gradients = {}
        for leaf, view in self.views.items():
            if isinstance(view.gradient, Unsharded) and view.stack in sums.keys() - done.keys():
                held = view.gradient.reduced(view.of(sums), functools.partial(scatter, leaf))
                done.update(zip(view.traded, held, strict=True))
        return done

    def _finish(self, sums: Arrays) -> Arrays:
        params = self.params
        whole = {
            i: g for i, g in sums.items() if params[i].scatters_over and not params[i].gradient.over
        }
        sums = sums | self._send(self.collectives.reduce_scatter, whole)
        # Between replicas only shards travel, and only once in a step.
        replicated = {i: g for i, g in sums.items() if g.size and params[i].replicas_over}
        return sums | self._send(self.collectives.all_reduce, replicated)

    def _finish_by_layer(self, sums: Gradients, layers: int) -> Gradients:
        """Reduces stacks in a loop. A whole stack at once would need a temporary of its size."""
        params = {leaf: self.params[leaf] for leaf in sums}
        # A shard stays inside the whole sum, unless it is padded or that is off the device.
        apart = {
            i: sums[i]
            for i, p in params.items()
            if p.gradient != p.reduced and (p.reduced.padding or shards.is_away(sums[i]))
        }

        def one_layer(row: jax.Array, done: Gradients) -> Gradients:
            at = ShardSlice(row)
            layer = {i: shards.read(x, params[i].gradient, at) for i, x in (done | apart).items()}

            def put(leaf: int, part: jax.Array) -> Shard:
                if isinstance(stack := done[leaf], jax.Array):
                    return local.put_shard(stack, part, params[leaf].reduced, row)
                return shards.write(stack, params[leaf].reduced, at, part)

            return {leaf: put(leaf, part) for leaf, part in self._finish(layer).items()}

        fresh = {i: shards.empty(params[i].reduced, total.dtype) for i, total in apart.items()}
        return lax.fori_loop(0, layers, one_layer, sums | fresh)

    def _send(self, collective: Collective, grads: Arrays) -> Arrays:
        params = {leaf: self.params[leaf] for leaf in grads}
        sent = [as_sent(grads[leaf], param) for leaf, param in params.items()]
        sums = collective(sent, list(params.values()))
        return {i: x.astype(params[i].grad_dtype) for i, x in zip(params, sums, strict=True)}

    def _overwrites(self, leaf: int) -> bool:
        """Whether a lone term is just written. A sum costs a pass to clear and one to read."""
        is_cleared = backend.current().unset == "zeros"
        on_host = self.params[leaf].gradient.memory is Memory.HOST
        return leaf in self.one_term and (on_host or not is_cleared)

    def _dtype(self, leaf: int) -> np.dtype:
        """The type of a sum. A lone term of which 16 bits are read may as well wait in them."""
        param = self.params[leaf]
        is_plain = self.collectives == Collectives() and param.gradient.memory is Memory.DEVICE
        return param.lone_dtype if is_plain and self._overwrites(leaf) else param.grad_dtype
