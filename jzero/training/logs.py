"""Where a run's figures go: metrics.jsonl, TensorBoard and the terminal."""

import contextlib
import itertools
import json
import math
import shutil
import sys
from pathlib import Path
from typing import Any

import tensorboardX
from tqdm import tqdm

from jzero.errors import InputError

METRICS, EVENTS = "metrics.jsonl", "tensorboard"


def prepare(workdir: Path) -> None:
    """Makes the folder, and moves the logs of an earlier run out of the way."""
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        if old := [path for name in (METRICS, EVENTS) if (path := workdir / name).exists()]:
            numbered = (workdir / f"earlier-{n}" for n in itertools.count(1))
            aside = next(folder for folder in numbered if not folder.exists())
            aside.mkdir()
            for path in old:
                path.rename(aside / path.name)
            print(f"Moved the logs of an earlier run to {aside}")
        (workdir / METRICS).touch()
    except OSError as cause:
        raise InputError(
            f"Cannot write to {workdir}: {cause.strerror}. Choose another --workdir."
        ) from cause


class Logs(contextlib.ExitStack):
    """Shows a progress bar on a terminal, and elsewhere a line every `every` steps."""

    def __init__(self, workdir: Path, steps: int, every: int) -> None:
        super().__init__()
        self._steps, self._every = steps, every
        self._file = self.enter_context((workdir / METRICS).open("a", buffering=1))
        # Absolute, or tensorboardX takes a name like "s3:..." for a remote store.
        self._events = self.enter_context(
            tensorboardX.SummaryWriter(str(workdir.resolve() / EVENTS))
        )
        screen = shutil.get_terminal_size()  # unlike tqdm, it copes with a size of 0
        bar = tqdm(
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
        self._file.write(json.dumps(finite) + "\n")
        for name, value in finite.items():
            if name != "step" and value is not None:
                self._events.add_scalar(name, value, step)

        self._seconds = seconds if step == 1 else 0.9 * self._seconds + 0.1 * seconds
        status = (
            f"{step}/{self._steps}  loss {record['loss']:.4f}  "
            f"{record['tokens_per_s']:,.0f} tokens/s  {record['tflops_per_device']:.3g} "
            f"TFLOP/s/dev  {tqdm.format_interval((self._steps - step) * self._seconds)} left"
        )
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update()
        elif step in (1, self._steps) or step % self._every == 0:
            self._say(f"step {status}")
        if record["skipped"]:
            self._say(f"step {step}  skipped: not finite; loss scale {record['loss_scale']:g}")
        if "eval_loss" in record:
            self._say(f"step {step}  held-out loss {record['eval_loss']:.4f}")

    def _say(self, line: str) -> None:
        self._bar.write(line)
        sys.stdout.flush()
