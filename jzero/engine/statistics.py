"""Moves a module's state that is not trained, such as BatchNorm's running statistics."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jzero.chain.loss import Changes
from jzero.engine.state import State
from jzero.layout.layout import Layout
from jzero.layout.windows import WHOLE
from jzero.offload import shards
from jzero.zero import collectives


def with_changes(state: State, layout: Layout, aux: Any, report: Any) -> State:
    """Per-shard. Adds the mean of the micro-batches' changes, unless the step is skipped."""
    weights = list(state.weights)
    for leaf, change in (aux.by_leaf if isinstance(aux, Changes) else {}).items():
        tiling = layout.tensors[leaf].parameter
        old, change = shards.read(weights[leaf], tiling), collectives.own_part(change, tiling)
        if jnp.issubdtype(old.dtype, jnp.floating):
            new = old + change
        else:
            new = old + jnp.round(change).astype(jnp.int32)
        new = jnp.where(report.skipped, old, new.astype(old.dtype))
        weights[leaf] = shards.write(shards.after(weights[leaf], report), tiling, WHOLE, new)
    return dataclasses.replace(state, weights=tuple(weights))
