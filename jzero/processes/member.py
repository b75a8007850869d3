"""One process's end of its connection to the hub."""

import collections
import contextlib
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from jzero.config.run import Processes
from jzero.errors import JzeroError
from jzero.processes.environment import Place
from jzero.processes.hub import LAST_CALL, Connection, Hub, spell

BYSTANDER = 69  # EX_UNAVAILABLE: the exit code of a process that ends because another failed
MAIN, SAVES = "main", "saves"  # a line for each thread that makes calls
_LEAVING_SECONDS = 2.0


def patience(settings: Processes) -> float:
    """How long a silence may last, with time left for the job to end."""
    return 0.8 * settings.timeout_seconds


def listen(place: Place) -> socket.socket:
    try:
        if place.is_local:
            family = socket.AF_INET6 if ":" in place.host else socket.AF_INET
            return socket.create_server((place.host, place.port), family=family, backlog=place.size)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(
            ("", place.port), family=family, backlog=place.size, dualstack_ipv6=both
        )
    except OSError as cause:
        raise JzeroError(
            f"Process 0 cannot listen on port {place.port}: {os.strerror(cause.errno or 0)}. "
            "Set MASTER_PORT to a free one in every process."
        ) from cause


class Member:
    """Joins the job. When that fails anywhere, this process says why and calls `leave(code)`.

    The main thread may by then be stuck in a collective, which no exception can end.
    """

    def __init__(
        self,
        place: Place,
        settings: Processes,
        server: socket.socket | None = None,
        leave: Callable[[int], Any] = os._exit,
    ) -> None:
        self.rank, self.size, self._leave = place.rank, place.size, leave
        self._answers = {line: queue.SimpleQueue[list[Any]]() for line in (MAIN, SAVES)}
        self._turns = {line: threading.Lock() for line in self._answers}
        self._code, self._hub = BYSTANDER, None
        if place.rank == 0:
            self._connection, own = map(Connection, socket.socketpair())
            self._hub = Hub(place.size, own, settings.wait_seconds)
            self._hub.take_roll(server or listen(place), patience(settings))
        else:
            self._connection = self._connect(place, patience(settings))
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def meet(self, call: str, value: Any = None, line: str = MAIN) -> list[Any]:
        """Waits until all have come to `call`, and returns each one's `value` through JSON."""
        with self._turns[line]:
            self._connection.send({"line": line, "call": call, "value": value})
            answers = self._answers[line].get()
        callers = collections.defaultdict(list)
        for rank, (their_call, _) in enumerate(answers):
            callers[their_call].append(rank)
        if len(callers) > 1:
            places = "; ".join(f"{spell(ranks)} came to {at}" for at, ranks in callers.items())
            raise JzeroError(
                f"The processes are out of step: {places}. Every process must make the same calls "
                "in the same order, so give each as many batches, and save in all of them."
            )
        return [value for _, value in answers] * (self.size // len(answers))

    def fail(self, reason: str, code: int) -> None:
        """Ends every process, and this one with the exit code `code`."""
        self._code = code
        self._connection.send({"end": f"process {self.rank} failed: {reason}"})
        self._listener.join(2 * _LEAVING_SECONDS)
        self._leave(code)  # if the hub does not answer

    def _connect(self, place: Place, seconds: float) -> Connection:
        deadline = time.monotonic() + seconds
        while True:
            try:
                left = max(deadline - time.monotonic(), 0.1)
                connection = Connection(socket.create_connection((place.host, place.port), left))
                break
            except OSError as cause:
                if time.monotonic() > deadline:
                    self._end(
                        f"process 0 did not start within {seconds:g} s, or cannot be reached at "
                        f"{place.address} ({cause.strerror or cause}). Look at the output there, "
                        "or raise processes.timeout_seconds."
                    )
                    raise
                time.sleep(0.1)
        connection.keep_alive(seconds)
        connection.send({"rank": place.rank, "size": place.size})
        return connection

    def _listen(self) -> None:
        for message in self._connection:
            if "end" in message:
                return self._end(message["end"])
            self._answers[message["line"]].put(message["answers"])
            if message["answers"] == [[LAST_CALL, None]]:
                return
        self._end("process 0 has died, or its host cannot be reached.")

    def _end(self, reason: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the terminal may have gone too
            sys.stderr.write(f"error: Process {self.rank} ends, because {reason}\n")
            sys.stderr.flush()
            sys.stdout.flush()
        if self._hub is not None:
            self._hub.let_others_leave(_LEAVING_SECONDS)
        self._leave(self._code)
