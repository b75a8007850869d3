"""The state that a run starts from: its newest whole checkpoint, or else the first weights."""

from pathlib import Path

from jzero.checkpoint import series
from jzero.checkpoint.best import Best, recorded_in
from jzero.checkpoint.files import DamagedError, Stored
from jzero.checkpoint.state import load, opened, restore, settings_of
from jzero.engine.engine import Engine
from jzero.errors import InputError, warn
from jzero.paths import PyTree
from jzero.processes import job
from jzero.sharding.state import State
from jzero.training.feed import Feed


def first_state(
    folder: Path, engine: Engine, params: PyTree, feed: Feed
) -> tuple[State, int | None, Best | None]:
    """The state to start from and, if a checkpoint says, the rows read so far and the best step."""
    if resumed := _newest_whole(folder, engine, params):
        stored, state = resumed
        print(f"Restored step {stored.step} from {stored.folder}")
        _list_changes(stored, engine, feed.checksum)
        rows = None if stored.data is None else stored.data["rows"]
        return state, rows, _best_so_far(stored, engine, feed)
    if source := engine.config.checkpoint.weights_from:
        state = restore(source, engine, params, weights_only=True)
        print(f"Starting from the weights of {series.find(source)}")
        return state, None, None
    if not (rows := engine.config.data.calibration_rows):
        return engine.init(params), None, None
    print(f"Calibrating the frozen matrices on {rows:,} rows", flush=True)
    return engine.init(params, calibration=feed.first(rows)), None, None


def _best_so_far(stored: Stored, engine: Engine, feed: Feed) -> Best | None:
    if (best := recorded_in(stored)) is None:
        return None
    saved = job.first("resuming", lambda: list(series.by_step(stored.folder.parent)))
    if best.crc32 != feed.held_out_checksum:
        reason = "had other held-out rows or another objective, so it is no longer kept"
    elif engine.config.checkpoint.keep_best and best.step not in saved:
        reason = "has no checkpoint"
    else:
        return best
    print(f"The search for the best step starts again: step {best.step} {reason}.")
    return None


def _newest_whole(folder: Path, engine: Engine, params: PyTree) -> tuple[Stored, State] | None:
    damaged: dict[Path, str] = {}
    names = job.first("resuming", lambda: [path.name for path in series.by_step(folder).values()])
    for checkpoint in (folder / name for name in reversed(names)):
        try:
            stored = opened(checkpoint)
            state = load(stored, engine, params)
        except DamagedError as error:
            damaged[checkpoint] = error.finding
            continue
        # Not sooner: if none can be read, the fault may lie with this machine.
        for path, finding in damaged.items() if job.is_first() else ():
            warn(f"{finding} It is now {series.set_aside(path).name}.")
        return stored, state
    if damaged:
        raise InputError(
            f"{' '.join(damaged.values())} No whole one is left. Copy one back from a backup, or "
            f"move {folder} away to start again."
        )
    return None


def _list_changes(stored: Stored, engine: Engine, checksum: int) -> None:
    changes = [
        f"{name}: {stored.config[name]} -> {value}"
        for name, value in settings_of(engine.config).items()
        if stored.config.get(name, value) != value  # a later release may have more settings
    ]
    if stored.data is not None and stored.data["crc32"] != checksum:
        changes.append("the tokens to train on")
    if changes:
        print("\n  ".join(["Changed since that checkpoint:", *changes]))
