"""The model, optimizer, tokenizer and data that a config names, checked against each other."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jzero import models
from jzero.config import batch as batch_rules
from jzero.config import deepspeed_keys, files, limits
from jzero.config.code import Code
from jzero.config.schema import Config
from jzero.data import tokenizer as tokenizers
from jzero.engine.engine import Engine
from jzero.engine.host import shapes_made_by
from jzero.engine.setup import initialize
from jzero.errors import ConfigError, InputError, JzeroError, warn
from jzero.models import extension, hf_generation, hub, sizes, vocabulary
from jzero.models.decoder import Decoder
from jzero.models.huggingface import architecture
from jzero.paths import PyTree, is_function
from jzero.sharding.mesh import data_devices, make_mesh
from jzero.sharding.specs import DTYPES
from jzero.training.feed import Feed

RESOLVED_CONFIG = "resolved_config.json"
_TOTAL_STEPS = "scheduler.params.total_num_steps"


@dataclasses.dataclass(frozen=True)
class Inputs:
    engine: Engine
    trained: Any  # a built-in model, a chain or a loss function
    tokenizer: tokenizers.Tokenizer
    feed: Feed
    flops_per_token: int

    @property
    def model(self) -> Decoder | None:
        return self.trained if isinstance(self.trained, Decoder) else None


def load(
    config: Config, devices: int | None = None
) -> tuple[Inputs, PyTree | Callable[[jax.Array], PyTree]]:
    """Loads a run's inputs, and its initial weights or the function that makes them."""
    # The feed knows the length of a run that is given in epochs.
    unfilled = tuple(key for key in config.unfilled if key != _TOTAL_STEPS)
    config = dataclasses.replace(config, unfilled=unfilled)
    if unfilled:
        flags = dict.fromkeys(
            f"--config.{deepspeed_keys.CALLERS.get(key, key)}" for key in unfilled
        )
        raise ConfigError(
            f'The DeepSpeed config leaves out, or has "auto" for: {", ".join(unfilled)}. Give each '
            f"a value there, or set {', '.join(flags)}."
        )
    for call in config.setup:
        call.load()
    data = config.data
    tokenizer = tokenizers.load(data.tokenizer or config.model.pretrained or "bytes", hub.find)
    size = batch_rules.resolve(config.batch, data_devices(make_mesh(devices, config))).size
    assert size is not None
    limits.check_reading(size, None if data.source and config.model.factory else data.length)
    model, params = _model(config, tokenizer, reads_weights=True)
    if data.calibration_rows and is_function(params):
        raise ConfigError(
            "data.calibration_rows is for trained weights, but this model starts from random ones. "
            "Set model.pretrained, or leave data.calibration_rows out."
        )
    decoder = model if isinstance(model, Decoder) else None
    if decoder and data.length > decoder.max_length:
        raise ConfigError(
            f"data.length={data.length} is more than the {decoder.max_length} positions of the "
            f"model. Set data.length={decoder.max_length}"
            + ("." if decoder.learns_positions else ", or extend it with model.max_length.")
        )
    if config.lora.rank:
        decoder, params = _with_lora(config, model, params)
        model = decoder
    feed = Feed(config, tokenizer, size, masks_padding=isinstance(model, models.Mixture))
    if feed.steps > limits.STEPS:
        raise ConfigError(
            f"data.epochs={data.epochs:g} takes {feed.steps:,} steps, and a run has at most "
            f"{limits.STEPS:,}. Lower it, or set steps too."
        )
    if decoder:
        if config.model.pretrained:
            decoder, params = _grown(config, decoder, params, tokenizer, feed)
        feed.require_vocabulary(decoder.vocab_size)
        model = hf_generation.stopping_at(decoder, _ends(tokenizer, feed))
    engine = initialize(model, None, dataclasses.replace(config, steps=feed.steps), devices)
    chain: Any = engine._recipe.chain
    if config.objective.teacher:
        _check_teacher(config.objective.teacher, chain.other, tokenizer, feed)
    flops = chain.flops_per_token(data.length) if decoder else 6 * _count(params)
    return Inputs(engine, model, tokenizer, feed, flops), params


def outline(config: Config, keeps_length: bool) -> tuple[Any, PyTree, PyTree, Config]:
    """The model, its parameters and a row for the planner, without reading weights or text.

    Unless `keeps_length`, the config returned has the model's own length, up to 2048.
    """
    for call in config.setup:
        call.load()
    try:
        tokenizer = tokenizers.load(config.data.tokenizer or "bytes", hub.find)
    except InputError as error:
        warn(f"{error} The plan takes the model's vocabulary as it is.")
        tokenizer = tokenizers.load("bytes", hub.find)
    model, params = _model(config, tokenizer, reads_weights=False)
    if config.lora.rank:
        lora, maker = config.lora, params if is_function(params) else model.init
        model, params = models.with_lora(
            model, maker, lora.rank, lora.alpha, lora.targets, dropout=lora.dropout
        )
    if isinstance(model, Decoder) and not keeps_length:
        data = dataclasses.replace(config.data, length=min(model.max_length, 2048))
        config = dataclasses.replace(config, data=data)
    if config.data.source and not isinstance(model, Decoder):  # its rows may be of any kind
        with Feed(dataclasses.replace(config, steps=1), tokenizer, 1).batches(0) as batches:
            return model, params, next(batches), config
    return model, params, {"input_ids": np.zeros((1, config.data.length), np.int32)}, config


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


def _model(
    config: Config, tokenizer: tokenizers.Tokenizer, reads_weights: bool
) -> tuple[Any, PyTree]:
    settings, precision, vocab_size = config.model, config.precision, tokenizer.vocab_size
    if settings.factory:
        return _own_model(settings.factory, config, vocab_size)
    length = settings.max_length
    if settings.pretrained and not reads_weights:
        model = architecture(settings.pretrained)
        model = dataclasses.replace(model, vocab_size=settings.vocab_size or model.vocab_size)
        params: Any = None
    elif settings.pretrained:
        # A frozen base is kept in the compute type, so the host need not hold it any wider.
        is_narrow = config.lora.rank and precision.dtype != "fp32" and not precision.keep_fp32
        dtype = DTYPES[precision.dtype if is_narrow else "fp32"]
        model, params = models.from_pretrained(settings.pretrained, dtype, stream=True)
    else:
        base = sizes.with_feed_forward(settings)
        marks = {"bos_token_id": tokenizer.start, "eos_token_id": tokenizer.end}
        model = dataclasses.replace(
            base,
            layers=settings.layers or base.layers,
            width=settings.width or base.width,
            heads=settings.heads or base.heads,
            # A new model grows to fit its data.
            vocab_size=settings.vocab_size or max(base.vocab_size, vocab_size),
            # So that its export stops generating where a document ends.
            hf_extras={name: ids[0] for name, ids in marks.items() if ids},
        )
        params, length = None, length or max(base.max_length, config.data.length)
    model = extension.extended(sizes.with_balancing(model, settings), settings, length)
    params = model.init if params is None else params
    if (rate := settings.dropout) is not None:
        model = dataclasses.replace(
            model, embed_dropout=rate, attention_dropout=rate, residual_dropout=rate
        )
    return dataclasses.replace(model, cudnn=settings.cudnn), params


def _grown(
    config: Config, model: Decoder, params: PyTree, tokenizer: tokenizers.Tokenizer, feed: Feed
) -> tuple[Decoder, PyTree]:
    """The pretrained model, with rows for the tokens that were added to its tokenizer."""
    before, size = model.vocab_size, config.model.vocab_size
    if size is None:
        size = tokenizer.vocab_size if _needs_rows(config, before, tokenizer, feed) else before
    if size < before:
        raise ConfigError(
            f"model.vocab_size={size} is under the {before} tokens of {config.model.pretrained}, "
            "whose embedding can only grow. Leave it out."
        )
    if size == before:
        return model, params
    print(f"The embedding grows from {before:,} to {size:,} tokens. New rows start at the mean.")
    if config.lora.rank and not (model._adapts("embed") and model._adapts(model._head_module)):
        warn(
            "LoRA freezes the embedding or the head, so the model cannot learn to tell the new "
            "tokens apart. To train them, set lora.targets=all-linear,embed_tokens,lm_head."
        )
    return vocabulary.resized(model, size), vocabulary.grown(params, size)


def _needs_rows(config: Config, rows: int, tokenizer: tokenizers.Tokenizer, feed: Feed) -> bool:
    """Whether the tokenizer is the model's own with more tokens, and those are meant for use."""
    if tokenizer.vocab_size <= rows or isinstance(tokenizer, tokenizers.Bytes):
        return False
    source = str(config.model.pretrained)
    if config.data.tokenizer and hub.find_optional(source, "tokenizer.json"):
        original = tokenizers.load(source, hub.find)
        shared = np.arange(min(original.vocab_size, rows))
        if original.decode(shared) != tokenizer.decode(shared):
            warn(
                f"data.tokenizer={config.data.tokenizer} gives ids another meaning than the "
                f"tokenizer of {source}, so the embedding does not grow to fit it. For the "
                "model's own, set data.tokenizer=None."
            )
            return False
    added = json.loads(tokenizer.to_json()).get("added_tokens") or []
    # An adapter fits its base only at the base's size, so under LoRA the data decides.
    if not config.lora.rank and any(token["id"] >= rows for token in added):
        return True
    try:
        feed.require_vocabulary(rows)
    except InputError:
        return True
    return False


def _check_teacher(
    source: str, teacher: Decoder, tokenizer: tokenizers.Tokenizer, feed: Feed
) -> None:
    """The two models are compared id by id, so those must mean the same tokens."""
    fault = None
    if hub.find_optional(source, "tokenizer.json"):
        theirs = tokenizers.load(source, hub.find)
        shared = np.arange(min(theirs.vocab_size, tokenizer.vocab_size))
        fault = None if theirs.decode(shared) == tokenizer.decode(shared) else "another tokenizer"
    try:
        feed.require_vocabulary(teacher.vocab_size)
    except InputError:
        fault = f"{teacher.vocab_size:,} tokens, too few for the data"
    if fault:
        raise ConfigError(
            f"objective.teacher={source} has {fault}. Choose a teacher with the student's "
            f"tokenizer, or for a student from scratch set data.tokenizer={source}."
        )


def _ends(tokenizer: tokenizers.Tokenizer, feed: Feed) -> tuple[int, ...]:
    """The tokens that end the documents and the answers of this run."""
    return (*tokenizer.end, *(tokenizer.answer_ends() if feed.has_chats else ()))


def _own_model(factory: Code, config: Config, vocab_size: int) -> tuple[Any, PyTree]:
    """The model, and its first weights or the function that makes them."""
    made = factory.build(config=config, vocab_size=vocab_size)
    if isinstance(made, Decoder):
        return made, made.init
    if not (isinstance(made, tuple) and len(made) == 2 and callable(made[0])):
        raise ConfigError(
            f"model.factory={factory} gives {made!r:.60}. Return (model, params): a loss function "
            "or a Chain, and its weights or a function of a key that makes them."
        )
    return made


def _with_lora(config: Config, model: Any, params: PyTree) -> tuple[Decoder, PyTree]:
    lora, settings = config.lora, config.model
    adapted = models.with_lora(
        model, params, lora.rank, lora.alpha, lora.targets, config.seed, lora.dropout
    )
    if not (settings.pretrained or settings.factory or config.checkpoint.weights_from):
        warn("LoRA freezes the model, and this one has random weights. Set model.pretrained.")
    elif config.precision.dtype == "fp32":
        print("The frozen model is kept in fp32. With precision.dtype=bf16 it takes half as much.")
    if getattr(model, "bias_rate", 0):
        warn(
            "model.bias_rate moves the routers' selection bias, which an adapter cannot hold. "
            "Export this run merged, without --adapter, or leave model.bias_rate out."
        )
    return adapted


def _count(params: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes_made_by(params)))
