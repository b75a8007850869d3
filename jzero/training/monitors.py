"""Copies of a run's metrics for other tools: TensorBoard, CSV files and Weights & Biases."""

import dataclasses
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorboardX

from jzero.config.log import Log
from jzero.config.schema import Config
from jzero.errors import warn
from jzero.text import expanded


class Monitor:
    def write(self, step: int, figures: dict[str, Any]) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Called before a checkpoint is saved."""

    def close(self) -> None:
        """Called when the run ends, for whatever reason."""


def folders(workdir: Path, log: Log) -> dict[str, Path]:
    chosen = {
        "TensorBoard": (log.tensorboard, log.tensorboard_path),
        "CSV": (log.csv, log.csv_path),
    }
    return {
        kind: expanded(path) if path else workdir / kind.lower()
        for kind, (is_on, path) in chosen.items()
        if is_on
    }


def start(workdir: Path, done: int, config: Config) -> list[Monitor]:
    """The monitors that the config asks for, for the steps after `done`."""
    places = folders(workdir, config.log)
    started: list[Monitor] = []
    if "CSV" in places:
        started.append(_Csv(places["CSV"]))
    if "TensorBoard" in places:
        started.append(_TensorBoard(places["TensorBoard"], done))
    if config.log.wandb:
        started.append(_Wandb(workdir, done, config))
    return started


class _TensorBoard(Monitor):
    def __init__(self, folder: Path, done: int) -> None:
        # Absolute, or tensorboardX takes a name like "s3:..." for a remote store. The suffix
        # keeps a quick restart from overwriting a file, which is named by the second.
        self._events = tensorboardX.SummaryWriter(
            str(folder.resolve()), purge_step=done + 1, filename_suffix=f".{done}"
        )

    def write(self, step: int, figures: dict[str, Any]) -> None:
        for name, value in figures.items():
            self._events.add_scalar(name, value, step)

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._events.close()


class _Csv(Monitor):
    """A file for each metric, as DeepSpeed has. It only appends, since runs may share a folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def write(self, step: int, figures: dict[str, Any]) -> None:
        for name, value in figures.items():
            with (self._folder / f"{name.replace('/', '_')}.csv").open("a") as file:
                file.write(("" if file.tell() else f"step,{name}\n") + f"{step},{float(value)}\n")


class _Wandb(Monitor):
    """A service that fails is no reason to stop training, so its errors become one warning."""

    def __init__(self, workdir: Path, done: int, config: Config) -> None:
        self._run: Any = None
        log, name_file = config.log, workdir / "wandb_run_id"
        if not (done and name_file.exists()):
            name_file.write_text(secrets.token_hex(8))
        with self._giving_up():
            import wandb  # an extra

            self._run = wandb.init(
                project=log.wandb_project,
                entity=log.wandb_team,
                group=log.wandb_group,
                id=name_file.read_text().strip(),
                resume="allow",
                dir=str(workdir),
                config=dataclasses.asdict(config),
            )

    def write(self, step: int, figures: dict[str, Any]) -> None:
        if self._run is not None:
            with self._giving_up():
                self._run.log({name: float(value) for name, value in figures.items()}, step=step)

    def close(self) -> None:
        if self._run is not None:
            with self._giving_up():
                self._run.finish()

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as cause:  # the client passes on errors of the network and of its own
            self._run = None
            is_missing = isinstance(cause, ImportError)
            fix = (
                'Install it with pip install ".[wandb]".' if is_missing else "Check `wandb login`."
            )
            warn(f"The run goes on without Weights & Biases: {cause!r}. {fix}")
