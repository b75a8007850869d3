"""The batches of a run, from the data that its config names."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from jzero.config.schema import Config
from jzero.data.corpus import Batch, Corpus, python_reference
from jzero.data.tokenizer import Tokenizer
from jzero.errors import ConfigError, InputError, warn
from jzero.text import read_text


class Feed:
    """Global batches of `size` rows."""

    def __init__(self, config: Config, tokenizer: Tokenizer, size: int) -> None:
        if config.steps is None:
            raise ConfigError(
                "The length of the run is missing. Set steps, as in --config.steps=100."
            )
        data = config.data
        self._config, self._tokenizer = config, tokenizer
        self.size, self.steps = size, config.steps
        self._name = "Python's language reference" if data.path is None else data.path
        self._tokens = tokenizer.encode(
            python_reference() if data.path is None else read_text(data.path)
        )
        self._corpus = Corpus.split(self._tokens, data.length, data.held_out, self._name)
        self.checksum = self._corpus.checksum
        if data.held_out and len(self._corpus.held_out) < 2:
            warn("The text is too short to hold any of it out. Raise data.held_out to evaluate.")

    def require_vocabulary(self, size: int) -> None:
        tokens, tokenizer = self._tokens, self._tokenizer
        if (highest := int(tokens.max())) >= size:
            raise InputError(
                f"{self._name} has the token {highest} ({tokenizer.decode(np.array([highest]))!r}) "
                f"at position {tokens.argmax()}, beyond the model's vocabulary of {size}. "
                f"Use the model's own tokenizer, or set model.vocab_size={tokenizer.vocab_size}."
            )

    def describe(self) -> str:
        corpus = self._corpus
        return (
            f"Training on {self._name}: {corpus.rows.size:,} tokens and {len(corpus.held_out):,} "
            f"held out, in batches of {self.size} x {self._config.data.length}"
        )

    @contextlib.contextmanager
    def batches(self, skip: int, own: slice = slice(None)) -> Iterator[Iterator[Batch]]:
        """The rows `own` of each global batch, after the first `skip` rows of the run."""
        seed = self._config.seed
        whole = (self._corpus.training_batch(i, self.size, seed, skip) for i in itertools.count())
        yield ({name: array[own] for name, array in batch.items()} for batch in whole)

    def held_out(self) -> list[Batch]:
        """Global batches of one shape, to evaluate."""
        return list(self._corpus.held_out_batches(self.size, self._config.log.eval_batches))

    def prompt(self, tokens: int) -> np.ndarray:
        """i32[1, at most `tokens`], for a sample."""
        corpus = self._corpus
        start = corpus.held_out if len(corpus.held_out) else corpus.rows[0]
        return start[None, :tokens].astype(np.int32)
