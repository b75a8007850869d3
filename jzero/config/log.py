"""The settings of what `jzero train` reports."""

import dataclasses

from jzero.config.section import Section, setting


@dataclasses.dataclass(frozen=True)
class Log(Section):
    """What `jzero train` shows."""

    prefix = "log."
    every: int = setting(10, "Steps between progress lines, when not on a terminal.", least=1)
    eval_every: int = setting(100, "Steps between evaluations. 0: only at the end.", least=0)
    eval_batches: int = setting(8, "The most batches in one evaluation.", least=1)
    sample_tokens: int = setting(100, "The most tokens to generate at the end.", least=0)
