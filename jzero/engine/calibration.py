"""Runs a model on a sample, and quantises each frozen matrix for the inputs that it meets there.

The trace runs one operation at a time on one device, with the rounded weights and with the exact
ones. A weight is read only when an operation needs its values, so the device holds about one layer.
A matrix is rounded at its first matmul, or after the scan whose every round reads it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jzero.chain.chain import Chain
from jzero.chain.loss import as_terms
from jzero.engine import batches
from jzero.engine.host import to_host
from jzero.errors import InputError, warn
from jzero.models import objectives
from jzero.paths import PyTree
from jzero.sharding.batch import unwrapped
from jzero.sharding.error_feedback import encoded_for, moments_of
from jzero.sharding.layout import Layout
from jzero.sharding.pieces import Box, Streamed, slices, whole
from jzero.sharding.quantised import Quantised, is_in_range, out_of_range
from jzero.sharding.quantised_pieces import decoded, encoded, read
from jzero.tracing.annotations import unannotated
from jzero.tracing.jaxprs import Body, Equation
from jzero.tracing.primitives import CALLS

Source = np.ndarray | Streamed
_UNCHANGING = frozenset(["copy", "name", "stop_gradient"])


def calibrated(
    chain: Chain, layout: Layout, leaves: Sequence[Source], batch: PyTree
) -> list[Source]:
    """`leaves`, with the quantised ones rounded already, so that they are stored as they are."""
    teacher = objectives.streamed_by(chain)  # no checkpoint holds it, so a resume would differ
    forms = {
        leaf: param.quantised
        for leaf, param in enumerate(layout.tensors)
        if param.quantised and param.path not in teacher
    }
    if not forms:
        raise InputError(
            "Calibration is for the model's own quantised weights, but it has none. Set "
            "precision.frozen and freeze some matrices, or leave the calibration out."
        )
    batch, rows = batches.checked(batch)
    if not rows or any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(batch)):
        raise InputError("The batch for the calibration has no rows of data. Give it some.")
    # Off any mesh. A scalar keeps its weak type.
    batch = jax.tree.map(lambda x: to_host(x) if x.ndim else x, unwrapped(batch))
    chain.check_batch(batch)
    weights = [
        _Weight(i, whole(shape := param.true_shape), tuple(range(len(shape))), param.compute_dtype)
        for i, param in enumerate(layout.tensors)
    ]
    shapes = [jax.ShapeDtypeStruct(p.true_shape, p.compute_dtype) for p in layout.tensors]
    given = batch, jax.random.key(0)
    loss = unannotated(lambda *args: as_terms(chain(*args)))
    body, _ = Body.of(loss, layout.tree.unflatten(shapes), *given)
    run = _Calibration([param.path for param in layout.tensors], leaves, forms)
    run(body.without_logging(), [*weights, *(_Both(x, x) for x in jax.tree.leaves(given))])
    return run.results()


@dataclasses.dataclass(frozen=True)
class _Both:
    """A value in the model as it is rounded so far, and in the exact one."""

    rounded: Any
    exact: Any

    def __getitem__(self, row: int) -> "_Both":
        return _Both(self.rounded[row], self.exact[row])


def _on_both(fn: Callable[..., Sequence[Any]], args: Sequence[_Both]) -> list[_Both]:
    return list(map(_Both, fn(*(x.rounded for x in args)), fn(*(x.exact for x in args))))


@dataclasses.dataclass(frozen=True)
class _Weight:
    """Stands for a `box` of a parameter that is not read yet. It shows these `axes`, in order."""

    leaf: int
    box: Box
    axes: tuple[int, ...]
    dtype: np.dtype

    def within(self, axis: int, start: int, stop: int) -> "_Weight":
        box = list(self.box)
        box[self.axes[axis]] = box[self.axes[axis]][start:stop]
        return dataclasses.replace(self, box=tuple(box))

    def without(self, *axes: int) -> "_Weight":
        kept = tuple(own for i, own in enumerate(self.axes) if i not in axes)
        return dataclasses.replace(self, axes=kept)

    def __getitem__(self, row: int) -> "_Weight":
        return self.within(0, row, row + 1).without(0)

    def shown(self, values: Any) -> jax.Array:
        """The values of its box, as the model sees them."""
        dropped = tuple(axis for axis in range(len(self.box)) if axis not in self.axes)
        values = jnp.transpose(values, (*dropped, *self.axes))
        return values.reshape(values.shape[len(dropped) :]).astype(self.dtype)


def _views(equation: Equation, weight: _Weight) -> list[_Weight] | None:
    """The results of an equation that only casts, transposes or takes parts of a weight."""
    name, params = equation.name, equation.params
    if name in _UNCHANGING:
        return [weight]
    if name == "convert_element_type" and jnp.issubdtype(params["new_dtype"], jnp.floating):
        return [dataclasses.replace(weight, dtype=params["new_dtype"])]
    if name == "transpose":
        axes = tuple(weight.axes[axis] for axis in params["permutation"])
        return [dataclasses.replace(weight, axes=axes)]
    if name == "squeeze":
        return [weight.without(*params["dimensions"])]
    if name == "unstack":
        axis, rows = params["axis"], range(len(equation.outputs))
        return [weight.within(axis, row, row + 1).without(axis) for row in rows]
    if name == "slice" and set(params["strides"] or ()) <= {1}:
        ends = zip(params["start_indices"], params["limit_indices"], strict=True)
        for axis, (start, stop) in enumerate(ends):
            weight = weight.within(axis, start, stop)
        return [weight]
    return None


class _Calibration:
    """Runs equations, and keeps the bytes of each matrix in `forms` that it multiplies by."""

    def __init__(
        self, paths: Sequence[str], leaves: Sequence[Source], forms: dict[int, Quantised]
    ) -> None:
        self._paths, self._leaves, self._forms = paths, leaves, forms
        self._stored, self._is_done = dict[int, np.ndarray](), dict[int, np.ndarray]()
        for leaf, form in forms.items():
            shape = leaves[leaf].shape
            matrices = [
                1 if axis in form.lengths else n for axis, n in enumerate(shape, -len(shape))
            ]
            self._stored[leaf] = np.zeros(form.stored_shape(shape), np.uint8)
            self._is_done[leaf] = np.zeros(matrices, bool)
        self._moments = dict[tuple[int, Box], jax.Array]()  # of those that wait to be rounded
        self._in_loops = frozenset[int]()  # the leaves that each round of a running scan reads

    def results(self) -> list[Source]:
        leaves, missed = list(self._leaves), []
        for leaf, form in self._forms.items():
            stored, is_done = self._stored[leaf], self._is_done[leaf]
            if is_done.all():
                leaves[leaf] = decoded(stored, form)
                continue
            missed.append(path := self._paths[leaf])
            if is_done.any():  # otherwise the store quantises it, shard by shard
                plain = encoded(leaves[leaf], form, path)
                leaves[leaf] = decoded(np.where(is_done, stored, plain), form)
        if missed:
            warn(
                f"The calibration finds no plain matmul for some or all of {', '.join(missed[:3])}"
                f"{' and others' * (len(missed) > 3)}. Those weights are rounded without it."
            )
        return leaves

    def __call__(self, body: Body, args: Sequence[Any]) -> list[Any]:
        return body.run(args, self._apply, lambda _, x: _Both(x, x))

    def _apply(self, equation: Equation, operands: list[Any]) -> Sequence[Any]:
        places = [i for i, x in enumerate(operands) if isinstance(x, _Weight)]
        if not places:
            return _on_both(equation, operands)
        if equation.name in CALLS:
            return self(equation.body, operands)
        if equation.name == "scan" and equation.params["length"]:
            return self._scan(equation, operands)
        if views := _views(equation, operands[places[0]]):
            return views
        if equation.name == "dot_general" and len(places) == 1:
            self._record(equation, operands, places[0])
            self._round_waiting()
        return _on_both(equation, list(map(self._read, operands)))

    def _scan(self, scan: Equation, operands: list[Any]) -> list[Any]:
        (consts, carried), outside = scan.scan_arity, self._in_loops
        self._in_loops |= {x.leaf for x in operands[:consts] if isinstance(x, _Weight)}
        carry, ys = operands[consts : consts + carried], []
        order = slice(None, None, -1 if scan.params["reverse"] else 1)
        for row in range(scan.params["length"])[order]:
            xs = [x[row] for x in operands[consts + carried :]]
            results = self(scan.body, [*operands[:consts], *carry, *xs])
            carry = results[:carried]
            ys.append([self._read(y) for y in results[carried:]])
        self._in_loops = outside
        self._round_waiting()
        stacks = (_on_both(lambda *y: [jnp.stack(y)], y)[0] for y in zip(*ys[order], strict=True))
        return [*carry, *stacks]

    def _record(self, matmul: Equation, operands: list[Any], place: int) -> None:
        """Adds up the inputs' moments, if the matmul sums over an unrounded weight's blocks."""
        weight, (summed, (batch, _)) = operands[place], matmul.params["dimension_numbers"]
        at = self._place(weight.leaf, weight.box)
        if at is None or batch or self._is_done[weight.leaf][at].all():
            return
        axes = [weight.axes[axis] - len(weight.box) for axis in summed[place]]
        if axes == [self._forms[weight.leaf].axis]:
            inputs, key = operands[1 - place], (weight.leaf, weight.box)
            new = moments_of(inputs.rounded, inputs.exact, *summed[1 - place])
            self._moments[key] = self._moments.get(key, 0) + new

    def _round_waiting(self) -> None:
        for leaf, box in [key for key in self._moments if key[0] not in self._in_loops]:
            moments, path = self._moments.pop((leaf, box)), self._paths[leaf]
            values = jnp.asarray(read(self._leaves[leaf], [box])[0][1])
            stored = encoded_for(values, moments, self._forms[leaf])
            # Processes may differ in the last bit of a sum, so all take the first one's bytes.
            found = stored, is_in_range(values), jnp.isfinite(moments).all()
            stored, fits, is_finite = multihost_utils.broadcast_one_to_all(found)
            if not fits:
                raise out_of_range(path)
            if not is_finite:
                raise InputError(
                    f"In the calibration, the inputs of {path!r} are not finite. "
                    "Look for NaN in that batch, or for an overflow of precision.dtype."
                )
            at = self._place(leaf, box)
            self._stored[leaf][at], self._is_done[leaf][at] = stored, True

    def _place(self, leaf: int, box: Box) -> Any:
        """The index of a box's bytes, if it is quantised and has all of the blocks' axes."""
        form, index = self._forms.get(leaf), list(slices(box)[:-1])
        if form is None or any(len(box[axis]) < n for axis, n in form.lengths.items()):
            return None
        for axis in form.lengths:
            index[axis] = slice(None)
        return tuple(index)

    def _read(self, x: _Weight | _Both) -> _Both:
        if isinstance(x, _Both):
            return x
        exact = x.shown(read(self._leaves[x.leaf], [x.box])[0][1])
        if (at := self._place(x.leaf, x.box)) and self._is_done[x.leaf][at].all():
            return _Both(x.shown(self._forms[x.leaf].decode(self._stored[x.leaf][at])), exact)
        return _Both(exact, exact)
