"""Pipeline schedules as tables. No JAX here.

The model is cut into chunks, and chunk c lives on stage c % stages. Time goes in ticks. In a tick a
stage does at most one forward pass, then at most one backward pass, then any weight passes. What it
sends is used in the very next tick, so nothing queues between stages.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np


class Pass(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1  # in a split schedule, for the carry's gradient only
    WEIGHTS = 2  # the weights' gradient, in a split schedule


class Work(NamedTuple):
    tick: int
    kind: Pass
    chunk: int
    micro: int


@dataclasses.dataclass(frozen=True)
class Table:
    """Checks itself when it is built."""

    stages: int
    chunks: int  # over all stages
    micro_batches: int
    passes: tuple[Pass, ...]  # what each micro-batch needs on each chunk
    bound: int  # the most micro-batches whose activations a stage may hold
    work: tuple[Work, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "work", tuple(sorted(self.work)))
        when = {work[1:]: work.tick for work in self.work}
        pieces = [(c, m) for c in range(self.chunks) for m in range(self.micro_batches)]
        needed = {(kind, *piece) for kind in self.passes for piece in pieces}
        if len(when) != len(self.work) or when.keys() != needed:
            raise ValueError("The table must hold each piece of work once.")
        for work in self.work:
            if not self._is_in_time(work, when):
                raise ValueError(f"{work} does not follow what it needs.")
        busy = [(w.tick, w.kind, w.chunk % self.stages) for w in self.work if w.kind < Pass.WEIGHTS]
        if len(set(busy)) != len(busy):
            raise ValueError("A stage has two passes of one kind in a tick.")
        if self.slots > self.bound:
            raise ValueError(f"The table needs {self.slots} slots, over its bound of {self.bound}.")

    def _is_in_time(self, work: Work, when: dict[tuple, int]) -> bool:
        tick, kind, chunk, micro = work
        if kind > Pass.FORWARD and when[kind - 1, chunk, micro] > tick:
            return False
        sender = chunk - 1 if kind == Pass.FORWARD else chunk + 1
        return kind == Pass.WEIGHTS or when.get((kind, sender, micro), tick - 1) == tick - 1

    @property
    def ticks(self) -> int:
        return self.work[-1].tick + 1

    @property
    def slots(self) -> int:
        return max(self._slot_of().values()) + 1

    def _slot_of(self) -> dict[tuple[int, int], int]:
        """Where each (chunk, micro-batch) keeps its activations between passes."""
        taken: list[set[int]] = [set() for _ in range(self.stages)]
        slots = {}
        for _, kind, chunk, micro in self.work:
            own = taken[chunk % self.stages]
            if kind == Pass.FORWARD:
                slots[chunk, micro] = min(set(range(len(own) + 1)) - own)
                own.add(slots[chunk, micro])
            if kind == self.passes[-1]:
                own.remove(slots[chunk, micro])
        return slots

    def rows(self, kind: Pass) -> np.ndarray:
        """i32[ticks, stages, most in a tick, 3]: chunk, micro-batch and slot; -1 for no work."""
        cells: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        slots = self._slot_of()
        for tick, _, chunk, micro in (work for work in self.work if work.kind == kind):
            cell = cells.setdefault((tick, chunk % self.stages), [])
            cell.append((chunk, micro, slots[chunk, micro]))
        rows = np.full((self.ticks, self.stages, max(map(len, cells.values())), 3), -1, np.int32)
        for place, cell in cells.items():
            rows[place][: len(cell)] = cell
        return rows

    def _cost(self, kind: Pass) -> int:
        return 2 if kind == Pass.BACKWARD and Pass.WEIGHTS not in self.passes else 1

    def _loads(self) -> np.ndarray:
        """[ticks, stages], in forward passes of one chunk. A whole backward pass costs two."""
        loads = np.zeros((self.ticks, self.stages), int)
        for work in self.work:
            loads[work.tick, work.chunk % self.stages] += self._cost(work.kind)
        return loads

    @property
    def duration(self) -> int:
        """The permutes keep the stages in step, so a tick lasts as long as its slowest stage."""
        return int(self._loads().max(axis=1).sum())

    @property
    def idle_share(self) -> float:
        return 1 - int(self._loads().sum()) / (self.stages * self.duration)

    def spans(self) -> Iterator[tuple[Work, int, int]]:
        """Each piece of work, with its start and its length in the units of `duration`."""
        lengths = self._loads().max(axis=1)
        free = np.repeat((lengths.cumsum() - lengths)[:, None], self.stages, axis=1)
        for work in self.work:
            place, length = (work.tick, work.chunk % self.stages), self._cost(work.kind)
            yield work, int(free[place]), length
            free[place] += length

    def draw(self) -> str:
        """A line for each stage, to scale: F, B or W and the micro-batch. Later chunks are f, b."""
        lines = [f"stage {stage} " for stage in range(self.stages)]
        for tick, length in enumerate(self._loads().max(axis=1)):
            cells = [""] * self.stages
            for _, kind, chunk, micro in (work for work in self.work if work.tick == tick):
                letter = kind.name[0] if chunk < self.stages else kind.name[0].lower()
                cells[chunk % self.stages] += f"{letter}{micro}".ljust(2 * self._cost(kind), "=")
            lines = [a + b.ljust(2 * length, ".") for a, b in zip(lines, cells, strict=True)]
        return "\n".join(lines)


def make_table(schedule: str, stages: int, chunks: int, micro_batches: int) -> Table:
    """`schedule` is one of the config's, or "forward" for evaluation."""
    per_stage = chunks // stages

    def start(micro: int) -> int:
        # Micro-batches go round the stages in groups, so no stage has two chunks due at once.
        return micro // stages * chunks + micro % stages

    def passes(kind: Pass, tick: Callable[[int, int], int]) -> list[Work]:
        return [Work(tick(c, m), kind, c, m) for c in range(chunks) for m in range(micro_batches)]

    def table(work: list[Work], bound: int) -> Table:
        kinds = tuple(sorted({piece.kind for piece in work}))
        return Table(stages, chunks, micro_batches, kinds, bound, tuple(work))

    work = passes(Pass.FORWARD, lambda chunk, micro: start(micro) + chunk)
    if schedule == "forward":
        return table(work, 1)
    # A tick holds a forward and a backward pass. Were they to alternate, neighbours would be out
    # of phase and every tick would last as long as a backward pass.
    wait = start(micro_batches - 1) + 1 if schedule == "gpipe" else 0
    work += passes(Pass.BACKWARD, lambda c, m: wait + start(m) + 2 * (chunks - 1) - c)
    bound = micro_batches * per_stage if schedule == "gpipe" else 2 * chunks - 1
    if schedule == "zero_bubble":
        work += _weight_passes(work, stages, bound)
    return table(work, bound)


def _weight_passes(work: list[Work], stages: int, bound: int) -> list[Work]:
    """Puts each off until the stage would idle, or needs its slot."""
    by_tick: dict[int, list[Work]] = {}
    for piece in work:
        by_tick.setdefault(piece.tick, []).append(piece)
    waiting: list[list[int]] = [[] for _ in range(stages)]
    held, placed, tick = np.zeros(stages, int), [], 0
    while tick in by_tick or any(waiting):
        loads, arriving = np.zeros(stages, int), np.zeros(stages, int)
        for _, kind, stage, micro in by_tick.get(tick, ()):
            loads[stage] += 1
            if kind == Pass.FORWARD:
                held[stage] += 1
            else:
                waiting[stage].append(micro)
        arriving[[w.chunk for w in by_tick.get(tick + 1, ()) if w.kind == Pass.FORWARD]] = 1
        length = max(1, (loads + np.maximum(held + arriving - bound, 0)).max())
        for stage, queue in enumerate(waiting):
            for _ in range(min(len(queue), length - loads[stage])):
                placed.append(Work(tick, Pass.WEIGHTS, stage, queue.pop(0)))
                held[stage] -= 1
        tick += 1
    return placed
