"""XLA's limits on a GPU's memory and on pinned host memory. It reads them once, at its start."""

import os
from collections.abc import MutableMapping

from jzero.config.schema import Config
from jzero.errors import warn
from jzero.layout.layout import Layout, format_bytes
from jzero.layout.tiling import Memory
from jzero.offload.plan import moves_anything

HOST_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
# JAX refuses to start with both spellings set.
CARD_SHARES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_GIB = 2**30
_DEFAULT_HOST_GIB, _DEFAULT_SHARE = 64, 0.75
_SHARE = 0.92  # leaves room for CUDA's context and NCCL's buffers


def raise_limits(config: Config, environment: MutableMapping[str, str] = os.environ) -> None:
    """Call it before JAX first uses a device. What the user has set stays."""
    if not any(name in environment for name in CARD_SHARES):
        environment[CARD_SHARES[0]] = str(_SHARE)
    if moves_anything(config.offload):
        # It is a cap, and reserves nothing.
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _GIB
        environment.setdefault(HOST_LIMIT, str(max(machine, _DEFAULT_HOST_GIB)))


def warn_of_limits(layout: Layout, environment: MutableMapping[str, str] = os.environ) -> None:
    """For a program that has started JAX by itself. It counts the state, not the activations."""
    device = layout.mesh.local_devices[0]
    if device.platform != "gpu":
        return
    too_late = "Start the program again with {} in its environment; it is too late to set it now."
    host = sum(layout.bytes_per_device(Memory.HOST).values()) * len(layout.mesh.local_devices)
    limit = _number(environment.get(HOST_LIMIT), _DEFAULT_HOST_GIB)
    if host > limit * _GIB:
        warn(
            f"Offload needs {format_bytes(host)} of host memory, and XLA stops at {limit:g} GiB. "
            + too_late.format(f"{HOST_LIMIT}={int(1.25 * host / _GIB) + 1}")
        )
    needed = sum(layout.bytes_per_device().values())
    allowed = (device.memory_stats() or {}).get("bytes_limit")
    name = next((name for name in CARD_SHARES if name in environment), CARD_SHARES[0])
    share = _number(environment.get(name), _DEFAULT_SHARE)
    if allowed and share < _SHARE and needed > 0.8 * allowed:
        warn(
            f"The state takes {format_bytes(needed)} of each GPU, and XLA uses only "
            f"{format_bytes(allowed)}, {share:.0%} of the card. "
            + too_late.format(f"{name}={_SHARE}")
        )


def _number(text: str | None, default: float) -> float:
    try:
        return default if text is None else float(text)
    except ValueError:  # XLA too goes on with its default
        return default
