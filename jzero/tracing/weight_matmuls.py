"""Finds the matmuls of an activation and a weight in a traced model, and replaces them."""

import functools
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import jax
from jax import lax

from jzero.tracing.jaxprs import Body, Equation, loop_again
from jzero.tracing.primitives import CALLS, CUSTOM_DERIVATIVES, KNOWN, MATMULS, PLAIN_CALLS

_RANKING = frozenset(["top_k", "approx_top_k", "sort", "argmax", "argmin"])
_OPEN = CALLS - CUSTOM_DERIVATIVES | {"scan", "while", "cond"}  # their bodies can be replaced


class Origin(NamedTuple):
    """What a value is made of. Parameters go by their index."""

    is_activation: bool = False  # it depends on more than parameters and constants
    weights: frozenset[int] = frozenset()  # otherwise, those parameters
    after: frozenset[int] = frozenset()  # the weights of the last matmuls on the way to it

    @classmethod
    def of(cls, origins: Sequence["Origin"]) -> "Origin":
        """That of a value which is made of these."""
        if any(each.is_activation for each in origins):
            return cls(True, after=frozenset().union(*(each.after for each in origins)))
        return cls(False, frozenset().union(*(each.weights for each in origins)))


ACTIVATION = Origin(True)


def origins_of(body: Body, leaves: Sequence[int]) -> list[Origin]:
    """Those of its inputs, of which the first are these parameters."""
    weights = [Origin(weights=frozenset([leaf])) for leaf in leaves]
    return weights + [ACTIVATION] * (len(body.inputs) - len(leaves))


class Matmuls:
    """Follows weights through a model. A subclass knows the matmuls, and replaces them.

    After `read`, it has the roles of the parameters that it met.
    """

    def __init__(self) -> None:
        self.replaceable: set[frozenset[int]] = set()  # what each such matmul's weight is made of
        self.multiplied: set[int] = set()  # also where a custom derivative hides the matmul
        self.inner: set[int] = set()  # another weight's matmul follows theirs, as none does a head
        self.ranked: set[int] = set()  # their results are ranked, as a router's are

    def weight_operand(self, equation: Equation, origins: Sequence[Origin]) -> int | None:
        """If it is a matmul that can be replaced, which operand is the weight."""
        raise NotImplementedError

    def replace(self, equation: Equation, operands: list[Any], weight: int) -> Sequence[jax.Array]:
        raise NotImplementedError

    def read(self, body: Body, origins: Sequence[Origin]) -> list[Origin]:
        return body.run(origins, self.results, lambda *_: Origin())

    def results(self, equation: Equation, origins: list[Origin]) -> Sequence[Origin]:
        """The origins of an equation's results."""
        name, made = equation.name, Origin.of(origins)
        weights = frozenset().union(*(each.weights for each in origins))
        if (weight := self.weight_operand(equation, origins)) is not None:
            self.replaceable.add(origins[weight].weights)
        elif name in _OPEN:
            return self._through(equation, origins)
        if name == "dynamic_slice":  # one layer of a stack is a weight, whatever picks it
            return origins[:1]
        if made.is_activation and weights and (equation.names & MATMULS or equation.names - KNOWN):
            self.multiplied |= weights
            self.inner |= made.after
            made = Origin(True, after=weights)
        elif name in _RANKING:
            self.ranked |= made.after
        return [made] * len(equation.outputs)

    def _through(self, equation: Equation, origins: list[Origin]) -> list[Origin]:
        def once(origins: list[Origin]) -> list[Origin]:
            pairs = zip(equation.bodies, _inner_origins(equation, origins), strict=True)
            each = [self.read(body, given) for body, given in pairs]
            choices = each if equation.name == "cond" else each[-1:]
            return list(map(Origin.of, zip(*choices, strict=True)))

        first = once(origins)
        if not (carry := carried_by(equation)):
            return first
        # A second round shows that one layer's last matmul is followed by the next one's first.
        again = [Origin.of([origins[i], new]) for i, new in zip(carry, first, strict=False)]
        return once([*origins[: carry.start], *again, *origins[carry.stop :]])

    def rewritten(self, body: Body, origins: Sequence[Origin], chosen: Set[int]) -> Callable:
        """`body` as a function, with each matmul replaced whose weight is made of the `chosen`."""

        def apply(equation: Equation, pairs: list[tuple[Any, Origin]]) -> list[tuple[Any, Origin]]:
            arrays, given = [x for x, _ in pairs], [origin for _, origin in pairs]
            results = None
            if any(each.weights & chosen for each in given):
                with equation.origin():
                    results = self.rebuilt(equation, arrays, given, chosen)
            results = equation(*arrays) if results is None else results
            return list(zip(results, self.results(equation, given), strict=True))

        def run(*args: Any) -> list[jax.Array]:
            pairs = list(zip(args, origins, strict=True))
            return [x for x, _ in body.run(pairs, apply, lambda _, x: (x, Origin()))]

        return run

    def rebuilt(
        self, equation: Equation, operands: list[Any], origins: list[Origin], chosen: Set[int]
    ) -> Sequence[jax.Array] | None:
        """The results of an equation that is such a matmul or may hold one. Otherwise None."""
        name, params = equation.name, equation.params
        if (weight := self.weight_operand(equation, origins)) is not None:
            is_chosen = origins[weight].weights <= chosen
            return self.replace(equation, operands, weight) if is_chosen else None
        if name not in _OPEN or "dot_general" not in equation.names:
            return None
        rewritten = functools.partial(self.rewritten, chosen=chosen)
        bodies = list(map(rewritten, equation.bodies, _inner_origins(equation, origins)))
        if name in PLAIN_CALLS:
            return bodies[0](*operands)
        if name == "cond":
            is_by_platform = params.get("branches_platforms")
            return None if is_by_platform else lax.switch(operands[0], bodies, *operands[1:])
        if name in ("scan", "while"):
            return loop_again(equation, bodies, operands)
        policy, prevent_cse = params["policy"], bool(params["prevent_cse"])
        return jax.checkpoint(bodies[0], policy=policy, prevent_cse=prevent_cse)(*operands)


def carried_by(equation: Equation) -> range:
    """The positions of the operands that a loop carries."""
    if equation.name == "scan":
        consts, carried = equation.scan_arity
        return range(consts, consts + carried)
    count = len(equation.inputs)
    return range(count - len(equation.outputs) * (equation.name == "while"), count)


def _inner_origins(equation: Equation, origins: Sequence[Origin]) -> list[list[Origin]]:
    """The origins of each body's inputs. What a loop carries counts as an activation."""
    carry = carried_by(equation)
    given = [Origin.of([x, ACTIVATION]) if i in carry else x for i, x in enumerate(origins)]
    if equation.name == "while":
        tested = equation.params["cond_nconsts"]
        return [given[:tested] + given[carry.start :], given[tested:]]
    return [given[equation.name == "cond" :]] * len(equation.bodies)
