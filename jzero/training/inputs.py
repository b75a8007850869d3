"""The model, tokenizer and text that a config names, checked against each other."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax

from jzero import models
from jzero.config import batch as batch_rules
from jzero.config import files
from jzero.config.schema import Config
from jzero.data import tokenizer as tokenizers
from jzero.engine.engine import Engine, initialize
from jzero.errors import ConfigError, JzeroError
from jzero.layout.mesh import data_devices, make_mesh
from jzero.models import hub
from jzero.models.decoder import Decoder
from jzero.paths import PyTree
from jzero.training.feed import Feed

RESOLVED_CONFIG = "resolved_config.json"


@dataclasses.dataclass(frozen=True)
class Inputs:
    engine: Engine
    model: Decoder
    tokenizer: tokenizers.Tokenizer
    feed: Feed


def load(config: Config) -> tuple[Inputs, PyTree | Callable[[jax.Array], PyTree]]:
    """Also returns the first weights, or the function that makes them."""
    data = config.data
    tokenizer = tokenizers.load(data.tokenizer or config.model.pretrained or "bytes", hub.find)
    size = batch_rules.resolve(config.batch, data_devices(make_mesh(None, config))).size
    assert size is not None
    feed = Feed(config, tokenizer, size)
    model, params = _model(config, tokenizer.vocab_size)
    if data.length > model.max_length:
        raise ConfigError(
            f"data.length={data.length} is more than the {model.max_length} positions of the "
            f"model. Set data.length={model.max_length}."
        )
    feed.require_vocabulary(model.vocab_size)
    engine = initialize(model, config=dataclasses.replace(config, steps=feed.steps))
    return Inputs(engine, model, tokenizer, feed), params


def write_config(workdir: Path, config: Config) -> Path:
    """Writes every setting to a file that `--config` takes, and returns its path."""
    path = workdir / RESOLVED_CONFIG
    partial = path.with_suffix(".partial")
    try:
        partial.write_text(files.as_json(config))
        return partial.replace(path)
    except OSError as cause:
        raise JzeroError(
            f"Cannot write {path}: {cause.strerror}. "
            "Check the disk's free space and the folder's permissions, and run again."
        ) from cause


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
