"""Finds where a row's loss depends on the other rows, as in `w / w.max()` or a softmax over them.

Before a layer, that is a batch statistic of the model's, which follows the micro-batch by design.
So only what happens after the last layer on its way to the loss is kept.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jzero.tracing.jaxprs import Equation
from jzero.tracing.primitives import MATMULS, axes_crossed
from jzero.tracing.row_rules import Cause, Form, Relation, merged

_ACROSS, _ORDER = "{} across the rows", "{} of the rows"
# Without rows in their result, these hold the rows in a buffer of a fixed size.
_BUFFERS = {"concatenate", "dynamic_update_slice", "pad", "scatter"}
_MOVED = {"custom_vjp_call": 0, "gather": 0, "scatter": 2, "scatter-add": 2}  # which operand
_EXPERTS = str(Path(__file__).parents[1] / "mixture")


def noted(
    result: Relation, equation: Equation, twin: Equation, operands: Sequence[Relation]
) -> Relation:
    """`result`, with what `equation` adds to its `statistics` and `mixing`, or takes away."""
    is_mixed = result.form is Form.ROWS and result.mixing
    if is_mixed and (_is_layer(equation, operands) or _puts_back(result, equation, operands)):
        return dataclasses.replace(result, mixing=())
    if not any(x.from_all_rows for x in operands) and _crosses_rows(result, equation, twin):
        return across(result, equation)
    return result


def across(result: Relation, cause: Equation) -> Relation:
    """`result`, which `cause` makes of several rows."""
    new = ((_ORDER if cause.name == "sort" else _ACROSS, cause),)
    if result.form is Form.ROWS:
        return dataclasses.replace(result, mixing=merged([result.mixing, new]))
    return dataclasses.replace(result, statistics=merged([result.statistics, new]))


def parts_rows(equation: Equation, twin: Equation, operands: Sequence[Relation]) -> bool:
    """Whether it cuts the rows' results into stretches, as to compare two halves of the batch.

    To take every other row is right, and so is to part two arrays that the loss has joined.
    """
    if equation.name not in ("slice", "split", "reshape") or not operands[0].from_params:
        return False
    rows, before, after = operands[0].rows, equation.inputs[0].shape, equation.outputs[0].shape
    if before[:1] != (rows,) or twin.inputs[0].shape[:1] != (2 * rows,):
        return False
    twice = twin.outputs[0].shape
    if equation.name == "reshape":  # to [stretches, the rows of each, ...]
        has_stretches = len(after) > 1 and after[:1] == twice[:1] != (1,)
        return has_stretches and len(twice) > 1 and after[1] < min(rows, twice[1])
    is_strided = (equation.params.get("strides") or [1])[0] > 1
    return after[0] < min(rows, twice[0]) and not is_strided


def is_dispatch(cause: Cause) -> bool:
    """Whether it is how `jzero.experts` sorts tokens, which changes no token's result."""
    return cause[1].place.startswith(_EXPERTS)


def carried_over(scan: Equation, twin: Equation) -> list[bool]:
    """For each stacked result of a scan over the rows, whether it depends on earlier rows."""
    (consts, carried), body = scan.scan_arity, scan.body

    def downstream(sources: list[bool]) -> list[bool]:
        return body.run(sources, lambda e, xs: [any(xs)] * len(e.outputs), lambda *_: False)

    have_rows = [a.shape != b.shape for a, b in zip(scan.inputs, twin.inputs, strict=True)]
    # Neither a counter nor a key holds anything of the rows. A buffer keeps them apart.
    pairs = zip(downstream(have_rows), have_rows[consts : consts + carried], strict=False)
    holds = [is_reached and not is_buffer for is_reached, is_buffer in pairs]
    sources = [False] * consts + holds + [False] * (len(have_rows) - consts - carried)
    return downstream(sources)[carried:]


def _is_layer(equation: Equation, operands: Sequence[Relation]) -> bool:
    """Whether it reads weights. A lone number, such as a temperature, makes no layer."""

    def is_weight(x: Relation) -> bool:
        # A device's own experts are picked by its index, of which nothing is known.
        is_fixed = x.form is Form.FIXED or (x.form is Form.MIXED and not x.statistics)
        return is_fixed and (x.from_params or equation.name in MATMULS)

    return any(is_weight(x) and v.size > 1 for x, v in zip(operands, equation.inputs, strict=True))


def _puts_back(result: Relation, equation: Equation, operands: Sequence[Relation]) -> bool:
    """Whether it may move all that was sorted to its old place, as a mixture of experts does."""
    if equation.name not in _MOVED or not operands[_MOVED[equation.name]].from_other_rows:
        return False
    picks_some = any(cause.name in ("slice", "top_k") for _, cause in result.mixing)
    return any(text == _ORDER for text, _ in result.mixing) and not picks_some


def _crosses_rows(result: Relation, equation: Equation, twin: Equation) -> bool:
    pairs = list(zip(equation.inputs, twin.inputs, strict=True))
    if all(few.shape == many.shape for few, many in pairs):
        return False
    if result.form is not Form.ROWS:
        return equation.name not in _BUFFERS
    (few, many), axes = pairs[0], axes_crossed(equation.name, equation.params)
    is_alike = len(few.shape) == len(many.shape)
    return is_alike and any(few.shape[axis] != many.shape[axis] for axis in axes)
