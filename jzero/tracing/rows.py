"""Finds how each result of a loss function relates to the rows of its micro-batch.

It compares two traces, one with twice the rows of the other. An axis that doubles holds rows,
whatever reshapes and kernels it went through, and a constant that doubles counts them. That tells
`jnp.mean(x)` from `jnp.sum(x) / 8`, which a single trace cannot.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jzero.tracing import mixing
from jzero.tracing import row_rules as rules
from jzero.tracing.jaxprs import Body, Equation, Value, is_readable
from jzero.tracing.marks import ALL_ROWS
from jzero.tracing.primitives import CALLS, CHEAP, CUSTOM_DERIVATIVES, REDUCTIONS, axes_crossed
from jzero.tracing.row_rules import Cause, Form, Relation, derived, mixed

INLINED = CALLS - CUSTOM_DERIVATIVES  # what is inside these can be computed in another way
_LARGEST_READ = 4096  # a larger constant is not searched for being one number throughout


def relations(few: Body, many: Body, weights: int) -> list[Relation]:
    """Those of the outputs. `many` has twice the rows of `few`. The weights come first."""
    pairs = enumerate(zip(few.inputs, many.inputs, strict=True))
    inputs = [
        Relation(Form.FIXED, from_params=i < weights)
        if a.shape == b.shape
        else Relation(Form.ROWS, rows=a.shape[0])
        for i, (a, b) in pairs
    ]
    return _follow(few, many, inputs, in_row_loop=False)


def _follow(few: Body, many: Body, inputs: Sequence[Relation], in_row_loop: bool) -> list[Relation]:
    values, equations = _twins(few, many)
    known = dict(zip(few.inputs, inputs, strict=True))
    for value, array in few.constants.items():
        twin = values.get(value, value)
        known[value] = _constant(value, array, twin, many.constants.get(twin))
    for equation in few.equations:
        operands = [known[value] for value in equation.inputs]
        if twin_equation := equations.get(equation):
            results = _apply(equation, twin_equation, operands, in_row_loop)
        else:
            results = [_opaque(equation, operands, v, values.get(v)) for v in equation.outputs]
        known.update(zip(equation.outputs, results, strict=True))
    return [known[value] for value in few.outputs]


def _twins(few: Body, many: Body) -> tuple[dict[Value, Value], dict[Equation, Equation]]:
    """Pairs up the traces from their ends, so that they may differ in places."""
    values, equations = dict(zip(few.outputs, many.outputs, strict=True)), {}
    makers = {value: equation for equation in many.equations for value in equation.outputs}

    def outline(equation: Equation) -> tuple:
        return equation.name, len(equation.inputs), len(equation.outputs), len(equation.bodies)

    for equation in reversed(few.equations):
        twin = next((makers.get(values[v]) for v in equation.outputs if v in values), None)
        if twin and outline(twin) == outline(equation):
            equations[equation] = twin
            values.update(zip(equation.inputs, twin.inputs, strict=True))
    return values, equations


def _constant(value: Value, array: Any, twin: Value, twin_array: Any) -> Relation:
    def number(value: Value, array: Any) -> float | None:
        if array is None or not (0 < value.size <= _LARGEST_READ and is_readable(value, array)):
            return None
        flat = np.asarray(array).ravel()
        return float(flat[0]) if flat.dtype.kind != "c" and (flat == flat[0]).all() else None

    few, many = number(value, array), number(twin, twin_array)
    if few is not None and many is not None:
        return rules.constant((few, many))
    return Relation(Form.FIXED if value.shape == twin.shape else Form.ROWS)


def _opaque(
    equation: Equation, operands: Sequence[Relation], value: Value, twin: Value | None
) -> Relation:
    """A result of an operation that only one of the traces has."""
    if twin and twin.shape != value.shape:
        return derived(Form.ROWS, operands)
    if not equation.has_effects and all(x.form is Form.FIXED and x.degree == 0 for x in operands):
        return derived(Form.FIXED, operands, degree=None if twin else 0)
    return mixed(equation, operands)


def _apply(
    equation: Equation, twin: Equation, operands: list[Relation], in_row_loop: bool
) -> list[Relation]:
    name = equation.name
    if mixing.parts_rows(equation, twin, operands):
        operands = [mixing.across(operands[0], equation)]
    if rules.keeps_numbers(equation) or name == "optimization_barrier":
        return operands if len(operands) == 1 else [x.as_written(equation) for x in operands]
    if name == ALL_ROWS:
        return [dataclasses.replace(derived(Form.ROWS, operands), from_all_rows=True)]
    if name in INLINED:
        results = _follow(equation.body, twin.body, operands, in_row_loop)
        return [_placed(x, equation) for x in results]
    have_rows = [a.shape != b.shape for a, b in zip(equation.outputs, twin.outputs, strict=True)]
    if name == "scan" or (
        name in CUSTOM_DERIVATIVES and (_is_like_softmax(equation) or not all(have_rows))
    ):
        return _enclosed(equation, twin, operands, in_row_loop)
    if name == "cond" and operands[0].is_fixed:
        return _enclosed(equation, twin, operands, in_row_loop)
    if equation.has_effects:  # what a `jax.Ref` or a callback gives may come from anywhere
        unknown = [*operands, Relation(Form.FIXED, from_params=True)]
        rows = mixing.noted(derived(Form.ROWS, unknown), equation, twin, operands)
        return [rows if x else mixed(equation, unknown) for x in have_rows]
    if in_row_loop and (total := _running_total(equation, operands)):
        return [total]
    if in_row_loop and any(x.form in (Form.ROWS, Form.RUNNING) for x in operands):
        have_rows = [True] * len(have_rows)  # here a row, or a chunk of them, needs no axis
    made = {flag: _result(equation, twin, operands, flag) for flag in set(have_rows)}
    made = {flag: mixing.noted(x, equation, twin, operands) for flag, x in made.items()}
    return [made[flag] for flag in have_rows]


def _is_like_softmax(call: Equation) -> bool:
    """Whether it reduces an axis, which may be that of the rows, and is no kernel or layer."""
    return call.names <= CHEAP and not call.names.isdisjoint(REDUCTIONS)


def _placed(x: Relation, call: Equation) -> Relation:
    """Blames `call` for what has no line of the user's, since it is in a function of JAX's."""

    def placed(causes: Sequence[Cause]) -> tuple[Cause, ...]:
        return tuple((text, each if each.place else call) for text, each in causes)

    causes = [*x.statistics, *x.mixing, *filter(None, [x.flaw])]
    if all(each.place for each in (*x.divisions, *(each for _, each in causes))):
        return x
    return dataclasses.replace(
        x,
        flaw=x.flaw and placed([x.flaw])[0],
        divisions=tuple(each if each.place else call for each in x.divisions),
        statistics=placed(x.statistics),
        mixing=placed(x.mixing),
    )


def _result(
    equation: Equation, twin: Equation, operands: list[Relation], has_rows: bool
) -> Relation:
    pairs = list(zip(equation.inputs, twin.inputs, strict=True))
    growths = {b.size / max(a.size, 1) for a, b in pairs if a.shape != b.shape}
    if has_rows and _ranks_rows(equation, twin, operands):
        return mixed(equation, operands)
    if has_rows:
        mixes = equation.name in ("reduce_sum", "dot_general") and _terms(equation) != _terms(twin)
        return derived(Form.ROWS, operands) if mixes else rules.with_rows(equation, operands)
    if not growths:
        return rules.without_rows(equation, operands)
    # Not a sum over pairs of rows, or over all but one.
    if growths == {2} or any(x.from_all_rows for x in operands):
        return rules.over_rows(equation, operands)
    return mixed(equation, operands)


def _ranks_rows(equation: Equation, twin: Equation, operands: list[Relation]) -> bool:
    """Whether it sorts along the rows or picks from what is so sorted, as hard mining does."""
    if equation.name not in ("sort", "top_k"):
        is_part = equation.name in ("slice", "rev") and operands[0].form is Form.MIXED
        return is_part and bool(operands[0].statistics)
    (axis,) = axes_crossed(equation.name, equation.params)
    return equation.inputs[0].shape[axis] != twin.inputs[0].shape[axis]


def _terms(equation: Equation) -> list[int]:
    """The lengths of the axes that a sum or a matmul adds up."""
    return [equation.inputs[0].shape[axis] for axis in axes_crossed(equation.name, equation.params)]


def _running_total(equation: Equation, operands: list[Relation]) -> Relation | None:
    """`total + part` in a loop over the rows. A total has no degree before its first part."""
    if equation.name not in ("add", "sub"):
        return None
    total, part = (
        operands[::-1] if equation.name == "add" and _is_running(operands[1]) else operands
    )
    is_part = part.is_fixed or (part.form is Form.ROWS and not part.maker)
    if not (_is_running(total) and is_part and total.degree in (None, part.degree)):
        return None
    # Its operand is the carry that it started from.
    return derived(Form.RUNNING, operands, degree=part.degree, operands=total.operands or (total,))


def _is_running(x: Relation) -> bool:
    return x.form is Form.RUNNING


def _enclosed(
    equation: Equation, twin: Equation, operands: list[Relation], in_row_loop: bool
) -> list[Relation]:
    """A scan, a `cond` or a custom derivative. No count can change inside, but sums come out."""

    def run(few: Body, many: Body, inputs: Sequence[Relation], by_row: bool) -> list[Relation]:
        if (len(few.inputs), len(few.outputs)) != (len(many.inputs), len(many.outputs)):
            return [mixed(equation, inputs)] * len(few.outputs)
        results = _follow(few, many, inputs, by_row)
        return [_placed(x, equation).as_written(equation) for x in results]

    operands = [x.as_written(equation) for x in operands]
    if equation.name != "scan":
        inputs, bodies = operands[equation.name == "cond" :], equation.bodies
        each = [run(*pair, inputs, in_row_loop) for pair in zip(bodies, twin.bodies, strict=True)]
        steering = operands[: equation.name == "cond"]
        return [_either(equation, choices, steering) for choices in zip(*each, strict=True)]

    consts, carried = equation.scan_arity
    before, first, xs = operands[:consts], operands[consts:][:carried], operands[consts + carried :]
    growth = twin.params["length"] / max(equation.params["length"], 1)
    carry = list(first)
    if over_rows := growth != 1:
        xs = [x if x.form is Form.ROWS else derived(Form.ROWS, [x]) for x in xs]
        carry = [derived(Form.RUNNING, [x], degree=None) for x in first]
    while True:  # until a round tells nothing new of the carry
        results = run(equation.body, twin.body, before + carry + xs, in_row_loop or over_rows)
        pairs = zip(carry, results, strict=False)
        later = [
            derived(Form.RUNNING, pair, degree=None) if over_rows else _either(equation, pair)
            for pair in pairs
        ]
        if list(map(_summary, later)) == list(map(_summary, carry)):
            break
        carry = later
    if not over_rows:
        return carry + results[carried:]

    def total(i: int) -> Relation:
        start, end = first[i], results[i]
        if equation.outputs[i].shape != twin.outputs[i].shape:
            return derived(Form.ROWS, [end])
        if end.from_all_rows:
            return derived(Form.JOINED, [end])
        if growth == 2 and start.is_zero and _is_running(end) and end.operands == (carry[i],):
            return mixing.across(derived(Form.SUM, [end], degree=(end.degree or 0) + 1), equation)
        return mixing.across(mixed(equation, [end]), equation)

    ys = [y if y.form is Form.ROWS else derived(Form.ROWS, [y]) for y in results[carried:]]
    flags = zip(ys, mixing.carried_over(equation, twin), strict=True)
    ys = [mixing.across(y, equation) if flag and not y.from_all_rows else y for y, flag in flags]
    return [*map(total, range(carried)), *ys]


def _either(
    cause: Equation, choices: Sequence[Relation], also: Sequence[Relation] = ()
) -> Relation:
    """What holds of a value that is any of `choices`."""
    if len(choices) == 1 and not also:
        return choices[0]
    sources, numbers = [*choices, *also], {x.numbers for x in choices}
    forms = {x.form for x in choices} - {Form.FIXED} or {Form.FIXED}
    degrees = {x.degree for x in choices if not x.is_zero} or {0}
    degree = degrees.pop() if len(degrees) == 1 else None
    if forms == {Form.FIXED}:
        same = numbers.pop() if len(numbers) == 1 else None
        return derived(Form.FIXED, sources, degree=degree, numbers=same)
    if Form.ROWS in forms:
        return derived(Form.ROWS, sources, degree=degree or 0)
    if forms in ({Form.SUM}, {Form.JOINED}) and degree is not None:
        return derived(forms.pop(), sources, degree=degree)
    return mixed(cause, sources)


def _summary(x: Relation) -> tuple:
    sources = x.from_params, x.from_all_rows, x.from_statistic, x.from_other_rows
    return x.form, x.degree, x.numbers, *sources, {*x.statistics}, {*x.mixing}
