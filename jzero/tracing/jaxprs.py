"""The one reader and interpreter of jaxprs, whose details change between JAX releases."""

import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from jzero.tracing.marks import MARKS
from jzero.tracing.primitives import CUSTOM_DERIVATIVES, LOGGING

_JAXPRS = core.Jaxpr, core.ClosedJaxpr
_LARGEST_COMPARED = 2**22  # larger constants are equal only if they are one object

Floats = dict[int, jax.Array]  # those of a list of arrays, by position


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A variable of a traced function. It is equal only to itself."""

    shape: tuple[int, ...]
    dtype: Any  # NumPy's, or that of a random key
    is_array: bool = True  # and not, say, a `jax.Ref`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def fresh(self) -> "Value":
        """Another variable of the same type."""
        return Value(self.shape, self.dtype, self.is_array)


class Body:
    """A jaxpr, with a `Value` for each variable. Its literals are among its `constants`."""

    def __init__(self, closed: core.ClosedJaxpr | core.Jaxpr, outer: "Body | None" = None) -> None:
        self._jaxpr: Any = getattr(closed, "jaxpr", closed)
        self._consts, self._values = getattr(closed, "consts", ()), dict[core.Var, Value]()
        # The mesh, `compute_on` and so on around the whole function. JAX exports no name for it.
        current = (type(eqn.ctx)() for eqn in self._jaxpr.eqns)
        self._context: object = outer._context if outer else next(current, None)
        self._bodies: dict[Any, Body] = outer._bodies if outer else {}  # each jaxpr is read once
        constvars = map(self._value, self._jaxpr.constvars)
        self.constants: dict[Value, Any] = dict(zip(constvars, self._consts, strict=False))
        self.inputs = tuple(map(self._value, self._jaxpr.invars))
        self.equations = [Equation(eqn, self) for eqn in self._jaxpr.eqns]
        self.outputs = tuple(map(self._value, self._jaxpr.outvars))

    @classmethod
    def of(cls, fn: Callable[..., Any], *args: Any) -> tuple["Body", Any]:
        """`fn` traced on the shapes of `args`, and the shapes of its result."""
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return cls(closed), shapes

    def __call__(self, *args: Any) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self._jaxpr, self._consts, *args)

    def run(
        self,
        args: Sequence[Any],
        apply: Callable[["Equation", list[Any]], Sequence[Any]],
        constant: Callable[[Value, Any], Any] = lambda _, array: array,
    ) -> list[Any]:
        """Evaluates it, with `apply(equation, operands)` for each equation's results.

        They need not be arrays, if `constant(value, array)` says what stands for each constant.
        """
        known = {value: constant(value, array) for value, array in self.constants.items()}
        known.update(zip(self.inputs, args, strict=True))
        for equation in self.equations:
            results = apply(equation, [known[value] for value in equation.inputs])
            known.update(zip(equation.outputs, results, strict=True))
            for value in equation.inputs:
                if self._last_readers[value] is equation:
                    known.pop(value, None)  # which frees a real array
        return [known[value] for value in self.outputs]

    @functools.cached_property
    def _last_readers(self) -> dict[Value, "Equation | None"]:
        readers = {value: equation for equation in self.equations for value in equation.inputs}
        return readers | dict.fromkeys(self.outputs)

    def without_dead_code(self) -> "Body":
        """The same function of the same arguments, less what no result or effect needs."""
        jaxpr, _ = partial_eval.dce_jaxpr(self._jaxpr, [True] * len(self.outputs), instantiate=True)
        return Body(core.ClosedJaxpr(jaxpr, self._consts), self)

    def without_logging(self) -> "Body":
        """The same function, less its debug callbacks at any depth."""

        def strip(param: Any) -> Any:
            if type(param) is tuple:
                return tuple(map(strip, param))
            if not (_jaxprs(param) and param.effects):
                return param
            jaxpr: Any = getattr(param, "jaxpr", param)
            eqns = []
            for eqn in jaxpr.eqns:
                if eqn.primitive.name not in LOGGING:
                    params = {key: strip(value) for key, value in eqn.params.items()}
                    inner = [x.effects for value in params.values() for x in _jaxprs(value)]
                    is_quiet = inner and not any(inner)
                    eqns.append(
                        eqn.replace(params=params, effects=set() if is_quiet else eqn.effects)
                    )
            effects = jaxpr.effects if any(eqn.effects for eqn in eqns) else set()
            stripped = jaxpr.replace(eqns=eqns, effects=effects)
            return stripped if jaxpr is param else core.ClosedJaxpr(stripped, param.consts)

        return Body(strip(core.ClosedJaxpr(self._jaxpr, self._consts)), self)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The names of its equations, at any depth."""
        return frozenset().union(*(equation.names for equation in self.equations))

    def _value(self, var: Any) -> Value:
        is_literal = isinstance(var, core.Literal)
        if not is_literal and var in self._values:
            return self._values[var]
        shape, dtype = getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", None)
        is_array = isinstance(var.aval, jax.core.ShapedArray) and dtype != jax.dtypes.float0
        value = Value(tuple(shape), dtype, is_array)
        if is_literal:
            self.constants[value] = var.val
            return value
        return self._values.setdefault(var, value)

    def _inner(self, jaxpr: core.ClosedJaxpr | core.Jaxpr) -> "Body":
        return self._bodies.get(jaxpr) or self._bodies.setdefault(jaxpr, Body(jaxpr, self))


class Equation:
    """One use of a primitive. The marks, such as `jzero.cut`, go by their own names."""

    def __init__(self, eqn: core.JaxprEqn, outer: Body) -> None:
        self._eqn, self._outer = eqn, outer
        self.params, self.has_effects, self.context = eqn.params, bool(eqn.effects), eqn.ctx
        is_mark = eqn.primitive.name == "name" and eqn.params["name"] in MARKS
        self.name: str = eqn.params["name"] if is_mark else eqn.primitive.name
        self.primitive = eqn.primitive
        self.inputs = tuple(map(outer._value, eqn.invars))
        self.outputs = tuple(map(outer._value, eqn.outvars))

    def __call__(self, *args: Any) -> Sequence[jax.Array]:
        """Binds it in the caller's mesh and `compute_on`, unless its function entered a context."""
        is_entered = self.context != self._outer._context
        with self.context.manager if is_entered else contextlib.nullcontext():
            return self.bind(args, self.params)

    def bind(self, args: Sequence[Any], params: dict[str, Any]) -> Sequence[jax.Array]:
        """Binds its primitive with these `params`, in the caller's context."""
        with self.origin():
            result = self.primitive.bind(*args, **self.primitive.get_bind_params(params))
        return result if self.primitive.multiple_results else [result]

    def origin(self) -> contextlib.AbstractContextManager[None]:
        """A context in which what is traced gets this equation's source line and named scope."""
        source = self._eqn.source_info
        scope = source_info_util.current_name_stack() + source.name_stack
        # Inside a jitted function of JAX's own there may be no line of the user's: keep the call's.
        traceback = source.traceback if self.place else None
        return source_info_util.user_context(traceback, name_stack=scope)

    @functools.cached_property
    def place(self) -> str:
        """Its file and line in the user's source."""
        return source_info_util.summarize(self._eqn.source_info)

    @property
    def place_outside_optax(self) -> str:
        """Its `place`, or the line that calls one of optax's losses."""
        lines = source_info_util.summarize(self._eqn.source_info, num_frames=8).splitlines()
        return next((line for line in reversed(lines) if "/optax/" not in line), self.place)

    def is_from_same_call(self, other: "Equation | None") -> bool:
        """Whether one call of an inlined function, such as `jnp.mean`, made both."""
        traceback = self._eqn.source_info.traceback
        return bool(
            other and traceback is not None and traceback is other._eqn.source_info.traceback
        )

    @property
    def scope(self) -> str:
        """The innermost `jax.named_scope` around it."""
        return str(self._eqn.source_info.name_stack).rpartition("/")[2]

    @property
    def is_transposed(self) -> bool:
        """Whether a backward pass made it."""
        return "transpose(" in str(self._eqn.source_info.name_stack)

    @property
    def options(self) -> dict[str, Any]:
        """Its `params`, less those that hold `bodies`."""
        return {key: param for key, param in self.params.items() if not _jaxprs(param)}

    @functools.cached_property
    def bodies(self) -> tuple[Body, ...]:
        """The jaxprs inside it: a `cond`'s branches in order, a `while`'s test and then body."""
        keys = ("cond_jaxpr", "body_jaxpr") if self.name == "while" else self.params
        return tuple(self._outer._inner(x) for key in keys for x in _jaxprs(self.params[key]))

    @property
    def body(self) -> Body:
        """The one jaxpr inside a call or a scan."""
        return self.bodies[0]

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Its name, and those within it."""
        return frozenset([self.name]).union(*(body.names for body in self.bodies))

    @property
    def scan_arity(self) -> tuple[int, int]:
        """How many operands of a scan are constants, and how many after those are its carry."""

        # JAX releases describe them differently, but only `xs` and `ys` have one more axis outside.
        def same_rank(outer: Sequence[Value], inner: Sequence[Value]) -> int:
            return sum(len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True))

        carried = same_rank(self.outputs, self.body.outputs)
        return same_rank(self.inputs, self.body.inputs) - carried, carried

    @property
    def differentiable(self) -> list[int]:
        """The positions of the operands to which a custom derivative gives a gradient."""
        return [i for i in floats(self.inputs) if i >= self.params["num_consts"]]

    @functools.cached_property
    def rule(self) -> Body | Exception | None:
        """A custom derivative, traced: (operands, gradients of float results) -> gradients."""
        if self.name not in CUSTOM_DERIVATIVES:
            return None
        backward = functools.partial(pull_back, self, self.differentiable)
        try:
            return Body.of(backward, _shapes(self.inputs), floats(_shapes(self.outputs)))[0]
        except Exception as error:
            return error  # a rule may refuse operands that the model never differentiates

    @functools.cached_property
    def captured(self) -> dict[Value, Value]:
        """The constants of `rule` that stand for variables around it, each with its variable."""
        constants = self.rule.constants if isinstance(self.rule, Body) else {}
        return {v: self._outer._value(x.val) for v, x in constants.items() if _is_traced(x)}


def loop_again(loop: Equation, bodies: Sequence[Callable[..., Any]], operands: list[Any]) -> Any:
    """A scan or a `while` with other `bodies`, which take and give flat lists as its own do."""
    if loop.name == "while":
        tested, read = loop.params["cond_nconsts"], len(operands) - len(loop.outputs)

        def goes_on(carry: list[Any]) -> jax.Array:
            return bodies[0](*operands[:tested], *carry)[0]

        def advanced(carry: list[Any]) -> list[Any]:
            new = bodies[1](*operands[tested:read], *carry)
            if not loop.bodies[0].outputs[0].shape:
                return new
            # Under `vmap` each element has its own test, and keeps its value once that fails.
            test = goes_on(carry)
            masks = (lax.broadcast_in_dim(test, x.shape, range(test.ndim)) for x in new)
            return list(map(lax.select, masks, new, carry))

        def any_goes_on(carry: list[Any]) -> jax.Array:
            return jnp.any(test) if jnp.ndim(test := goes_on(carry)) else test

        return lax.while_loop(any_goes_on, advanced, operands[read:])
    consts, carried = loop.scan_arity

    def step(carry: list[Any], xs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = list(bodies[0](*operands[:consts], *carry, *xs))
        return results[:carried], results[carried:]

    options = {key: loop.params[key] for key in ("length", "reverse", "unroll")}
    start, xs = operands[consts : consts + carried], operands[consts + carried :]
    carry, ys = lax.scan(step, start, xs, **options)
    return carry + ys


def floats(arrays: Sequence[Any]) -> Floats:
    return {i: x for i, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.inexact)}


def pull_back(
    fn: Callable[..., Any], positions: Sequence[int], args: Sequence[jax.Array], d_results: Floats
) -> Floats:
    """The gradients of the arguments at `positions`."""

    def forward(some: Floats) -> Floats:
        return floats(jax.tree.leaves(fn(*(some.get(i, x) for i, x in enumerate(args)))))

    return jax.vjp(forward, {i: args[i] for i in positions})[1](d_results)[0]


def contents(value: Value, constant: Any) -> Hashable:
    """A key that is equal only for equal constants."""
    if not is_readable(value, constant):
        return "object", id(constant)
    data = np.asarray(constant, value.dtype).tobytes()
    return value.shape, value.dtype, data if len(data) <= 32 else hashlib.sha256(data).digest()


def is_readable(value: Value, constant: Any) -> bool:
    """Whether a constant is worth, and fit for, reading on the host."""
    if _is_traced(constant) or not (value.is_array and isinstance(value.dtype, np.dtype)):
        return False
    return value.size <= _LARGEST_COMPARED and getattr(constant, "is_fully_addressable", True)


def _is_traced(constant: Any) -> bool:
    return isinstance(constant, jax.core.Tracer)


def _jaxprs(param: Any) -> list[core.ClosedJaxpr | core.Jaxpr]:
    return [x for x in (param if isinstance(param, tuple) else [param]) if isinstance(x, _JAXPRS)]


def _shapes(values: Sequence[Value]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values]
