"""The one place that turns a user's file into text."""

import codecs
import os
from pathlib import Path

from jzero.errors import InputError

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def expanded(path: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder. Unlike `Path.expanduser`, it leaves a name like "~book" alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: str | os.PathLike[str], error: type[InputError] = InputError) -> str:
    """The file's text with "\\n" line ends. It is UTF-8 unless a byte-order mark says otherwise."""
    try:
        raw = expanded(path).read_bytes()
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}. Give the path of a file.") from cause
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark))
    encoding = next(marked, "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as cause:
        line = raw.count(b"\n", 0, cause.start) + 1
        raise error(
            f"{path}, line {line}: byte {cause.object[cause.start]:#04x} is not valid "
            f"{cause.encoding}. Save the file as UTF-8 text, and unpack it if it is compressed."
        ) from cause
    if "\0" in text:
        raise error(
            f"{path} holds NUL bytes, so it is binary, or UTF-16 with no byte-order mark. "
            "Save it as UTF-8 text."
        )
    if not text.strip():
        raise error(f"{path} is empty. Give a file with text in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
