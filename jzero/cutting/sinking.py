"""Moves what is made of a weight alone, such as its cast, to each place that uses it.

Left where it was written, a cast of the whole tree would pass through every segment.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jzero.cutting.marks import CUT
from jzero.cutting.steps import Recomputation, Step, Trace, like
from jzero.graph import Value

_MOST_STEPS, _MOST_PARTS = 32, 4


class _Recipe(NamedTuple):
    steps: tuple[Step, ...]
    parts: frozenset[Value]


def sink(trace: Trace) -> dict[Step, frozenset[Value]]:
    """Rewrites `trace`. Returns the parts that each step which stayed reads, in whatever form."""
    recipes = {part: _Recipe((), frozenset([part])) for part in trace.parts}
    steps: list[Step] = []
    copies: dict[Value, Value] = {}
    reads = {}

    def made_here(values: Sequence[Value], how: Recomputation | None) -> tuple[Value, ...]:
        # Copies serve again until another weight is read, since no cut need fall before that.
        if any(value in recipes and value not in copies for value in values):
            copies.clear()
            copies.update({value: value for value in values if value in trace.parts})
            for step in _joined([recipes[value] for value in values if value in recipes]).steps:
                copies.update({value: like(value) for value in step.outputs})
                trace.from_trained.update(
                    copies[v] for v in step.outputs if v in trace.from_trained
                )
                inputs, outputs = (
                    tuple(copies.get(v, v) for v in own) for own in (step.inputs, step.outputs)
                )
                steps.append(Step(step.name, inputs, outputs, step.run, how))
        return tuple(copies.get(value, value) for value in values)

    for step in trace.steps:
        recipe = _joined([recipes[value] for value in step.inputs if value in recipes])
        if not recipe.parts:
            steps.append(step)
        elif _can_move(step, recipe, trace):
            recipes.update(
                dict.fromkeys(step.outputs, _Recipe((*recipe.steps, step), recipe.parts))
            )
        else:
            inputs = made_here(step.inputs, step.recomputation)
            steps.append(dataclasses.replace(step, inputs=inputs))
            reads[steps[-1]] = recipe.parts
    trace.outputs = [made_here([value], None)[0] for value in trace.outputs]
    trace.steps = steps
    return reads


def _joined(recipes: Sequence[_Recipe]) -> _Recipe:
    steps = dict.fromkeys(step for recipe in recipes for step in recipe.steps)
    return _Recipe(tuple(steps), frozenset().union(*(recipe.parts for recipe in recipes)))


def _can_move(step: Step, recipe: _Recipe, trace: Trace) -> bool:
    if step.has_effects or step.name == CUT or not trace.from_batch.isdisjoint(step.inputs):
        return False
    # A small result, such as a norm, is cheaper to pass on than to make again.
    is_large = 4 * sum(v.size for v in step.outputs) >= sum(part.size for part in recipe.parts)
    return is_large and len(recipe.steps) < _MOST_STEPS and len(recipe.parts) <= _MOST_PARTS
