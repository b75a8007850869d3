"""Quantises a matrix so that its product with given inputs changes least.

Blocks are rounded in turn, and each first takes up what it can of the errors before it. This is
GPTQ (Frantar et al., 2022), a block at a time. The bytes are those of `quantised.py`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag, solve_triangular

from jzero.sharding.quantised import BLOCK, Quantised
from jzero.sharding.specs import pad_axes

# A sample makes inputs look more alike than they are. So each one's mean square grows by these
# shares of its own and of the mean one.
_OWN, _MEAN = 0.1, 0.003


@functools.partial(jax.jit, static_argnums=2)
@jax.default_matmul_precision("highest")
def encoded_for(weights: jax.Array, inputs: jax.Array, form: Quantised) -> jax.Array:
    """The bytes of `weights`, whose blocks' axis is multiplied by `inputs` of [tokens, length]."""
    padding = -form.length % BLOCK
    rows = jnp.moveaxis(weights.astype(jnp.float32), form.axis, 0)
    rows = pad_axes(rows, {-rows.ndim: padding})
    one_block = dataclasses.replace(form.format, axis=-rows.ndim, length=BLOCK)
    factor = block_diag(_factor(inputs.astype(jnp.float32)), jnp.eye(padding, dtype=jnp.float32))

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        block = lax.dynamic_slice_in_dim(rows, start, BLOCK)
        columns = lax.dynamic_slice_in_dim(factor, start, BLOCK, 1)
        own = lax.dynamic_slice_in_dim(columns, start, BLOCK)
        shift = solve_triangular(own, columns.T, trans="T") @ errors
        stored = one_block.encode(block + shift.reshape(block.shape))
        error = (block - one_block.decode(stored)).reshape(BLOCK, -1)
        return lax.dynamic_update_slice_in_dim(errors, error, start, 0), stored

    no_errors = jnp.zeros_like(rows).reshape(len(rows), -1)
    stored = lax.scan(round_block, no_errors, jnp.arange(0, len(rows), BLOCK))[1]
    stored = lax.collapse(stored, 0, 2)[: form.bytes_along(form.axis, form.length)]
    return jnp.moveaxis(stored, 0, form.axis)


def _factor(inputs: jax.Array) -> jax.Array:
    """An upper triangle R, by which errors E of the weights cost |RᵀE|² in the product."""
    inputs /= jnp.maximum(jnp.abs(inputs).max(), 1e-30)
    moments = inputs.T @ inputs
    squares = jnp.diagonal(moments)
    moments += jnp.diag(_OWN * squares + _MEAN * squares.mean() + 1e-12)
    return jnp.flip(jnp.linalg.cholesky(jnp.flip(moments)))
