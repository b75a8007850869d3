"""An estimate of a step's time, from the arithmetic and the memory traffic of its kernels.

Each kernel is taken to run alone, as fast as the slower of the two allows. Collectives and copies
to the host are taken to be hidden, and experts to be balanced. So a real step is slower.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jzero import hlo
from jzero.gpu.cards import Card
from jzero.hlo import Instruction
from jzero.tracing.tally import RARE

MATMULS, ATTENTION, EXPERTS, UPDATE, OTHER = "matmuls", "attention", "experts", "update", "other"
_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("add-dependency", "after-all", "partition-id", "replica-id", "async-start", "copy-start"),
}
_PICKS = ("slice", "dynamic-slice", "gather")  # they read no more than they give
_PUTS = {"dynamic-update-slice": 1, "scatter": 2}  # in place, with the operand that they put
# Matmuls over the visible half of the scores. Triton's backward kernels each make them again.
_ATTENTION_MATMULS = {"forward": 2, "backward": 5, "queries": 3, "keys": 4}
_FUSED = re.compile(rf"attention_({'|'.join(_ATTENTION_MATMULS)})\b")
_GROUPED = re.compile(r"grouped_(rows|kernels)\b")
_ATTENTION_SHARE = 0.7  # of a large matmul's speed. It is assumed.


@dataclasses.dataclass
class Work:
    kernels: int = 0
    flops: float = 0
    nbytes: float = 0  # read and written
    seconds: float = 0


class Roofline(NamedTuple):
    """One GPU's work in a step, by kind of kernel."""

    parts: dict[str, Work]
    is_whole: bool  # if not, a loop of unknown length counts once, and every branch counts

    @property
    def seconds(self) -> float:
        return sum(work.seconds for work in self.parts.values())


def read_roofline(text: str, card: Card) -> Roofline:
    program, parts = _Program(text), collections.defaultdict[str, Work](Work)
    for op, rounds in program.kernels(program.entry, 1):
        flops, nbytes = program.flops(op), program.traffic(op)
        speed = card.tflops(program.operands(op)[0].arrays[0].bits) * 1e12 if flops else 1
        kind = MATMULS if flops else UPDATE if "/update/" in op.source else OTHER
        if op.kind == "custom-call" and (fused := _FUSED.search(op.source)):
            q, k, *_ = (x.arrays[0] for x in program.operands(op) if x.arrays[0].dtype != "s32")
            flops = _ATTENTION_MATMULS[fused[1]] * math.prod(q.shape) * k.shape[1]
            kind, speed = ATTENTION, _ATTENTION_SHARE * card.tflops(q.bits) * 1e12
        if op.kind == "custom-call" and _GROUPED.search(op.source):  # as if every tile were in use
            x = program.operands(op)[1].arrays[0]
            flops = 2 * math.prod(x.shape) * op.arrays[0].shape[-1]
            kind, speed = EXPERTS, card.tflops(x.bits) * 1e12
        work = parts[kind]
        work.kernels += rounds
        work.flops += rounds * flops
        work.nbytes += rounds * nbytes
        work.seconds += rounds * max(flops / speed, nbytes / card.reached_bytes_per_s)
    steered = (op for op in program.ops.values() if hlo.waits_for_host(op))
    return Roofline(dict(parts), all(map(_is_rare, steered)))


def _is_rare(op: Instruction) -> bool:
    return op.kind == "while" and bool(re.search(rf"{RARE}\)*/while$", op.source))


def _nbytes(op: Instruction) -> float:
    return sum(array.nbytes for array in op.arrays)


class _Program:
    def __init__(self, text: str) -> None:
        self.entry, self._bodies = hlo.computations(text)
        self.ops = {op.name: op for body in self._bodies.values() for op in body}

    def operands(self, op: Instruction) -> list[Instruction]:
        return [self.ops[name] for name in op.operands]

    def kernels(self, body: str, rounds: int) -> Iterator[tuple[Instruction, int]]:
        for op in self._bodies[body]:
            travels = op.kind.removesuffix("-start") in hlo.COLLECTIVES or op.kind.endswith("-done")
            if _is_rare(op):
                continue
            if op.kind in ("while", "conditional", "call"):
                for callee in op.callees:
                    yield from self.kernels(callee, rounds * (op.rounds or 1))
            elif not (travels or op.kind in _NO_KERNEL or '"AllocateBuffer"' in op.rest):
                yield op, rounds

    def flops(self, op: Instruction) -> float:
        if op.kind == "fusion":
            return sum(map(self.flops, self._bodies[op.callees[0]]))
        summed = re.search(r"lhs_contracting_dim\w*\W+([\d\",]*)", op.rest)
        if not summed:
            return 0
        left = self.operands(op)[0].arrays[0].shape
        terms = math.prod(left[int(axis)] for axis in re.findall(r"\d+", summed[1]))
        return 2 * terms * math.prod(op.arrays[0].shape)

    def traffic(self, op: Instruction) -> float:
        if op.kind.removesuffix("-start") == "fusion":
            body = self._bodies[op.callees[0]]
            reads = (self._read(x, body) for x in body if x.kind == "parameter")
            return sum(reads) + self._written(next(x for x in body if x.is_root))
        if op.kind in (*_PICKS, *_PUTS):
            return 2 * self._written(op)
        return self._written(op) + sum(map(_nbytes, self.operands(op)))

    def _read(self, value: Instruction, body: list[Instruction]) -> float:
        """How much of a fusion's operand it reads."""
        total = 0.0
        for user in (op for op in body if value.name in op.operands):
            if user.kind == "bitcast":
                total += self._read(user, body)
            elif user.operands[0] == value.name and user.kind in _PICKS:
                total += _nbytes(user)
            elif not (user.operands[0] == value.name and self._is_in_place(user, body)):
                total += _nbytes(value)
        return min(total, _nbytes(value))

    def _is_in_place(self, op: Instruction, body: list[Instruction]) -> bool:
        users = [user for user in body if op.name in user.operands]
        return op.kind in _PUTS and all(user.kind in ("tuple", "bitcast") for user in users)

    def _written(self, op: Instruction) -> float:
        if op.kind in ("tuple", "bitcast"):
            return sum(map(self._written, self.operands(op)))
        if op.kind in _PUTS:  # a scatter reads what it adds to
            return _nbytes(self.operands(op)[_PUTS[op.kind]]) * (2 if op.kind == "scatter" else 1)
        # The second result of a cuBLAS call is its workspace.
        if op.kind == "get-tuple-element" and "__cublas" in self.operands(op)[0].rest:
            return _nbytes(op) * ("index=0" in op.rest)
        return op.arrays[0].nbytes if "__cublas" in op.rest else _nbytes(op)
