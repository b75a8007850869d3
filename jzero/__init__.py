"""ZeRO training in JAX, where layout never changes the answer."""

from jzero import models
from jzero.chain.chain import Chain, Segment
from jzero.chain.loss import Mean
from jzero.config.schema import Config
from jzero.engine.engine import Engine, initialize
from jzero.errors import ConfigError, DivergedError, InputError, JzeroWarning

__all__ = [
    "Chain",
    "Config",
    "ConfigError",
    "DivergedError",
    "Engine",
    "InputError",
    "JzeroWarning",
    "Mean",
    "Segment",
    "initialize",
    "models",
]
