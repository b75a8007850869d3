"""Where a run's figures go: metrics.jsonl, the monitors and the terminal."""

import contextlib
import itertools
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jzero.config.schema import Config
from jzero.errors import JzeroError
from jzero.training import monitors

METRICS, EARLIER = "metrics.jsonl", "metrics.earlier.jsonl"


def describe(workdir: Path, config: Config) -> str:
    """A line that says where the metrics are."""
    folders = monitors.folders(workdir, config.log)
    places = (f", and for {kind} in {folder}" for kind, folder in folders.items())
    return f"Metrics are in {workdir / METRICS}{''.join(places)}"


def _rewind(workdir: Path, step: int) -> None:
    """Ends metrics.jsonl at `step`. What came after it was never saved, and moves to EARLIER."""
    with (workdir / METRICS).open("a+b") as file:
        file.seek(0)
        lines = itertools.takewhile(lambda line: _step_of(line) <= step, file)
        file.seek(end := sum(map(len, lines)))
        if rest := file.read():
            with (workdir / EARLIER).open("ab") as earlier:
                earlier.write(rest.removesuffix(b"\n") + b"\n")
            file.truncate(end)
            print(f"Moved the metrics after step {step} to {workdir / EARLIER}")


def _step_of(line: bytes) -> float:
    """Infinite for a line that is cut off, or is not one of ours."""
    try:
        step = json.loads(line)["step"]
        return step if step >= 1 and line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


class Logs(contextlib.ExitStack):
    """Logs the steps after `done`.

    Shows a progress bar on a terminal, and elsewhere a line every `log.every` steps.
    """

    def __init__(self, workdir: Path, done: int, config: Config) -> None:
        super().__init__()
        steps, every = config.steps, config.log.every
        assert steps is not None
        self._workdir, self._first, self._steps, self._every = workdir, done + 1, steps, every
        with self._writing():
            _rewind(workdir, done)
            self._monitors = monitors.start(workdir, done, config)
        for monitor in self._monitors:
            self.callback(monitor.close)
        screen = shutil.get_terminal_size()  # unlike tqdm, it copes with a size of 0
        bar = tqdm(
            initial=done,
            total=steps,
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            ncols=screen.columns,
            nrows=screen.lines,
            bar_format="{bar} {desc}",
        )
        self._bar = self.enter_context(bar)
        self._seconds = 0.0

    def write(self, record: dict[str, Any], seconds: float) -> None:
        """Logs one step, which took `seconds`."""
        step = record["step"]
        # JSON has no NaN or infinity.
        finite = {k: v if v is not None and math.isfinite(v) else None for k, v in record.items()}
        with self._writing(), (self._workdir / METRICS).open("a") as file:
            file.write(json.dumps(finite) + "\n")
            figures = {k: v for k, v in finite.items() if k != "step" and v is not None}
            for monitor in self._monitors:
                monitor.write(step, figures)

        self._seconds = seconds if step == self._first else 0.9 * self._seconds + 0.1 * seconds
        status = (
            f"{step}/{self._steps}  loss {record['loss']:.4f}  "
            f"{record['tokens_per_s']:,.0f} tokens/s  {record['tflops_per_device']:.3g} "
            f"TFLOP/s/dev  {tqdm.format_interval((self._steps - step) * self._seconds)} left"
        )
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update()
        elif step in (self._first, self._steps) or step % self._every == 0:
            self._say(f"step {status}")
        if record["skipped"]:
            self._say(f"step {step}  skipped: not finite; loss scale {record['loss_scale']:g}")
        if "eval_loss" in record:
            self._say(f"step {step}  held-out loss {record['eval_loss']:.4f}")

    def sync(self) -> None:
        """Puts the metrics on the disk, so that no checkpoint is ahead of them."""
        with self._writing(), (self._workdir / METRICS).open("a") as file:
            os.fsync(file.fileno())
            for monitor in self._monitors:
                monitor.flush()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            raise JzeroError(
                f"Cannot write the logs in {cause.filename or self._workdir}: {cause.strerror}. "
                "Check the disk's free space and the folder's permissions, and run again."
            ) from cause

    def _say(self, line: str) -> None:
        self._bar.write(line)
        sys.stdout.flush()
