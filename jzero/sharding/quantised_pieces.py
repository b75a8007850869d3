"""Quantises and widens the pieces of a tensor as they are read, one layer at a time."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jzero.errors import warn
from jzero.sharding.pieces import Box, Piece, Streamed, copy, shape_of, slices, whole
from jzero.sharding.quantised import BLOCK, Quantised, is_in_range, out_of_range

_AT_ONCE = 2**23  # elements that the device quantises in one call


def encoded(
    source: Streamed | np.ndarray, form: Quantised, path: str, was_untiled: bool = False
) -> Streamed:
    """The bytes of `source`. Filling some pieces of them reads only the blocks that those touch."""

    def fill(targets: Sequence[Piece]) -> None:
        for layer in _by_layer(targets, form):
            boxes = [_blocks_of(box, form, in_bytes=True)[0] for box, _ in layer]
            for piece, target in zip(read(source, boxes), layer, strict=True):
                for part in _encoded_parts(piece, form, path, was_untiled):
                    copy(part, target)

    return Streamed(form.stored_shape(source.shape), np.dtype("uint8"), fill)


def decoded(source: Streamed | np.ndarray, form: Quantised) -> Streamed:
    """The inverse of `encoded`, in fp32."""

    def fill(targets: Sequence[Piece]) -> None:
        for layer in _by_layer(targets, form):
            boxes = [_blocks_of(box, form) for box, _ in layer]
            stored = read(source, [box for _, box in boxes])
            for (box, _), (_, array), target in zip(boxes, stored, layer, strict=True):
                copy((box, _for(box, form).decode(array)), target)

    return Streamed(form.true_shape(source.shape), np.dtype("float32"), fill)


def read(source: Streamed | np.ndarray, boxes: Sequence[Box]) -> list[Piece]:
    """Those boxes of a tensor, on the host."""
    if isinstance(source, np.ndarray):
        return [(box, source[slices(box)]) for box in boxes]
    source.fill(pieces := [(box, np.empty(shape_of(box), source.dtype)) for box in boxes])
    return pieces


def _by_layer(pieces: Sequence[Piece], form: Quantised) -> list[list[Piece]]:
    layers = collections.defaultdict[int, list[Piece]](list)
    for box, array in pieces:
        if form.axis == -len(box):
            layers[0].append((box, array))
            continue
        for row, layer in enumerate(box[0]):
            layers[layer].append(((range(layer, layer + 1), *box[1:]), array[row : row + 1]))
    return list(layers.values())


def _blocks_of(box: Box, form: Quantised, in_bytes: bool = False) -> tuple[Box, Box]:
    """The whole blocks or tiles that `box` touches, as weights and as bytes."""
    wide, stored = list(box), list(box)
    for axis, length in form.lengths.items():
        size = form.bytes_along(axis, BLOCK) if in_bytes else BLOCK
        ends = box[axis].start // size * BLOCK, min(-(-box[axis].stop // size) * BLOCK, length)
        wide[axis], stored[axis] = range(*ends), range(*(form.bytes_along(axis, x) for x in ends))
    return tuple(wide), tuple(stored)


def _encoded_parts(piece: Piece, form: Quantised, path: str, was_untiled: bool) -> Iterator[Piece]:
    (box, array), shape = piece, piece[1].shape
    length = shape[form.axis]
    step = BLOCK * max(_AT_ONCE * length // (BLOCK * math.prod(shape)), 1)
    for start in range(0, length, step):
        within = _along(whole(shape), form, range(length)[start : start + step])
        part = _along(box, form, box[form.axis][start : start + step])
        weights, of_part = array[slices(within)], _for(part, form)
        stored, fits = jax.device_get(_encode(weights, of_part, was_untiled))
        if not fits:
            raise out_of_range(path)
        if was_untiled and not np.array_equal(of_part.decode(stored), weights):
            warn(
                f"{path!r} was saved in nf4 without tiles. Some of its blocks are over 200 times "
                "smaller than their tile's largest, so they are rounded again. To keep them as "
                "they are, restore without precision.frozen."
            )
        yield _blocks_of(part, form)[1], stored


@functools.partial(jax.jit, static_argnums=(1, 2))
def _encode(weights: jax.Array, form: Quantised, was_untiled: bool) -> tuple[jax.Array, jax.Array]:
    return form.encode(weights, was_untiled), is_in_range(weights)


def _for(box: Box, form: Quantised) -> Quantised:
    return Quantised(form.kind, form.axis, len(box[form.axis]), form.width and len(box[-1]))


def _along(box: Box, form: Quantised, span: range) -> Box:
    return (*box[: form.axis], span, *box[form.axis + 1 :])
