"""Finds, in a compiled program, what would hang a pipeline."""

import re

import jax

from jzero.errors import ConfigError
from jzero.pipeline.executor import STAGE_SCOPE

_PERMUTE = re.compile(r' collective-permute(?:-start)?\(.*op_name="([^"]*)"')


def refuse_permutes_within_a_stage(lowered: jax.stages.Lowered) -> None:
    """XLA may add a permute over `tensor`. Every device must reach it, but only one stage would."""
    for name in _PERMUTE.findall(lowered.compile().as_text() or ""):
        if f"/{STAGE_SCOPE}/" in name:
            raise ConfigError(
                f"Under this tensor_rule, XLA moves slices between devices for the model's "
                f"{name.rpartition('/')[2]!r}, which would hang a pipeline. Mix the positions of "
                "an axis that is split over 'tensor' only in matmuls and sums: use separate "
                "parameters instead of slices, or leave that parameter whole."
            )
