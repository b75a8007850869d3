"""The forward and backward loops over a chain, on one device's shards and rows.

`jax.grad` over the whole model would hold every full gradient, and let XLA gather every layer at
once. These loops gather one layer's weights when it runs, and reduce its gradient right after.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jzero.chain.chain import Key, Link
from jzero.chain.loss import Terms, weights_of
from jzero.chain.pullback import Arrays, Pullback, is_float, recomputing
from jzero.layout.layout import Tensor
from jzero.layout.mesh import DATA
from jzero.paths import PyTree
from jzero.zero import collectives
from jzero.zero.reduction import DenseReduction, Gradients

Shards = Sequence[jax.Array]  # this device's part of each parameter


class ShardedLink:
    """A segment that fetches its own weights."""

    def __init__(self, link: Link, tensors: Sequence[Tensor], recompute: str) -> None:
        self.link, self._tensors = link, tensors
        self._trained = [leaf for leaf in link.leaves if tensors[leaf].trainable]
        # The counting pass and the training pass share one trace of the user's code.
        self._apply = jax.jit(link.checked)
        if link.is_last and (link.position > 0 or recompute == "full"):
            recompute = "none"  # its backward pass comes next, so little would be gained
        self._differentiable = recomputing(self._apply, recompute, in_loop=bool(link.layers))

    def weights(self, shards: Shards, layer: jax.Array | None) -> Arrays:
        own = [
            lax.dynamic_index_in_dim(shards[leaf], layer, keepdims=False)
            if layer is not None and leaf in self.link.stacked
            else shards[leaf]
            for leaf in self.link.leaves
        ]
        return collectives.gather_all(own, [self._tensors[i].parameter for i in self.link.leaves])

    def after(self, earlier: PyTree, shards: Shards) -> tuple[PyTree, Shards]:
        """Ties this segment's gathers to `earlier`, or XLA hoists and merges them."""
        split = [i for i in self.link.leaves if self._tensors[i].parameter.axis is not None]
        if self.link.layers or not split:
            return earlier, shards
        earlier, tied = lax.optimization_barrier((earlier, {i: shards[i] for i in split}))
        return earlier, [tied.get(i, shard) for i, shard in enumerate(shards)]

    def run(self, shards: Shards, carry: PyTree, batch: PyTree, key: Key) -> PyTree:
        """The forward pass alone."""

        def layer_forward(carry: PyTree, layer: jax.Array | None, _: None) -> tuple[PyTree, None]:
            weights = self.weights(shards, layer)
            return self._apply(weights, carry, batch, self.link.key_for(key, layer)), None

        return self.link.each_layer(layer_forward, carry)[0]

    def forward(
        self, shards: Shards, carry: PyTree, batch: PyTree, key: Key
    ) -> tuple[PyTree, "Tape"]:
        link = self.link
        weights = jax.eval_shape(self.weights, shards, 0 if link.layers else None)
        trainable = [self._tensors[leaf].trainable for leaf in link.leaves]
        args = (weights, carry, batch, key)
        pullback = Pullback(self._differentiable, args, trainable, in_loop=bool(link.layers))

        def layer_forward(carry: PyTree, layer: jax.Array | None, _: None) -> tuple[PyTree, Any]:
            weights = self.weights(shards, layer)
            with jax.named_scope("layer"):
                carry, saved = pullback.forward(weights, carry, batch, link.key_for(key, layer))
            # The last segment's backward pass follows at once, so it need not gather again.
            return carry, (saved, weights if link.is_last else None)

        carry, (saved, kept) = link.each_layer(layer_forward, carry)
        return carry, Tape(pullback, saved, kept)

    def backward(
        self,
        shards: Shards,
        tape: "Tape",
        batch: PyTree,
        d_carry: Arrays,
        sums: Gradients,
        reduction: DenseReduction,
    ) -> tuple[Arrays, Gradients]:
        def layer_backward(carry: Any, layer: jax.Array | None, saved: Arrays) -> tuple[Any, None]:
            d_carry, sums = carry
            weights = tape.weights or self.weights(shards, layer)
            with jax.named_scope("layer"):
                d_weights, d_carry = tape.pullback.backward(weights, saved, batch, d_carry)
            new = dict(zip(self._trained, d_weights, strict=True))
            return (d_carry, reduction.add(sums, new, layer)), None

        return self.link.each_layer(layer_backward, (d_carry, sums), tape.saved, reverse=True)[0]


@dataclasses.dataclass(frozen=True)
class Tape:
    """What a segment's forward pass leaves for its backward pass."""

    pullback: Pullback
    saved: Arrays
    weights: Arrays | None


def evaluate(links: Sequence[ShardedLink], shards: Shards, batches: PyTree, key: Key) -> Terms:
    """The loss over all devices. The arrays of `batches` are [micro-batches, rows, ...]."""

    def micro_batch(item: tuple[PyTree, Key]) -> Terms:
        carry = None
        for link in links:
            (carry, item), tied = link.after((carry, item), shards)
            carry = link.run(tied, carry, *item)
        return carry  # type: ignore[return-value]

    return _combine(lax.map(micro_batch, (batches, _micro_batch_keys(key, batches))))


def accumulate(
    links: Sequence[ShardedLink],
    reduction: DenseReduction,
    shards: Shards,
    batches: PyTree,
    key: jax.Array,
    scale: jax.Array,
) -> tuple[Terms, Gradients]:
    """The loss over all devices, and `scale` times its gradient, tiled like the optimizer."""
    items = (batches, _micro_batch_keys(key, batches))

    def counts_of(item: tuple[PyTree, Key]) -> jax.Array:
        # Only the counts are used, so the model is dead code here unless they depend on it.
        carry: Any = None
        for link in links:
            carry = link.run(shards, carry, *item)
        return carry.counts

    # Starting from scale / count, rather than dividing at the end, keeps fp16 sums in range.
    d_totals = scale * weights_of(lax.psum(lax.map(counts_of, items).sum(0), DATA))

    def micro_batch(sums: Gradients, item: tuple[PyTree, Key]) -> tuple[Gradients, Terms]:
        carry: Any = None
        tapes = []
        for link in links:
            (carry, item), tied = link.after((carry, item), shards)
            carry, tape = link.forward(tied, carry, *item)
            tapes.append(tape)
        unused = filter(is_float, jax.tree.leaves((carry.counts, carry.aux)))
        d_carry = [d_totals, *map(jnp.zeros_like, unused)]
        for link, tape in zip(reversed(links), reversed(tapes), strict=True):
            d_carry, tied = link.after(d_carry, shards)
            d_carry, sums = link.backward(tied, tape, item[0], d_carry, sums, reduction)
        return sums, carry

    sums, terms = lax.scan(micro_batch, reduction.start(), items)
    return _combine(terms), reduction.finish(sums)


def _micro_batch_keys(key: Key, batches: PyTree) -> Key:
    """A key for each micro-batch, from its place in the global batch."""
    if key is None:
        return None
    count = len(jax.tree.leaves(batches)[0])
    places = lax.axis_index(DATA) * count + jnp.arange(count)
    return jax.vmap(functools.partial(jax.random.fold_in, key))(places)


def _combine(terms: Terms) -> Terms:
    """Sums the terms and averages `aux`, over micro-batches and devices."""
    totals, counts = lax.psum((terms.totals.sum(0), terms.counts.sum(0)), DATA)
    aux = jax.tree.map(lambda x: lax.pmean(x.astype(jnp.float32).mean(0), DATA), terms.aux)
    return Terms(totals, counts, aux)
