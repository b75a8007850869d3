"""Frozen matrices in NF4 or int8: the format, and which parameters take it.

Along one axis, each 64 elements of the true tensor make a block: one byte for its scale, then its
codes. The last block may be shorter. The engine shards, offloads and gathers these bytes like any
array of integers, so no layout changes a block.

In NF4, 64 blocks side by side along the last axis make a tile, with one more column of bytes before
them. It holds the tile's largest scale, and a gain for each input: a model's largest activations
often meet its smallest weights, which the blocks' scales alone would round coarsely. A block's own
byte then only counts down from the tile's scale, which leaves it a sign for each half.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jzero.errors import InputError

Kind = Literal["int8", "nf4"]

BLOCK = 64
SHORTEST_SIDE = 32  # of a matrix. Below it, scales would take much of the room
# Tables are read a few rows at a time, or make the logits. The others may be stacks of vectors.
_LEFT_WIDE = re.compile(r"embed|lm_head|router|norm|bias|\b(wte|wpe|scale|ln[\d_]\w*|ln)\b", re.I)

# As shares of a block's scale. NF4's are from QLoRA (Dettmers et al., 2023), appendix E.
# fmt: off
LEVELS: dict[Kind, np.ndarray] = {
    "nf4": np.array([
        -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ], np.float32),
    "int8": np.arange(-127, 128, dtype=np.float32) / 127,
}
# fmt: on
# Eight to an octave, from 3e-7 to 860. They are exact in bf16, and so is a block's largest weight.
_SCALES = np.exp2((np.arange(256) - 177) / 8).astype(jnp.bfloat16).astype(np.float32)
_GAINS = np.exp2(-np.arange(16) / 8).astype(np.float32)
_STEPS = 63  # that a block's scale may lie below its tile's
_FEWEST_COLUMNS = 55  # to a tile, on average. With fewer, a weight would take over 4.2 bits
_FP32 = np.dtype("float32")
_UNIT = 2**12  # shares are compared as integers, whose sums do not depend on their order


@dataclasses.dataclass(frozen=True)
class Quantised:
    """How a frozen matrix, or a stack of them, is stored as bytes."""

    kind: Kind
    axis: int  # that the blocks lie along, counted from the end
    length: int  # of that axis in the true shape
    width: int = 0  # of the last axis in the true shape, or 0 if there are no tiles
    dtype: np.dtype = _FP32  # as a layer reads it
    # An axis that `tensor` splits within a block or a tile. The bytes are split along the last.
    resplit: int | None = None

    @classmethod
    def of(
        cls, kind: Kind, axis: int, shape: tuple[int, ...], dtype: np.dtype = _FP32
    ) -> "Quantised":
        """The form for a tensor of this true shape."""
        has_tiles = kind == "nf4" and shape[-1] >= _FEWEST_COLUMNS * -(-shape[-1] // BLOCK)
        return cls(kind, axis, shape[axis], shape[-1] * has_tiles, dtype)

    @property
    def lengths(self) -> dict[int, int]:
        """The true lengths of the axes along which weights share bytes."""
        return {self.axis: self.length} | ({-1: self.width} if self.width else {})

    @property
    def format(self) -> "Quantised":
        """The same without what only an engine needs. Two that are equal read the same bytes."""
        return Quantised(self.kind, self.axis, self.length, self.width)

    def adds_tiles_to(self, saved: "Quantised | None") -> bool:
        """Whether `saved` is the same without tiles, as in an older checkpoint."""
        return bool(self.width) and saved == Quantised(self.kind, self.axis, self.length)

    def bytes_along(self, axis: int, length: int) -> int:
        """For the first so many weights along one of those axes."""
        per_byte = 2 if self.kind == "nf4" and axis == self.axis else 1
        return -(-length // BLOCK) - (-length // per_byte)

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = {axis: self.bytes_along(axis, n) for axis, n in self.lengths.items()}
        return tuple(sizes.get(axis, shape[axis]) for axis in range(-len(shape), 0))

    def true_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.lengths.get(axis, shape[axis]) for axis in range(-len(shape), 0))

    def encode(self, weights: jax.Array, was_untiled: bool = False) -> jax.Array:
        """Floats -> bytes. What `decode` gives is encoded to the same values again.

        With `was_untiled`, so is what the same form without tiles gives.
        """
        blocks, axis = self._in_blocks(weights.astype(jnp.float32), lambda _: BLOCK)
        in_tiles = _coded_plain_tiles if was_untiled else _coded_tiles
        scales, codes = in_tiles(blocks, axis) if self.width else _coded(blocks, axis, self.kind)
        if self.kind == "nf4":
            codes = (_split(codes, axis, 2) << _shifts(axis, 4, 0)).sum(axis, dtype=jnp.uint8)
        stored = jnp.concatenate([scales.astype(jnp.uint8), codes], axis)
        return self._from_blocks(stored, self.stored_shape(weights.shape))

    def decode(self, stored: Any) -> Any:
        """Bytes -> fp32. A NumPy array stays on the host."""
        blocks, axis = self._in_blocks(stored, lambda axis: self.bytes_along(axis, BLOCK))
        scales, codes = _part(blocks, axis, slice(1)), _part(blocks, axis, slice(1, None))
        if self.kind == "nf4":
            codes = _joined((_part(codes, axis, None) >> _shifts(axis, 4, 0)) & 15, axis)
        if self.width:
            weights = _decoded_tiles(scales, codes, axis)
        else:
            weights = _look_up(LEVELS[self.kind], codes) * _look_up(_SCALES, scales)
        return self._from_blocks(weights, self.true_shape(stored.shape))

    def _in_blocks(self, array: Any, size: Callable[[int], int]) -> tuple[Any, int]:
        """Splits each axis of `lengths` in two. With it comes the axis within a block."""
        for axis in self.lengths:
            array = _split(array, axis, size(axis))
        return array, self.axis - bool(self.width)

    def _from_blocks(self, array: Any, shape: tuple[int, ...]) -> Any:
        for axis in reversed(self.lengths):
            array = _part(_joined(array, axis), axis, slice(shape[axis]))
        return array


def _coded(blocks: jax.Array, axis: int, kind: Kind) -> tuple[jax.Array, jax.Array]:
    """Scales and codes. A block takes the better of the two scales around its largest element."""
    nearest, costs = _tables(kind)

    def cost(scale: jax.Array) -> jax.Array:
        total = _by_share(costs, blocks, scale).sum(axis, keepdims=True)
        return total * _look_up(_SCALES**3, scale)

    largest = jnp.abs(blocks).max(axis, keepdims=True)
    above = _at_least(largest)
    level = _by_share(LEVELS[kind][nearest], largest, above)  # as that element will be stored
    above = _at_least(level * _look_up(_SCALES, above))
    below = jnp.maximum(above - 1, 0)
    scales = jnp.where(cost(below) < cost(above), below, above)
    return scales, _by_share(nearest, blocks, scales)


def _coded_tiles(blocks: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """The same for tiles, which lie along the last axis and gain their first column.

    Each scale and gain follows from a largest element that is near enough to be stored as ±1.
    So the rounded weights give the same ones again.
    """
    nearest, costs = _tables("nf4")
    largest = jnp.abs(blocks).max(axis, keepdims=True)
    top = _at_least(largest.max(-1, keepdims=True) * _GAINS[1] ** 0.5)  # the nearest
    lowest = jnp.maximum(top - _STEPS, 0)
    largest = jnp.maximum(largest, _look_up(_SCALES, lowest))
    reach = (jnp.abs(blocks) / largest).max(-1, keepdims=True)
    gains = (reach[..., None] < np.sqrt(_GAINS[1:] * _GAINS[:-1])).sum(-1, dtype=jnp.uint8)
    halves = _split(blocks * _look_up(1 / _GAINS, gains), axis, BLOCK // 2)

    def tried(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its cost, and which halves to negate: the levels are not symmetric."""
        each = _part(scale, axis, None)
        plus, minus = (_by_share(x, halves, each).sum(axis) for x in (costs, costs[::-1]))
        total = jnp.minimum(plus, minus).sum(axis, keepdims=True)
        return total * _look_up(_SCALES**3, scale), minus < plus

    # The largest block keeps the tile's scale.
    above = jnp.minimum(_at_least(largest), top)
    below = jnp.where(above == top, top, jnp.maximum(above - 1, lowest))
    (cost, signs), (cost_below, signs_below) = tried(above), tried(below)
    scales = jnp.where(cost_below < cost, below, above)
    signs = jnp.where(cost_below < cost, signs_below, signs)
    halves = jnp.where(_part(signs, axis, None), -halves, halves)
    codes = _by_share(nearest, _joined(halves, axis), scales)
    heads = top - scales + (signs << _shifts(axis, 7, 6)).sum(axis, keepdims=True, dtype=jnp.int32)
    return jnp.concatenate([top, heads], -1), jnp.concatenate([gains, codes], -1)


def _coded_plain_tiles(blocks: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Tiles without gains or signs. Each block keeps its own scale, if that is within reach."""
    scales = _coded(blocks, axis, "nf4")[0]
    top = scales.max(-1, keepdims=True)
    scales = jnp.maximum(scales, top - _STEPS)
    codes = _by_share(_tables("nf4")[0], blocks, scales)
    gains = jnp.zeros_like(codes[..., :1])
    return jnp.concatenate([top, top - scales], -1), jnp.concatenate([gains, codes], -1)


def _decoded_tiles(scales: Any, codes: Any, axis: int) -> Any:
    top, heads, gains, codes = scales[..., :1], scales[..., 1:], codes[..., :1], codes[..., 1:]
    signs = 1 - 2 * ((heads >> _shifts(axis, 7, 6)) & 1).astype(np.float32)
    scales = _part(signs * _look_up(_SCALES, top - (heads & _STEPS)), axis, None)
    halves = _split(_look_up(LEVELS["nf4"], codes) * _look_up(_GAINS, gains), axis, BLOCK // 2)
    return _joined(halves * scales, axis)


def block_axis(path: str, shape: tuple[int, ...]) -> int | None:
    """The axis for a frozen leaf's blocks: a kernel's inputs. None leaves it in the compute type.

    `shape` is without the axes that are known to count layers or experts.
    """
    sides = [axis for axis in range(-len(shape), 0) if shape[axis] >= SHORTEST_SIDE]
    if len(sides) < 2 or 0 in shape or _LEFT_WIDE.search(path):
        return None
    return max(reversed(sides[:-1]), key=shape.__getitem__)


def is_in_range(weights: jax.Array) -> jax.Array:
    return jnp.all(jnp.abs(weights.astype(jnp.float32)) <= _SCALES[-1])


def out_of_range(path: str) -> InputError:
    return InputError(
        f"precision.frozen cannot store {path!r}, which holds NaN or a number beyond "
        f"±{_SCALES[-1]:.0f}. If it is a mask, name it in precision.keep_fp32."
    )


@functools.cache
def _tables(kind: Kind) -> tuple[np.ndarray, np.ndarray]:
    """For each share of a scale, in steps of 1 / _UNIT: its code, and the cost of its error."""
    levels, reach = LEVELS[kind], _UNIT * 9 // 8
    shares = np.arange(-reach, reach + 1)
    codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, shares / _UNIT)
    # A model depends most on its large weights, so their errors count for more.
    costs = (shares - np.round(levels[codes] * _UNIT)) ** 2 * (np.abs(shares) >> 6)
    return codes.astype(np.uint8), costs.astype(np.int32)


def _by_share(table: np.ndarray, x: jax.Array, scale: jax.Array) -> jax.Array:
    shares = jnp.round(x * _look_up(_UNIT / _SCALES, scale)).astype(jnp.int32)
    return _look_up(table, shares + len(table) // 2)


def _at_least(x: jax.Array) -> jax.Array:
    return jnp.searchsorted(_SCALES, x, method="compare_all")


def _look_up(table: np.ndarray, index: Any) -> Any:
    return index.__array_namespace__().take(table, index, mode="clip")


def _shifts(axis: int, *bits: int) -> np.ndarray:
    return np.array(bits, np.uint8).reshape(-1, *[1] * (-axis - 1))


def _part(array: Any, axis: int, index: slice | None) -> Any:
    return array[..., index, *[slice(None)] * (-axis - 1)]


def _split(array: Any, axis: int, size: int) -> Any:
    """Pads an axis, which is counted from the end, and splits it into [parts, size]."""
    shape, axis = array.shape, array.ndim + axis
    if padding := -shape[axis] % size:
        widths = [(0, padding * (i == axis)) for i in range(array.ndim)]
        array = array.__array_namespace__().pad(array, widths)
    return array.reshape(*shape[:axis], -(-shape[axis] // size), size, *shape[axis + 1 :])


def _joined(array: Any, axis: int) -> Any:
    """Joins an axis with the one before it."""
    axis += array.ndim
    return array.reshape(*array.shape[: axis - 1], -1, *array.shape[axis + 1 :])
