"""The cutter's view of a jaxpr. Its other modules know nothing of JAX's internals."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jzero.cutting.marks import ALL_ROWS, CUT
from jzero.graph import Value

_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}
_NOT_ARITHMETIC = {("jit", "name"), ("remat2", "policy")}
_LARGEST_COMPARED = 2**22  # larger constants are equal only if they are one object


class Body:
    """A jaxpr with its constants."""

    def __init__(self, closed: Any) -> None:
        self._closed, self._jaxpr = closed, getattr(closed, "jaxpr", closed)

    @classmethod
    def of(cls, fn: Callable[..., Any], *args: Any) -> tuple["Body", Any]:
        """`fn` traced on the shapes of `args`, and the shapes of its result."""
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return cls(closed), shapes

    def __call__(self, *leaves: Any) -> list[Any]:
        return core.jaxpr_as_fun(self._closed)(*leaves)

    def new_inputs(self) -> list[Value]:
        return list(map(_new_value, self._jaxpr.invars))

    def new_outputs(self) -> list[Value]:
        return list(map(_new_value, self._jaxpr.outvars))

    @property
    def names(self) -> set[str]:
        """Of the primitives and marks at any depth."""
        return set().union(*(Equation(eqn).names for eqn in self._jaxpr.eqns))

    def replay(
        self,
        inputs: Sequence[Value],
        constant: Callable[[Value, Any], Value],
        apply: Callable[["Equation", list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """Hands each equation and its operands to `apply`, which returns its results."""
        values = dict(zip(self._jaxpr.invars, inputs, strict=True))
        for var, array in zip(self._jaxpr.constvars, _consts(self._closed), strict=True):
            values[var] = constant(_new_value(var), array)

        def read(var: Any) -> Value:
            is_literal = isinstance(var, core.Literal)
            return constant(_new_value(var), var.val) if is_literal else values[var]

        for eqn in self._jaxpr.eqns:
            results = apply(Equation(eqn), list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, self._jaxpr.outvars))


class Equation:
    """One primitive. A mark of ours goes by its own name."""

    def __init__(self, eqn: Any) -> None:
        self._eqn, self.params, self.has_effects = eqn, eqn.params, bool(eqn.effects)
        is_mark = eqn.primitive.name == "name" and eqn.params["name"] in (CUT, ALL_ROWS)
        self.name: str = eqn.params["name"] if is_mark else eqn.primitive.name
        self.has_own_derivative = self.name in _CUSTOM

    def __call__(self, *args: Any) -> Sequence[Any]:
        eqn = self._eqn
        scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
        origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=scope)
        with origin, eqn.ctx.manager:
            result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
        return result if eqn.primitive.multiple_results else [result]

    def new_outputs(self) -> tuple[Value, ...]:
        return tuple(map(_new_value, self._eqn.outvars))

    @property
    def body(self) -> Body:
        """Of a call or a scan."""
        return Body(self.params.get("jaxpr") or self.params["call_jaxpr"])

    @functools.cached_property
    def names(self) -> set[str]:
        """Its own, and those within it."""
        return {self.name}.union(*(Body(j).names for j in core.jaxprs_in_params(self.params)))

    @property
    def place(self) -> str:
        """In the user's source."""
        return source_info_util.summarize(self._eqn.source_info)


class Fingerprints:
    """Numbers that are equal only for equations with the same results and the same gradients."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._seen: dict[tuple[int, bool], tuple[int, Any]] = {}

    def __call__(self, equation: Equation) -> int:
        return self._once(self._equation, equation._eqn, True)

    def _once(self, describe: Callable[[Any, bool], Hashable], item: Any, derived: bool) -> int:
        if (key := (id(item), derived)) not in self._seen:
            number = self._numbers.setdefault(describe(item, derived), len(self._numbers))
            self._seen[key] = number, item  # which keeps its id from being used again
        return self._seen[key][0]

    def _equation(self, eqn: Any, derived: bool) -> Hashable:
        name = eqn.primitive.name
        if name in _CUSTOM:
            # Each call has its own Python closures, so only tracing them tells if the rules agree.
            rule = self._rule(eqn) if derived else None
            return name, self._param(eqn.params["call_jaxpr"], False), rule
        params = ((k, x) for k, x in sorted(eqn.params.items()) if (name, k) not in _NOT_ARITHMETIC)
        return eqn.primitive, eqn.ctx, tuple((k, self._param(x, derived)) for k, x in params)

    def _param(self, param: Any, derived: bool) -> Hashable:
        if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
            return "jaxpr", self._once(self._jaxpr, param, derived)
        if isinstance(param, tuple | list):
            return tuple(self._param(each, derived) for each in param)
        try:
            hash(param)
        except TypeError:
            return "object", id(param)
        return type(param).__name__, param

    def _jaxpr(self, closed: Any, derived: bool) -> Hashable:
        jaxpr = getattr(closed, "jaxpr", closed)
        made = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
        numbers = {var: number for number, var in enumerate(made)}

        def read(var: Any) -> Hashable:
            is_literal = isinstance(var, core.Literal)
            return contents(_new_value(var), var.val) if is_literal else numbers[var]

        constants = zip(map(_new_value, jaxpr.constvars), _consts(closed), strict=False)
        return (
            tuple(contents(*pair) for pair in constants),
            tuple((value.shape, value.dtype) for value in map(_new_value, made)),
            tuple((self._equation(eqn, derived), *map(read, eqn.invars)) for eqn in jaxpr.eqns),
            tuple(map(read, jaxpr.outvars)),
        )

    def _rule(self, eqn: Any) -> Hashable:
        def shapes(variables: Sequence[Any]) -> list[Any]:
            return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in variables]

        def floats(arrays: Sequence[Any], first: int = 0) -> dict[int, Any]:
            pairs = list(enumerate(arrays))[first:]
            return {i: x for i, x in pairs if jnp.issubdtype(x.dtype, jnp.inexact)}

        def backward(args: list[Any], d_results: dict[int, Any]) -> Any:
            def forward(some: dict[int, Any]) -> dict[int, Any]:
                return floats(Equation(eqn)(*(some.get(i, x) for i, x in enumerate(args))))

            return jax.vjp(forward, floats(args, eqn.params["num_consts"]))[1](d_results)

        try:
            traced = jax.make_jaxpr(backward)(shapes(eqn.invars), floats(shapes(eqn.outvars)))
        except Exception:
            # A rule may refuse operands that the model never differentiates. It then equals none.
            return "object", id(eqn)
        return self._param(traced, False)


def contents(like: Value, constant: Any) -> Hashable:
    """Equal only for equal constants."""
    if not is_readable(like, constant):
        return "object", id(constant)
    data = np.asarray(constant, like.dtype).tobytes()
    return like.shape, like.dtype, data if len(data) <= 32 else hashlib.sha256(data).digest()


def is_readable(like: Value, constant: Any) -> bool:
    """Whether a constant is worth, and fit for, reading on the host."""
    if isinstance(constant, jax.core.Tracer) or not isinstance(like.dtype, np.dtype):
        return False
    return like.size <= _LARGEST_COMPARED and getattr(constant, "is_fully_addressable", True)


def _consts(closed: Any) -> Sequence[Any]:
    return getattr(closed, "consts", ())


def _new_value(var: Any) -> Value:
    """Its type is None unless it is an array: a `jax.Ref`, say, cannot pass between segments."""
    is_array = isinstance(var.aval, jax.core.ShapedArray) and var.aval.dtype != jax.dtypes.float0
    return Value(tuple(var.aval.shape), var.aval.dtype) if is_array else Value((), None)
