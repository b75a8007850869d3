"""From a loss function and the shapes of a micro-batch to a chain."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from jzero.chain.chain import Chain, Key, Segment
from jzero.chain.loss import Mean, Sum, Terms, as_terms
from jzero.cutting.jaxprs import Body
from jzero.cutting.loops import roll
from jzero.cutting.marks import CUT
from jzero.cutting.opening import lay_open
from jzero.cutting.pieces import Piece, cut_into_pieces, remade_values
from jzero.cutting.runs import find_runs
from jzero.cutting.sinking import sink
from jzero.cutting.steps import MATMULS, Part, Step, Trace, cut_costs, reached_by_gradient
from jzero.graph import Value
from jzero.paths import PyTree, leaf_paths


class Source(NamedTuple):
    """Where a parameter of the cut chain comes from: one part, or a stack of them."""

    parts: tuple[Part, ...]
    stacked: bool = False


class Obstacle(NamedTuple):
    """An operation that stays whole."""

    name: str
    place: str
    leaves: frozenset[int]  # that it reads
    size: int  # of what it reads of them
    excess: int  # beyond the one matrix that any operation may need
    hides_mark: bool = False


class _Pieces(Chain):
    folds_keys = False  # the steps derive their keys as the user wrote it


@dataclasses.dataclass(frozen=True)
class Cut:
    """`chain` takes a list of parameters, one for each of `sources`."""

    chain: Chain
    sources: list[Source]
    names: list[str]  # of the segments
    obstacles: list[Obstacle]


class Cutter:
    """Traces `loss_fn` once. `kinds` is equal for parameters that can take turns in a loop."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        args: tuple[PyTree, PyTree, Key],
        trained: Sequence[bool],
        kinds: Sequence[Hashable],
    ) -> None:
        self._body, terms = Body.of(lambda *args: as_terms(loss_fn(*args)), *args)
        self._terms: Any = jax.tree.structure(terms)
        self._paths, self._trained, self._kinds = leaf_paths(args[0]), trained, kinds
        self._leaves = [Source((Part(leaf),)) for leaf in range(len(trained))]

    def cut(self, limit: float, rolls: bool = True) -> Cut:
        """Segments that read about `limit` parameters, or if it `rolls` one of several layers."""
        trace = lay_open(self._body, self._trained, limit)
        if odd := next((s for s in trace.steps if any(v.dtype is None for v in s.outputs)), None):
            whole = frozenset(v for v, part in trace.parts.items() if part.row is None)
            return self._whole(
                [_obstacle(odd, whole, trace)._replace(hides_mark=CUT in self._body.names)]
            )
        reads = sink(trace)
        obstacles = [
            _obstacle(step, reads.get(step, frozenset()), trace)
            for step in trace.steps
            if step.name != CUT and (step in reads or CUT in step.names)
        ]
        obstacles = [each for each in obstacles if each.excess or each.hides_mark]
        to_loss = reached_by_gradient(trace.steps, trace.outputs[:2])
        active = to_loss & trace.from_trained
        costs = cut_costs(trace.steps, trace.outputs, remade_values(trace))
        runs = find_runs(trace, self._kinds, to_loss, costs, limit) if rolls else []
        pieces = cut_into_pieces(trace, roll(trace, runs, active), limit)
        if len(pieces) == 1:
            return self._whole(obstacles)
        return self._chain(trace, pieces, active, obstacles)

    def _whole(self, obstacles: list[Obstacle]) -> Cut:
        def run(params: list[Any], _: None, batch: PyTree, key: Key) -> Any:
            return self._loss(self._body(*jax.tree.leaves((params, batch, key))))

        return Cut(_Pieces([Segment(run, reads="")]), self._leaves, ["everything"], obstacles)

    def _loss(self, outputs: Sequence[Any]) -> tuple[Sum, PyTree]:
        terms: Terms = self._terms.unflatten(outputs)
        return Sum(tuple(map(Mean, terms.totals, terms.counts))), terms.aux

    def _chain(
        self, trace: Trace, pieces: Sequence[Piece], active: set[Value], obstacles: list[Obstacle]
    ) -> Cut:
        reads = [
            {v: Source((trace.parts[v],)) for v in piece.operands if v in trace.parts}
            | {value: Source(parts, True) for value, parts in piece.stacks.items()}
            for piece in pieces
        ]
        read = dict.fromkeys(source for own in reads for source in own.values())
        used = {part.leaf for source in read for part in source.parts}
        # The user's own leaves come first and in order, so without a stack nothing is renumbered.
        kept = [leaf for i, leaf in enumerate(self._leaves) if leaf in read or i not in used]
        numbers = {source: i for i, source in enumerate(dict.fromkeys([*kept, *read]))}

        def run(position: int, params: list[Any], carry: Any, batch: PyTree, key: Key) -> Any:
            known = {value: params[numbers[source]] for value, source in reads[position].items()}
            known |= zip(trace.given, jax.tree.leaves((batch, key)), strict=True)
            results = pieces[position].run(known | trace.constants, carry or (), active)
            return self._loss(results) if position == len(pieces) - 1 else results

        segments = [
            Segment(
                functools.partial(run, position),
                reads=[str(numbers[source]) for source in own.values() if not source.stacked],
                repeat=[str(numbers[source]) for source in own.values() if source.stacked],
            )
            for position, own in enumerate(reads)
        ]
        names = [self._name(list(own.values())) for own in reads]
        return Cut(_Pieces(segments), list(numbers), names, obstacles)

    def _name(self, sources: Sequence[Source]) -> str:
        """What the paths of a segment's weights, or of its first and last layer's, start with."""

        def common(parts: Sequence[Part]) -> str:
            paths = list(dict.fromkeys(self._paths[part.leaf] for part in parts))
            # A flat dict has its structure in names such as "h.0.mlp".
            columns = zip(*(re.split("([/.])", path) for path in paths), strict=False)
            shared = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
            prefix = "".join(column[0] for column in shared).rstrip("/.")
            return prefix or "+".join(paths[:2]) + "+..." * (len(paths) > 2)

        if stacks := [source.parts for source in sources if source.stacked]:
            ends = (common([parts[end] for parts in stacks]) for end in (0, -1))
            return " to ".join(dict.fromkeys(ends))
        return common([source.parts[0] for source in sources]) if sources else "no weights"


def _obstacle(step: Step, read: frozenset[Value], trace: Trace) -> Obstacle:
    size = sum(value.size for value in read)
    matrix = max((value.size for value in read if len(value.shape) <= 2), default=0)
    excess = 0 if step.name in MATMULS | {"gather"} else size - matrix
    place = step.equation.place if step.equation and (excess or CUT in step.names) else ""
    leaves = frozenset(trace.parts[value].leaf for value in read)
    return Obstacle(step.name, place, leaves, size, excess, CUT in step.names)
