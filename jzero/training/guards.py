"""What a run holds while it lives: the lock on its work directory, and the stop signals."""

import contextlib
import fcntl
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jzero.errors import InputError, warn


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """Makes the folder and keeps other runs out. The kernel frees the lock of a dead process."""
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        file = (workdir / "lock").open("a")
    except OSError as cause:
        raise InputError(
            f"Cannot write to {workdir}: {cause.strerror}. Choose another --workdir."
        ) from cause
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another run is using {workdir}. Stop it, or choose another --workdir."
            ) from None
        except OSError as cause:
            warn(f"{workdir} cannot be locked ({cause.strerror}). Start no second run in it.")
        yield


class StopSignals(contextlib.ExitStack):
    """Turns SIGTERM and the first Ctrl-C into `received`, for the loop to act on between steps."""

    def __init__(self) -> None:
        super().__init__()
        self.received = False
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in (signal.SIGTERM, signal.SIGINT):
                self.callback(signal.signal, number, signal.signal(number, self._receive))

    def _receive(self, number: int, _: Any) -> None:
        # A scheduler and a wrapper script may each send SIGTERM, so only Ctrl-C escalates.
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = True
