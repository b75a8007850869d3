"""The parameters of a cut loss function, as views of the user's own.

The state keeps the user's leaves, so it does not depend on how a batch is cut. Within a step, a
loop takes each layer's shards from where they lie, and sums its gradients in a stack.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jzero.cutting.cutter import Source
from jzero.cutting.steps import Part
from jzero.layout.layout import Tensor
from jzero.layout.mesh import PIPE
from jzero.layout.tiling import Tiling
from jzero.layout.windows import Window
from jzero.offload import shards
from jzero.offload.shards import Shard
from jzero.zero import collectives
from jzero.zero.reduction import Gradients

_with = dataclasses.replace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Apart:
    """Stands for a stack whose layers lie in several shards, or in some rows of one."""

    holders: tuple[Shard, ...]
    places: tuple[tuple[Tiling, int | None], ...] = dataclasses.field(metadata={"static": True})

    def layer(self, number: int) -> jax.Array:
        number %= len(self.holders)  # a single row serves every layer
        tiling, row = self.places[number]
        part = shards.read(self.holders[number], tiling, Window(row))
        return part if row is None else part[0]


def read_layers(stacks: Mapping[int, Apart], number: Any) -> dict[int, jax.Array]:
    """One layer of each. A branch for each layer costs no memory, unlike a stacked copy."""

    def read(layer: int) -> dict[int, jax.Array]:
        return {leaf: stack.layer(layer) for leaf, stack in stacks.items()}

    depth = max((len(stack.holders) for stack in stacks.values()), default=0)
    if depth < 2:
        return read(0)
    return lax.switch(number, [functools.partial(read, layer) for layer in range(depth)])


class Regrouping:
    """`stored` are the user's leaves, and `sources` say what the chain makes of them."""

    def __init__(self, stored: Sequence[Tensor], sources: Sequence[Source]) -> None:
        self._stored, self._sources = stored, sources
        by_row = {part.leaf for source in sources for part in source.parts if part.row is not None}
        self._stacks = {leaf: _as_stack(stored[leaf]) for leaf in sorted(by_row)}
        # Those that are not stored in rows. They are whole on each device during the step.
        self.gathered = [leaf for leaf in self._stacks if not stored[leaf].parameter.stacked]
        self.tensors = list(map(self._tensor, sources))

    def split_by_stage(self, stacks: Mapping[int, Any]) -> None:
        """Lets each stage of a pipeline fetch only its own layers. Takes `Partition.stacks()`."""
        for index, by_stage in stacks.items():
            if PIPE in (tensor := self.tensors[index]).optimizer.over:
                gradient = _with(tensor.gradient, by_stage=by_stage)
                self.tensors[index] = _with(tensor, gradient=gradient)

    def weights(self, weights: Sequence[Shard], joined: bool) -> list[Shard]:
        """If `joined`, no result is `Apart`: that is for a step which copies its weights anyway."""
        stacks = {leaf: weights[leaf] for leaf in self._stacks}
        for leaf in self.gathered:
            tiling = self._stored[leaf].parameter
            stacks[leaf] = collectives.gather(shards.read(weights[leaf], tiling), tiling)

        def view(source: Source, tensor: Tensor) -> Shard:
            holders = tuple((weights if row is None else stacks)[i] for i, row in source.parts)
            if self._is_one_leaf(source):
                return holders[0]
            apart = Apart(holders, tuple((self._holder(p).parameter, p.row) for p in source.parts))
            if not joined:
                return apart
            layers = [apart.layer(number) for number in range(len(holders))]
            return shards.of(jnp.stack(layers) if source.stacked else layers[0], tensor.parameter)

        return list(map(view, self._sources, self.tensors))

    def gradients(self, grads: Gradients) -> Gradients:
        """From the chain's to the user's, both tiled like the optimizer state."""
        uses = collections.Counter(i for s in self._sources for i in {p.leaf for p in s.parts})
        done: Gradients = {}
        terms = collections.defaultdict(list)
        stacks: dict[int, jax.Array] = {}
        last = None
        for index, grad in grads.items():
            source, tiling = self._sources[index], self.tensors[index].reduced
            first = source.parts[0].leaf
            if self._is_one_leaf(source) and uses[first] == 1 and first not in self.gathered:
                done[first] = grad
                continue
            if self._is_one_leaf(source) and source.stacked:
                stacks[first] = stacks.get(first, 0) + _own(grad, tiling, None)
                continue
            for number, (leaf, row) in enumerate(source.parts):
                if last is not None and shards.is_away(grad):
                    # Otherwise a GPU fetches all rows at once.
                    grad, done[last] = lax.optimization_barrier((grad, done[last]))
                own = _own(grad, tiling, number if source.stacked else None)
                if row is None and uses[leaf] == 1:
                    done[leaf], last = shards.of(own, self._stored[leaf].reduced), leaf
                elif row is None:
                    terms[leaf].append(own)
                else:
                    zeros = jnp.zeros(self._stacks[leaf].reduced.local_shape, own.dtype)
                    stacks[leaf] = stacks.get(leaf, zeros).at[row].add(own)
        for leaf, total in stacks.items():
            terms[leaf].append(collectives.narrow(total, self._stored[leaf].reduced))
        for leaf, (total, *others) in terms.items():
            done[leaf] = shards.of(sum(others, total), self._stored[leaf].reduced)
        return done

    def _holder(self, part: Part) -> Tensor:
        return self._stored[part.leaf] if part.row is None else self._stacks[part.leaf]

    def _is_one_leaf(self, source: Source) -> bool:
        leaf, row = source.parts[0]
        if row is None or not source.stacked:
            return row is None and not source.stacked
        layers = self._stored[leaf].parameter.shape[0]
        return source.parts == tuple(Part(leaf, row) for row in range(layers))

    def _tensor(self, source: Source) -> Tensor:
        part = source.parts[0]
        tensor = self._holder(part)
        if self._is_one_leaf(source):
            return tensor
        layer = tensor.parameter.shape[part.row is not None :]
        shape = (len(source.parts),) * source.stacked + layer
        # A tiling counts its axes from the end, so it holds for a layer and for a stack of them.
        return tensor.with_tilings(lambda t: _with(t, shape=shape, stacked=source.stacked))


def _as_stack(tensor: Tensor) -> Tensor:
    if tensor.parameter.stacked:
        return tensor
    whole = Tiling(tensor.parameter.shape, stacked=True)
    return _with(tensor.with_tilings(lambda _: whole), gathers_once=False)


def _own(grad: Shard, tiling: Tiling, row: int | None) -> jax.Array:
    part = collectives.narrow(shards.read(grad, tiling, Window(row)), tiling)
    return part if row is None else part[0]
