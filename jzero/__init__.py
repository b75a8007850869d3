"""ZeRO training in JAX, where layout never changes the answer."""

from jzero import gpu, models
from jzero.chain.chain import Chain, Segment
from jzero.chain.loss import Mean
from jzero.checkpoint.state import restore, save
from jzero.config.schema import Config
from jzero.cutting.marks import cut
from jzero.engine.engine import Engine, initialize
from jzero.errors import ConfigError, DivergedError, InputError, JzeroError, JzeroWarning
from jzero.processes.job import join_processes

__all__ = [
    "Chain",
    "Config",
    "ConfigError",
    "DivergedError",
    "Engine",
    "InputError",
    "JzeroError",
    "JzeroWarning",
    "Mean",
    "Segment",
    "cut",
    "gpu",
    "initialize",
    "join_processes",
    "models",
    "restore",
    "save",
]
