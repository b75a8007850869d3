"""Loads each DeepSpeed config in a folder, and trains a tiny model for one step with it.

    python scripts/deepspeed_corpus.py FOLDER [--no_training]

Batch sizes, paths and the size of a ZeRO++ host are overridden, and "auto" is filled in. If the
folder has an expected.json, each file is checked against its entry there. The exit code is 1 if
anything differs or fails.
"""

import argparse
import dataclasses
import functools
import json
import math
import os
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import jax
import numpy as np

import jzero
from jzero.config import batch as batch_rules
from jzero.config import deepspeed

DEVICES = 4
MODEL = jzero.models.named("gpt2-tiny", vocab_size=32, max_length=8, width=16, heads=2)
TRAINING_CONFIG = {"steps": 10, "batch.size": 8, "optimizer.lr": 1e-3}


def differences(config, expected):
    """Where `config`, as the file alone gives it, is not what the entry says."""
    precision = "auto" if any("16.enabled" in key for key in config.unfilled) else None
    found = {
        "stage": config.zero.stage,
        "offload_optimizer": config.offload.optimizer,
        "precision": precision or config.precision.dtype,
    }
    if config.zero.stage == 3:  # below that, offload_param has no effect
        found["offload_param"] = config.offload.params
    wanted = {key: expected[key] for key in found}
    if kind := expected["optimizer"]:
        found["optimizer"] = config.optimizer.name.replace("_", "")
        wanted["optimizer"] = "adamw" if kind == "Adam" else kind.lower()
    found["scheduler"] = config.schedule.name.replace("_", "")
    wanted["scheduler"] = (expected["scheduler"] or "constant").replace("LR", "").lower()
    if isinstance(size := expected["train_batch_size"], int):
        found["batch"] = batch_rules.resolve(config.batch, expected["world_size"]).size
        wanted["batch"] = size
    else:
        found["batch"], wanted["batch"] = config.batch.size, None
    return [
        f"{key} is {found[key]}, not {wanted[key]}" for key in found if found[key] != wanted[key]
    ]


def small_config(path, folder):
    config = jzero.Config.from_dict(deepspeed.translate(path, base=TRAINING_CONFIG))
    replace, offload = dataclasses.replace, config.offload
    return replace(
        config,
        batch={"micro": 1, "accumulation": 2},
        offload=replace(offload, nvme_path=offload.nvme_path and folder),
        compress=replace(config.compress, host_size=min(config.compress.host_size, 2)),
        log={},
    )


@functools.cache
def train_one_step(config):
    engine = jzero.initialize(MODEL, config=config)
    rows = 2 * DEVICES // (config.pipeline.stages * config.mesh.tensor)
    batch = {"input_ids": np.random.default_rng(0).integers(32, size=(rows, 8))}
    state = engine.init(first_weights())
    for skipped in range(64):  # fp16 first finds its loss scale
        state, metrics = engine.step(state, batch)
        if not metrics.skipped and abs(metrics.loss - math.log(32)) < 0.1:
            return f"loss {metrics.loss:.4f}, after {skipped} skipped steps"
        if not metrics.skipped:
            break
    raise AssertionError(f"the first step gives {metrics}")


@functools.cache
def first_weights():
    return jax.device_get(MODEL.init(jax.random.key(0)))


def outcome(path, expected, folder, train):
    try:
        config = jzero.Config.from_deepspeed(path)
    except jzero.ConfigError as error:
        if expected and not expected["valid"]:
            return "invalid", error
        is_named = "does not support" in str(error) or "max_grad_norm" in str(error)
        return "refused" if is_named or not expected else "WRONG", error
    if expected and (wrong := differences(config, expected) if expected["valid"] else ["loads"]):
        return "WRONG", "; ".join(wrong)
    if not train:
        return "loaded", ""
    try:
        return "trained", train_one_step(small_config(path, folder))
    except jzero.ConfigError as error:  # settings that `initialize` refuses together
        return "conflict", error
    except Exception as error:
        return "FAILED", repr(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no_training", action="store_true")
    parser.add_argument("--only", default="*", help="a pattern for the files' names")
    args = parser.parse_args()
    # Nearly all the time goes into compiling, which these flags cut to a quarter.
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
    flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
    os.environ["XLA_FLAGS"] = " ".join(flags)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    warnings.simplefilter("ignore", jzero.JzeroWarning)
    index = args.folder / "expected.json"
    entries = json.loads(index.read_text()) if index.exists() else {}
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for path in sorted(set(args.folder.glob(f"{args.only}.json")) - {index}):
            verdict, detail = outcome(path, entries.get(path.name), folder, not args.no_training)
            counts[verdict] += 1
            print(f"{verdict:8} {path.name}  {detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(bool(counts["WRONG"] + counts["FAILED"]) or not counts)


if __name__ == "__main__":
    raise SystemExit(main())
