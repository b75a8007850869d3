"""A traced function as a flat list of operations. The only module that reads jaxprs.

Their details change between JAX releases, so everything else works on `Graph`.
"""

import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_COSTLY = {"while", "scan", "dot_general", "cholesky", "eigh", "qr", "svd"}


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One primitive. A `lax.map` is named "map", and its `run` takes any number of rows."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Callable[..., Sequence[Any]]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    has_effects: bool = False


class Graph:
    """`fn` traced on the shapes of `args`, with inner calls inlined and dead code dropped."""

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        self._jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        self.in_tree: Any = jax.tree.structure(args)
        self.out_tree: Any = jax.tree.structure(shapes)
        self.out_shapes = shapes
        self.constants: dict[Value, Any] = {}
        self.ops: list[Op] = []
        self.inputs = [_value_like(var) for var in self._jaxpr.jaxpr.invars]
        self.outputs = self._inline(self._jaxpr, self.inputs)
        self.ops = self.needed_for(self.outputs, effects=True)

    def __call__(self, *args: Any) -> list[Any]:
        """The flat outputs of the function as it was traced."""
        return core.jaxpr_as_fun(self._jaxpr)(*jax.tree.leaves(args))

    def needed_for(
        self, wanted: Iterable[Value], given: Container[Value] = (), effects: bool = False
    ) -> list[Op]:
        live, ops = {value for value in wanted if value not in given}, []
        for op in reversed(self.ops):
            if live.intersection(op.outputs) or (effects and op.has_effects):
                live.update(value for value in op.inputs if value not in given)
                ops.append(op)
        return ops[::-1]

    def downstream_of(self, sources: Iterable[Value]) -> set[Value]:
        """The values that cannot be computed again without `sources`."""
        reached = set(sources)
        for op in self.ops:
            if op.has_effects or reached.intersection(op.inputs):
                reached.update(op.outputs)
        return reached

    def compute(self, wanted: Sequence[Value], given: Mapping[Value, Any]) -> list[Any]:
        """Runs just the operations that lead from `given` to `wanted`."""
        known = {**self.constants, **given}
        for op in self.needed_for(wanted, given):
            known.update(zip(op.outputs, op.run(*(known[v] for v in op.inputs)), strict=True))
        return [known[value] for value in wanted]

    def multiply_adds(self) -> int:
        """Of matmuls and convolutions. Any other operation, or loop, counts its output's size."""

        def per_element(op: Op) -> int:
            if op.name == "dot_general":
                (contracted, _), _ = op.params["dimension_numbers"]
                return math.prod(op.inputs[0].shape[axis] for axis in contracted)
            if op.name == "conv_general_dilated":
                kernel, features = op.inputs[1], op.params["dimension_numbers"].rhs_spec[0]
                return kernel.size // kernel.shape[features]
            return 1

        return sum(per_element(op) * value.size for op in self.ops for value in op.outputs)

    def _inline(self, closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = self._constant(var, const)

        def read(var: Any) -> Value:
            return self._constant(var, var.val) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            outputs = self._add(eqn, [read(var) for var in eqn.invars])
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _constant(self, var: Any, const: Any) -> Value:
        value = _value_like(var)
        self.constants[value] = const
        return value

    def _add(self, eqn: Any, inputs: list[Value]) -> Sequence[Value]:
        name = eqn.primitive.name
        if name in _CALLS:
            return self._inline(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
        outputs = tuple(_value_like(var) for var in eqn.outvars)
        if name == "cond" and not eqn.effects and _is_cheap(eqn):
            # Running both branches and selecting keeps each tensor's arithmetic apart.
            index, *operands = inputs
            branches = [self._inline(branch, operands) for branch in eqn.params["branches"]]
            for output, *choices in zip(outputs, *branches, strict=True):
                self.ops.append(Op("select_n", (index, *choices), (output,), _select))
            return outputs
        name, run = ("map", _mapped(eqn)) if _is_map(eqn) else (name, _bound(eqn))
        self.ops.append(Op(name, tuple(inputs), outputs, run, eqn.params, bool(eqn.effects)))
        return outputs


def reads_first_argument(fn: Callable[..., Any], first: Any, *rest: Any) -> bool:
    """Whether the result depends on `first`. Unlike `Graph`, this looks inside loops."""
    jaxpr = jax.make_jaxpr(fn)(first, *rest).jaxpr
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    start = len(used) - len(jax.tree.leaves((first, rest)))
    return any(used[start : start + len(jax.tree.leaves(first))])


def _value_like(var: Any) -> Value:
    return Value(tuple(getattr(var.aval, "shape", ())), getattr(var.aval, "dtype", None))


def _select(index: Any, *choices: Any) -> list[Any]:
    return [lax.select_n(index, *choices)]


def _bound(eqn: Any) -> Callable[..., Sequence[Any]]:
    def run(*args: Any) -> Sequence[Any]:
        result = eqn.primitive.bind(*args, **eqn.params)
        return result if eqn.primitive.multiple_results else [result]

    return run


def _is_cheap(eqn: Any) -> bool:
    inner = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return eqn.primitive.name not in _COSTLY and all(_is_cheap(e) for e in inner)


def _is_map(eqn: Any) -> bool:
    """Whether this is a scan with neither a carry nor closed-over values."""
    if eqn.primitive.name != "scan" or eqn.effects or not eqn.invars:
        return False
    body = eqn.params["jaxpr"].jaxpr
    outer, inner = [*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars]
    return len(outer) == len(inner) and all(
        o.aval.ndim == i.aval.ndim + 1 for o, i in zip(outer, inner, strict=True)
    )


def _mapped(eqn: Any) -> Callable[..., Sequence[Any]]:
    body = core.jaxpr_as_fun(eqn.params["jaxpr"])
    return lambda *args: lax.map(lambda rows: body(*rows), args)
