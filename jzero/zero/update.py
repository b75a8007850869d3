"""Runs an update that was traced in true shapes on shards, in place, a layer at a time.

Element-wise arithmetic is never stored: each pass computes what it needs from the inputs. The
passes that reduce (to a norm, say) come first, and a last one writes the new state.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jzero.graph import Op, Value
from jzero.layout.mesh import PIPE
from jzero.layout.tiling import Tiling
from jzero.zero import collectives
from jzero.zero.dataflow import Dataflow, Kind


@dataclasses.dataclass(frozen=True)
class Write:
    """An output of the update, which takes the place and the tiling of the input `over`."""

    value: Value
    over: Value


@dataclasses.dataclass(frozen=True)
class _Combiner:
    devices: Callable[..., jax.Array]
    neutral: Callable[[Any], Any]


def _extreme(dtype: Any, sign: int) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return sign * jnp.inf
    return jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min


_COMBINERS = {
    "reduce_sum": _Combiner(lax.psum, lambda _: 0),
    "reduce_max": _Combiner(lax.pmax, lambda dtype: _extreme(dtype, -1)),
    "reduce_min": _Combiner(lax.pmin, lambda dtype: _extreme(dtype, 1)),
    "reduce_or": _Combiner(lax.pmax, lambda _: False),
    "reduce_and": _Combiner(lax.pmin, lambda _: True),
}

_Slices = dict[Value, jax.Array]


class Update:
    """One execution of `flow.graph`. `inputs` maps each of its inputs to a shard and its tiling."""

    def __init__(self, flow: Dataflow, inputs: dict[Value, tuple[jax.Array, Tiling]]) -> None:
        self._flow = flow
        self._sliced = {op.outputs[0]: op for op, k in flow.kinds.items() if k is Kind.SLICED}
        self._broadcast: _Slices = {}
        self._stored = dict(inputs)
        self._stored |= {v: (x, Tiling(v.shape)) for v, x in flow.graph.constants.items()}
        for _, ops in sorted(_group(flow.graph.ops, flow.rounds.__getitem__).items()):
            reductions = [op for op in ops if flow.kinds[op] is Kind.REDUCE]
            by_depth = _group(reductions, lambda op: flow.tiling(op.inputs[0]).layers)
            for layers, group in by_depth.items():
                self._reduce(group, layers)
            for op in ops:
                if flow.kinds[op] is Kind.LAYERS:
                    self._map_layers(op)
                elif flow.kinds[op] is Kind.WHOLE:
                    results = op.run(*map(self.whole, op.inputs))
                    for value, result in zip(op.outputs, results, strict=True):
                        self._stored[value] = result, Tiling(value.shape)

    def whole(self, value: Value) -> jax.Array:
        """`value` in its true shape, on every device."""
        shard, tiling = self._stored.get(value) or (self._shard(value), self._flow.tiling(value))
        shard = collectives.narrow(shard, tiling)
        return collectives.gather_layers(collectives.gather(shard, tiling), tiling)

    def write(self, writes: Sequence[Write]) -> list[jax.Array]:
        """The new shard for each of `writes`."""
        done: _Slices = {}
        for layers, group in _group(writes, lambda w: self._stored[w.over][1].layers).items():
            done |= self._write(group, layers)
        return [done[write.over] for write in writes]

    def _prepare(self, roots: Iterable[Value]) -> set[Value]:
        """Gets the operands that broadcast into `roots` ready, outside any loop over layers.

        Returns the stored arrays from which element-wise arithmetic leads to `roots`.
        """
        seen, frontier = set(), list(roots)
        while frontier:
            value = frontier.pop()
            if value not in seen and (op := self._sliced.get(value)):
                for operand in op.inputs:
                    if operand.shape == value.shape and op.name != "broadcast_in_dim":
                        frontier.append(operand)
                    elif operand not in self._broadcast:
                        self._broadcast[operand] = self.whole(operand)
            seen.add(value)
        return seen - self._sliced.keys()

    def _part(
        self, value: Value, tiling: Tiling, layer: Any, read: _Slices, memo: dict[Any, jax.Array]
    ) -> jax.Array:
        """This device's part of `value` under `tiling`: one layer of it, or all for None.

        `read` holds slices of stored arrays that were taken ahead, for this same layer.
        """
        if (value, tiling) in memo:
            return memo[value, tiling]
        if value.shape != tiling.shape:
            array = _cut(self._broadcast[value], tiling, layer)
        elif value in self._stored:
            array, own = self._stored[value]
            if not _same_rows(own, tiling):
                array = _cut(self.whole(value), tiling, layer)
            else:
                if layer is not None:
                    array = read[value] if value in read else lax.dynamic_index_in_dim(array, layer)
                array = _retile(collectives.narrow(array, own), own, tiling)
        elif (op := self._sliced[value]).name == "broadcast_in_dim":
            axes, source = op.params["broadcast_dimensions"], self._broadcast[op.inputs[0]]
            source = lax.expand_dims(source, [a for a in range(len(value.shape)) if a not in axes])
            shape = tiling.local_shape if layer is None else (1, *tiling.local_shape[1:])
            array = jnp.broadcast_to(_cut(source, tiling, layer), shape)
        else:
            (array,) = op.run(*(self._part(v, tiling, layer, read, memo) for v in op.inputs))
        memo[value, tiling] = array
        return array

    def _shard(self, value: Value) -> jax.Array:
        self._prepare([value])
        return self._part(value, self._flow.tiling(value), None, {}, {})

    def _reduce(self, ops: Sequence[Op], layers: int | None) -> None:
        tilings = [self._flow.tiling(op.inputs[0]) for op in ops]
        self._prepare(op.inputs[0] for op in ops)

        def partial_results(layer: Any) -> list[jax.Array]:
            memo: dict[Any, jax.Array] = {}
            results = []
            for op, tiling in zip(ops, tilings, strict=True):
                part = self._part(op.inputs[0], tiling, layer, {}, memo)
                neutral = _COMBINERS[op.name].neutral(part.dtype)
                (result,) = op.run(collectives.fill_padding(part, tiling, layer, neutral))
                results.append(jnp.expand_dims(result, op.params["axes"]))
            return results

        if layers is None:
            partials = partial_results(None)
        else:
            partials = [x[:, 0] for x in lax.map(partial_results, jnp.arange(layers))]
        for op, tiling, result in zip(ops, tilings, partials, strict=True):
            axes = op.params["axes"]
            if layers is not None:  # the layer axis may be among those to reduce
                result = jnp.expand_dims(op.run(result)[0], axes)
            if tiling.axis is not None and tiling.axis_in(result) in axes:
                result = _COMBINERS[op.name].devices(result, tiling.over)
            else:
                result = collectives.gather(result, tiling)
            if tiling.by_stage and 0 in axes:
                result = _COMBINERS[op.name].devices(result, PIPE)
            else:
                result = collectives.gather_layers(result, tiling)
            self._stored[op.outputs[0]] = result.squeeze(axes), Tiling(op.outputs[0].shape)

    def _map_layers(self, op: Op) -> None:
        tiling = self._flow.tiling(op.inputs[0])
        layers = [collectives.to_own_layers(self._shard(value), tiling) for value in op.inputs]
        for value, result in zip(op.outputs, op.run(*layers), strict=True):
            self._stored[value] = collectives.from_own_layers(result, tiling), tiling

    def _write(self, writes: Sequence[Write], layers: int | None) -> _Slices:
        sources = self._prepare(write.value for write in writes)

        def new_parts(layer: Any, read: _Slices) -> _Slices:
            memo: dict[Any, jax.Array] = {}
            parts = {}
            for write in writes:
                target = self._stored[write.over][1]
                # A copy that is less split than the optimizer state is updated in shards too.
                tiling = self._flow.tiling(write.value)
                tiling = tiling if _same_rows(tiling, target) else target
                part = _retile(self._part(write.value, tiling, layer, read, memo), tiling, target)
                parts[write.over] = collectives.fill_padding(part, target, layer, 0)
            return parts

        if layers is None:
            return new_parts(None, {})
        olds = [write.over for write in writes]

        def read(arrays: Sequence[jax.Array], layer: Any) -> list[jax.Array | None]:
            pairs = zip(olds, arrays, strict=True)
            return [lax.dynamic_index_in_dim(x, layer) if v in sources else None for v, x in pairs]

        def one_layer(layer: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            arrays, slices = carry
            ahead = {v: x for v, x in zip(olds, slices, strict=True) if x is not None}
            parts = new_parts(layer, ahead)
            arrays = [
                lax.dynamic_update_index_in_dim(array, parts[old], layer, 0)
                for old, array in zip(olds, arrays, strict=True)
            ]
            # With the next slices in the carry, nothing reads an array while it is overwritten.
            # Otherwise XLA copies the whole array.
            return arrays, read(arrays, jnp.minimum(layer + 1, layers - 1))

        arrays = [self._stored[old][0] for old in olds]
        arrays, _ = lax.fori_loop(0, layers, one_layer, (arrays, read(arrays, 0)))
        return dict(zip(olds, arrays, strict=True))


def _same_rows(one: Tiling, other: Tiling) -> bool:
    return (one.shape, one.stacked, one.by_stage) == (other.shape, other.stacked, other.by_stage)


def _retile(part: jax.Array, old: Tiling, new: Tiling) -> jax.Array:
    return part if old == new else collectives.own_part(collectives.gather(part, old), new)


def _cut(array: Any, tiling: Tiling, layer: Any) -> jax.Array:
    """The part of a whole array, which may be a scalar or have axes of length 1 to broadcast."""
    shape = jnp.shape(array)
    if shape and shape[0] > 1 and (layer is not None or tiling.by_stage):
        array = jnp.asarray(array)[collectives.layer_numbers(tiling, layer)]
    if shape and tiling.axis is not None and shape[tiling.axis] > 1:
        array = collectives.own_part(jnp.asarray(array), tiling)
    return array


def _group(items: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
