"""A process's place in its job, from the variables that its launcher has set."""

import dataclasses
import re
import zlib
from collections.abc import Mapping, Sequence

from jzero.errors import ConfigError

LOOPBACK = "127.0.0.1"
_ADDRESS = "JAX_COORDINATOR_ADDRESS"
_PORTS = range(20_000, 30_000)  # below those that Linux hands out by itself

Variables = Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Place:
    rank: int
    size: int
    host: str  # where process 0 listens
    port: int

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach the address."""
        return self.host in (LOOPBACK, "localhost", "::1")


def variables_of(place: Place) -> dict[str, str]:
    """What `jzero launch` sets: the variables of torchrun, which users' scripts know."""
    values = {"RANK": place.rank, "WORLD_SIZE": place.size, _ADDRESS: place.address}
    values |= {"LOCAL_RANK": place.rank, "LOCAL_WORLD_SIZE": place.size}
    values |= {"MASTER_ADDR": place.host, "MASTER_PORT": place.port}
    return {name: str(value) for name, value in values.items()}


def find_place(env: Variables) -> Place | None:
    """None for a process that is on its own. Launchers nest, so the innermost comes first."""
    if "WORLD_SIZE" in env:
        names, find_host, job = ("RANK", "WORLD_SIZE"), _no_host, ""
    elif "OMPI_COMM_WORLD_SIZE" in env:
        names, find_host = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), _open_mpi_host
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    elif "SLURM_STEP_NODELIST" in env:  # a batch script has the other variables too
        count = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
        names, find_host = ("SLURM_PROCID", count), _slurm_host
        job = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    else:
        return None
    if (size := _number(env, names[1], range(1, 2**31))) == 1:
        return None
    rank = _number(env, names[0], range(size))
    if _ADDRESS in env:
        if not (match := re.fullmatch(r"\[?(.+?)\]?:(\d+)", env[_ADDRESS])):
            raise ConfigError(f"{_ADDRESS} is {env[_ADDRESS]!r}. Set it to HOST:PORT.")
        return Place(rank, size, match[1], _number({_ADDRESS: match[2]}, _ADDRESS, range(1, 2**16)))
    port = _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    if "MASTER_PORT" in env:
        port = _number(env, "MASTER_PORT", range(1, 2**16))
        port += env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun listens there itself
    if not (host := env.get("MASTER_ADDR") or find_host(env)):
        raise ConfigError(
            f"{names[1]} is {size}, but nothing says where process 0 runs. Set MASTER_ADDR to its "
            "host in every process, or set processes.cluster=none to run each on its own."
        )
    return Place(rank, size, host, port)


def own_gpus(rank: int, seats: Sequence[Sequence[str | None]]) -> list[int] | None:
    """This process's share of the GPUs that it sees, or None for all.

    `seats` has each process's host name and CUDA_VISIBLE_DEVICES.
    """
    sharers = [other for other, seat in enumerate(seats) if seat == seats[rank]]
    visible = seats[rank][1]
    each = 1 if visible is None else len(visible.split(",")) // len(sharers)
    # Slurm may confine each task to its own GPUs, and then all of them call theirs 0.
    if len(sharers) == 1 or each == 0:
        return None
    first = sharers.index(rank) * each
    return list(range(first, first + each))


def _number(env: Variables, name: str, allowed: range) -> int:
    text = env.get(name, "").strip()
    if not text.isdecimal() or int(text) not in allowed:
        found = repr(env[name]) if name in env else "not set"
        raise ConfigError(
            f"The environment variable {name} is {found}. Set it to a number from {allowed[0]} to "
            f"{allowed[-1]}, or set processes.cluster=none to run this process on its own."
        )
    return int(text)


def _no_host(env: Variables) -> str | None:
    return None


def _open_mpi_host(env: Variables) -> str | None:
    if env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == env["OMPI_COMM_WORLD_SIZE"]:
        return LOOPBACK
    # Up to release 4 it tells where mpirun is, which by default is the host of process 0.
    uri = env.get("OMPI_MCA_orte_hnp_uri", "")
    match = re.search(r"tcp://([^,:]+)|tcp6://\[([^,\]]+)", uri)
    return match and (match[1] or match[2])


def _slurm_host(env: Variables) -> str | None:
    """The first of a list such as "rack[1-2]-gpu[07,09],login"."""
    if env.get("SLURM_STEP_NUM_NODES") == "1":
        return LOOPBACK
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
