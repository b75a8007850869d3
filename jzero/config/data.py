"""The settings of the data that `jzero train` reads."""

import dataclasses

from jzero.config.code import Code
from jzero.config.section import Section, setting
from jzero.errors import ConfigError

_CLEARING = {
    "path": "--config.data.path=None",
    "mix": "--config.data.mix=[]",
    "source": "--config.data.source=None",
}


@dataclasses.dataclass(frozen=True)
class Data(Section):
    """The settings of the data that `jzero train` reads."""

    prefix = "data."
    path: str | None = setting(
        None,
        "A file, folder or pattern: text, JSON Lines, Parquet, Arrow, CSV or .bin tokens. "
        "Default: Python's language reference.",
    )
    mix: tuple[str, ...] = setting((), "Several paths, in place of data.path.")
    weights: tuple[float, ...] = setting(
        (), "The share of the rows for each of data.mix. Default: by their sizes."
    )
    source: Code | None = setting(
        None, "Your own records or rows, as module:name or file.py:name, in place of data.path."
    )
    fields: tuple[str, ...] = setting(
        (),
        "A record's field with the text or the chat, or those of the prompt and the answer. "
        "Default: the usual names, such as text and messages.",
    )
    tokenizer: str | None = setting(
        None,
        "bytes, a tokenizer.json, its folder or a hub name. "
        "Default: that of model.pretrained, else bytes.",
    )
    chat_template: str | None = setting(
        None, "A Jinja file, or the name of one of the tokenizer's templates. Default: its default."
    )
    length: int = setting(128, "Tokens in a row.", least=2)
    boundaries: bool = setting(
        True, "Keep attention within each document of a row. Chats always do."
    )
    epochs: float | None = setting(
        None, "Passes over the data. With steps too, the run ends at whichever comes first."
    )
    held_out: float = setting(0.05, "The final share of the data, kept to evaluate.", least=0)
    held_out_path: str | None = setting(None, "Data to evaluate, in place of that share.")
    cache: str | None = setting(None, "The folder for tokens. Default: ~/.cache/jzero/tokens.")
    calibration_rows: int = setting(
        0, "Round precision.frozen's matrices to suit so many of the first rows.", least=0
    )

    def _check(self) -> None:
        if self.held_out >= 1:
            raise ConfigError(f"data.held_out is {self.held_out}. Set it under 1, such as 0.05.")
        if self.epochs is not None and self.epochs <= 0:
            raise ConfigError(f"data.epochs is {self.epochs}. Set it above 0.")
        if "" in (self.path, self.held_out_path, *self.mix):
            raise ConfigError("A path of the data is empty. Name a file or a folder.")
        named = [name for name in ("path", "mix", "source") if getattr(self, name)]
        if len(named) > 1:
            raise ConfigError(
                f"Both data.{named[0]} and data.{named[1]} name the data. Clear one, as in "
                f"{' or '.join(_CLEARING[name] for name in named[:2])}."
            )
        if self.weights and (len(self.weights) != len(self.mix) or min(self.weights) <= 0):
            raise ConfigError(
                f"data.weights is {self.weights}. Give one weight above 0 for each of the "
                f"{len(self.mix)} paths of data.mix."
            )
        if self.held_out_path is not None and self.held_out:
            self._refuse("held_out", f"data.held_out_path={self.held_out_path}")
