"""What a run's step costs, known before anything is allocated: its traffic and its memory."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from jzero.config import batch as batch_rules
from jzero.engine.engine import Engine
from jzero.errors import ConfigError, JzeroError
from jzero.gpu.compiler import planned_bytes
from jzero.layout.layout import format_bytes
from jzero.layout.mesh import data_devices
from jzero.layout.tiling import Memory
from jzero.optim.phases import phases_of
from jzero.paths import PyTree
from jzero.planner import machine
from jzero.planner.plans import plan
from jzero.planner.results import flags_for
from jzero.training.feed import Feed

SUMMARY = "layout.json"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclasses.dataclass(frozen=True)
class Costs:
    lines: list[str]
    device_bytes: int


def checked_costs(engine: Engine, model: Any, shapes: PyTree, feed: Feed) -> Costs:
    """Compiles every phase, so that one which cannot work or fit fails now, not at the switch."""
    with feed.batches(0) as batches:
        batch = next(batches)
    state, lines, most = engine.init(shapes), [], 0
    names = [phase.value for phase in phases_of(engine.config.optimizer)]
    for name in names:
        device, host = planned_bytes(engine.lower(state, batch, name).compile())
        if lack := _lack(engine, device, host):
            raise ConfigError(
                f"This run cannot fit: {lack}. {_remedy(engine, model, shapes, batch)}"
            )
        lines += [f"In the {name} phase:"] * (len(names) > 1)
        lines.append(f"Each device sends in a step: {engine.traffic(state, batch, name)}")
        lines.append(f"With activations, the compiler reports {format_bytes(device)} per device")
        most = max(most, device)
    return Costs(lines, most)


def _limits(engine: Engine) -> tuple[int | None, int]:
    """Of a device and of the host. A simulated device has no memory of its own."""
    stats = engine.layout.mesh.local_devices[0].memory_stats() or {}
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # without a limit, it is missing or says "max"
        host = min(host, int(_CONTAINER_LIMIT.read_text()))
    return stats.get("bytes_limit"), host


def _lack(engine: Engine, device: int, host: int) -> str | None:
    device_limit, host_limit = _limits(engine)
    if device_limit and device > device_limit:
        return f"it needs {format_bytes(device)} on each device, of {format_bytes(device_limit)}"
    needed = (host if device_limit else host + device) * len(engine.layout.mesh.local_devices)
    if needed > host_limit:
        return f"it needs {format_bytes(needed)} of host memory, of {format_bytes(host_limit)}"
    return None


def _remedy(engine: Engine, model: Any, shapes: PyTree, batch: PyTree) -> str:
    mesh, (device_limit, host_limit) = engine.layout.mesh, _limits(engine)
    local = len(mesh.local_devices)
    described: Any = {
        "gpu": "device",
        "gpus": mesh.size,
        "hosts": mesh.size // local,
        "gpu_gib": (device_limit or host_limit / local) / machine.USABLE / machine.GIB,
        # Offload gains nothing where the devices are simulated in host memory.
        "host_gib": (host_limit if device_limit else 1) / machine.GIB,
    }
    try:
        config = plan(model, shapes, batch, engine.config, **described).config
    except JzeroError as error:
        return str(error) if device_limit else "Use a smaller model, shorter rows, or GPUs."
    flags = flags_for(config, engine.config) or ["--config.batch.micro=1"]
    return f"By the planner's estimate, it fits with: {' '.join(flags)}"


def write(workdir: Path, engine: Engine, costs: Costs) -> None:
    """For `jzero report`."""
    layout, config = engine.layout, engine.config
    memory = {place.value: layout.bytes_per_device(place) for place in Memory}
    on_device, on_host = memory[Memory.DEVICE.value], memory[Memory.HOST.value]
    is_one_memory = layout.mesh.local_devices[0].platform == "cpu"  # whose figure has both
    state = sum(on_device.values()) + is_one_memory * sum(on_host.values())
    on_device["activations and temporaries"] = max(costs.device_bytes - state, 0)
    summary = {
        "layout": layout.title,
        "memory": {place: sizes for place, sizes in memory.items() if any(sizes.values())},
        "stages": layout.stages,
        "pipeline": dataclasses.asdict(config.pipeline),
        "passes": batch_rules.resolve(config.batch, data_devices(layout.mesh)).accumulation,
    }
    try:
        (workdir / SUMMARY).write_text(json.dumps(summary, indent=1) + "\n")
    except OSError as cause:
        raise JzeroError(
            f"Cannot write {workdir / SUMMARY}: {cause.strerror}. Check the disk's free space."
        ) from cause
