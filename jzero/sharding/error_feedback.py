"""Quantises a matrix so that its product with given inputs comes nearest to the exact model's.

The weights first make up for the errors that earlier layers left in those inputs. Then the blocks
are rounded in turn, and each takes up what it can of the errors before it, as single weights do in
GPTQ (Frantar et al., 2022). The bytes are those of `quantised.py`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag, solve_triangular

from jzero.sharding.quantised import BLOCK, Quantised
from jzero.sharding.specs import pad_axes

# A sample makes inputs look more alike than they are. So each one's sum of squares grows by these
# shares of its own and of the mean one.
_OWN, _MEAN = 0.1, 0.003


@functools.partial(jax.jit, static_argnums=2)
def moments_of(inputs: jax.Array, exact: jax.Array, axis: int) -> jax.Array:
    """f32[2, length, length]: along `axis`, the inputs times themselves and what they lack."""
    length = inputs.shape[axis]
    x, lack = (jnp.moveaxis(x, axis, -1).reshape(-1, length) for x in (inputs, exact - inputs))
    dot = functools.partial(jnp.matmul, precision="highest", preferred_element_type=jnp.float32)
    return jnp.stack([dot(x.T, x), dot(x.T, lack)])


@functools.partial(jax.jit, static_argnums=2)
@jax.default_matmul_precision("highest")
def encoded_for(weights: jax.Array, moments: jax.Array, form: Quantised) -> jax.Array:
    """The bytes of `weights`, whose blocks' axis meets inputs with these `moments`."""
    squares, drift = moments / jnp.maximum(jnp.diagonal(moments[0]).mean(), 1e-30)
    squares += jnp.diag(_OWN * jnp.diagonal(squares) + _MEAN)
    # An upper triangle R, by which errors E of the weights cost |RᵀE|² in the product.
    factor = jnp.flip(jnp.linalg.cholesky(jnp.flip(squares)))
    rows = jnp.moveaxis(weights.astype(jnp.float32), form.axis, 0)
    lack = solve_triangular(factor, drift @ rows.reshape(form.length, -1))
    rows += solve_triangular(factor, lack, trans="T").reshape(rows.shape)
    return jnp.moveaxis(_in_turn(rows, factor, form), 0, form.axis)


def _in_turn(rows: jax.Array, factor: jax.Array, form: Quantised) -> jax.Array:
    """The bytes of weights whose first axis is that of the blocks."""
    padding = -form.length % BLOCK
    rows = pad_axes(rows, {-rows.ndim: padding})
    factor = block_diag(factor, jnp.eye(padding, dtype=factor.dtype))
    one_block = dataclasses.replace(form.format, axis=-rows.ndim, length=BLOCK)

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        block = lax.dynamic_slice_in_dim(rows, start, BLOCK)
        columns = lax.dynamic_slice_in_dim(factor, start, BLOCK, 1)
        own = lax.dynamic_slice_in_dim(columns, start, BLOCK)
        shift = jnp.tensordot(solve_triangular(own, columns.T, trans="T"), errors, 1)
        stored = one_block.encode(block + shift)
        error = block - one_block.decode(stored)
        return lax.dynamic_update_slice_in_dim(errors, error, start, 0), stored

    stored = lax.scan(round_block, jnp.zeros_like(rows), jnp.arange(0, len(rows), BLOCK))[1]
    return lax.collapse(stored, 0, 2)[: form.bytes_along(form.axis, form.length)]
