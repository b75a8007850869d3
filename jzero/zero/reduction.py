"""How gradients add up over micro-batches and devices."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jzero.layout.layout import Tensor
from jzero.zero import collectives

Gradients = dict[int, jax.Array]  # by the index of the leaf


@dataclasses.dataclass(frozen=True)
class DenseReduction:
    """The exact sum. A sharded gradient is reduced as it is made; a whole one once, at the end."""

    tensors: Sequence[Tensor]

    def start(self) -> Gradients:
        return {
            leaf: jnp.zeros(tensor.gradient.local_shape, tensor.grad_dtype)
            for leaf, tensor in enumerate(self.tensors)
            if tensor.trainable
        }

    def add(self, sums: Gradients, new: Gradients, layer: jax.Array | None) -> Gradients:
        """Adds this device's gradients in place. That of one layer of a stack goes to `layer`."""
        sharded = {i: g for i, g in new.items() if self.tensors[i].gradient.axis is not None}
        sums = dict(sums)
        for leaf, gradient in (new | self._reduce(sharded)).items():
            total = sums[leaf]
            gradient = gradient.astype(total.dtype)
            if layer is None or gradient.ndim == total.ndim:
                sums[leaf] = total + gradient
            else:
                gradient += lax.dynamic_index_in_dim(total, layer, keepdims=False)
                sums[leaf] = lax.dynamic_update_index_in_dim(total, gradient, layer, 0)
        return sums

    def finish(self, sums: Gradients) -> Gradients:
        """The sums over all devices, tiled like the optimizer state."""
        by_depth: dict[int | None, Gradients] = {}
        for leaf, total in sums.items():
            if (tiling := self.tensors[leaf].gradient).axis is None:
                by_depth.setdefault(tiling.layers, {})[leaf] = total
        done = dict(sums)
        for layers, group in by_depth.items():
            done |= self._reduce_by_layer(group, layers) if layers else self._reduce(group)
        return done

    def _reduce(self, grads: Gradients) -> Gradients:
        tensors = {leaf: self.tensors[leaf] for leaf in grads}
        sent = [grads[leaf].astype(tensor.reduce_dtype) for leaf, tensor in tensors.items()]
        sums = collectives.reduce_all(sent, [tensor.optimizer for tensor in tensors.values()])
        return {i: x.astype(tensors[i].grad_dtype) for i, x in zip(tensors, sums, strict=True)}

    def _reduce_by_layer(self, sums: Gradients, layers: int) -> Gradients:
        """Reducing a whole stack at once would cost a temporary of its full size."""
        tilings = {leaf: self.tensors[leaf].optimizer for leaf in sums}
        scattered = {leaf: total for leaf, total in sums.items() if tilings[leaf].axis is not None}

        def one_layer(layer: jax.Array, done: Gradients) -> Gradients:
            own = {i: lax.dynamic_index_in_dim(x, layer) for i, x in (done | scattered).items()}
            return {
                leaf: lax.dynamic_update_index_in_dim(done[leaf], reduced, layer, 0)
                for leaf, reduced in self._reduce(own).items()
            }

        # A sum that stays whole is overwritten in place.
        shards = {i: jnp.zeros(tilings[i].local_shape, x.dtype) for i, x in scattered.items()}
        return lax.fori_loop(0, layers, one_layer, sums | shards)
