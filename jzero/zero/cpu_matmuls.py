"""Before JAX 0.12, the CPU has a fast matmul only for a left operand that sums along its last axes.

A weight's gradient sums along the first, and takes over twice as long. So there the smaller operand
is transposed for real, behind a barrier that keeps XLA from undoing it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jzero.graph import Graph
from jzero.layout.mesh import is_on_cpu

_FEWEST_TERMS = 128  # in each sum. With fewer, the transposes cost more than they save.


def are_slow() -> bool:
    return is_on_cpu() and jax.__version_info__ < (0, 12)


def transposed(matrix: jax.Array) -> jax.Array:
    """For the left of a matmul."""
    return lax.optimization_barrier(matrix.T) if are_slow() else matrix.T


def run_faster(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, with its matmuls outside loops rearranged."""
    graph = Graph(fn, *args)
    graph.ops = [
        dataclasses.replace(op, run=functools.partial(_matmul, **op.params))
        if op.name == "dot_general"
        else op
        for op in graph.ops
    ]
    given = dict(zip(graph.inputs, jax.tree.leaves(args), strict=True))
    return graph.out_tree.unflatten(graph.compute(graph.outputs, given, effects=True))


def _matmul(a: jax.Array, b: jax.Array, dimension_numbers: Any, **options: Any) -> list[jax.Array]:
    (summed, b_summed), (batch, b_batch) = dimension_numbers
    terms = math.prod(a.shape[axis] for axis in summed)
    if terms < _FEWEST_TERMS or sorted(summed) == list(range(a.ndim - len(summed), a.ndim)):
        return [lax.dot_general(a, b, dimension_numbers, **options)]
    if is_swapped := b.size < a.size:
        a, b, summed, b_summed, batch, b_batch = b, a, b_summed, summed, b_batch, batch
    free = [axis for axis in range(a.ndim) if axis not in (*batch, *summed)]
    a = lax.optimization_barrier(a.transpose(*batch, *free, *summed))
    first, second = len(batch), len(batch) + len(free)
    axes = (tuple(range(second, a.ndim)), b_summed), (tuple(range(first)), b_batch)
    result = lax.optimization_barrier(lax.dot_general(a, b, axes, **options))
    if is_swapped:
        result = jnp.moveaxis(result, range(first, second), range(-len(free), 0))
    return [result]
