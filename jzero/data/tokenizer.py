"""Text to tokens and back: byte by byte, or by a Hugging Face tokenizer."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers

from jzero.errors import InputError
from jzero.text import read_text


class Tokenizer(Protocol):
    vocab_size: int

    def encode(self, text: str) -> np.ndarray: ...

    def decode(self, tokens: np.ndarray) -> str: ...

    def to_json(self) -> str:
        """The text of a Hugging Face tokenizer.json that gives the same tokens."""


class Bytes:
    vocab_size = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: np.ndarray) -> str:
        # A model with a larger vocabulary may go past the bytes. 0xFF is never valid UTF-8.
        return np.minimum(tokens, 0xFF).astype(np.uint8).tobytes().decode(errors="replace")

    def to_json(self) -> str:
        # Byte-level BPE spells a visible byte as itself, and the others with letters from U+0100.
        hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
        vocab = {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}
        options = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        byte_level = {"type": "ByteLevel", **options}
        return json.dumps(
            {
                "version": "1.0",
                "added_tokens": [],
                "pre_tokenizer": byte_level,
                "decoder": byte_level,
                "model": {"type": "BPE", "vocab": vocab, "merges": []},
            }
        )


class HuggingFace:
    def __init__(self, path: Path) -> None:
        self._text = text = read_text(path)
        try:
            # The file may ask for padding and truncation, which are meant for single inputs.
            description = json.loads(text) | {"padding": None, "truncation": None}
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
        except Exception as cause:  # the library has no error class of its own
            raise InputError(f"{path} is not a Hugging Face tokenizer.json: {cause}") from cause
        # tokenizers 1.0 encodes only once compiled, but transformers still pins an older release.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1

    def encode(self, text: str) -> np.ndarray:
        return np.asarray(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int32)

    def decode(self, tokens: np.ndarray) -> str:
        return self._tokenizer.decode(tokens.tolist())

    def to_json(self) -> str:
        return self._text


def load(source: str, find: Callable[[str, str], Path | None]) -> Tokenizer:
    """`find(source, name)` looks for a file in a model's folder or on the hub."""
    if source == "bytes":
        return Bytes()
    if source.endswith(".json"):
        return HuggingFace(Path(source))
    if (path := find(source, "tokenizer.json")) is None:
        raise InputError(
            f"{source} has no tokenizer.json. Set data.tokenizer to a model that has, or to bytes."
        )
    return HuggingFace(path)
