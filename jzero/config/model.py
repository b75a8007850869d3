"""The settings of the model that `jzero train` trains."""

import dataclasses

from jzero.config.section import Section, setting


@dataclasses.dataclass(frozen=True)
class Model(Section):
    """The model of `jzero train`. A size left out is that of the named model."""

    prefix = "model."
    name: str = setting("gpt2-tiny", "A named size, to train from scratch.")
    pretrained: str | None = setting(None, "A Hugging Face folder or hub name, in place of name.")
    layers: int | None = setting(None, "Transformer blocks.", least=1)
    width: int | None = setting(None, "Width of the residual stream.", least=1)
    heads: int | None = setting(None, "Attention heads.", least=1)
    vocab_size: int | None = setting(None, "Rows of the embedding.", least=1)
    max_length: int | None = setting(None, "The longest sequence.", least=2)
    dropout: float | None = setting(None, "The rate of every dropout in the model.", least=0)

    def _check(self) -> None:
        if self.pretrained:
            self._refuse_unused({"name", "pretrained", "dropout"}, "model.pretrained")
