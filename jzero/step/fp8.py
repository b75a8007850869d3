"""`precision.matmul="fp8"`: gives a model fp8 matmuls when a step is bound, with no change to it.

The weights are chosen on the whole model, before it is cut, so the layout has no say in that.
"""

import collections
import copy
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jzero.chain.chain import BoundSegment, Key, LossFunction, run_plainly
from jzero.config.schema import Config
from jzero.kernels import attention, fp8_matmul, grouped_matmul
from jzero.mixture import rounds
from jzero.paths import PyTree, matches
from jzero.sharding.layout import Layout
from jzero.sharding.specs import FP32, ParamSpec
from jzero.step.plan import Plan
from jzero.step.segments import ShardedSegment, Signature
from jzero.tracing.closures import without_closures
from jzero.tracing.jaxprs import Body, Equation, floats
from jzero.tracing.primitives import CALLS, CUSTOM_DERIVATIVES
from jzero.tracing.weight_matmuls import Matmuls, Origin, carried_by, origins_of

_ALWAYS_WIDE = ("router", "lora_[abAB]")
_NO_EFFECT = (
    "precision.matmul=fp8 has no effect: each matmul with a weight is a head or a router, is "
    "excluded or combined with what is, or lies within a custom derivative."
)
_KEEPING = frozenset(
    ["convert_element_type", "copy", "name", "sharding_constraint", "stop_gradient"]
)
_MOVING = frozenset(["reshape", "squeeze", "transpose"])


class Choice(attention.Choice):
    """The matrices that fp8 leaves alone, which are its `call`."""

    def __str__(self) -> str:
        return "weights: fp8" + f", except {', '.join(self.call)}" * bool(self.call)


class _InFp8(Matmuls):
    """Dense matmuls and those of `jzero.experts`, which it replaces by their forms in fp8."""

    def __init__(self) -> None:
        super().__init__()
        self.of_experts: set[int] = set()

    def weight_operand(self, equation: Equation, origins: Sequence[Origin]) -> int | None:
        if grouped_matmul.is_call(equation):
            self.of_experts |= origins[1].weights
            return 1 if origins[1].weights else None
        if equation.name != "dot_general" or len(floats(equation.inputs)) < 2:
            return None
        weight = int(origins[0].is_activation)
        if not origins[weight].weights or not origins[1 - weight].is_activation:
            return None
        (summed, batch), shape = equation.params["dimension_numbers"], equation.inputs[weight].shape
        inputs = math.prod(shape[axis] for axis in summed[weight])
        outputs = math.prod(
            n for i, n in enumerate(shape) if i not in summed[weight] + batch[weight]
        )
        is_real = not jnp.issubdtype(equation.outputs[0].dtype, jnp.complexfloating)
        return weight if is_real and min(inputs, outputs) > 1 else None

    def replace(self, equation: Equation, operands: list[Any], weight: int) -> Sequence[jax.Array]:
        if grouped_matmul.is_call(equation):
            return [grouped_matmul.call_in_fp8(equation, *operands)]
        numbers, dtype = equation.params["dimension_numbers"], equation.outputs[0].dtype
        if weight == 1:
            return [fp8_matmul.dense(operands[0], operands[1], numbers, dtype)]
        swapped = tuple(pair[::-1] for pair in numbers)
        y = fp8_matmul.dense(operands[1], operands[0], swapped, dtype)
        # The weight's own axes come last, and belong after the batch axes.
        batch, count = len(numbers[1][0]), operands[0].ndim - len(numbers[0][0] + numbers[1][0])
        return [jnp.moveaxis(y, range(-count, 0), range(batch, batch + count))]

    def results(self, equation: Equation, origins: list[Origin]) -> Sequence[Origin]:
        if rounds.later_round(equation):  # the first round has the same matmuls
            return [Origin.of(origins), *origins[1 - len(equation.outputs) :]]
        return super().results(equation, origins)

    def rebuilt(
        self, equation: Equation, operands: list[Any], origins: list[Origin], chosen: Set[int]
    ) -> Sequence[jax.Array] | None:
        if body := rounds.later_round(equation):
            return rounds.with_later_round(self.rewritten(body, origins, chosen), *operands)
        return super().rebuilt(equation, operands, origins, chosen)


class Weights(NamedTuple):
    """The leaves that a model multiplies activations by."""

    in_fp8: set[int]
    wide: set[int]
    of_experts: set[int]


def choose_weights(
    model: Callable[..., PyTree], layout: Layout, config: Config, sample: tuple[PyTree, Key]
) -> Weights:
    """All but heads, routers, adapters and the excluded. `sample` is a micro-batch and its key."""
    params, patterns = layout.tensors, (*_ALWAYS_WIDE, *config.precision.fp8_exclude)
    # Traced, so that the shapes carry the mesh.
    shapes = jax.eval_shape(lambda: [jnp.zeros(p.true_shape, p.compute_dtype) for p in params])
    body, _ = Body.of(model, layout.tree.unflatten(shapes), *sample)
    (found := _InFp8()).read(body, origins_of(body, range(len(params))))
    allowed = {
        leaf
        for leaf in found.inner - found.ranked
        if params[leaf].quantised or not params[leaf].is_exact
        if not any(matches(params[leaf].path, x) for x in patterns)
    }
    # A weight that is made of several leaves, as with merged LoRA, is rounded only if all may be.
    chosen = {leaf for leaves in found.replaceable if leaves <= allowed for leaf in leaves}
    mixed = {leaf for leaves in found.replaceable if not leaves <= allowed for leaf in leaves}
    return Weights(chosen, (found.multiplied - chosen) | mixed, found.of_experts)


class Fp8Model:
    """A `plan` whose model has fp8 matmuls, and what there is to say of them."""

    def __init__(self, plan: Plan, sample: tuple[PyTree, Key]) -> None:
        self._params, segments = plan.layout.tensors, plan.partition.segments
        model = plan.chain.fn if isinstance(plan.chain, LossFunction) else None
        whole = model or functools.partial(run_plainly, segments)
        self._weights = choose_weights(whole, plan.layout, plan.config, sample)
        self.warnings = {} if self._weights.in_fp8 else {"fp8": _NO_EFFECT}
        if model:
            model = self._rewritten(model, range(len(self._params)))
            self.plan = plan._replace(chain=LossFunction(model))
        else:
            chunks = dataclasses.replace(plan.partition, segments=(*map(self._segment, segments),))
            self.plan = plan._replace(partition=chunks)

    def kernels(self, traced: Sequence[attention.Choice]) -> list[attention.Choice]:
        """Of the kernels that were `traced`, those that run, and a line on the matrices."""
        _, wide, of_experts = self._weights
        replaced = grouped_matmul.Choice if wide.isdisjoint(of_experts) else ()
        running = (x for x in traced if not isinstance(x, replaced) or x.call == fp8_matmul.E4M3)
        return [*running, Choice(_names([self._params[i] for i in sorted(wide)]), "fp8")]

    def _segment(self, segment: BoundSegment) -> BoundSegment:
        new: Any = copy.copy(segment)
        new.call = self._rewritten(segment.call, segment.leaves)
        return new

    def _rewritten(self, fn: Callable[..., PyTree], leaves: Sequence[int]) -> Callable[..., PyTree]:
        """`fn` with fp8 matmuls. Its first argument has these `leaves`."""
        chosen, trained = self._weights.in_fp8, [self._params[i].trainable for i in leaves]

        def run(*args: PyTree) -> PyTree:
            arrays, tree = jax.tree.flatten(args)

            def flat(*arrays: jax.Array) -> PyTree:
                return fn(*jax.tree.unflatten(tree, arrays))

            body, output = Body.of(flat, *arrays)
            body = without_closures(body, flat, arrays, trained)
            results = _InFp8().rewritten(body, origins_of(body, leaves), chosen)(*arrays)
            return jax.tree.unflatten(jax.tree.structure(output), results)

        return fn if chosen.isdisjoint(leaves) else run


def _names(params: Sequence[ParamSpec]) -> tuple[str, ...]:
    """The matrices' paths. Those that differ only in numbers share a glob."""
    alike = collections.defaultdict(list)
    for param in params:
        if len(param.true_shape) - param.is_stack > 1:
            alike[re.sub(r"\d+", "*", param.path)].append(param.path)
    return tuple(glob if len(paths) > 1 else paths[0] for glob, paths in alike.items())


class _Whole(NamedTuple):
    """A value that has each element of a weight, exactly."""

    leaf: int
    dtype: Any  # the weight's own
    has_moved: bool = False


def read_only_in_fp8(
    segments: Sequence[ShardedSegment], shapes: Sequence[Signature]
) -> dict[int, bool]:
    """The leaves that only fp8 matmuls read, and read whole. True for those that stack experts."""
    uses = collections.defaultdict[int, set[str | None]](set)

    def follow(body: Body, given: Sequence[_Whole | None]) -> list[_Whole | None]:
        padded = [*given, *[None] * (len(body.inputs) - len(given))]
        return body.run(padded, apply, lambda *_: None)

    def note(values: Sequence[_Whole | None], mark: str | None = None) -> None:
        for value in filter(None, values):
            uses[value.leaf].add(mark)

    def apply(equation: Equation, operands: list[_Whole | None]) -> Sequence[_Whole | None]:
        name, first = equation.name, operands[0] if operands else None
        # A user's rule may read a weight that its function only passes on.
        is_open = name in CALLS - CUSTOM_DERIVATIVES or rounds.later_round(equation)
        if is_open and any(operands):
            return follow(equation.body, operands)
        if name in ("scan", "while") and any(operands):
            consts = slice(equation.params.get("cond_nconsts", 0), carried_by(equation).start)
            note(operands[: consts.start] + operands[consts.stop :])
            note(follow(equation.bodies[-1], operands[consts]))
        elif first and name == "name" and _is_scaled_whole(equation, first):
            note(operands, equation.params["name"])
        elif first and name in _MOVING:
            return [first._replace(has_moved=True)]
        elif first and name in _KEEPING and equation.outputs[0].dtype in (first.dtype, FP32):
            return [first]
        else:
            note(operands)
        return [None] * len(equation.outputs)

    for segment, signature in zip(segments, shapes, strict=True):
        weights = zip(segment.leaves, signature.args[0], strict=True)
        body, _ = Body.of(segment.apply, *signature.args)
        note(follow(body, [_Whole(leaf, like.dtype) for leaf, like in weights]))
    only = {leaf: marks.pop() for leaf, marks in uses.items() if len(marks) == 1}
    return {leaf: mark == fp8_matmul.EXPERTS for leaf, mark in only.items() if mark}


def _is_scaled_whole(mark: Equation, weight: _Whole) -> bool:
    """Whether an fp8 matmul takes it here, with one scale for all or for each row of experts."""
    if mark.params["name"] == fp8_matmul.EXPERTS:
        return not weight.has_moved
    return mark.params["name"] == fp8_matmul.MATRIX and len(mark.inputs[0].shape) == 2
