"""The places in a loss function that cannot be cut, for the messages that name them."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from jzero.tracing.graph import Op, Value
from jzero.tracing.marks import CUT
from jzero.tracing.primitives import MATMULS
from jzero.tracing.trace import Trace, total_size

_ONE_TENSOR = MATMULS | {"gather"}  # nobody expects these to be cut
_LOOPS = (
    "A Python loop over layers can be cut, and so can a lax.scan whose xs are the weights, stacked "
    "along one axis. For nested scans, reshape them in the loss function."
)
_RULES = (
    "Put a custom derivative around one layer at most, and pass its rule the traced values "
    "that it needs as arguments, not in a closure."
)


class Obstacle(NamedTuple):
    """Code that cannot be cut, so that all the weights it reads are gathered at once."""

    name: str
    place: str  # in the user's source
    reads: tuple[tuple[int, int], ...]  # leaves, each with the number of its elements
    excess: int  # the parameters that it reads beyond one matrix
    hides_mark: bool

    @property
    def size(self) -> int:
        return sum(size for _, size in self.reads)

    @property
    def advice(self) -> str:
        return _RULES if self.name.startswith("custom_") else _LOOPS


def find_obstacles(trace: Trace, reads: Mapping[Op, Set[Value]]) -> Iterator[Obstacle]:
    """The obstacles that are one operation. `reads` has the parts behind each one's operands."""
    whole_anyway = {part for op in reads if op.name in _ONE_TENSOR for part in reads[op]}
    for position, op in enumerate(trace.ops):
        parts = reads.get(op, set()) if op.name not in _ONE_TENSOR else set()
        hides_mark = op.name != CUT and CUT in op.names
        is_one_kernel = len(parts) == 1 and parts <= whole_anyway  # as under a penalty
        if hides_mark or (_excess(parts) and not is_one_kernel):
            yield _obstacle(op.name, trace.ops[position : position + 9], parts, hides_mark, trace)


def whole_stretch(name: str, ops: Sequence[Op], trace: Trace) -> Obstacle:
    """`ops` as an obstacle, placed at the first that makes no array, or else reads a weight."""
    parts = trace.parts_read(ops)
    odd = [op for op in ops if not all(value.is_array for value in op.outputs)]
    readers = [op for op in ops if not parts.isdisjoint(op.inputs)]
    hides_mark = bool(odd) and any(CUT in op.names for op in ops)
    return _obstacle(name, odd + readers, parts, hides_mark, trace)


def _excess(parts: Set[Value]) -> int:
    matrix = max((part.size for part in parts if len(part.shape) <= 2), default=0)
    return total_size(parts) - matrix


def _obstacle(
    name: str, near: Sequence[Op], parts: Set[Value], hides_mark: bool, trace: Trace
) -> Obstacle:
    place = next((op.equation.place for op in near if op.equation), "an unknown line")
    reads = tuple(sorted((trace.parts[part].leaf, part.size) for part in parts))
    return Obstacle(name, place, reads, _excess(parts), hides_mark)
