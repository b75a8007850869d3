"""Where carries and saved activations live while the executor's loop runs."""

from collections.abc import Iterable, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jzero.chain.pullback import Arrays, is_float
from jzero.paths import PyTree
from jzero.pipeline.sharing import share_buffers

Buffers = dict[tuple[int, int], jax.Array]


class Shared:
    """Buffers for several lists of arrays. A buffer is named after the first array to take it.

    Args:
        lists: for each list, the shapes of its arrays.
        users: for each list, who uses it. Lists with no user in common may share buffers.
    """

    def __init__(self, lists: Sequence[Sequence[Any]], users: Sequence[Set[int]]) -> None:
        self._lists = lists
        arrays = {
            (index, place): ((shape.shape, shape.dtype), users[index])
            for index, shapes in enumerate(lists)
            for place, shape in enumerate(shapes)
        }
        self._homes = share_buffers(arrays)

    def names(self, index: int) -> list[tuple[int, int]]:
        return [self._homes[index, place] for place in range(len(self._lists[index]))]

    def zeros(self, indices: Iterable[int] | None = None) -> Buffers:
        """Empty buffers for these lists, or for all."""
        indices = range(len(self._lists)) if indices is None else indices
        shapes = {n: self._lists[n[0]][n[1]] for index in indices for n in self.names(index)}
        return {name: jnp.zeros(shape.shape, shape.dtype) for name, shape in shapes.items()}


class Carries(Shared):
    """The carry into each segment, or its gradient. A stage has only one of them at a time."""

    def __init__(self, trees: Sequence[PyTree]) -> None:
        self._trees = [jax.tree.structure(tree) for tree in trees]
        super().__init__(
            [jax.tree.leaves(tree) for tree in trees], [{i} for i in range(len(trees))]
        )

    @classmethod
    def of_gradients(cls, trees: Sequence[PyTree]) -> "Carries":
        return cls([list(filter(is_float, jax.tree.leaves(tree))) for tree in trees])

    def get(self, buffers: Buffers, index: int) -> PyTree:
        return jax.tree.unflatten(self._trees[index], [buffers[name] for name in self.names(index)])

    def put(self, buffers: Buffers, index: int, carry: PyTree) -> Buffers:
        return buffers | dict(zip(self.names(index), jax.tree.leaves(carry), strict=True))


class Stash(Shared):
    """What each segment keeps between two passes, as arrays of [slots, layers in a chunk, ...]."""

    def __init__(
        self,
        lists: Sequence[Sequence[Any]],
        users: Sequence[Set[int]],
        depths: Sequence[int],
        slots: int,
    ) -> None:
        stacked = [
            [jax.ShapeDtypeStruct((slots, depth, *x.shape), x.dtype) for x in shapes]
            for shapes, depth in zip(lists, depths, strict=True)
        ]
        super().__init__(stacked, users)

    def get(self, buffers: Buffers, index: int, slot: Any, layer: Any) -> Arrays:
        arrays = (buffers[name] for name in self.names(index))
        return [
            lax.dynamic_slice(x, _corner(x, slot, layer), (1, 1, *x.shape[2:])).reshape(x.shape[2:])
            for x in arrays
        ]

    def put(self, buffers: Buffers, index: int, slot: Any, layer: Any, arrays: Arrays) -> Buffers:
        return buffers | {
            name: lax.dynamic_update_slice(
                buffers[name], x[None, None], _corner(buffers[name], slot, layer)
            )
            for name, x in zip(self.names(index), map(jnp.asarray, arrays), strict=True)
        }


def _corner(stash: jax.Array, slot: Any, layer: Any) -> tuple[jax.Array, ...]:
    return tuple(map(jnp.int32, (slot, layer, *[0] * (stash.ndim - 2))))
