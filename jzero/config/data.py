"""The settings of the data that `jzero train` reads."""

import dataclasses

from jzero.config.section import Section, setting
from jzero.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Data(Section):
    """The text of `jzero train`."""

    prefix = "data."
    path: str | None = setting(None, "A text file. Default: Python's language reference.")
    tokenizer: str | None = setting(
        None,
        "bytes, a tokenizer.json, its folder or a hub name. "
        "Default: that of model.pretrained, else bytes.",
    )
    length: int = setting(128, "Tokens in a row.", least=2)
    held_out: float = setting(0.05, "The share of the text, at its end, kept to evaluate.", least=0)

    def _check(self) -> None:
        if self.held_out >= 1:
            raise ConfigError(f"data.held_out is {self.held_out}. Set it under 1, such as 0.05.")
