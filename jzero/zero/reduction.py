"""How gradients add up over micro-batches and devices."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jzero.layout.layout import Tensor
from jzero.layout.mesh import DATA, REPLICA
from jzero.layout.tiling import Tiling
from jzero.zero import collectives, tensor_axis

Gradients = dict[int, jax.Array]  # by the index of the leaf


@dataclasses.dataclass(frozen=True)
class DenseReduction:
    """The exact sum. A sharded gradient is reduced as it is made; a whole one once, at the end."""

    tensors: Sequence[Tensor]
    home: Callable[[int], int]  # leaves on different stages may share one sum

    def start(self) -> Gradients:
        return {
            leaf: _zeros(tensor.gradient, tensor.grad_dtype)
            for leaf, tensor in enumerate(self.tensors)
            if tensor.trainable and self.home(leaf) == leaf
        }

    def add(self, sums: Gradients, new: Gradients, rows: dict[int, Any]) -> Gradients:
        """Adds this device's gradients in place, each to its row of a stack, or for None to all."""
        sharded = {leaf: g for leaf, g in new.items() if self.tensors[leaf].gradient.over}
        sums = dict(sums)
        for leaf, gradient in (new | self._reduce(sharded)).items():
            home, row = self.home(leaf), rows[leaf]
            gradient = gradient.astype(sums[home].dtype)
            if row is None:
                sums[home] += gradient
            else:
                gradient += lax.dynamic_index_in_dim(sums[home], row, keepdims=False)
                sums[home] = lax.dynamic_update_index_in_dim(sums[home], gradient, row, 0)
        return sums

    def finish(self, sums: Gradients) -> Gradients:
        """The sums over all devices of the stage, tiled like the optimizer state.

        At stage 1 a stack's shard stays inside the whole array: read it with `collectives.narrow`.
        """
        by_depth: dict[int | None, Gradients] = {}
        for leaf, total in sums.items():
            tiling = self.tensors[leaf].gradient
            if lax.axis_size(REPLICA if tiling.over else DATA) > 1:
                by_depth.setdefault(tiling.layers, {})[leaf] = total
        done = dict(sums)
        for layers, group in by_depth.items():
            done |= self._finish_by_layer(group, layers) if layers else self._finish(group)
        return done

    def _finish(self, sums: Gradients) -> Gradients:
        sums = sums | self._reduce(
            {i: g for i, g in sums.items() if not self.tensors[i].gradient.over}
        )
        if lax.axis_size(REPLICA) == 1:
            return sums
        # Between groups only shards travel, and only once in a step.
        sent = {i: g.astype(self.tensors[i].reduce_dtype) for i, g in sums.items() if g.size}
        return sums | {i: g.astype(sums[i].dtype) for i, g in lax.psum(sent, REPLICA).items()}

    def _reduce(self, grads: Gradients) -> Gradients:
        tensors = {leaf: self.tensors[leaf] for leaf in grads}
        sent = [grads[leaf].astype(tensor.reduce_dtype) for leaf, tensor in tensors.items()]
        sums = collectives.reduce_all(sent, [tensor.optimizer for tensor in tensors.values()])
        return {i: x.astype(tensors[i].grad_dtype) for i, x in zip(tensors, sums, strict=True)}

    def _finish_by_layer(self, sums: Gradients, layers: int) -> Gradients:
        """Reducing a whole stack at once would cost a temporary of its full size."""
        tilings = {leaf: self.tensors[leaf].optimizer for leaf in sums}
        # A padded shard may not fit into its part of the whole sum.
        apart = {
            i: g
            for i, g in sums.items()
            if tilings[i].padding and not self.tensors[i].gradient.over
        }

        def one_layer(row: jax.Array, done: Gradients) -> Gradients:
            own = {leaf: lax.dynamic_index_in_dim(x, row) for leaf, x in (done | apart).items()}
            return {
                leaf: collectives.put_own_part(done[leaf], reduced, tilings[leaf], row)
                for leaf, reduced in self._finish(own).items()
            }

        shards = {leaf: _zeros(tilings[leaf], total.dtype) for leaf, total in apart.items()}
        return lax.fori_loop(0, layers, one_layer, sums | shards)


def _zeros(tiling: Tiling, dtype: Any) -> jax.Array:
    return tensor_axis.split(jnp.zeros(tiling.local_shape, dtype), tiling)
