"""Starts a contender's processes on this machine, and has them run steps."""

import dataclasses
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

_PATIENCE_SECONDS = 1800
_NO_ROOM = r"(?i)out of memory|RESOURCE_EXHAUSTED|MemoryError|bad_alloc|can't allocate memory"


class TeamError(Exception):
    pass


class NoRoomError(TeamError):
    def __init__(self, details, summary):
        super().__init__(details)
        self.summary = summary


class Team:
    """The processes of one task. Use it in a `with` statement, which ends them."""

    def __init__(self, task, torch_python):
        self.task, self.losses, self.facts = task, [], []
        self.cpu_seconds = []  # of each `run`, over all processes and threads
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        python = torch_python if task.uses_torch else sys.executable
        command = [python, "-m", "contenders", json.dumps(dataclasses.asdict(task))]
        variables = _variables(task, python, self._folder.name)
        with self._log.open("ab") as log:
            self._processes = [
                subprocess.Popen(
                    command,
                    env=variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
                for rank in range(task.processes)
            ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.communicate()
        self._processes = []
        # Such as that cuDNN's kernel failed its trial, which would explain a slow figure.
        for text in re.findall(r"JzeroWarning: (.*)", self._log.read_text(errors="replace")):
            print(f"{self.task.name} warns: {text}", file=sys.stderr)
        self._folder.cleanup()

    def run(self, steps):
        """The seconds until the last process has finished these steps."""
        start, self.facts = time.perf_counter(), []
        for process in self._processes:
            try:
                os.write(process.stdin.fileno(), b"%d\n" % steps)
            except BrokenPipeError:
                raise self._failure(process) from None
        waiting = {process.stdout: process for process in self._processes}
        while waiting:
            if not (ready := select.select(list(waiting), [], [], _PATIENCE_SECONDS)[0]):
                raise TeamError(f"{self.task.name} has been silent for {_PATIENCE_SECONDS} s.")
            process = waiting.pop(ready[0])
            if not (line := process.stdout.readline()):
                raise self._failure(process)
            self.facts.append(json.loads(line))
        seconds = time.perf_counter() - start
        self.losses += list(np.mean([facts["losses"] for facts in self.facts], axis=0))
        self.cpu_seconds.append(sum(facts["cpu_seconds"] for facts in self.facts))
        return seconds

    def _failure(self, process):
        code, log = process.wait(), self._log.read_text(errors="replace")
        details = f"{self.task.name} ended with code {code}:\n{log[-3000:]}"
        if any(other.poll() == -signal.SIGKILL for other in self._processes):
            return NoRoomError(details, "killed, as when it does not fit the host's memory")
        is_full = re.search(_NO_ROOM, log[-20000:])
        return NoRoomError(details, "does not fit") if is_full else TeamError(details)


def _variables(task, python, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    benchmarks, checkout = map(str, Path(__file__).resolve().parents[1:3])
    paths = [benchmarks, *filter(None, [os.environ.get("PYTHONPATH")]), checkout]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed runs ninja
        "WORLD_SIZE": str(task.processes),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "MEETING_FILE": f"{folder}/meeting",  # PyTorch's own store would listen on all addresses
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if task.on_gpu:  # the CPU's threads are for an update in host memory
        threads = max(1, len(os.sched_getaffinity(0)) // task.processes)
        return variables | {"OMP_NUM_THREADS": str(threads)} | _wider_limits(task)
    return variables | {
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(task.devices // task.processes),
    }


def _wider_limits(task):
    """XLA's limits on memory as `jzero train` sets them, for hand-written JAX too."""
    from jzero import Config
    from jzero.offload.limits import raise_limits

    variables = dict(os.environ)
    raise_limits(Config(offload={"optimizer": "cpu"} if task.uses_host else {}), variables)
    return {name: value for name, value in variables.items() if name not in os.environ}


def peers_python(venv):
    return venv and shutil.which(Path(venv, "bin", "python").absolute())


def spread(values, form):
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:{form}} ({low:{form}}-{high:{form}})"


def largest_gap(teams, steps=None):
    """Of any team's loss from the first team's at the same step, as a share of that loss."""
    first = np.array(teams[0].losses[:steps])
    gaps = {team.task.name: np.max(np.abs(team.losses[:steps] / first - 1)) for team in teams}
    name = max(gaps, key=lambda name: np.nan_to_num(gaps[name], nan=np.inf))
    return name, gaps[name]
