"""The plain loop on one device that every layout must equal, and small models to try it on."""

import dataclasses
import functools
import json
import math
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jzero

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"
STAGES = (0, 1, 2, 3)
SCHEDULES = ("1f1b", "interleaved", "zero_bubble", "gpipe", "zbv")
TWO_CHUNKS = ("interleaved", "zbv")  # the schedules with as many on a stage


def golden(name):
    return json.loads((GOLDEN / name).read_text())


def run_page(path, **names):
    """Runs a page's Python blocks, in which `jzero` and `names` are known. Returns all names."""
    names["jzero"] = jzero
    for block in re.findall(r"```python\n(.*?)```", (ROOT / path).read_text(), re.DOTALL):
        exec(block, names)
    return names


def thorough(*values):
    """A case that only `pytest -m thorough` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def micro_batch_key(seed, step, place):
    """As docs/design.md states it."""
    key = jax.random.fold_in(jax.random.key(seed), 2**31 - 1)
    return jax.random.fold_in(jax.random.fold_in(key, step), place)


def plain_loss(model, params, batch, micro, step):
    """Each term's totals over its counts, both summed over the micro-batches."""
    batches = jax.tree.map(lambda x: x.reshape(-1, micro, *x.shape[1:]), batch)

    def terms(place, batch):
        loss = model(params, batch, micro_batch_key(0, step, place))
        loss = getattr(loss, "output", loss)
        loss = loss[0] if isinstance(loss, tuple) else loss
        means = getattr(loss, "means", [loss])
        return [
            (m.count, m.total, m.other)
            if hasattr(m, "other")
            else (getattr(m, "count", 1.0), getattr(m, "total", m))
            for m in means
        ]

    def value(count, *totals):
        """A mean, or the dot product of two."""
        return jnp.sum(math.prod(x.sum(0) / jnp.maximum(count.sum(0), 1) for x in totals))

    each = jax.vmap(terms)(jnp.arange(len(jax.tree.leaves(batches)[0])), batches)
    return sum(value(*term) for term in each)


@dataclasses.dataclass(frozen=True)
class _ByIdentity:
    """Makes any object a static argument of `jax.jit`."""

    value: object

    def __hash__(self):
        return id(self.value)

    def __eq__(self, other):
        return self.value is other.value


def _merged(params, trained):
    return jax.tree.map(lambda p, t: p if t is None else t, params, trained)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _plain_step(model, optimizer, micro, clip, params, trained, state, batch, index):
    size = micro or len(jax.tree.leaves(batch)[0])
    loss, grads = jax.value_and_grad(
        lambda trained: plain_loss(model.value, _merged(params, trained), batch, size, index)
    )(trained)
    norm = optax.tree.norm(grads)
    if clip:
        grads = jax.tree.map(lambda g: g * jnp.minimum(1, clip / (norm + 1e-6)), grads)
    update = optax.with_extra_args_support(optimizer.value).update
    updates, state = update(grads, state, trained, value=loss)
    return optax.apply_updates(trained, updates), state, (loss, norm)


def plain_loop(model, params, optimizer, batches, micro=None, clip=0.0, frozen=None):
    """Returns the parameters, the optimizer state, and each step's (loss, gradient norm).

    Calls with the very same `model` and `optimizer` objects share one compiled step.
    """
    frozen = jax.tree.map(lambda _: False, params) if frozen is None else frozen
    params = jax.device_put(params)
    trained = jax.tree.map(lambda p, f: None if f or p.dtype != "float32" else p, params, frozen)
    step = functools.partial(_plain_step, _ByIdentity(model), _ByIdentity(optimizer), micro, clip)
    state, history = jax.jit(optimizer.init)(trained), []
    for index, batch in enumerate(batches):
        trained, state, figures = step(params, trained, state, batch, index)
        history.append(figures)
    return _merged(params, trained), state, np.array(history)


def make_engine(model, optimizer=None, stage=3, devices=8, micro=None, frozen=None, **settings):
    """An engine whose steps take any number of micro-batches of `micro` rows.

    A dict for `optimizer` stands for the config's settings.
    """
    if isinstance(optimizer, dict):
        settings["optimizer"], optimizer = optimizer, None
    if state_dtype := settings.pop("state_dtype", None):
        settings["optimizer"] = settings.get("optimizer", {}) | {"state_dtype": state_dtype}
    if micro:
        settings["batch"] = {"micro": micro, "accumulation": 1024}
    settings["zero"] = {"stage": stage, **settings.get("zero", {})}
    rule = settings.pop("tensor_rule", None)
    return jzero.initialize(model, optimizer, jzero.Config(**settings), devices, frozen, rule)


def offloaded(place, stage, folder=None, **settings):
    """The `offload` settings that move everything that `stage` can to "cpu" or "nvme"."""
    if place == "none":
        return {}
    moved = {"optimizer": place, "params": place if stage == 3 else "none", "gradients": "cpu"}
    return moved | ({"nvme_path": folder} if place == "nvme" else {}) | settings


def train(engine, params, batches, calibration=None):
    state, history = engine.init(params, calibration=calibration), []
    for batch in batches:
        state, metrics = engine.step(state, batch)
        history.append((metrics.loss, metrics.grad_norm))
    return state, np.array(history)


def assert_close(found, expected):
    def plain(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    found, expected = jax.tree.map(plain, (found, expected))
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=5e-6)


def assert_law(model, params, optimizer, batches, devices=8, micro=None, frozen=None, **settings):
    """Trains with the engine and with the plain loop. Returns the engine and its last state."""
    given = settings.pop("as_written", model)  # what the engine gets in its place
    calibration = settings.pop("calibration", None)
    engine = make_engine(given, optimizer, devices=devices, micro=micro, frozen=frozen, **settings)
    state, history = train(engine, params, batches, calibration)
    clip = settings.get("clip_norm", 0.0)
    expected = plain_loop(model, params, optimizer, batches, micro, clip, frozen)
    assert_close((engine.params(state), engine.optimizer_state(state), history), expected)
    return engine, state


def normal(seed, shapes, std=0.3):
    """A tree of random arrays, from a tree of shapes."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: np.asarray(rng.normal(0, std, shape), np.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def regression_batches(rows=16, steps=5, width=5):
    return [normal(100 + i, {"x": (rows, width), "y": (rows,)}, std=1) for i in range(steps)]


def mlp_params(width=5, hidden=12, layers=3):
    stack = {"w": (layers, hidden, hidden), "b": (layers, hidden)}
    return normal(0, {"in": (width, hidden), "layers": stack, "out": (hidden,)})


def _layer(params, x, batch, key):
    return x + jnp.tanh(x @ params["layers"]["w"] + params["layers"]["b"])


MLP = jzero.Chain(
    [
        jzero.Segment(lambda p, _, batch, key: batch["x"].astype(p["in"].dtype) @ p["in"], "in"),
        jzero.Segment(_layer, repeat="layers"),
        jzero.Segment(lambda p, x, batch, key: jnp.mean((x @ p["out"] - batch["y"]) ** 2), "out"),
    ]
)


def mlp_loss(params, batch, key):
    """`MLP` as a plain function, which shares no code with it."""
    x = batch["x"] @ params["in"]
    for w, b in zip(params["layers"]["w"], params["layers"]["b"], strict=True):
        x = x + jnp.tanh(x @ w + b)
    return jnp.mean((x @ params["out"] - batch["y"]) ** 2)


def every_leaf_loss(params, batch, key):
    """A loss that reads any tree, with a gradient that differs between rows and elements."""
    leaves = jax.tree.leaves(params)
    fit = sum(jnp.sin(batch["x"][:, i % 5, None] + w.ravel()).sum(1) for i, w in enumerate(leaves))
    return jnp.mean((fit / sum(w.size for w in leaves) - batch["y"]) ** 2)


def shapes_of(model):
    return jax.eval_shape(model.init, jax.random.key(0))


def memory_of(lowered):
    """With the fusions that users get, which conftest.py trades for compile time."""
    options = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
    return lowered.compile(options).memory_analysis()


def compiled_bytes(lowered):
    m = memory_of(lowered)
    kept = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return kept + m.temp_size_in_bytes


def bytes_on_first_device(tree):
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))
