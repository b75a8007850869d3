"""How a value of one micro-batch relates to the same value of the whole batch, rule by rule.

Let the batch be N micro-batches. On the whole batch, a value of degree d would be N**d times as
large: a mean has degree 0, a sum over the rows 1, and so has the number of rows. The average over
the micro-batches is right for a sum of degree 0, and for nothing else.

A sum that no parameter affects is a count. The engine can add it up before the step, so arithmetic
on counts is exact, and so is a sum that it scales. What such a value takes is noted in `operands`.
"""

import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp

from jzero.tracing.jaxprs import Equation
from jzero.tracing.marks import CUT

_ALL, _FIRST = slice(None), slice(1)
_PRODUCTS = {"mul", "div", "dot_general"}
_ONE_OPERAND = """cumsum dynamic_slice gather neg reduce_sum rev slice split stop_gradient tile
    unstack"""
# The operands in which each is linear. Any others are indices or a predicate.
_LINEAR = (
    dict.fromkeys([*_PRODUCTS, "add", "add_any", "sub", "concatenate", "stack", "pad"], _ALL)
    | dict.fromkeys(_ONE_OPERAND.split(), _FIRST)
    | {"select_n": slice(1, None), "dynamic_update_slice": slice(2)}
    | dict.fromkeys(["scatter", "scatter-add"], slice(0, 3, 2))
)
_COMPARISONS = "eq", "ne", "ge", "gt", "le", "lt"
_TESTS = {*_COMPARISONS, "and", "or", "not"}
_GUARDS = {*_TESTS, "max", "min", "clamp"}
_SAME_NUMBERS = f"""broadcast_in_dim copy device_put expand_dims name pvary reshape reshard
    sharding_constraint squeeze transpose {CUT}""".split()
_FOLDED: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *_COMPARISONS)},
    "div": operator.truediv,
    "max": max,
    "min": min,
    "select_n": lambda which, *cases: cases[int(which)],
}

Cause = tuple[str, Equation]  # a text with a place for the equation's name


class Form(enum.Enum):
    FIXED = "owes nothing to what the rows hold: a weight, a constant, a whole leaf"
    ROWS = "has a part for each row. Batch statistics in it belong to the micro-batch"
    SUM = "adds up a part from each row"
    COUNT = "is a function of counts"
    RUNNING = "is the total so far, in a loop over the rows"
    JOINED = "comes from jzero.all_rows, and so from the whole batch already"
    MIXED = "depends on the rows in any other way"


@dataclasses.dataclass(frozen=True, eq=False)
class Relation:
    """What is known of one value."""

    form: Form
    degree: int | None = 0  # None for a fixed value that follows the rows by no power
    numbers: tuple[float, float] | None = None  # a constant's, with some rows and twice as many
    from_params: bool = False
    from_all_rows: bool = False
    from_statistic: bool = False  # a count has gone into it as the micro-batch's own
    from_other_rows: bool = False  # a row's part depends on the others, as after `x - x.mean()`
    # Unless a factor of N**degree gives the whole batch's value, `maker` must run again, on that of
    # each of its `operands`. One that is None stays as written.
    maker: Equation | None = None
    operands: tuple["Relation | None", ...] = ()
    sums_rows: bool = False  # `maker` does
    divisions: tuple[Equation, ...] = ()  # by counts
    flaw: Cause | None = None  # what makes it, or a term of it, no mean over rows
    # Operations across the rows. Once a row uses the micro-batch's result of one, it is `mixing`.
    statistics: tuple[Cause, ...] = ()
    mixing: tuple[Cause, ...] = ()
    rows: int = 0  # of the smaller trace, if it is made from them

    @property
    def is_zero(self) -> bool:
        return self.numbers == (0, 0)

    @property
    def is_plain_sum(self) -> bool:
        return self.form is Form.SUM and not self.maker

    @property
    def is_fixed(self) -> bool:
        return self.form is Form.FIXED and self.degree is not None

    @property
    def is_masked_mean(self) -> bool:
        return self.form in (Form.SUM, Form.COUNT) and self.degree == 0 and bool(self.divisions)

    @property
    def takes_counts(self) -> bool:
        return self.form is Form.COUNT or self.maker is not None

    def as_exact(self) -> "Relation | None":
        """The same value, if every micro-batch can know what it is for the whole batch."""
        if self.is_plain_sum and not (self.from_params or self.from_other_rows):
            return dataclasses.replace(self, form=Form.COUNT)
        return self if self.is_fixed or self.form is Form.COUNT else None

    def as_written(self, cause: Equation) -> "Relation":
        """The same value, where `cause` keeps it from being made again with other counts."""
        if not self.takes_counts:
            return self
        return derived(Form.ROWS, [self]) if self.form is Form.ROWS else mixed(cause, [self])


def derived(form: Form, sources: Sequence[Relation], **fields: object) -> Relation:
    """A value that is made from `sources`."""
    is_statistic = form in (Form.ROWS, Form.MIXED) and not fields.get("maker")
    shares = any(x.divisions or x.form in (Form.SUM, Form.COUNT, Form.MIXED) for x in sources)
    statistics, mixing = merged(x.statistics for x in sources), merged(x.mixing for x in sources)
    if form is Form.ROWS and is_statistic:
        statistics, mixing = (), merged([mixing, statistics])
    return Relation(
        form,
        statistics=statistics,
        mixing=mixing,
        rows=max((x.rows for x in sources), default=0),
        from_other_rows=(is_statistic and shares) or any(x.from_other_rows for x in sources),
        from_params=any(x.from_params for x in sources),
        from_all_rows=any(x.from_all_rows for x in sources),
        from_statistic=any(x.from_statistic or (is_statistic and x.divisions) for x in sources),
        **fields,  # type: ignore[arg-type]
    )


def merged(causes: Iterable[tuple[Cause, ...]]) -> tuple[Cause, ...]:
    return tuple(dict.fromkeys(itertools.chain.from_iterable(causes)))


def mixed(cause: Equation, operands: Sequence[Relation]) -> Relation:
    """A value without rows that no rule covers."""
    earlier = (x.flaw for x in operands if x.form is Form.MIXED and x.flaw)
    by_weights = cause.name == "div" and operands[-1].form is Form.SUM and operands[-1].from_params
    text = "division by a sum that depends on the parameters" if by_weights else "{}"
    return derived(Form.MIXED, operands, flaw=next(earlier, (text, cause)))


def constant(numbers: tuple[float, float]) -> Relation:
    """A number, as it is with some rows and with twice as many."""
    few, many = numbers
    fits = (d for d in (1, -1, 2, -2) if math.isclose(few * 2**d, many, rel_tol=1e-6))
    return Relation(Form.FIXED, 0 if few == many or few != few else next(fits, None), numbers)


def keeps_numbers(equation: Equation) -> bool:
    """Whether it only moves or casts its operand. JAX leaves many of these out for a single row."""
    if equation.name != "convert_element_type":
        return equation.name in _SAME_NUMBERS and len(equation.inputs) == 1
    old, new = equation.inputs[0].dtype, equation.outputs[0].dtype
    return jnp.issubdtype(new, jnp.floating) or (new != jnp.bool_ and not _is_float(old))


def with_rows(equation: Equation, operands: Sequence[Relation]) -> Relation:
    """The result of an operation that keeps the rows apart, or seems to."""
    opaque = derived(Form.ROWS, operands)
    if not _is_linear(equation):
        return opaque
    linear = range(len(operands))[_LINEAR[equation.name]]
    is_product, used = equation.name in _PRODUCTS, list[Relation | None]()
    for position, x in enumerate(operands):
        divides = equation.name == "div" and position == 1
        is_factor = x.form is Form.COUNT and (is_product or x.divisions)
        if position not in linear:
            used.append(x if x.form is Form.COUNT else None)
        elif divides and x.as_exact():
            used.append(x.as_exact())
        elif x.is_fixed or is_factor or (x.form is Form.ROWS and not (divides and x.maker)):
            used.append(x)
        else:
            return opaque
    degree = _degree(equation, [x for i, x in enumerate(used) if x and i in linear])
    if degree is None:
        return opaque
    if not any(x and x.takes_counts for x in used):
        return derived(Form.ROWS, operands, degree=degree)
    # What goes on through a layer, or meets itself after one, is an input that was normalised.
    is_layer = equation.name == "dot_general" and any(x.form is Form.FIXED for x in operands)
    is_met = any(x.maker and x.form is Form.ROWS for x in operands) and any(
        x.from_statistic and not x.maker for x in operands
    )
    if is_layer or is_met:
        return opaque
    sources = [y or derived(Form.ROWS, [x]) for x, y in zip(operands, used, strict=True)]
    return _remade(Form.ROWS, equation, sources, used, degree)


def over_rows(equation: Equation, operands: Sequence[Relation]) -> Relation:
    """The result of an operation that takes the rows' axis away."""
    if any(x.from_all_rows for x in operands):
        return derived(Form.JOINED, operands)
    if equation.name == "reduce_or" and not operands[0].from_params:  # `mask.any()`
        return derived(Form.COUNT, operands)
    adds = equation.name in ("reduce_sum", "dot_general") or (
        equation.name == "scatter-add" and operands[0].is_zero
    )
    if not adds or all(x.form is Form.MIXED for x in operands):
        return mixed(equation, operands)
    rows = with_rows(equation, operands)
    assert rows.degree is not None
    return dataclasses.replace(rows, form=Form.SUM, degree=rows.degree + 1, sums_rows=True)


def without_rows(equation: Equation, operands: Sequence[Relation]) -> Relation:
    """The result of an operation on values that have no rows."""
    forms = {x.form for x in operands}
    if forms <= {Form.FIXED}:
        return _fixed(equation, operands)
    if forms <= {Form.FIXED, Form.JOINED}:
        return derived(Form.JOINED, operands)
    exact = [x.as_exact() for x in operands]
    if not _is_linear(equation):
        is_inverse = equation.name == "integer_pow" and equation.params["y"] == -1
        is_guard = (equation.name in _GUARDS or is_inverse) and all(exact)
        if is_guard:
            return _of_counts(equation, operands)
        if operands[0].form is not Form.SUM or not _tests_finiteness(equation, operands):
            return mixed(equation, operands)
        # Once the counts are global, every micro-batch answers alike, unless the model fails.
        if operands[0].maker:
            return _remade(Form.COUNT, equation, operands, operands, 0, operands[0].flaw)
        return derived(Form.FIXED, operands)
    linear = range(len(operands))[_LINEAR[equation.name]]
    terms = [operands[i] for i in linear]
    steering = [x for i, x in enumerate(operands) if i not in linear]
    degree = _degree(equation, terms)
    if degree is not None and _stays_plain(equation, terms, steering):
        return derived(Form.SUM, operands, degree=degree)
    if all(exact):
        return _of_counts(equation, operands)
    if not all(x.as_exact() for x in steering):
        return mixed(equation, operands)
    return (_scaled if equation.name in _PRODUCTS else _added)(equation, operands)


def _tests_finiteness(equation: Equation, operands: Sequence[Relation]) -> bool:
    """Whether it is one of the tests in `nan_to_num`, `isnan` or `isfinite`."""
    if equation.name == "eq":
        return operands[1].numbers in ((math.inf, math.inf), (-math.inf, -math.inf))
    is_of_itself = equation.name == "ne" and equation.inputs[0] is equation.inputs[1]
    return is_of_itself or equation.name == "is_finite"


def _stays_plain(
    equation: Equation, terms: Sequence[Relation], steering: Sequence[Relation]
) -> bool:
    """Whether it makes a sum of sums, with no count needed."""
    if not all(x.is_fixed for x in steering):
        return False
    if equation.name == "div":
        return terms[0].is_plain_sum and terms[1].is_fixed
    sums = sum(x.is_plain_sum for x in terms)
    is_linear = sums == 1 or equation.name not in _PRODUCTS
    return is_linear and sums + sum(x.is_fixed for x in terms) == len(terms)


def _fixed(equation: Equation, operands: Sequence[Relation]) -> Relation:
    numbers = [x.numbers for x in operands if x.numbers]
    is_known = equation.name in _FOLDED and len(numbers) == len(operands)
    if is_known and (equation.name != "div" or (_is_linear(equation) and all(numbers[1]))):
        few, many = (float(_FOLDED[equation.name](*each)) for each in zip(*numbers, strict=True))
        return constant((few, many))
    if all(x.degree == 0 for x in operands):
        return derived(Form.FIXED, operands)
    is_power = _is_linear(equation) and _LINEAR[equation.name] in (_ALL, _FIRST)
    return derived(Form.FIXED, operands, degree=_degree(equation, operands) if is_power else None)


def _of_counts(equation: Equation, operands: Sequence[Relation]) -> Relation:
    """Arithmetic on counts and fixed values. Its degree is that for large counts."""
    divides = equation.name in ("div", "integer_pow") and operands[-1].form is not Form.FIXED
    if divides and operands[-1].from_params:
        return mixed(equation, operands)
    terms = operands[_LINEAR.get(equation.name, _ALL)]
    degree = max((x.degree or 0 for x in terms if x.form is not Form.FIXED), default=0)
    if equation.name in _PRODUCTS:
        degree = _degree(equation, operands) or 0
    degree = 0 if equation.name in _TESTS else -degree if equation.name == "integer_pow" else degree
    return _remade(Form.COUNT, equation, operands, [x.as_exact() for x in operands], degree)


def _scaled(equation: Equation, operands: Sequence[Relation]) -> Relation:
    """A product or quotient. One factor may be a sum, if the other is exact."""
    position = int(equation.name != "div" and operands[0].as_exact() is not None)
    total, factor = operands[position], operands[1 - position].as_exact()
    if total.form is not Form.SUM or factor is None:
        return mixed(equation, operands)
    is_count = factor.form is Form.COUNT
    if (total.flaw and (is_count or factor.degree)) or (is_count and factor.from_params):
        return mixed(equation, operands)
    used = [factor, total] if position else [total, factor]
    return _remade(Form.SUM, equation, operands, used, _degree(equation, used), total.flaw)


def _added(equation: Equation, operands: Sequence[Relation]) -> Relation:
    """A sum of terms, or a choice or a stack of them. Beside a masked mean, any term may stand."""
    linear = range(len(operands))[_LINEAR[equation.name]]
    terms = [operands[i] for i in linear]
    used = [x if i in linear else x.as_exact() for i, x in enumerate(operands)]

    def is_known(x: Relation) -> bool:
        return x.is_fixed or x.form in (Form.SUM, Form.COUNT)

    if any(x.is_masked_mean for x in terms):
        odd = [i for i in linear if operands[i].degree != 0 or not is_known(operands[i])]
        flaws = [x.flaw for x in terms] + [
            ("sum", equation) for i in odd if operands[i].degree != 0
        ]
        used = [None if i in odd else x for i, x in enumerate(used)]
        return _remade(Form.SUM, equation, operands, used, 0, next(filter(None, flaws), None))
    if all(map(is_known, terms)):
        degree = max(x.degree or 0 for x in terms if x.form is not Form.FIXED)
        return _remade(Form.SUM, equation, operands, used, degree)
    if all(x.form is Form.JOINED or (is_known(x) and x.degree == 0 and not x.maker) for x in terms):
        return derived(Form.JOINED, operands)
    return mixed(equation, operands)


def _remade(
    form: Form,
    maker: Equation,
    operands: Sequence[Relation],
    used: Sequence[Relation | None],
    degree: int | None,
    flaw: Cause | None = None,
) -> Relation:
    last = used[-1]
    divides = maker.name in ("div", "integer_pow") and last and last.form is Form.COUNT
    found = [each for x in used if x for each in x.divisions] + ([maker] if divides else [])
    fields = {"operands": tuple(used), "divisions": tuple(dict.fromkeys(found)), "flaw": flaw}
    return derived(form, operands, degree=degree, maker=maker, **fields)


def _degree(equation: Equation, terms: Sequence[Relation]) -> int | None:
    """The degree of a linear operation's result, unless its terms disagree."""
    degrees = [x.degree for x in terms if x.degree is not None]
    if len(degrees) < len(terms):
        return None
    if equation.name in _PRODUCTS:
        return degrees[0] + (-degrees[1] if equation.name == "div" else degrees[1])
    found = {x.degree for x in terms if not x.is_zero} or {0}
    return found.pop() if len(found) == 1 else None


def _is_linear(equation: Equation) -> bool:
    rounds = equation.name == "div" and not _is_float(equation.outputs[0].dtype)
    return equation.name in _LINEAR and not rounds


def _is_float(dtype: object) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)  # type: ignore[arg-type]
