"""JAX's persistent cache of compiled programs, for the length of a run."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jzero.config.run import CompileCache
from jzero.errors import warn
from jzero.processes import job
from jzero.text import expanded

_MOST_BYTES = 4 * 2**30
_FOLDER, _LIMIT = "jax_compilation_cache_dir", "jax_compilation_cache_max_size"


@contextlib.contextmanager
def switched_on(settings: CompileCache, mesh: Mesh) -> Iterator[None]:
    """JAX's own settings win, and are as before when the run ends."""
    if (folder := _usable_folder(settings, mesh)) is None:
        yield
        return
    before = {name: jax.config.values[name] for name in (_FOLDER, _LIMIT)}
    _set({_FOLDER: str(folder), _LIMIT: _MOST_BYTES if before[_LIMIT] == -1 else before[_LIMIT]})
    try:
        yield
    finally:
        _set(before)


def _set(flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads them only once


def _usable_folder(settings: CompileCache, mesh: Mesh) -> Path | None:
    if not settings.enabled:
        return None
    flags = jax.config.values
    is_chosen = flags[_FOLDER] is not None or not flags["jax_enable_compilation_cache"]
    if any(job.meet("the compile cache", is_chosen)) or job.hangs_in_cached_programs(mesh):
        if settings.path is not None:
            cause = "JAX's own settings win" if is_chosen else "several CPU processes would hang"
            warn(f"compile_cache.path is not used, since {cause}.")
        return None
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jzero")
    folder = expanded(settings.path or home).absolute() / "programs"
    if problem := _problem_with(folder):
        warn(
            f"The run goes on without a compile cache in {folder}: {problem}. Set "
            "compile_cache.path to a folder that every process can write to, or "
            "compile_cache.enabled=False."
        )
        return None
    return folder


def _problem_with(folder: Path) -> str | None:
    """All processes must share it. One that found a program would leave the others to tune its
    GPU kernels, and they would wait for its part of that work.
    """
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # what is in it gets run
            own = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder)).name
            if job.is_first():
                _drop_unfinished(folder)
            mark = {"file": Path(own).name}
        except OSError as cause:
            mark = {"problem": cause.strerror or str(cause)}
        marks = job.meet("the compile cache", mark)
        if problems := [theirs["problem"] for theirs in marks if "problem" in theirs]:
            return problems[0]
        is_shared = all(job.meet("the compile cache", (folder / marks[0]["file"]).exists()))
        return None if is_shared else "the hosts do not share it"


def _drop_unfinished(folder: Path) -> None:
    """JAX writes an entry in place and then its time of use, and never replaces a cut-off one."""
    for entry in folder.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)
