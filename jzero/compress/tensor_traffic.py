"""The traffic over `tensor`. XLA adds those collectives, so only the compiled text has them."""

import functools
import math
import re
from collections.abc import Sequence

from jzero.graph import Tally

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\("
)
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply|false_computation|true_computation)=%?([\w.\-]+)")


def sent(text: str, size: int, tallies: Sequence[Tally]) -> float:
    """Bytes per device. `tallies` tell how often the loops and branches of each stage run."""
    found = _COMPUTATION.findall(text)
    lines = {name: body.splitlines() for _, name, body in found}

    def mean_runs(line: str, body: int) -> float:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
            return int(known[1])
        scope = re.search(r'op_name="[^"]*?([^"/]*)/(?:while|cond)"', line)
        label = scope[1] if scope and re.search(r" (while|conditional)\(", line) else None
        reached = sum(tally.reached[label] for tally in tallies) if label else 0
        return sum(t.bodies[label, body] for t in tallies) / reached if label and reached else 1

    @functools.cache
    def total(name: str) -> float:
        own = sum(_sent_by(line, size) for line in lines[name])
        calls = ((line, *call) for line in lines[name] for call in enumerate(_callees(line)))
        return own + sum(mean_runs(line, index) * total(callee) for line, index, callee in calls)

    return sum(total(name) for is_entry, name, _ in found if is_entry)


def _callees(line: str) -> list[str]:
    """The branches of a conditional are in the order of JAX's."""
    if branches := re.search(r"branch_computations=\{(.*?)\}", line):
        return [name.strip(" %") for name in branches[1].split(",")]
    return _CALLED.findall(line)[::-1]  # the true one is printed first


def _sent_by(line: str, size: int) -> float:
    found = _COLLECTIVE.search(line)
    if not found or not _stays_within(line, size):
        return 0
    results, kind, is_started = found.groups()
    sizes = [
        int(bits or 8) / 8 * math.prod(int(n) for n in shape.split(",") if n)
        for _, bits, shape in _ARRAY.findall(results)
    ]
    # These two also list their operands when they are asynchronous.
    if is_started and kind == "all-gather":
        sizes = sizes[len(sizes) // 2 :]
    elif is_started and kind == "collective-permute":
        sizes = sizes[:1]
    others = (size - 1) / size
    shares = {"all-reduce": 2 * others, "reduce-scatter": size - 1, "collective-permute": 1}
    return sum(sizes) * shares.get(kind, others)


def _stays_within(line: str, size: int) -> bool:
    """Whether the collective joins only neighbours along `tensor`, the mesh's last axis."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", line):
        ids = set(map(int, listed[1].split(",")))
        return len(ids) > 1 and len({i // size for i in ids}) == 1
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line):
        axes = [(name, n) for name, n in re.findall(r"'(\w+)'=(\d+)", named[1]) if n != "1"]
        return [axis for axis in axes if f"'{axis[0]}'" in named[2]] == [(axes[-1][0], str(size))]
    return bool(re.search(rf"replica_groups=\[\d+,{size}\]<=\[\d+\],", line))
