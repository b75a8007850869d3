"""What the step asks of XLA. These options hold for its programs alone."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jzero import backend
from jzero.backend import NO_PASSES, Backend
from jzero.config.schema import Config
from jzero.errors import ConfigError
from jzero.kernels.fp8_matmul import require_fp8
from jzero.sharding.placement import moves_anything
from jzero.sharding.specify import rounds_coarsely
from jzero.tracing.annotations import unannotated

_FOR_GPUS = {
    # Unlike XLA's own matmuls, cuBLAS adds a residual or another gradient to its result for free.
    "xla_gpu_enable_triton_gemm": False,
    # It does so in place. This lets XLA save the old value first, rather than copy it.
    "xla_gpu_copy_insertion_use_region_analysis": True,
}
# Each is in JAX's or NVIDIA's advice for GPUs. XLA keeps one collective in flight, so a layer's
# tensors are hidden best as one message. Whether more in flight can deadlock is not known.
_FOR_OVERLAP = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_gather_combine_threshold_bytes": 2**29,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**29,
}
# Copies in flight. XLA allows 2. More would hide more, but 8 is what NVIDIA has run on hardware.
_FOR_OFFLOAD_OVERLAP = {"xla_gpu_experimental_parallel_async_compute_limit": 8}


def choose_backend(mesh: Mesh, config: Config) -> Backend:
    """The record for the mesh's devices, with the arithmetic that the config asks for."""
    devices = list(mesh.devices.flat)
    record = backend.of(
        next((x for x in devices if x.process_index == jax.process_index()), devices[0])
    )
    if config.precision.matmul == "fp8" and record.card is not None:
        require_fp8(record.card, record.capability)
    # A GPU multiplies fp32 matrices in TF32, with 10 bits of mantissa, unless it is told not to.
    users = jax.config.values["jax_default_matmul_precision"]
    precision = "tensorfloat32" if config.precision.matmul == "tf32" else users or "highest"
    is_deterministic = config.deterministic and record.card is not None
    # Tiles are recomputed, which costs nothing more only where the layer is recomputed anyway.
    tile = record.tile if config.recompute == "full" else None
    return dataclasses.replace(
        record, matmul_precision=precision, deterministic=is_deterministic, tile=tile
    )


def with_matmuls_of(record: Backend, fn: Callable[..., Any]) -> Callable[..., Any]:
    """The user's function outside the step: plain JAX, but with the step's precision."""
    return backend.using(Backend(matmul_precision=record.matmul_precision))(unannotated(fn))


def compiler_options(record: Backend, config: Config, is_unrolled: bool) -> dict[str, Any]:
    # The CPU's memory-optimised scheduler would save up to a tenth. It is left off, because under
    # it JAX 0.10 mixes up two all-gathers, and hangs or computes garbage.
    is_gpu, is_offloaded = record.card is not None, moves_anything(config.offload)
    options = record.workaround_options(config.mesh.tensor > 1, is_offloaded, not is_unrolled)
    if is_gpu:
        options |= _FOR_GPUS
    if is_gpu and config.overlap is not False:
        options |= _FOR_OVERLAP | (_FOR_OFFLOAD_OVERLAP if is_offloaded else {})
    if rounds_coarsely(config):  # or XLA skips the rounding of whatever a layout does not store
        options["xla_allow_excess_precision"] = False
    options |= record.kernel_options
    users = dict(map(_parsed, config.xla_options))
    if NO_PASSES in users and NO_PASSES in options:
        users[NO_PASSES] += f",{options[NO_PASSES]}"
    return options | users


def _parsed(option: str) -> tuple[str, Any]:
    name, _, text = option.removeprefix("--").partition("=")
    value: Any = text
    with contextlib.suppress(ValueError):
        value = json.loads(text.lower())
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except (jax.errors.JaxRuntimeError, TypeError, RuntimeError) as cause:
        raise ConfigError(
            f"xla_options has {option!r}, which XLA refuses: {cause} Write each as name=value."
        ) from None
    return name, value
