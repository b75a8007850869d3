"""The device mesh and the names of its axes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jzero.errors import ConfigError

PIPE, REPLICA, SHARD, TENSOR = AXES = ("pipe", "replica", "shard", "tensor")
DATA = (REPLICA, SHARD)  # the rows of a batch are split over these


def make_mesh(devices: Sequence[jax.Device] | int | None) -> Mesh:
    """A mesh with every device on the shard axis. A number stands for the first so many."""
    if devices is None or isinstance(devices, int):
        found = jax.devices()
        if devices is not None and not 1 <= devices <= len(found):
            raise ConfigError(f"devices is {devices}, but JAX has {len(found)}. Ask for 1 to that.")
        devices = found[:devices]
    if len(devices) == 0 or len(set(devices)) != len(devices):
        raise ConfigError(f"devices is {devices}. List at least one device, and none twice.")
    grid = np.array(devices).reshape(1, 1, -1, 1)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def data_devices(mesh: Mesh) -> int:
    return mesh.shape[REPLICA] * mesh.shape[SHARD]
