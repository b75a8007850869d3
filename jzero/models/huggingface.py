"""Reads and writes models as Hugging Face safetensors."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from jzero.errors import InputError, warn
from jzero.models import hf_formats, hub
from jzero.models.decoder import Decoder
from jzero.paths import PyTree, is_under, leaf_paths
from jzero.text import expanded, read_text

_WEIGHTS = "model.safetensors"
# Constants that older releases of transformers saved, and the second copy of a tied head.
_REDUNDANT = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq", "lm_head.weight")


def from_pretrained(source: hub.Source, dtype: Any = np.float32) -> tuple[Decoder, PyTree]:
    """The model and its weights, from a folder or a hub name.

    The weights are NumPy arrays on the host, read a tensor at a time. `dtype=jnp.bfloat16` halves
    their memory.
    """
    config_path = hub.require(source, "config.json")
    try:
        model = hf_formats.read_config(hub.read_json(config_path))
        shapes = model.param_shapes()
    except (KeyError, TypeError, AttributeError) as cause:
        raise InputError(f"{config_path} has a missing or mistyped value: {cause}") from cause
    _, form = hf_formats.format_of(model)
    with _open_tensors(source) as unread:

        def fill(target: np.ndarray, path: str, name: str) -> None:
            read = unread.pop(name, None) or unread.pop(name.removeprefix(form.prefix), None)
            if read is None:
                raise InputError(f"{source} has no tensor {name}. Its config.json needs one.")
            tensor, expected = read(), form.rearrange(model, path, target, False).shape
            if tensor.shape != expected:
                raise InputError(
                    f"In {source}, {name} has the shape {tensor.shape}, but config.json implies "
                    f"{expected}. Use the config that was saved with these weights."
                )
            target[...] = form.rearrange(model, path, tensor, True)

        params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, dtype), shapes)
        for path, name, target in _tensors(form, params):
            fill(target, path, name)
    if unused := [name for name in unread if not name.endswith(_REDUNDANT)]:
        warn(f"The model does not use {len(unused)} tensors of {source}, such as {unused[0]}.")
    return model, params


def save_pretrained(
    folder: hub.Source, model: Decoder, params: PyTree, tokenizer: hub.Source | None = None
) -> None:
    """Writes config.json and model.safetensors, which `transformers` loads.

    `tokenizer` is a folder or a hub name, whose tokenizer is written too.
    """
    _, form = hf_formats.format_of(model)
    text = None if tokenizer is None else read_text(hub.require(tokenizer, "tokenizer.json"))
    tensors = {
        name: np.ascontiguousarray(form.rearrange(model, path, tensor, False))
        for path, name, tensor in _tensors(form, params)
    }
    folder = expanded(folder)
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(tensors, folder / _WEIGHTS, metadata={"format": "pt"})
        _write_json(folder / "config.json", hf_formats.write_config(model))
    if text is not None:
        write_tokenizer(folder, model, text)


def write_tokenizer(folder: Path, model: Decoder, text: str) -> None:
    """Writes `text` as tokenizer.json, and the file that makes `AutoTokenizer` take it as it is."""
    special = {token["id"]: token["content"] for token in json.loads(text).get("added_tokens", [])}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": model.max_length}
    for role in ("bos_token", "eos_token", "pad_token"):
        ids = model.hf_extras.get(f"{role}_id")
        if (first := ids[0] if isinstance(ids, list) and ids else ids) in list(special):
            config[role] = special[first]
    with _writing_to(folder):
        (folder / "tokenizer.json").write_text(text, encoding="utf-8")
        _write_json(folder / "tokenizer_config.json", config)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as cause:
        raise InputError(
            f"Cannot write to {folder}: {getattr(cause, 'strerror', cause)}. "
            "Choose another folder, or free some space."
        ) from cause


def _tensors(form: hf_formats.Format, params: PyTree) -> Iterator[tuple[str, str, np.ndarray]]:
    """For each of Hugging Face's tensors: our path, its name, and a view of it in `params`."""
    for path, leaf in zip(leaf_paths(params), jax.tree.leaves(params), strict=True):
        leaf = np.asarray(leaf)
        for layer, tensor in enumerate(leaf if is_under(path, "blocks") else [leaf]):
            yield path, form.tensor_name(path).format(layer), tensor


@contextlib.contextmanager
def _open_tensors(source: hub.Source) -> Iterator[dict[str, Callable[[], np.ndarray]]]:
    """For each tensor in the model's files, a function that reads it."""
    if single := hub.find(source, _WEIGHTS):
        paths = [single]
    elif index := hub.find(source, f"{_WEIGHTS}.index.json"):
        names = hub.read_json(index).get("weight_map", {}).values()
        paths = [hub.require(source, name) for name in dict.fromkeys(names)]
    else:
        raise InputError(
            f"{source} has no {_WEIGHTS}, whole or split. Convert PyTorch's .bin files by loading "
            "them in transformers and calling save_pretrained."
        )
    with contextlib.ExitStack() as stack:
        readers: dict[str, Callable[[], np.ndarray]] = {}
        for path in paths:
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except safetensors.SafetensorError as cause:
                raise InputError(f"{path} is damaged ({cause}). Fetch it again.") from cause
            readers |= {name: functools.partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        yield readers
