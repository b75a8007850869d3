"""What the step asks of XLA. These options hold for its programs alone."""

from typing import Any

from jax.sharding import Mesh

from jzero.config.schema import Config
from jzero.layout.mesh import TENSOR
from jzero.offload.plan import moves_anything

_MESSAGE_BYTES = 2**29

# Both are in JAX's own advice for GPUs. Only one collective is in flight at a time, so a layer's
# tensors are hidden best as one message. More in flight would take an experimental option.
_FOR_OVERLAP = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_gather_combine_threshold_bytes": _MESSAGE_BYTES,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": _MESSAGE_BYTES,
}


def compiler_options(mesh: Mesh, config: Config) -> dict[str, Any]:
    # The CPU's memory-optimised scheduler would save up to a tenth. It is left off, because under
    # it JAX 0.10 mixes up two all-gathers, and hangs or computes garbage.
    platform, options = mesh.devices.flat[0].platform, dict[str, Any]()
    if platform == "cpu" and mesh.shape[TENSOR] > 1:
        options["xla_disable_hlo_passes"] = "all-reduce-promotion"  # it aborts on a bf16 sum
    if platform == "gpu" and moves_anything(config.offload):
        # It takes host arrays for the device's, and would recompute in vain to make them fit.
        options["xla_disable_hlo_passes"] = "rematerialization"
    return options | (_FOR_OVERLAP if platform == "gpu" and config.overlap is not False else {})
