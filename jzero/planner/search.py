"""Tries every layout of a model on a machine, and ranks those that fit."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jzero.config.schema import Batch, Compress, Config, Mesh, Offload, Pipeline, Zero
from jzero.errors import ConfigError
from jzero.planner.anatomy import Anatomy
from jzero.planner.estimate import NO_OFFLOAD, Estimate, Footprint, Placement, Run
from jzero.planner.machine import Machine

RECOMPUTES = ("none", "matmuls", "full")
MICROS = (1, 2, 4, 8, 16, 32)
_SCHEDULES = ("1f1b", "interleaved", "zero_bubble", "zbv")
_MOST_STAGES = 32
_SHORTEST_STRIPE = 4096  # tokens. Shorter ones are tried only for too few rows

Grid = tuple[Pipeline, Mesh]


@dataclasses.dataclass(frozen=True)
class Option:
    placement: Placement
    run: Run
    footprint: Footprint
    loads: tuple[float, float]  # the shares that it needs of a GPU and of a host

    @property
    def fits(self) -> bool:
        return max(self.loads) <= 1

    @property
    def offloads(self) -> bool:
        return self.run.offload is not NO_OFFLOAD

    @functools.cached_property
    def estimate(self) -> Estimate:
        return self.placement.estimate(self.run)

    @functools.cached_property
    def rank(self) -> tuple[float, ...]:
        """Less is better. Offload comes after the rest, since little is known of a host's speed.

        Of those that do not fit, one that fits the GPU is the nearest.
        """
        if not self.fits:
            return 2, max(self.loads[0], 1), self.loads[1]
        estimate, links = self.estimate, self.estimate.links
        if estimate.seconds is None:  # with no speed to weigh them by, one cost after another
            work = _rounded(estimate.kernels / (1 - estimate.idle_share), 2)
            offloaded = links["to the disk"], links["to the host"]
            return (
                self.offloads,
                *offloaded,
                work,
                links["between hosts"],
                links["inside a host"],
                *self.loads,
            )
        # Times within a thousandth count as equal, and then less memory wins.
        return self.offloads, _rounded(estimate.seconds, 3), *self.loads

    @property
    def config(self) -> Config:
        micro, accumulation, recompute, offload = self.run
        batch = Batch(micro * accumulation * self.placement.data_devices, micro)
        changes = {"batch": batch, "recompute": recompute, "offload": offload}
        return dataclasses.replace(self.placement.config, **changes)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Search:
    anatomy: Anatomy
    machine: Machine
    rows: int
    tokens_per_row: int | None
    config: Config  # which gives all but the layout
    nvme_path: str | None = None
    offloads: bool = True
    recomputes: Sequence[str] = RECOMPUTES
    micros: Sequence[int] = MICROS
    grids: Collection[Grid] = ()  # the only pipelines and meshes to try, if any

    def ranked(self) -> list[Option]:
        """The best of each kind, in the order of `Option.rank`."""
        best: dict[tuple, Option] = {}
        for option in self.options():
            config = option.placement.config
            mesh = dataclasses.replace(config.mesh, shard=None)
            kind = option.placement.stage_in_effect, config.pipeline.stages, mesh, option.offloads
            best[kind] = min(best.get(kind, option), option, key=lambda each: each.rank)
        return sorted(best.values(), key=lambda each: each.rank)

    def options(self) -> Iterator[Option]:
        for placement in self._placements():
            pipeline, stage = placement.config.pipeline, placement.config.zero.stage
            ladders = _ladders(stage, self.nvme_path) if self.offloads else [[NO_OFFLOAD]]
            for micro, recompute in itertools.product(self.micros, self.recomputes):
                passes, left = divmod(self.rows, micro * placement.data_devices)
                if left or (pipeline.schedule == "interleaved" and passes % pipeline.stages):
                    continue
                for ladder in ladders:
                    for offload in ladder:
                        option = self._option(placement, Run(micro, passes, recompute, offload))
                        yield option
                        if option.fits:  # more offload is only slower
                            break
                    if option.fits and not option.offloads:
                        break

    def _option(self, placement: Placement, run: Run) -> Option:
        footprint, machine = placement.footprint(run), self.machine
        on_gpu = footprint.device_total / machine.usable_bytes
        return Option(
            placement, run, footprint, (on_gpu, footprint.host / machine.usable_host_bytes)
        )

    def _placements(self) -> Iterator[Placement]:
        base = dataclasses.replace(self.config, offload=Offload(), batch=Batch())
        is_compressed = base.compress != Compress() or base.optimizer.is_one_bit
        for pipeline, mesh in self.grids or self._meshes():
            data = self.machine.gpus // pipeline.stages // mesh.tensor
            # With one device for the data, a stage matters only to offload the parameters.
            for stage in range(4) if data > 1 else (0, 3)[: 1 + (self.offloads or is_compressed)]:
                if mesh.shard and stage == 0:
                    continue
                zero = Zero(stage, base.zero.keep_whole_below * (stage == 3))  # type: ignore[arg-type]
                config = dataclasses.replace(base, zero=zero, pipeline=pipeline, mesh=mesh)
                try:
                    yield Placement(self.anatomy, self.machine, config)
                    # ZeRO++'s second copy is exact, so it is a layout like any other.
                    if stage == 3 and not is_compressed and (size := self.host_size(config)) > 1:
                        copied = Compress(host_size=size, second_copy=True)
                        config = dataclasses.replace(config, compress=copied)
                        yield Placement(self.anatomy, self.machine, config)
                except ConfigError:  # too many stages, no such split, or the wrong ZeRO stage
                    if not is_compressed:
                        break

    def host_size(self, config: Config) -> int:
        """The shards that a host has of a ZeRO group that spans hosts, or else 1."""
        mesh, machine = config.mesh, self.machine
        beside = machine.per_host // mesh.tensor
        shards = mesh.shard or machine.gpus // config.pipeline.stages // mesh.tensor
        is_even = shards % beside == 0 and beside % (mesh.expert * mesh.context) == 0
        return beside if is_even and shards > beside else 1

    def _meshes(self) -> Iterator[Grid]:
        gpus, per_host = self.machine.gpus, self.machine.per_host
        for tensor, stages in itertools.product(_divisors(per_host), _divisors(gpus)):
            data, left = divmod(gpus, tensor * stages)
            if left or stages > _MOST_STAGES:
                continue
            beside = per_host // tensor
            shards = [None, beside] if 1 < beside < data and data % beside == 0 else [None]
            schedules = _SCHEDULES[: None if stages > 1 else 1]
            for context in self._contexts(data):
                experts = _divisors(math.gcd(data // context, self.anatomy.experts or 1))
                for shard, schedule, expert in itertools.product(shards, schedules, experts):
                    if not shard or shard % (expert * context) == 0:
                        yield Pipeline(stages, schedule), Mesh(tensor, shard, expert, context)  # type: ignore[arg-type]

    def _contexts(self, data: int) -> list[int]:
        """The sizes of `mesh.context` that leave so many of `data` devices as split the rows."""
        length = self.tokens_per_row or 1 if self.anatomy.built_in else 1
        most = min(max(length // _SHORTEST_STRIPE, data // self.rows, 1), length)
        return [n for n in _divisors(data) if n <= most and self.rows % (data // n) == 0]


@functools.cache
def _ladders(stage: int, nvme_path: str | None) -> list[list[Offload]]:
    """Offloads from the fastest to the slowest: without the activations, and with them."""
    state = {"optimizer": "cpu", "gradients": "cpu"}
    levels: list[Any] = [{}, {"optimizer": "cpu"}, state]
    levels += [state | {"params": "cpu"}] * (stage == 3)
    if nvme_path:
        levels += [level | {"optimizer": "nvme", "nvme_path": nvme_path} for level in levels[1:]]
        levels += [levels[-1] | {"params": "nvme"}] * (stage == 3)
    without = [NO_OFFLOAD, *(Offload(**level) for level in levels[1:])]
    return [without, [Offload(**level, activations="cpu") for level in levels]]


def _rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
