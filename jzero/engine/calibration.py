"""Runs a model on a sample, and quantises each frozen matrix for the inputs that it meets there.

The trace runs one operation at a time on one device. A weight is read only when an operation needs
its values, so the device holds about one layer. Later layers see the rounding of earlier ones.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jzero.chain.chain import Chain
from jzero.chain.loss import as_terms
from jzero.engine import batches
from jzero.errors import InputError, warn
from jzero.paths import PyTree
from jzero.sharding.batch import unwrapped
from jzero.sharding.error_feedback import encoded_for
from jzero.sharding.layout import Layout
from jzero.sharding.pieces import Box, Streamed, slices, whole
from jzero.sharding.quantised import is_in_range, out_of_range
from jzero.sharding.quantised_pieces import decoded, read
from jzero.tracing.annotations import unannotated
from jzero.tracing.jaxprs import Body, Equation
from jzero.tracing.primitives import CALLS

Source = np.ndarray | Streamed
_UNCHANGING = frozenset(["copy", "name", "stop_gradient"])


def calibrated(
    chain: Chain, layout: Layout, leaves: Sequence[Source], batch: PyTree
) -> list[Source]:
    """`leaves`, with the quantised ones rounded already, so that they are stored as they are."""
    if not any(param.quantised for param in layout.tensors):
        raise InputError(
            "Calibration is for quantised weights, but there are none. Set precision.frozen and "
            "freeze some matrices, or leave the calibration out."
        )
    batch, rows = batches.checked(batch)
    if not rows:
        raise InputError("The batch for the calibration has no rows. Give it some, such as 64.")
    chain.check_batch(batch := unwrapped(batch))
    weights = [
        _Weight(i, whole(shape := param.true_shape), tuple(range(len(shape))), param.compute_dtype)
        for i, param in enumerate(layout.tensors)
    ]
    shapes = [jax.ShapeDtypeStruct(p.true_shape, p.compute_dtype) for p in layout.tensors]
    given = batch, jax.random.key(0)
    loss = unannotated(lambda *args: as_terms(chain(*args)))
    body, _ = Body.of(loss, layout.tree.unflatten(shapes), *given)
    run = _Calibration(layout, leaves)
    body.without_logging().run([*weights, *jax.tree.leaves(given)], run.apply)
    return run.results()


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
    """Runs equations, and keeps the bytes of each quantised matrix that it multiplies by."""

    def __init__(self, layout: Layout, leaves: Sequence[Source]) -> None:
        self._params, self._leaves = layout.tensors, leaves
        self._stored, self._is_done = dict[int, np.ndarray](), dict[int, np.ndarray]()
        for leaf, param in enumerate(self._params):
            if form := param.quantised:
                self._stored[leaf] = np.zeros(form.stored_shape(param.true_shape), np.uint8)
                axes = enumerate(param.true_shape, -len(param.true_shape))
                matrices = [1 if axis in form.lengths else n for axis, n in axes]
                self._is_done[leaf] = np.zeros(matrices, bool)

    def results(self) -> list[Source]:
        leaves, missed = list(self._leaves), []
        for leaf, param in enumerate(self._params):
            if param.quantised and self._is_done[leaf].all():
                leaves[leaf] = decoded(self._stored[leaf], param.quantised)
            elif param.quantised:
                missed.append(param.path)
        if missed:
            warn(
                f"The calibration finds no plain matmul for {', '.join(missed[:3])}"
                f"{' and others' * (len(missed) > 3)}, so those are rounded without it."
            )
        return leaves

    def apply(self, equation: Equation, operands: list[Any]) -> Sequence[Any]:
        places = [i for i, x in enumerate(operands) if isinstance(x, _Weight)]
        if not places:
            return equation(*operands)
        if equation.name in CALLS:
            return equation.body.run(operands, self.apply)
        if equation.name == "scan" and equation.params["length"]:
            return self._scan(equation, operands)
        if views := _views(equation, operands[places[0]]):
            return views
        if equation.name == "dot_general" and len(places) == 1:
            self._round(equation, operands, places[0])
        return equation(*map(self._read, operands))

    def _scan(self, scan: Equation, operands: list[Any]) -> list[Any]:
        consts, carried = scan.scan_arity
        carry, ys = operands[consts : consts + carried], []
        order = slice(None, None, -1 if scan.params["reverse"] else 1)
        for row in range(scan.params["length"])[order]:
            xs = [x[row] for x in operands[consts + carried :]]
            results = scan.body.run([*operands[:consts], *carry, *xs], self.apply)
            carry = results[:carried]
            ys.append([self._read(y) for y in results[carried:]])
        return [*carry, *(jnp.stack(each) for each in zip(*ys[order], strict=True))]

    def _round(self, matmul: Equation, operands: list[Any], place: int) -> None:
        """Quantises the weight of a matmul that sums over its blocks. Its first use decides."""
        weight, inputs = operands[place], operands[1 - place]
        param, (summed, (batch, _)) = self._params[weight.leaf], matmul.params["dimension_numbers"]
        form, at = param.quantised, self._place(weight)
        if form is None or at is None or batch or self._is_done[weight.leaf][at].all():
            return
        if [weight.axes[axis] - len(weight.box) for axis in summed[place]] != [form.axis]:
            return
        values = jnp.asarray(read(self._leaves[weight.leaf], [weight.box])[0][1])
        inputs = jnp.moveaxis(inputs, summed[1 - place][0], -1).reshape(-1, form.length)
        found = encoded_for(values, inputs, form), is_in_range(values), jnp.isfinite(inputs).all()
        # Processes may differ in the last bit of a sum, so all take the first one's bytes.
        stored, fits, is_finite = multihost_utils.broadcast_one_to_all(found)
        if not fits:
            raise out_of_range(param.path)
        if not is_finite:
            raise InputError(
                f"In the calibration, the inputs of {param.path!r} are not finite. "
                "Look for NaN in that batch, or for an overflow of precision.dtype."
            )
        self._stored[weight.leaf][at], self._is_done[weight.leaf][at] = stored, True

    def _place(self, weight: _Weight) -> Any:
        """The index of a quantised weight's bytes, if its box has all of the blocks' axes."""
        form, index = self._params[weight.leaf].quantised, list(slices(weight.box)[:-1])
        if form is None or any(len(weight.box[axis]) < n for axis, n in form.lengths.items()):
            return None
        for axis in form.lengths:
            index[axis] = slice(None)
        return tuple(index)

    def _read(self, x: Any) -> Any:
        if not isinstance(x, _Weight):
            return x
        form, at = self._params[x.leaf].quantised, self._place(x)
        if form and at and self._is_done[x.leaf][at].all():
            return x.shown(form.decode(self._stored[x.leaf][at]))
        return x.shown(read(self._leaves[x.leaf], [x.box])[0][1])
