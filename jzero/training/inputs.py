"""The model, tokenizer and text that a config names, checked against each other."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jzero import models
from jzero.config.schema import Config
from jzero.data import tokenizer as tokenizers
from jzero.data.corpus import Corpus, python_reference
from jzero.errors import ConfigError, InputError
from jzero.models import hub
from jzero.models.decoder import Decoder
from jzero.paths import PyTree
from jzero.text import read_text


@dataclasses.dataclass(frozen=True)
class Inputs:
    model: Decoder
    tokenizer: tokenizers.Tokenizer
    corpus: Corpus
    text_name: str


def load(config: Config) -> tuple[Inputs, PyTree | Callable[[jax.Array], PyTree]]:
    """Also returns the first weights, or the function that makes them."""
    data = config.data
    name = "Python's language reference" if data.path is None else data.path
    text = python_reference() if data.path is None else read_text(data.path)
    tokenizer = _tokenizer(data.tokenizer or config.model.pretrained or "bytes")
    tokens = tokenizer.encode(text)
    corpus = Corpus.split(tokens, data.length, data.held_out, name)
    model, params = _model(config, tokenizer.vocab_size)
    if data.length > model.max_length:
        raise ConfigError(
            f"data.length={data.length} is more than the {model.max_length} positions of the "
            f"model. Set data.length={model.max_length}."
        )
    if (highest := int(tokens.max())) >= model.vocab_size:
        raise InputError(
            f"{name} has the token {highest} ({tokenizer.decode(np.array([highest]))!r}) at "
            f"position {tokens.argmax()}, beyond the model's vocabulary of {model.vocab_size}. "
            f"Use the model's own tokenizer, or set model.vocab_size={tokenizer.vocab_size}."
        )
    return Inputs(model, tokenizer, corpus, name), params


def _tokenizer(source: str) -> tokenizers.Tokenizer:
    if source == "bytes":
        return tokenizers.Bytes()
    if source.endswith(".json"):
        return tokenizers.HuggingFace(Path(source))
    if (path := hub.find(source, "tokenizer.json")) is None:
        raise InputError(
            f"{source} has no tokenizer.json. Set data.tokenizer to a model that has, or to bytes."
        )
    return tokenizers.HuggingFace(path)


def _model(config: Config, vocab_size: int) -> tuple[Decoder, PyTree]:
    settings = config.model
    if settings.pretrained:
        model, params = models.from_pretrained(settings.pretrained)
    else:
        base = models.named(settings.name)
        model = dataclasses.replace(
            base,
            layers=settings.layers or base.layers,
            width=settings.width or base.width,
            heads=settings.heads or base.heads,
            # A new model grows to fit its data.
            vocab_size=settings.vocab_size or max(base.vocab_size, vocab_size),
            max_length=settings.max_length or max(base.max_length, config.data.length),
        )
        params = model.init
    if (rate := settings.dropout) is not None:
        model = dataclasses.replace(
            model, embed_dropout=rate, attention_dropout=rate, residual_dropout=rate
        )
    return model, params
