"""Text to tokens and back: byte by byte, or by a Hugging Face tokenizer."""

import json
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


class Bytes:
    vocab_size = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: np.ndarray) -> str:
        # A model with a larger vocabulary may go past the bytes. 0xFF is never valid UTF-8.
        return np.minimum(tokens, 0xFF).astype(np.uint8).tobytes().decode(errors="replace")


class HuggingFace:
    def __init__(self, path: Path) -> None:
        text = read_text(path)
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
