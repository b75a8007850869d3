"""What a pass does for one layer: its reads, its arithmetic and its writes.

A method of arithmetic takes where the executor is, the loop's state and what was read for the
layer. It returns the new state and what is to be written.
"""

import dataclasses
from itertools import compress

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jzero.chain.chain import Output
from jzero.pipeline.schedules import Pass
from jzero.sharding.axes import data_axes
from jzero.sharding.placement import MEMORIES
from jzero.sharding.specs import Memory
from jzero.step.binding import BoundStep
from jzero.step.buffers import Carries, LoopState, Stash, Transfer
from jzero.step.loss_terms import product_gradients
from jzero.step.pullback import Arrays, SplitBackward, is_float
from jzero.step.segments import SegmentPass, ShardedSegment
from jzero.tracing.graph import Graph

Computed = tuple[LoopState, list[Arrays]]
_with = dataclasses.replace


class EvalLayer:
    """A layer's work in a forward pass that no backward pass follows."""

    def __init__(self, step: BoundStep) -> None:
        self._step, self._signatures = step, step.signatures
        self._inputs = [signature.args[1] for signature in self._signatures]
        self.carries = Carries(self._inputs)
        self.d_carries = Carries([])

    def start(self) -> LoopState:
        """The loop's state before the first tick, less the carries."""

        def zeros(segment: ShardedSegment, like: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.zeros((segment.layers, *like.shape) if segment.layers else like.shape, "f4")

        pairs = zip(self._step.segments, self._signatures, strict=True)
        emitting = [(segment, each.terms) for segment, each in pairs if each.terms]
        terms = {s.position: jax.tree.map(lambda x, s=s: zeros(s, x), t) for s, t in emitting}
        return LoopState(terms)

    def all_gather(self, segment: ShardedSegment, wanted: list[bool] | None = None) -> Transfer:
        """Reads the layer's shards, all or those `wanted`, and all-gathers them."""
        wanted = [True] * len(segment.leaves) if wanted is None else wanted
        leaves, shapes = (
            [*compress(segment.leaves, wanted)],
            self._signatures[segment.position].args[0],
        )

        def run(at: SegmentPass, _: LoopState) -> Arrays:
            weights = self._step.gather(segment.read_shards(at.shards, leaves, at.layer))
            chex.assert_shape(weights, [like.shape for like in compress(shapes, wanted)])
            return weights

        return Transfer(run, segment.gathers or segment.is_offloaded, segment.gathers)

    def forward(self, at: SegmentPass, loop: LoopState, weights: Arrays) -> Computed:
        # Traced on the true carry, since a buffer forgets that a scalar was weakly typed.
        graph = Graph(at.segment.apply, *self._signatures[at.segment.position].args)
        carry = self.carries.get(loop.carries, at.segment.position)
        output = graph.out_tree.unflatten(graph(weights, carry, at.job.batch, at.place))
        return self._pass_on(at, loop, output), []

    def _pass_on(self, at: SegmentPass, loop: LoopState, output: Output) -> LoopState:
        """Adds up what a layer emits, and leaves its carry for the next."""
        (carry, terms), segment = output, at.segment

        def add(total: jax.Array, new: jax.Array) -> jax.Array:
            new = jnp.asarray(new, total.dtype)
            return total.at[at.layer.number].add(new) if segment.layers else total + new

        if terms:
            sums = jax.tree.map(add, loop.terms[segment.position], terms)
            loop = _with(loop, terms=loop.terms | {segment.position: sums})
        if segment.is_last:
            return loop
        # A repeated segment's input and output have one type, and so the same buffers.
        return _with(loop, carries=self.carries.put(loop.carries, segment.position + 1, carry))


class TrainLayer(EvalLayer):
    """A layer's work in training. `d_terms` is what `term_gradients` gives."""

    def __init__(self, step: BoundStep, d_terms: dict[int, Arrays], scale: jax.Array) -> None:
        super().__init__(step)
        self._d_terms, self._scale = d_terms, scale
        self.d_carries = Carries([[*filter(is_float, jax.tree.leaves(x))] for x in self._inputs])
        pairs = zip(step.segments, self._signatures, strict=True)
        self._pullbacks = [segment.pullback(signature.args) for segment, signature in pairs]
        inner = self._pullbacks[:-1]
        self._splits = list(map(SplitBackward, inner)) if Pass.WEIGHTS in step.table.passes else []

        memory = MEMORIES[step.plan.config.offload.activations]
        where = step.partition.shares, step.table.slots, memory
        residuals = [*(pullback.residuals for pullback in inner), jax.tree.leaves(self._inputs[-1])]
        has_carries = step.plan.config.recompute == "full"
        self.residuals = Stash("residuals", residuals, *where, has_carries, step.unrolled)
        self.wgrad_inputs = Stash("wgrad_inputs", [s.wgrad_inputs for s in self._splits], *where)

    def start(self) -> LoopState:
        stashes = {stash.name: stash.zeros() for stash in (self.residuals, self.wgrad_inputs)}
        return _with(super().start(), stashes=stashes, grads=self._step.gradient_sum.start())

    def reduce(self, segment: ShardedSegment) -> Transfer:
        """Adds the layer's gradients to their sums. From stage 2, it reduce-scatters them first."""
        sums = self._step.gradient_sum

        def run(at: SegmentPass, loop: LoopState, d_weights: Arrays) -> LoopState:
            new = dict(zip(segment.trained, d_weights, strict=True))
            rows = {leaf: segment.row_of(leaf, at.layer) for leaf in new}
            return _with(loop, grads=sums.add(loop.grads, new, rows))

        specs = [sums.params[leaf].gradient for leaf in segment.trained]
        scatters = any(spec.over for spec in specs)
        return Transfer(
            run, scatters or any(x.memory is not Memory.DEVICE for x in specs), scatters
        )

    def is_split(self, segment: ShardedSegment) -> bool:
        """Whether its backward pass leaves the weights' gradient to a later pass."""
        return segment.position < len(self._splits)

    def rereads(self, segment: ShardedSegment) -> list[bool]:
        """Which of its weights that later pass needs."""
        return self._splits[segment.position].rereads

    def forward(self, at: SegmentPass, loop: LoopState, weights: Arrays) -> Computed:
        carry = self.carries.get(loop.carries, at.segment.position)
        pullback = self._pullbacks[at.segment.position]
        output, residuals = pullback.forward(weights, carry, at.job.batch, at.place)
        return self._pass_on(at, loop, output), [residuals]

    def keep_input(self, at: SegmentPass, loop: LoopState) -> Computed:
        return loop, [jax.tree.leaves(self.carries.get(loop.carries, at.segment.position))]

    def backward(
        self, at: SegmentPass, loop: LoopState, weights: Arrays, residuals: Arrays
    ) -> Computed:
        pullback, batch = self._pullbacks[at.segment.position], at.job.batch
        if at.segment.is_last:
            carry = jax.tree.unflatten(jax.tree.structure(self._inputs[-1]), residuals)
            output, residuals = pullback.forward(weights, carry, batch, at.place)
            loop = self._pass_on(at, loop, output)
        d_weights, d_carry = pullback.backward(weights, residuals, batch, self._d_output(at, loop))
        return self._pass_back(at, loop, d_carry), [d_weights]

    def carry_gradient(
        self, at: SegmentPass, loop: LoopState, weights: Arrays, residuals: Arrays
    ) -> Computed:
        split, d_output = self._splits[at.segment.position], self._d_output(at, loop)
        d_carry, wgrad_inputs = split.to_carry(weights, residuals, at.job.batch, d_output)
        return self._pass_back(at, loop, d_carry), [wgrad_inputs]

    def weight_gradient(
        self, at: SegmentPass, loop: LoopState, weights: Arrays, residuals: Arrays, inputs: Arrays
    ) -> Computed:
        split = self._splits[at.segment.position]
        return loop, [split.to_weights(weights, residuals, at.job.batch, inputs)]

    def _d_output(self, at: SegmentPass, loop: LoopState) -> Arrays:
        """The gradient of each float that a layer gives: of its carry, terms and reports."""
        segment, position = at.segment, at.segment.position
        d_carry = [] if segment.is_last else self.d_carries.get(loop.d_carries, position + 1)
        if (terms := self._signatures[position].terms) is None:
            return d_carry
        d_terms, products = jax.tree.map(
            lambda x: x[at.layer.number] if segment.layers else x,
            (self._d_terms[position], loop.terms[position].products),
        )
        if products is not None and len(d_terms) == 2:  # its one micro-batch has run forward
            d_terms += product_gradients(lax.psum(products, data_axes()), self._scale)
        reported = filter(is_float, jax.tree.leaves(terms[3:]))
        return [*d_carry, *d_terms, *map(jnp.zeros_like, reported)]

    def _pass_back(self, at: SegmentPass, loop: LoopState, d_carry: Arrays) -> LoopState:
        return _with(
            loop, d_carries=self.d_carries.put(loop.d_carries, at.segment.position, d_carry)
        )
