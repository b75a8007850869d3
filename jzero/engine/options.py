"""What the step asks of XLA. These options hold for its programs alone."""

import jax
from jax.sharding import Mesh

from jzero.config.schema import Config
from jzero.layout.mesh import TENSOR
from jzero.offload.plan import moves_anything


def compiler_options(mesh: Mesh, config: Config) -> dict[str, str]:
    platform = mesh.devices.flat[0].platform
    if platform == "cpu":
        options = {}
        # The default order starts on the update early, and holds its operands all through the step.
        # Under the other, JAX 0.10 mixes up two all-gathers: it hangs, aborts or computes garbage.
        if jax.__version_info__ >= (0, 12):
            options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        if mesh.shape[TENSOR] > 1:  # this pass then aborts on a bf16 sum
            options["xla_disable_hlo_passes"] = "all-reduce-promotion"
        return options
    if platform == "gpu" and moves_anything(config.offload):
        # It takes host arrays for the device's, and would recompute in vain to make them fit.
        return {"xla_disable_hlo_passes": "rematerialization"}
    return {}
