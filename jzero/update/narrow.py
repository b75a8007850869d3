"""Which arrays of the optimizer's state are stored in fewer bits, and how they are converted."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzero.optim import rounding
from jzero.optim.rounding import Scales
from jzero.sharding.specs import DTYPES, FP32, ParamSpec
from jzero.sharding.stacking import LeafStacks
from jzero.tracing.graph import Graph, Value
from jzero.tracing.primitives import ELEMENTWISE
from jzero.update.dataflow import Dataflow

_SHORTEST = 8  # side of a matrix in int8. With less, its scales would outweigh what it saves
_BF16 = DTYPES["bf16"]
_SCALES = len(Scales._fields)


class Narrowing:
    """Converts between the leaves of the optimizer's state and the arrays that store them.

    Those are the same leaves in order, some in a narrower type, and then the scales of each that
    is in int8. A leaf may also be a stack of leaves, or None for one within a stack.

    Args:
        leaves: the shapes and types that the optimizer works with.
        moments: the leaves to narrow, each with the parameter that it follows.
        state_dtype: the setting.
    """

    def __init__(
        self,
        leaves: Sequence[jax.ShapeDtypeStruct],
        moments: Mapping[int, ParamSpec],
        state_dtype: str,
    ) -> None:
        self.leaves = leaves
        matrices = {i: _matrix_axes(p) for i, p in moments.items() if state_dtype == "int8"}
        self.axes = {i: axes for i, axes in matrices.items() if axes}  # of the leaves in int8
        self.narrow = {i for i in moments if i in self.axes or leaves[i].dtype == FP32}
        starts = {i: len(leaves) + _SCALES * n for n, i in enumerate(self.axes)}
        self.scales = {i: range(start, start + _SCALES) for i, start in starts.items()}

    def with_scales(self, stacks: LeafStacks) -> LeafStacks:
        """The stacks of the leaves, and those of their scales."""
        coded = (map(self.scales.__getitem__, ids) for ids in stacks if ids[0] in self.scales)
        return (*stacks, *(rows for each in coded for rows in zip(*each, strict=True)))

    def shapes(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """The shapes and types that `narrowed` gives."""
        return jax.eval_shape(self.narrowed, leaves) if self.narrow else tuple(leaves)

    def scales_in(self, stored: Sequence[Any], leaf: int) -> Scales:
        return Scales(*(stored[place] for place in self.scales[leaf]))

    def widened(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        """The optimizer's leaves. NumPy stays NumPy."""

        def wide(leaf: int, x: Any) -> Any:
            if x is None or leaf not in self.narrow:
                return x
            x = rounding.decode(x, self.scales_in(stored, leaf)) if leaf in self.axes else x
            return x.astype(self.leaves[leaf].dtype)

        return tuple(map(wide, range(len(self.leaves)), stored))

    def narrowed(
        self, leaves: Sequence[Any], bits: Callable[[int], jax.Array] | None = None
    ) -> tuple[Any, ...]:
        """The arrays to store. Each leaf is rounded by its random `bits`, or to the nearest."""
        stored = [*leaves, *[None] * _SCALES * len(self.scales)]
        for i in sorted(self.narrow):
            if leaves[i] is None:
                continue
            x, random = jnp.asarray(leaves[i], FP32), bits(i) if bits else None
            if i in self.axes:
                if random is None:  # it may be a constant, whose maxima XLA would fold slowly
                    x *= lax.optimization_barrier(jnp.float32(1))
                scales, places = rounding.scales_of(x, self.axes[i]), self.scales[i]
                stored[i] = rounding.encode(x, scales, random)
                stored[places.start : places.stop] = scales
            else:
                stored[i] = x.astype(_BF16) if random is None else rounding.to_bf16(x, random)
        return tuple(stored)

    def initial(self, leaves: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        """As `narrowed`, for the first state. One element of a moment stands for all."""
        corners = [x[(slice(1),) * x.ndim] if i in self.axes else x for i, x in enumerate(leaves)]
        pairs = zip(self.narrowed(corners), self.shapes(leaves), strict=True)
        return tuple(jnp.broadcast_to(x, like.shape) for x, like in pairs)


def find_moments(
    init: Graph,
    flow: Dataflow,
    state: Sequence[Value],
    weights: Iterable[Value],
    results: Mapping[Value, Value],
) -> dict[int, int]:
    """Which leaves of an optimizer's `state` are moments, and the parameter that each follows.

    A moment starts as one number, takes in the gradient, and steers the update of the `weights`.
    A copy or an average of the weights, which would not bear the rounding, fails one of these.
    """
    graph, fills = flow.graph, _are_fills(init)
    fed = set(graph.in_tree.unflatten(graph.inputs)[1].values())  # the gradients
    for op in graph.ops:
        if not fed.isdisjoint(op.inputs):  # not by way of a scalar, such as their norm
            fed.update(value for value in op.outputs if value.size > 1)
    steering = {
        value for op in graph.needed_for(map(results.__getitem__, weights)) for value in op.inputs
    }
    moments = {
        i: leaf
        for i, x in enumerate(state)
        if (leaf := flow.leaf(x)) is not None and jnp.issubdtype(x.dtype, jnp.floating)
        if fills[i] and results[x] in fed and x in steering
    }
    fragile = _subtracted_under_a_root(graph, [state[i] for i in moments])
    return {i: leaf for i, leaf in moments.items() if state[i] not in fragile}


def _subtracted_under_a_root(graph: Graph, moments: Sequence[Value]) -> set[Value]:
    """As in centred RMSProp's sqrt(nu - mu²). Rounded, that difference could be negative."""
    made_of = {x: {x} for x in moments}
    differences: dict[Value, set[Value]] = {}  # values with the sign of one, and its moments
    found: set[Value] = set()
    for op in graph.ops:
        sources = [made_of.get(x, set()) for x in op.inputs]
        every = set[Value]().union(*sources)
        signed = set[Value]().union(*(differences.get(x, ()) for x in op.inputs))
        if op.name in ("sqrt", "rsqrt", "pow"):
            found |= signed
        elif op.name == "sub" and all(sources):
            signed |= every
        elif op.name in ("abs", "square", "integer_pow") or len({*op.inputs}) < len(op.inputs):
            signed = set()
        for value in op.outputs:
            if value.size > 1:  # a norm would join all moments
                made_of[value], differences[value] = every, signed
    return found


def _are_fills(graph: Graph) -> list[bool]:
    """For each output, whether it is one number throughout, whatever the inputs are."""
    others = (op for op in graph.ops if op.name not in {*ELEMENTWISE, "broadcast_in_dim"})
    made = (*graph.constants, *(value for op in others for value in op.outputs))
    uneven = graph.downstream_of([*graph.inputs, *(value for value in made if value.size > 1)])
    return [value not in uneven for value in graph.outputs]


def _matrix_axes(param: ParamSpec) -> tuple[int, int] | None:
    """The two longest axes of one layer, counted from the end."""
    shape = param.parameter.shape[param.is_stack :]
    axes = sorted(range(-len(shape), 0), key=shape.__getitem__)[-2:]
    return (min(axes), max(axes)) if len(axes) == 2 and shape[axes[0]] >= _SHORTEST else None


def step_salt(key: jax.Array, step: jax.Array) -> jax.Array:
    """What a step's random bits start from: a uint32, from the state's key data and its step."""
    return rounding.mixed(key.sum(dtype=jnp.uint32) + rounding.mixed(step.astype(jnp.uint32)))


def leaf_bits(salt: jax.Array, leaf: int, stacks: LeafStacks, shape: tuple[int, ...]) -> jax.Array:
    """A leaf's random bits, which are the same whether or not it is a row of one of `stacks`."""
    numbers = next((ids for ids in stacks if ids[0] == leaf), leaf)
    return rounding.random_bits(rounding.mixed(salt + np.array(numbers, np.uint32)), shape)
