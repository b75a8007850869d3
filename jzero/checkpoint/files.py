"""The files of one checkpoint. docs/checkpoints.md states this format, which never changes."""

import dataclasses
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jzero.errors import InputError

FORMAT = 1
MANIFEST, ARRAYS, TOKENIZER = "manifest.json", "arrays", "tokenizer.json"
PARAMS, OPTIMIZER = "params/", "optimizer/"
_READ_BYTES = 256 * 2**20  # small tensors are read together, since each call of Orbax is slow


class DamagedError(InputError):
    """A checkpoint is not as it was written."""

    def __init__(self, folder: Path, reason: str) -> None:
        self.finding = f"The checkpoint {folder} is damaged: {reason}."
        super().__init__(f"{self.finding} Copy it again from its source, or use an earlier one.")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """What a checkpoint holds, on the host."""

    step: int
    tensors: dict[str, np.ndarray]
    config: dict[str, Any]  # by dotted name
    model: dict[str, Any] | None  # a built-in model's config.json
    data: dict[str, int] | None = None  # where `jzero train` is in its text
    tokenizer: str | None = None  # the text of a tokenizer.json


def write(folder: Path, snapshot: Snapshot) -> None:
    """Fills an empty folder."""
    tensors = {}
    arrays: dict[str, np.ndarray] = {}
    for name, array in snapshot.tensors.items():
        # Numbered, since Orbax gives "." and "/" in a key a meaning. It refuses empty arrays.
        key = str(len(arrays)) if array.size else None
        kind = {"shape": array.shape, "dtype": array.dtype.name}
        tensors[name] = {"array": key, **kind, "crc32": _crc32(array)}
        if key is not None:
            arrays[key] = array
    ocp, context = _orbax()
    context.array.saving.use_compression = False  # trained floats hardly shrink
    context.memory.deepcopy_host_arrays = False  # the snapshot is a copy already
    with context:
        ocp.save(folder.resolve() / ARRAYS, arrays)
    # Orbax notes the absolute path in this marker, and a checkpoint may be published.
    for marker in folder.rglob("commit_success.txt"):
        marker.write_bytes(b"")
    tokenizer = None if snapshot.tokenizer is None else snapshot.tokenizer.encode()
    if tokenizer is not None:
        (folder / TOKENIZER).write_bytes(tokenizer)
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = {
        "format": FORMAT,
        "step": snapshot.step,
        "config": snapshot.config,
        "model": snapshot.model,
        "data": snapshot.data,
        "tokenizer_crc32": None if tokenizer is None else zlib.crc32(tokenizer),
        "tensors": tensors,
        "files": {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths},
    }
    manifest["crc32"] = _manifest_crc32(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


class Stored:
    """A checkpoint on disk. Opening checks the manifest and the sizes; reading checks the rest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._manifest = manifest = self._read_manifest()
            for name, size in manifest["files"].items():
                if (found := self._file(name).stat().st_size) != size:
                    raise DamagedError(folder, f"{name} has {found} bytes, not {size}")
        except OSError as cause:
            raise InputError(
                f"Cannot read {cause.filename}: {cause.strerror}. Check its permissions and disk."
            ) from cause
        self.step: int = manifest["step"]
        self.config: dict[str, Any] = manifest["config"]
        self.model: dict[str, Any] | None = manifest["model"]
        self.data: dict[str, int] | None = manifest["data"]
        self.tensors: dict[str, dict[str, Any]] = manifest["tensors"]

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """The tensors, a few at a time, so that the host need not hold them all."""
        group: dict[str, np.ndarray] = {}
        size = 0
        for name in names:
            shape, dtype = self.tensors[name]["shape"], jnp.dtype(self.tensors[name]["dtype"])
            group[name] = np.empty(shape, dtype)
            size += math.prod(shape) * dtype.itemsize
            if size >= _READ_BYTES:
                yield from self._read_group(group)
                group, size = {}, 0
        yield from self._read_group(group)

    def tokenizer(self) -> str | None:
        if (expected := self._manifest["tokenizer_crc32"]) is None:
            return None
        if zlib.crc32(raw := self._file(TOKENIZER).read_bytes()) != expected:
            raise DamagedError(self.folder, f"{TOKENIZER} fails its checksum")
        return raw.decode()

    def tokenizer_files(self) -> dict[str, str]:
        """The text of each of the tokenizer's files, by name. `jzero.save` stores none."""
        return {} if (text := self.tokenizer()) is None else {TOKENIZER: text}

    def _read_group(self, blanks: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        keys = {name: self.tensors[name]["array"] for name in blanks}
        targets = {key: blanks[name] for name, key in keys.items() if key is not None}
        ocp, context = _orbax()
        context.pytree.loading.partial_load = True
        try:
            with context:
                arrays = ocp.load(self.folder.resolve() / ARRAYS, targets) if targets else {}
        except MemoryError:
            raise
        except Exception as cause:  # Orbax raises bare Exceptions
            reason = f"Orbax cannot read {ARRAYS}/ ({root_cause(cause)})"
            raise DamagedError(self.folder, reason) from cause
        for name, key in keys.items():
            array = blanks[name] if key is None else arrays.pop(key, None)
            # Orbax itself returns a flipped bit in silence.
            if not isinstance(array, np.ndarray) or _crc32(array) != self.tensors[name]["crc32"]:
                raise DamagedError(self.folder, f"the tensor {name!r} fails its checksum")
            yield name, array

    def _file(self, name: str) -> Path:
        if not (path := self.folder / name).is_file():
            raise DamagedError(self.folder, f"{name} is missing")
        return path

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self._file(MANIFEST).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as cause:
            raise DamagedError(self.folder, f"{MANIFEST} is not JSON") from cause
        if not isinstance(manifest, dict) or manifest.get("crc32") != _manifest_crc32(manifest):
            raise DamagedError(self.folder, f"{MANIFEST} fails its checksum")
        if manifest["format"] != FORMAT:
            raise InputError(
                f"The checkpoint {self.folder} has format {manifest['format']}, and this release "
                f"of jzero reads format {FORMAT}. Upgrade jzero."
            )
        return manifest


def root_cause(error: BaseException) -> str:
    """The first error of a chain, without the details that TensorStore appends."""
    while error.__cause__ is not None:
        error = error.__cause__
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]


def _crc32(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _manifest_crc32(manifest: dict[str, Any]) -> int:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


def _orbax() -> tuple[Any, Any]:
    from orbax.checkpoint import v1  # slow to import, and `import jzero` does not need it

    return v1, v1.Context()
