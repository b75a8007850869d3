"""The files that a path names, what kind of data they hold, and their text."""

import collections
import contextlib
import dataclasses
import enum
import glob
import gzip
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from jzero import text
from jzero.errors import InputError, warn

Progress = Callable[[float], object]  # takes the bytes read since its last call

_GZIP = b"\x1f\x8b"
_TEST_SPLIT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|eval)(?![a-z])")
_TRAIN_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_ABOUT_THE_DATA = re.compile(r"readme|licen[cs]e|copying|citation", re.IGNORECASE)
_RECORD_START = re.compile(r'\[?\s*\{\s*"[^"\n]+"\s*:')


class Kind(enum.Enum):
    TEXT = "text"
    LINES = "JSON Lines"
    JSON = "JSON"
    PARQUET = "Parquet"
    TOKENS = "token"


_SUFFIXES = {
    ".jsonl": Kind.LINES,
    ".ndjson": Kind.LINES,
    ".json": Kind.JSON,
    ".parquet": Kind.PARQUET,
    ".pq": Kind.PARQUET,
    ".bin": Kind.TOKENS,
}


@dataclasses.dataclass(frozen=True)
class File:
    path: Path
    name: str  # as messages show it

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @property
    def kind(self) -> Kind:
        return _SUFFIXES.get(self.suffix, Kind.TEXT)

    @property
    def size(self) -> int:
        with self.reading():
            return self.path.stat().st_size

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as cause:
            raise InputError(f"{self.name} is damaged: {cause}. Copy it again.") from cause
        except OSError as cause:
            raise InputError(
                f"Cannot read {self.name}: {cause.strerror or cause}. Check its path and access."
            ) from cause

    def chunks(self, progress: Progress = lambda _: None) -> Iterator[str]:
        """Its text, unpacked if it is gzip."""
        with self.reading(), self.path.open("rb") as raw:
            done = 0
            unpacked = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
            for chunk in text.decode(unpacked, self.name):
                progress(raw.tell() - done)
                done = raw.tell()
                yield chunk

    def is_binary(self) -> bool:
        with self.reading(), self.path.open("rb") as raw:
            start = raw.read(4096)
        if start.startswith(_GZIP):
            with self.reading(), gzip.open(self.path) as unpacked:
                start = unpacked.read(4096)
        return b"\0" in start and text.encoding_of(start) == "utf-8"


def find(source: str, without: Collection[Path] = ()) -> list[File]:
    """Files of one kind, in the order of their paths. A folder never gives those `without`."""
    path = text.expanded(source)
    tokens = path.with_suffix(".bin") if path.suffix == ".idx" else Path(f"{path}.bin")
    if path.suffix == ".idx" or (not os.path.lexists(path) and os.path.lexists(tokens)):
        path, source = tokens, str(tokens)  # Megatron names a pair by what the two share
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it never raises)
        return _chosen(source, path, list(_walk(path)), without)
    if not os.path.lexists(path) and re.search(r"[*?[]", source):
        matches = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        found = {file for at in matches for file in (_walk(at) if at.is_dir() else [at])}
        return _chosen(source, None, list(found), without)
    file = File(path, source)
    if not os.path.lexists(path) and "," in source:
        raise InputError(f"Cannot read {source}: No such file. For several, set data.mix.")
    if file.size == 0 and path.is_file():
        raise InputError(f"{source} is empty. Give a file with data in it.")
    if not path.is_file():
        raise InputError(f"{source} is a pipe or a device, and is read only once. Save it first.")
    _warn_if_not_prose(file)
    return [file]


def _walk(folder: Path) -> Iterator[Path]:
    def fail(cause: OSError) -> None:
        raise InputError(f"Cannot read {cause.filename}: {cause.strerror}. Check its access.")

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        visited.add(Path(parent).resolve())
        new = (name for name in folders if Path(parent, name).resolve() not in visited)
        folders[:] = sorted(name for name in new if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _chosen(
    source: str, folder: Path | None, paths: list[Path], without: Collection[Path]
) -> list[File]:
    """Those of the kind that has the most bytes."""
    kinds: dict[Kind, list[File]] = collections.defaultdict(list)
    others = []
    without = {path.resolve() for path in without}
    for path in sorted(paths):
        file = File(path, str(path))
        is_index = path.suffix == ".idx" and path.with_suffix(".bin").exists()
        if is_index or (without and without & {(real := path.resolve()), *real.parents}):
            continue
        if not path.is_file() or (file.kind is Kind.TEXT and file.is_binary()):
            others.append(file)
        else:
            kinds[file.kind].append(file)
    if not kinds:
        raise InputError(
            f"{source} has no text, JSON Lines, Parquet or .bin files. Check the path."
        )
    # nanoGPT leaves input.txt, which may well be larger, beside the train.bin made from it.
    is_prepared = any(file.path.name == "train.bin" for file in kinds.get(Kind.TOKENS, []))
    largest = max(kinds, key=lambda kind: sum(file.size for file in kinds[kind]))
    files = kinds.pop(Kind.TOKENS if is_prepared else largest)
    if others := others + [file for group in kinds.values() for file in group]:
        warn(
            f"{source} is read as {files[0].kind.value} files, which leaves out {_some(others)}. "
            "To choose, give a pattern such as 'folder/**/*.txt', or several in data.mix."
        )
    if folder is not None:
        files = _without_test_split(folder, files)
    _warn_if_not_prose(files[0])
    return files


def _without_test_split(folder: Path, files: list[File]) -> list[File]:
    data = (file for file in files if not _ABOUT_THE_DATA.match(file.path.name))
    names = {file: str(file.path.relative_to(folder)).lower() for file in data}
    training = [file for file, name in names.items() if _TRAIN_SPLIT.search(name)]
    testing = [file for file, name in names.items() if _TEST_SPLIT.search(name)]
    if not training or not testing or len(training) + len(testing) != len({*training, *testing}):
        return files
    if len(training) + len(testing) != len(names):  # such as source code, with its tests
        return files
    testing += (file for file in files if file not in names)
    warn(f"By name, {_some(testing)} is not for training. To evaluate, set data.held_out_path.")
    return training


def _some(files: list[File]) -> str:
    return files[0].name + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")


def _warn_if_not_prose(file: File) -> None:
    if file.kind is not Kind.TEXT:
        return
    if file.suffix in (".csv", ".tsv") or _RECORD_START.match(next(file.chunks(), "")):
        warn(
            f"{file.name} looks like records, but is read as plain text, field names and all. "
            "Records are read from files that end in .jsonl, .json or .parquet."
        )
