"""An engine's state to named tensors in true shapes, and back under any layout.

Each tensor passes through host memory, so no device holds more than its own shards.
"""

import collections
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzero.checkpoint import series
from jzero.checkpoint.files import OPTIMIZER, PARAMS, Snapshot, Stored
from jzero.config.deepspeed import flatten
from jzero.config.schema import Config
from jzero.engine.engine import Engine
from jzero.engine.program import Program
from jzero.engine.state import State, best_copies, from_host, is_key, shapes_of, to_host
from jzero.errors import InputError, warn
from jzero.models import GPT2, Llama, hf_formats
from jzero.optim.loss_scale import LossScaler, ScaleState
from jzero.paths import PyTree, is_function, leaf_paths
from jzero.text import expanded

Folder = str | os.PathLike[str]
# The saved loss scale means nothing once one of these has changed.
_KIND_OF_SCALE = ("precision.dtype", "loss_scale.fixed")


def save(folder: Folder, engine: Engine, state: State) -> Path:
    """Writes `state` to `folder/step-N`, and returns that path once it is safe on the disk.

    A checkpoint of the same step is replaced, and those of other steps stay.
    """
    folder = expanded(folder)
    taken = snapshot(engine, state)
    if (newest := max(series.by_step(folder), default=0)) > taken.step:
        warn(
            f"{folder} holds step {newest}, which `restore` will prefer to this step {taken.step}. "
            "Give each run a folder of its own."
        )
    return series.add(folder, taken)


def restore(folder: Folder, engine: Engine, params: PyTree, *, weights_only: bool = False) -> State:
    """The saved state, under the layout of `engine`. Call it in place of `engine.init`.

    Args:
        folder: one checkpoint, or a folder of them or a work directory, for the newest.
        engine: has the saved model and optimizer, and any stage, precision and devices.
        params: as for `engine.init`. Only its shapes are read.
        weights_only: start at step 0 with a fresh optimizer, which may be another one.
    """
    return load(Stored(series.find(folder)), engine, params, weights_only)


def snapshot(engine: Engine, state: State) -> Snapshot:
    """Copies the state to the host. It may be donated as soon as this returns."""
    program, model = _inside(engine, state)
    tensors = {}
    trees = map(_saved_part, (_names(program), state, program.tilings))
    for name, array, tiling in zip(*trees, strict=True):
        array = tiling.unpad(to_host(array))
        tensors[name] = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    description = None if model is None else hf_formats.write_config(model)
    return Snapshot(int(tensors["step"]), tensors, settings_of(engine.config), description)


def load(stored: Stored, engine: Engine, params: PyTree, weights_only: bool = False) -> State:
    if is_function(params):
        params = jax.eval_shape(params, jax.random.key(0))
    abstract = engine.init(shapes_of(params))
    program, model = _inside(engine)
    names = _names(program)
    trees = map(_saved_part, (names, abstract, program.tilings))
    wanted = {name: _kind(array, tiling.shape) for name, array, tiling in zip(*trees, strict=True)}
    _require_same_model(stored, wanted, model)
    if weights_only:
        parts = ((tree.weights, tree.master) for tree in (names, abstract, program.tilings))
        return program.start(*_place(stored, *parts))
    _require_same_optimizer(stored, wanted, engine.config)
    state = _place(stored, names, abstract, program.tilings)
    settings = settings_of(engine.config)
    if any(stored.config[name] != settings[name] for name in _KIND_OF_SCALE):
        fresh = jax.device_put(LossScaler(engine.config).init(), program.shardings.scaling)
        state = dataclasses.replace(state, scaling=fresh)
    return state


def settings_of(config: Config) -> dict[str, Any]:
    """Each setting by its dotted name, as it comes back from JSON."""
    return json.loads(json.dumps(flatten(dataclasses.asdict(config))))


def _inside(engine: Engine, state: State | None = None) -> tuple[Program, GPT2 | Llama | None]:
    """The engine's program, and its model if that is built in. Checks that `state` is its own."""
    if state is not None:
        engine._check_state(state)
    model = engine._recipe.chain
    return engine._program, model if isinstance(model, GPT2 | Llama) else None


def _names(program: Program) -> State:
    """A `State` with the name of each array in its place. A weight shares its master's name."""
    tilings = program.tilings
    weights = _unique(PARAMS, program.shapes)
    moments = program.optimizer.state_tree.unflatten(tilings.moments)
    scaling: Any = [f"loss_scale/{field}" for field in ScaleState._fields]
    return dataclasses.replace(
        tilings,
        step="step",
        key="key",
        weights=weights,
        master=tuple(
            None if m is None else w for w, m in zip(weights, tilings.master, strict=True)
        ),
        moments=_unique(OPTIMIZER, moments),
        scaling=ScaleState(*scaling),
    )


def _unique(prefix: str, tree: PyTree) -> tuple[str, ...]:
    """The leaves' paths. {"a/b": x, "a": {"b": y}} has one path twice, so repeats are numbered."""
    names, seen = [], collections.Counter[str]()
    for path in leaf_paths(tree):
        seen[path] += 1
        names.append(prefix + path + (f"#{seen[path]}" if seen[path] > 1 else ""))
    return tuple(names)


def _saved_part(state: State) -> list[Any]:
    """A 16-bit weight that has a master copy is cast from it again."""
    return [state.step, state.key, *best_copies(state), *state.moments, *state.scaling]


def _place(stored: Stored, names: PyTree, abstract: PyTree, tilings: PyTree) -> PyTree:
    leaves, tree = jax.tree.flatten(abstract)
    places = collections.defaultdict(list)
    pairs = zip(jax.tree.leaves(names), jax.tree.leaves(tilings), strict=True)
    for index, (name, tiling) in enumerate(pairs):
        places[name].append((index, tiling))
    for name, array in stored.read(places):
        for index, tiling in places[name]:
            like = leaves[index]
            if is_key(like):
                placed = tiling.pad(jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype))
            else:
                placed = from_host(like.sharding.mesh, array, tiling, like.dtype)
            leaves[index] = jax.device_put(placed, like.sharding)
    return jax.tree.unflatten(tree, leaves)


def _kind(array: Any, shape: tuple[int, ...]) -> str:
    """What a saved tensor must agree in. Floats of any width are cast."""
    if is_key(array):
        array = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, array.dtype))
        shape = array.shape
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return f"{'float' if is_float else array.dtype}{list(shape)}"


def _differences(stored: Stored, wanted: dict[str, str], prefix: str) -> str:
    found = {
        name: _kind(np.empty(0, jnp.dtype(entry["dtype"])), entry["shape"])
        for name, entry in stored.tensors.items()
    }
    changes = [
        f"{name!r} is {found.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
        for name in found | wanted
        if name.startswith(prefix) and found.get(name) != wanted.get(name)
    ]
    return "; ".join(changes[:3]) + (f"; and {len(changes) - 3} more" if len(changes) > 3 else "")


def _require_same_model(stored: Stored, wanted: dict[str, str], model: GPT2 | Llama | None) -> None:
    changes = _differences(stored, wanted, PARAMS)
    if not changes and model is not None and stored.model is not None:
        # No shape tells how the attention's columns split into heads.
        heads = hf_formats.read_config(stored.model).heads
        changes = "" if heads == model.heads else f"it has {heads} heads, not {model.heads}"
    if changes:
        raise InputError(
            f"The checkpoint {stored.folder} is of another model: {changes}. "
            "Use the model that was saved, or give this run a folder of its own."
        )


def _require_same_optimizer(stored: Stored, wanted: dict[str, str], config: Config) -> None:
    changes = _differences(stored, wanted, OPTIMIZER)
    if not changes and (name := stored.config["optimizer.name"]) != config.optimizer.name:
        changes = f"optimizer.name is {name} there and {config.optimizer.name} here"
    if changes:
        raise InputError(
            f"The checkpoint {stored.folder} is of another optimizer, or other parameters were "
            f"frozen: {changes}. Use the optimizer that was saved, or load the weights alone: "
            "restore(..., weights_only=True), or checkpoint.weights_from in a new --workdir."
        )
