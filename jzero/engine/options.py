"""What the step asks of XLA. These options hold for its programs alone."""

from jax.sharding import Mesh

from jzero.config.schema import Config
from jzero.layout.mesh import TENSOR
from jzero.offload.plan import moves_anything


def compiler_options(mesh: Mesh, config: Config) -> dict[str, str]:
    # The CPU's memory-optimised scheduler would save up to a tenth. It is left off, because under
    # it JAX 0.10 mixes up two all-gathers, and hangs or computes garbage.
    platform = mesh.devices.flat[0].platform
    if platform == "cpu" and mesh.shape[TENSOR] > 1:
        return {"xla_disable_hlo_passes": "all-reduce-promotion"}  # it aborts on a bf16 sum
    if platform == "gpu" and moves_anything(config.offload):
        # It takes host arrays for the device's, and would recompute in vain to make them fit.
        return {"xla_disable_hlo_passes": "rematerialization"}
    return {}
