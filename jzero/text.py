"""The one place that turns a user's file into text."""

import codecs
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jzero.errors import InputError

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CHUNK_CHARS = 2**15


def expanded(path: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder. Unlike `Path.expanduser`, it leaves a name like "~book" alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: str | os.PathLike[str], error: type[InputError] = InputError) -> str:
    """The whole text of a file, as `decode` reads it."""
    try:
        with expanded(path).open("rb") as file:
            text = "".join(decode(file, str(path), error))
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}. Give the path of a file.") from cause
    if not text.strip():
        raise error(f"{path} is empty. Give a file with text in it.")
    return text


def encoding_of(start: bytes) -> str:
    """UTF-8, unless a byte-order mark says otherwise."""
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    return next(marked, "utf-8")


def decode(file: Any, name: str, error: type[InputError] = InputError) -> Iterator[str]:
    """The text of a buffered binary file, a chunk at a time, with "\\n" line ends."""
    encoding = encoding_of(file.peek(4))
    # A strict decoder would fail while it reads ahead, and could not tell the line.
    lenient = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    fix = "Save the file as UTF-8 text, and unpack it if it is compressed."
    line = 1
    with io.TextIOWrapper(file, encoding, lenient) as reader:
        try:
            while chunk := reader.read(_CHUNK_CHARS):
                chunk.encode()
                if "\0" in chunk:
                    line += chunk.count("\n", 0, chunk.index("\0"))
                    raise error(
                        f"{name}, line {line}, holds NUL bytes, so it is binary, or UTF-16 with "
                        "no byte-order mark. Save it as UTF-8 text."
                    )
                yield chunk
                line += chunk.count("\n")
        except UnicodeEncodeError as cause:
            line += chunk.count("\n", 0, cause.start)
            byte, kind = ord(chunk[cause.start]) & 0xFF, encoding.removesuffix("-sig")
            raise error(
                f"{name}, line {line}: byte {byte:#04x} is not valid {kind}. {fix}"
            ) from None
        except UnicodeDecodeError as cause:
            raise error(f"{name} is not valid {encoding}: {cause.reason}. {fix}") from None
