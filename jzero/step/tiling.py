"""Finds the weights of a plain loss function that are worth tiling, and rewrites their segments.

To the rest of the step, such a weight is just its shard, which nothing gathers or scatters.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jzero.chain.chain import BoundSegment
from jzero.config.schema import Compress
from jzero.paths import PyTree
from jzero.sharding import axes
from jzero.sharding.specs import FP32, ParamSpec, ShardSpec
from jzero.step.plan import Plan
from jzero.step.regrouping import Regrouping
from jzero.step.segments import Signature
from jzero.tracing.find_repeats import SMALLEST_TILED
from jzero.tracing.jaxprs import Body, Equation
from jzero.tracing.primitives import CALLS, CUSTOM_DERIVATIVES, PLAIN_CALLS
from jzero.zero.tiled import TILES, Tile, TiledWeight

_SMALLEST = SMALLEST_TILED
_WORTH = 1 / 5  # of a device's memory, which tiling must save
_MOST_USES = 2  # in a segment. Each gathers the weight anew
_SCALINGS = frozenset(["convert_element_type", "copy", "div", "mul", "neg", "stop_gradient"])


class _NeededWholeError(Exception):
    """A segment does more with a weight than to look up its rows and multiply by it."""


def with_tiles(
    plan: Plan,
    regrouping: Regrouping,
    segments: Sequence[BoundSegment],
    shapes: Sequence[Signature],
) -> tuple[list[BoundSegment], list[ParamSpec], list[int]]:
    """The segments and their parameters, with those that are tiled."""
    params, config, mesh = list(regrouping.params), plan.config, plan.layout.mesh.shape
    is_exact = config.compress == Compress() and not plan.workers
    has_only_zero = all(mesh[a] == 1 for a in (axes.PIPE, axes.EXPERT, axes.CONTEXT, axes.TENSOR))
    if not (is_exact and has_only_zero and config.precision.matmul != "fp8"):
        return list(segments), params, []
    tiled = _worth_tiling(plan, regrouping, segments, shapes)
    for leaf in tiled:
        segments = [_OnTiles(each, leaf, params[leaf]).segment for each in segments]
        params[leaf] = _as_shard(params[leaf])
    return list(segments), params, tiled


def _worth_tiling(
    plan: Plan,
    regrouping: Regrouping,
    segments: Sequence[BoundSegment],
    shapes: Sequence[Signature],
) -> list[int]:
    """The weights that can be tiled and dwarf all other segments, if that saves enough."""
    params, args = regrouping.params, [list(each.args) for each in shapes]
    sizes = {
        leaf: like.size
        for segment, signature in zip(segments, shapes, strict=True)
        for leaf, like in zip(segment.leaves, signature.args[0], strict=True)
    }
    # Bytes, with the gradient's. A result, such as the logits, has a gradient too.
    held = {i: n * params[i].dtype.itemsize * (1 + params[i].trainable) for i, n in sizes.items()}
    able, result_bytes = [], 0
    for leaf in sorted(sizes, key=lambda i: -sizes[i]):
        if sizes[leaf] < _SMALLEST or leaf in regrouping.views or not _is_plain(params[leaf]):
            continue
        trials = [_OnTiles(each, leaf, params[leaf]) for each in segments]
        try:
            args = [trial.tried(*each) for trial, each in zip(trials, args, strict=True)]
        except _NeededWholeError:
            continue
        segments = [trial.segment for trial in trials]
        able.append(leaf)
        # A model may widen a 16-bit weight, as for logits in fp32.
        held[leaf] *= max(trial.itemsize for trial in trials) // params[leaf].dtype.itemsize
        result_bytes = max(result_bytes, *(2 * trial.result_bytes for trial in trials))

    def peak(tiled: Sequence[int]) -> float:
        return max(sum(held[i] / (TILES if i in tiled else 1) for i in s.leaves) for s in segments)

    floor = peak(able)
    chosen = [leaf for leaf in able if held[leaf] > floor]
    memory = sum(plan.layout.bytes_per_device().values()) + result_bytes + peak([])
    return chosen if peak([]) - peak(chosen) > _WORTH * memory else []


def _is_plain(param: ParamSpec) -> bool:
    """Whether each layer gathers it as it is, and its type can hold the sum of its gradients."""
    spec = param.parameter
    if not spec.over or spec.stacked or param.gathers_once or param.is_overwritten:
        return False
    is_float = jnp.issubdtype(param.dtype, jnp.floating)
    # With `rounds_sum`, a tile is summed in fp32 and then rounded, as the total would be.
    return is_float and (param.rounds_sum or param.dtype in (FP32, param.reduce_dtype))


def _as_shard(param: ParamSpec) -> ParamSpec:
    def own(spec: ShardSpec) -> ShardSpec:
        return dataclasses.replace(spec.without(*spec.over), shape=spec.local_shape)

    return dataclasses.replace(param.with_specs(own), zero_over=(), sum_over=param.replicas_over)


@dataclasses.dataclass(frozen=True)
class _Deferred:
    """Stands for the weight, or for what `steps` make of it. They will run on each tile."""

    shard: jax.Array
    axis: int  # of its rows
    steps: tuple[Equation, ...] = ()
    operands: tuple[jax.Array, ...] = ()  # the other ones of all steps
    places: tuple[int, ...] = ()  # of the weight among each step's operands

    def then(self, step: Equation, place: int, others: list[Any], axis: int) -> "_Deferred":
        steps, places = (*self.steps, step), (*self.places, place)
        return _Deferred(self.shard, axis, steps, (*self.operands, *others), places)

    def run(self, tile: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
        rest = iter(operands)
        for step, place in zip(self.steps, self.places, strict=True):
            (tile,) = step(*(tile if i == place else next(rest) for i in range(len(step.inputs))))
        return tile


class _OnTiles:
    """Makes a `segment` that takes one weight as its shard."""

    def __init__(self, segment: BoundSegment, leaf: int, param: ParamSpec) -> None:
        self._original, self._weight = segment, TiledWeight(param)
        self._uses = self.result_bytes = 0
        self.itemsize = param.dtype.itemsize  # the largest in which the segment uses it
        self.segment: Any = segment
        if leaf in segment.leaves:
            self._place, self.segment = segment.leaves.index(leaf), copy.copy(segment)
            self.segment.call = self._call

    def tried(self, weights: Sequence[Any], *args: PyTree) -> list[PyTree]:
        """Traces it, which may raise `_NeededWholeError`. Returns the shapes that it now takes."""
        if self.segment is self._original:
            return [weights, *args]
        if self.segment.layers:
            raise _NeededWholeError
        weights = self._with_shape(weights, self._weight.param.parameter.local_shape)
        jax.eval_shape(self._call, weights, *args)
        return [weights, *args]

    def _with_shape(self, weights: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
        # Traced, so that it carries the mesh.
        like = jax.eval_shape(lambda: jnp.zeros(shape, self._weight.param.dtype))
        return [like if i == self._place else x for i, x in enumerate(weights)]

    def _call(self, weights: Sequence[jax.Array], *args: PyTree) -> PyTree:
        whole = self._with_shape(weights, self._weight.param.true_shape)
        body, output = Body.of(self._original.call, whole, *args)
        given, self._uses = jax.tree.leaves((weights, args)), 0
        given[self._place] = _Deferred(weights[self._place], self._weight.axis)
        results = self._run(body.without_dead_code(), given)
        return jax.tree.unflatten(jax.tree.structure(output), results)

    def _run(self, body: Body, args: Sequence[Any]) -> list[jax.Array]:
        results = body.run(args, self._apply)
        if any(isinstance(x, _Deferred) for x in results):
            raise _NeededWholeError
        return results

    def _apply(self, equation: Equation, operands: list[Any]) -> Sequence[Any]:
        if not any(isinstance(x, _Deferred) for x in operands):
            return equation(*operands)
        with equation.origin():
            if equation.name in PLAIN_CALLS:
                return equation.body.run(operands, self._apply)
            if equation.name in CALLS - CUSTOM_DERIVATIVES:  # a remat
                policy, prevent_cse = equation.params["policy"], equation.params["prevent_cse"]
                run = functools.partial(self._run, equation.body, operands)
                return jax.checkpoint(run, policy=policy, prevent_cse=bool(prevent_cse))()
            return [self._on_weight(equation, operands)]

    def _on_weight(self, equation: Equation, operands: list[Any]) -> Any:
        name, place = equation.name, next(i for i, x in enumerate(operands) if type(x) is _Deferred)
        is_known = name in _SCALINGS or name in ("transpose", "dot_general", "gather")
        weight, others = operands[place], operands[:place] + operands[place + 1 :]
        if not is_known or any(isinstance(x, _Deferred) for x in others):
            raise _NeededWholeError
        if not jnp.issubdtype(equation.outputs[0].dtype, jnp.floating):
            raise _NeededWholeError
        self.itemsize = max(self.itemsize, equation.inputs[place].dtype.itemsize)
        others = [jnp.asarray(x, equation.inputs[1 - place].dtype) for x in others]
        if name == "transpose":
            return weight.then(equation, 0, [], equation.params["permutation"].index(weight.axis))
        if name == "dot_general":
            along, joined = _axes_of_matmul(equation, place, weight.axis)
            last = weight.then(equation, place, others, 0)
            return self._use(equation, last, lambda _, w, *xs: last.run(w, xs), along, joined)
        if name == "gather":
            return self._look_up(equation, weight, others[0])
        if (name, place) == ("div", 1) or any(x.ndim and x.shape[weight.axis] > 1 for x in others):
            raise _NeededWholeError
        return weight.then(equation, place, others, weight.axis)

    def _look_up(self, equation: Equation, weight: _Deferred, indices: jax.Array) -> jax.Array:
        """Each tile gives the rows that it has, and zeros for the rest."""
        params, (result,) = equation.params, equation.outputs
        numbers, rows = params["dimension_numbers"], equation.inputs[0].shape[weight.axis]
        if weight.axis not in numbers.start_index_map or params["slice_sizes"][weight.axis] != 1:
            raise _NeededWholeError
        column = numbers.start_index_map.index(weight.axis)
        batch = [axis for axis in range(len(result.shape)) if axis not in numbers.offset_dims]
        params = {**params, "unique_indices": False, "indices_are_sorted": False}

        def where(mask: jax.Array, x: jax.Array, y: Any) -> jax.Array:
            return jnp.where(lax.broadcast_in_dim(mask, result.shape, batch), x, y)

        def look_up(tile: Tile, part: jax.Array, *operands: jax.Array) -> jax.Array:
            ids = operands[-1][..., column]
            is_here, places = tile.find(jnp.clip(ids, 0, rows - 1))
            is_inside = (ids >= 0) & (ids < rows)
            # An index out of bounds does what it would to the whole weight.
            if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
                places = jnp.where(is_inside, places, -1)
            moved = operands[-1].at[..., column].set(places)
            (found,) = equation.bind([weight.run(part, operands), moved], params)
            if params["mode"] != lax.GatherScatterMode.CLIP:
                found = where(is_inside, found, lax.stop_gradient(found))
            return where(is_here, found, 0)

        last = dataclasses.replace(weight, operands=(*weight.operands, indices.astype(int)))
        return self._use(equation, last, look_up, None, None)

    def _use(
        self, equation: Equation, last: _Deferred, fn: Any, along: int | None, joined: int | None
    ) -> jax.Array:
        """`along` is the last operand's axis of rows, if any, and `joined` the result's."""
        self._uses += 1
        if self._uses > _MOST_USES:
            raise _NeededWholeError
        like = jax.ShapeDtypeStruct(equation.outputs[0].shape, equation.outputs[0].dtype)
        self.result_bytes = max(self.result_bytes, math.prod(like.shape) * like.dtype.itemsize)
        each = [*[None] * (len(last.operands) - 1), along, joined]
        return self._weight.apply(fn, last.shard, last.operands, each, like)


def _axes_of_matmul(matmul: Equation, place: int, axis: int) -> tuple[int | None, int | None]:
    """Where an `axis` of the operand at `place` lies in the other one, and in the result."""
    summed, batch = matmul.params["dimension_numbers"]
    if axis in summed[place]:
        return summed[1 - place][summed[place].index(axis)], None
    if axis in batch[place]:
        return batch[1 - place][batch[place].index(axis)], batch[place].index(axis)
    free = [
        (side, each)
        for side, value in enumerate(matmul.inputs)
        for each in range(len(value.shape))
        if each not in (*summed[side], *batch[side])
    ]
    return None, len(batch[0]) + free.index((place, axis))
