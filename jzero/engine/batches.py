"""Checks a user's batch, and puts it on the devices."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jzero.errors import InputError
from jzero.paths import PyTree, leaf_paths

_ARRAYS = (np.ndarray, np.generic, jax.Array, jax.ShapeDtypeStruct)


def checked(batch: PyTree) -> tuple[PyTree, int]:
    """The batch as a pytree, and its number of rows."""
    if isinstance(batch, Mapping) and jax.tree_util.all_leaves([batch]):
        batch = dict(batch)  # such as what a Hugging Face tokenizer returns
    leaves = dict(zip(leaf_paths(batch), jax.tree.leaves(batch), strict=True))
    for path, leaf in leaves.items():
        is_array = isinstance(leaf, _ARRAYS)
        if not is_array or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUMm"):
            kind = leaf.dtype if is_array else type(leaf).__name__
            raise InputError(
                f"The batch's {path!r} is of type {kind}. "
                "Pass a tree of NumPy or JAX arrays of numbers, not lists of numbers."
            )
    sizes = {path: leaf.shape for path, leaf in leaves.items()}
    rows: set[Any] = {shape[:1] for shape in sizes.values()}
    if len(rows) != 1 or () in rows:
        raise InputError(
            f"The batch has the shapes {sizes!r:.300}. It must be a tree of arrays that all have "
            "the rows of the global batch as their first axis."
        )
    return batch, rows.pop()[0]


def place(batch: PyTree, sharding: jax.sharding.Sharding) -> PyTree:
    # A device may read a NumPy array after the step has returned, when its owner has refilled it.
    copied = jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, batch)
    return jax.device_put(copied, sharding)


def shapes(batch: PyTree, sharding: jax.sharding.Sharding) -> PyTree:
    canonical = jax.eval_shape(lambda batch: batch, batch)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), canonical
    )
