"""The limit: as many operations as a step has, all in large fp32 matmuls, and nothing else."""

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

VERSION = f"JAX {jax.__version__}"
SIDE = 1024


def train(task, facts):
    flops = task.tokens * task.model.flops_per_token / task.devices
    count = max(1, round(flops / (2 * SIDE**3)))
    rows = round(flops / (2 * SIDE**2 * count))  # near SIDE, and makes up for the rounding

    def products(x, w):
        return jax.lax.fori_loop(0, count, lambda _, x: x @ w, x)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[: task.devices]), ("data",))
    step = jax.jit(jax.shard_map(products, mesh=mesh, in_specs=P("data"), out_specs=P("data")))
    x, w = (np.full((task.devices * n, SIDE), 1 / SIDE, np.float32) for n in (rows, SIDE))
    x, w = jax.device_put((x, w), NamedSharding(mesh, P("data")))
    while True:
        jax.block_until_ready(step(x, w))
        yield np.nan
