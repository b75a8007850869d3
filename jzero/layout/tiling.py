"""How one array is split over the shard axis of the mesh."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jzero.layout.mesh import SHARD


@dataclasses.dataclass(frozen=True)
class Tiling:
    """An array of true shape `shape`, padded with zeros along `axis` and cut into `shards`.

    `axis` counts from the end, so it also holds for one layer of a stacked array. None means that
    every device has the whole array.
    """

    shape: tuple[int, ...]
    stacked: bool = False  # the first axis counts layers
    axis: int | None = None
    shards: int = 1

    @classmethod
    def split(cls, shape: tuple[int, ...], stacked: bool, shards: int) -> Self:
        """Splits the axis that needs the least padding, and of those the outermost."""
        axes = [axis for axis in range(stacked - len(shape), 0) if shape[axis] > 1]
        if shards == 1 or not axes or 0 in shape:
            return cls(shape, stacked)
        return cls(shape, stacked, min(axes, key=lambda a: -shape[a] % shards / shape[a]), shards)

    @property
    def whole(self) -> "Tiling":
        return Tiling(self.shape, self.stacked)

    @property
    def layers(self) -> int | None:
        return self.shape[0] if self.stacked else None

    @property
    def layer_size(self) -> int:
        return math.prod(self.shape[self.stacked :])

    @property
    def padding(self) -> int:
        return 0 if self.axis is None else -self.shape[self.axis] % self.shards

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return self._with_length(1)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self._with_length(self.shards)

    @property
    def spec(self) -> PartitionSpec:
        if self.axis is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * (len(self.shape) + self.axis), SHARD)

    def axis_in(self, array: Any) -> int:
        """The split axis, counted from the front of `array`: the stack, or one layer of it."""
        assert self.axis is not None
        return array.ndim + self.axis

    def pad(self, array: Any) -> Any:
        """True shape to padded shape. A NumPy array stays on the host."""
        if self.axis is None or not self.padding:
            return array
        widths = [(0, 0)] * array.ndim
        widths[self.axis] = (0, self.padding)
        return np.pad(array, widths) if isinstance(array, np.ndarray) else jnp.pad(array, widths)

    def unpad(self, array: Any) -> Any:
        if self.axis is None or not self.padding:
            return array
        return array[(..., slice(self.shape[self.axis]), *[slice(None)] * (-1 - self.axis))]

    def _with_length(self, parts: int) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.axis is not None:
            shape[self.axis] = (shape[self.axis] + self.padding) // parts
        return tuple(shape)
