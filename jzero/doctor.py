"""Checks the law for each feature on the devices at hand, against a plain loop on one of them."""

import importlib.metadata
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from jzero.chain.chain import Chain, Segment
from jzero.checkpoint.state import restore, save
from jzero.config.schema import Config
from jzero.cutting.marks import cut
from jzero.engine.engine import Engine, initialize
from jzero.paths import PyTree

_WIDTH, _LAYERS, _STEPS, _PASSES = 32, 4, 3, 2
_EXACT = 1e-4  # as a share of the distance that training moves the weights
_SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}  # Adam would hide a wrongly scaled gradient
_PACKAGES = ("jzero", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def _layer(params: PyTree, x: jax.Array, *_: Any) -> jax.Array:
    return x + jnp.tanh(x @ params["up"]) @ params["down"]


_MODEL = Chain(
    [
        Segment(lambda p, _, batch, key: batch["x"].astype(p["in"].dtype) @ p["in"], "in"),
        Segment(_layer, repeat=("up", "down")),
        Segment(lambda p, x, batch, key: jnp.mean((x @ p["out"] - batch["y"]) ** 2), "out"),
    ]
)
_RULE = {"up": PartitionSpec(None, "tensor"), "down": PartitionSpec("tensor")}.get


class Check(NamedTuple):
    name: str
    settings: dict[str, Any]
    tolerance: float = _EXACT
    needs_pairs: bool = False  # of devices
    resumes: bool = False
    is_plain: bool = False  # the model is a loss function, for jzero to cut
    epochs: int = 1


class Finding(NamedTuple):
    name: str
    passed: bool | None  # None if it could not be tried here
    detail: str


def facts() -> list[str]:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    device = jax.local_devices()[0]
    kinds = ", ".join(memory.kind for memory in device.addressable_memories())
    limit = (device.memory_stats() or {}).get("bytes_limit")
    usable = f", with {limit / 2**30:.1f} GiB usable on each" if limit else ""
    return [
        f"Python {platform.python_version()}, {versions}",
        f"Devices: {jax.local_device_count()} x {device.device_kind}{usable}",
        f"Memory kinds: {kinds}",
    ]


def checks(folder: str) -> list[Check]:
    def stage(number: int, **settings: Any) -> dict[str, Any]:
        return {"zero": {"stage": number}, **settings}

    everything = dict.fromkeys(("optimizer", "gradients", "params", "activations"), "cpu")
    on_disk = {"optimizer": "nvme", "params": "nvme", "nvme_path": folder}
    one_bit = {"name": "onebit_adam", "lr": 1e-4, "eps": 1e-3, "freeze_step": 10}
    return [
        *(Check(f"ZeRO stage {number}", stage(number)) for number in range(4)),
        Check("recomputation", stage(3, recompute="full")),
        Check("offload to the host", stage(3, offload=everything)),
        Check("update on the host", stage(2, offload={"optimizer": "cpu", "update": "host"})),
        Check("offload to files", stage(3, offload=on_disk)),
        Check("pipeline", stage(2, pipeline={"stages": 2}), needs_pairs=True),
        Check("tensor parallelism", stage(3, mesh={"tensor": 2}), needs_pairs=True),
        Check("hybrid sharding", stage(3, mesh={"shard": 2}), needs_pairs=True),
        Check("plain loss function", stage(3), is_plain=True),
        Check("checkpoint", stage(3), resumes=True),
        # These round on purpose.
        Check("bf16", stage(3, precision={"dtype": "bf16"}), 0.05),
        Check("fp16", stage(3, precision={"dtype": "fp16"}, loss_scale={"initial_power": 8}), 0.01),
        Check("ZeRO++", stage(3, compress={"weights": "int8"}), 0.05, needs_pairs=True),
        Check("1-bit Adam", stage(0, optimizer=one_bit), 0.5, needs_pairs=True, epochs=10),
    ]


def findings() -> Iterator[Finding]:
    devices = jax.local_devices()
    rng = np.random.default_rng(0)
    stack = (_LAYERS, _WIDTH, _WIDTH)
    shapes = {"in": (5, _WIDTH), "up": stack, "down": stack, "out": (_WIDTH,)}
    params = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    inputs = rng.normal(size=(_STEPS, 8 * _PASSES * len(devices), 5)).astype(np.float32)
    batches = [{"x": x, "y": np.sin(x.sum(1))} for x in inputs]
    # A GPU's fp32 matmuls otherwise round to 10 bits.
    with tempfile.TemporaryDirectory() as folder, jax.default_matmul_precision("highest"):
        for check in checks(folder):
            if check.needs_pairs and len(devices) < 2:
                yield Finding(check.name, None, "needs 2 devices")
                continue
            own = devices[: len(devices) // 2 * 2] if check.needs_pairs else devices
            try:
                error = _error(check, own, params, batches, Path(folder))
            except Exception as cause:  # the other checks still tell something
                yield Finding(check.name, False, f"{type(cause).__name__}: {cause}")
            else:
                detail = f"off by {error:.0e}, of {check.tolerance:.0e} allowed"
                yield Finding(check.name, bool(error <= check.tolerance), detail)


def _error(check: Check, devices: Any, params: PyTree, batches: list[Any], folder: Path) -> float:
    batches = jax.tree.map(lambda x: x[: 8 * _PASSES * len(devices)], batches) * check.epochs
    batch = {"size": len(batches[0]["y"]), "accumulation": _PASSES}
    config = Config.from_dict({"optimizer": _SGD, "batch": batch} | check.settings)
    model = _plain_loss if check.is_plain else _MODEL
    engine = initialize(model, config=config, devices=devices, tensor_rule=_RULE)
    found = _trained(engine, params, batches, folder / "saved" if check.resumes else None)
    own = config.optimizer
    plain = optax.adam(own.lr, eps=own.eps) if own.is_one_bit else optax.sgd(own.lr, own.momentum)
    expected, state = params, plain.init(params)
    for batch in batches:
        updates, state = plain.update(_gradient(expected, batch), state)
        expected = optax.apply_updates(expected, updates)

    def distance(one: PyTree, other: PyTree) -> float:
        return float(np.sqrt(sum(np.sum((one[k] - np.asarray(other[k])) ** 2) for k in one)))

    return distance(found, expected) / distance(params, expected)


def _plain_loss(params: PyTree, batch: PyTree, key: Any = None) -> jax.Array:
    x = batch["x"] @ params["in"]
    for up, down in zip(params["up"], params["down"], strict=True):
        x = cut(x + jnp.tanh(x @ up) @ down)
    return jnp.mean((x @ params["out"] - batch["y"]) ** 2)


_gradient = jax.jit(jax.grad(_plain_loss))


def _trained(engine: Engine, params: PyTree, batches: list[Any], saved: Path | None) -> PyTree:
    state = engine.init(params)
    for index, batch in enumerate(batches):
        if saved and index == 1:
            save(saved, engine, state)
            state = restore(saved, engine, params)
        state, _ = engine.step(state, batch)
    return engine.params(state)
