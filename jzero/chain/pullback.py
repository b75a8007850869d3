"""A segment's forward and backward pass as two functions, with no weights kept between them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jzero.graph import Graph, Value
from jzero.paths import PyTree

Arrays = list[jax.Array]


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def recomputing(fn: Callable[..., Any], mode: str, in_loop: bool) -> Callable[..., Any]:
    if mode == "none":
        return fn
    # Matmuls with a batch axis are attention's, whose outputs grow with the square of the length.
    matmuls = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    policy = matmuls if mode == "matmuls" else None
    # A loop already keeps XLA from merging the recomputation with the first pass.
    return jax.checkpoint(fn, policy=policy, prevent_cse=not in_loop)


class Pullback:
    """Differentiates `fn(weights, carry, batch, key)` by its trainable weights and float carry.

    Of what `jax.vjp` would keep for the backward pass, anything that follows from the weights
    alone (the weights, their casts and transposes) is left out and made again from the weights
    that `backward` is given. In a loop over layers, so is anything that follows from the batch.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        args: tuple[Sequence[Any], PyTree, PyTree, Any],
        trainable: Sequence[bool],
        in_loop: bool,
    ) -> None:
        def linearize(weights: Arrays, carry: PyTree, batch: PyTree, key: Any) -> Any:
            carried, carry_tree = jax.tree.flatten(carry)
            floats = [is_float(leaf) for leaf in carried]

            def differentiable(some_weights: Arrays, some_carried: Arrays) -> tuple[Arrays, PyTree]:
                carry = jax.tree.unflatten(carry_tree, _merge(some_carried, carried, floats))
                output = fn(_merge(some_weights, weights, trainable), carry, batch, key)
                return [leaf for leaf in jax.tree.leaves(output) if is_float(leaf)], output

            primals = _pick(weights, trainable), _pick(carried, floats)
            _, pullback, output = jax.vjp(differentiable, *primals, has_aux=True)
            return output, pullback

        self._graph = graph = Graph(linearize, *args)
        self._output_tree, self._pullback_tree = graph.out_tree.children()
        self._residuals = graph.outputs[self._output_tree.num_leaves :]
        weights, carry, batch, key = graph.in_tree.unflatten(graph.inputs)
        self._given = jax.tree.leaves((weights, batch))
        varying = graph.downstream_of(jax.tree.leaves((carry, key, None if in_loop else batch)))
        self._is_saved = [residual in varying for residual in self._residuals]
        self.saved = _shapes(_pick(self._residuals, self._is_saved))
        d_output = list(filter(is_float, jax.tree.leaves(graph.out_shapes[0])))
        self.backward_args = args[0], self.saved, args[2], d_output  # as shapes

    def forward(
        self, weights: Arrays, carry: PyTree, batch: PyTree, key: Any
    ) -> tuple[PyTree, Arrays]:
        """The output, and the activations that `backward` needs."""
        with jax.named_scope("layer"):
            results = self._graph(weights, carry, batch, key)
        count = self._output_tree.num_leaves
        return self._output_tree.unflatten(results[:count]), _pick(results[count:], self._is_saved)

    def backward(
        self, weights: Arrays, saved: Arrays, batch: PyTree, d_output: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Gradients of the trainable weights and the carry's floats, from the output's floats'."""
        given = dict(zip(self._given, jax.tree.leaves((weights, batch)), strict=True))
        dropped = _pick(self._residuals, [not flag for flag in self._is_saved])
        kept, remade = iter(saved), iter(self._graph.compute(dropped, given))
        residuals = [next(kept if flag else remade) for flag in self._is_saved]
        with jax.named_scope("layer"):
            return self._pullback_tree.unflatten(residuals)(d_output)


class SplitBackward:
    """A backward pass in two halves: the carry's gradient now, and the weights' later.

    The first hands the second what they have in common, so no arithmetic is done twice.
    """

    def __init__(self, pullback: Pullback) -> None:
        self._graph = graph = Graph(pullback.backward, *pullback.backward_args)
        weights, saved, batch, self._d_output = graph.in_tree.unflatten(graph.inputs)
        self._d_weights, self._d_carry = graph.out_tree.unflatten(graph.outputs)
        first = {value for op in graph.needed_for(self._d_carry) for value in op.outputs}
        first = first & graph.downstream_of([*saved, *self._d_output]) | set(self._d_output)
        second = [value for op in graph.needed_for(self._d_weights, first) for value in op.inputs]
        self.rereads = [weight in second for weight in weights]  # those that `to_weights` takes
        self._given = jax.tree.leaves((_pick(weights, self.rereads), saved, batch))
        self._handed = [v for v in dict.fromkeys([*second, *self._d_weights]) if v in first]
        self.handed = _shapes(self._handed)

    def to_carry(
        self, weights: Arrays, saved: Arrays, batch: PyTree, d_output: Arrays
    ) -> tuple[Arrays, Arrays]:
        """The gradient of the carry's floats, and what `to_weights` needs."""
        given = zip(
            self._graph.inputs, jax.tree.leaves((weights, saved, batch, d_output)), strict=True
        )
        results = self._graph.compute([*self._d_carry, *self._handed], dict(given))
        return results[: len(self._d_carry)], results[len(self._d_carry) :]

    def to_weights(self, weights: Arrays, saved: Arrays, batch: PyTree, handed: Arrays) -> Arrays:
        arrays = jax.tree.leaves((weights, saved, batch, handed))
        given = dict(zip([*self._given, *self._handed], arrays, strict=True))
        return self._graph.compute(self._d_weights, given)


def _shapes(values: Sequence[Value]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values]


def _pick(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _merge(picked: Sequence[Any], items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    new = iter(picked)
    return [next(new) if flag else item for item, flag in zip(items, flags, strict=True)]
