"""What a loss function can say to the engine. Outside it, each mark is the identity."""

from jax.ad_checkpoint import checkpoint_name

from jzero.paths import PyTree

CUT = "jzero.cut"


def cut(x: PyTree) -> PyTree:
    """Returns `x`, and ends a segment of a plain loss function where it is made."""
    return checkpoint_name(x, CUT)
