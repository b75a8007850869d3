"""The loss scale of fp16, and the count of skipped steps for every precision."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jzero.config.schema import Config


class ScaleState(NamedTuple):
    scale: jax.Array
    clean_steps: jax.Array  # since the last overflow
    hysteresis: jax.Array  # the scale falls on an overflow when this is 1
    skips: jax.Array  # in a row


@dataclasses.dataclass(frozen=True)
class LossScaler:
    config: Config

    @property
    def is_dynamic(self) -> bool:
        return self.config.precision.dtype == "fp16" and not self.config.loss_scale.fixed

    def init(self) -> ScaleState:
        settings = self.config.loss_scale
        scale = 2.0**settings.initial_power if self.is_dynamic else settings.fixed or 1.0
        return ScaleState(jnp.float32(scale), *map(jnp.int32, (0, settings.hysteresis, 0)))

    def update(self, state: ScaleState, overflow: jax.Array) -> ScaleState:
        state = state._replace(skips=jnp.where(overflow, state.skips + 1, 0))
        if not self.is_dynamic:
            return state
        settings = self.config.loss_scale
        falls = overflow & (state.hysteresis == 1)
        # As in DeepSpeed, the first doubling comes on clean step window + 1.
        grows = ~overflow & (state.clean_steps > 0) & (state.clean_steps % settings.window == 0)
        restores = ~overflow if settings.consecutive_hysteresis else grows
        # A scale that reached infinity could never be halved again.
        higher = jnp.minimum(state.scale * 2, 2.0**127)
        lower = jnp.maximum(state.scale / 2, settings.minimum)
        hysteresis = jnp.maximum(state.hysteresis - overflow, 1)
        return state._replace(
            scale=jnp.where(falls, lower, jnp.where(grows, higher, state.scale)),
            clean_steps=jnp.where(overflow, 0, state.clean_steps + 1),
            hysteresis=jnp.where(restores, settings.hysteresis, hysteresis),
        )

    def is_last_chance(self, state: ScaleState) -> jax.Array:
        """Whether an overflow in the next step must stop the run."""
        if self.is_dynamic:
            return (state.hysteresis == 1) & (state.scale <= self.config.loss_scale.minimum)
        return state.skips + 1 >= self.config.precision.max_skips

    def why_stuck(self) -> str:
        precision, settings = self.config.precision, self.config.loss_scale
        check = "Check the data and the loss for NaN or infinity, and lower the learning rate"
        if self.is_dynamic:
            return (
                "the loss or its gradient is not finite, and the loss scale is already at its "
                f"minimum of {settings.minimum:g}. {check}, or use precision.dtype=bf16."
            )
        lower = f" or the fixed loss scale of {settings.fixed:g}" if settings.fixed else ""
        return (
            f"the loss or its gradient was not finite, and the step was skipped, "
            f"{precision.max_skips} times in a row (precision.max_skips). {check}{lower}."
        )
