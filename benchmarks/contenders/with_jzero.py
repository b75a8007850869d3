"""jzero with its built-in models, and its defaults but for the layout."""

import functools

import jax
import numpy as np

from contenders import task as shared
from contenders.with_jax import VERSION, wait_for_gpu
from jzero import Config, initialize, models
from jzero.processes.devices import keep_memory_on_cpu

__all__ = ["VERSION", "train", "wait_for_gpu"]


def config_of(task):
    settings = {
        "zero": {"stage": task.stage},
        "batch": {"size": task.rows},
        "optimizer": {"lr": shared.LR, "weight_decay": shared.WEIGHT_DECAY},
        "precision": {"dtype": "bf16" if task.bf16 else "fp32"},
        "recompute": "full" if task.recompute else "none",
        "processes": {"timeout_seconds": 600},  # other contenders are starting too
    }
    if task.splits_experts:
        settings["mesh"] = {"expert": task.devices}
    if task.mode == "moments":
        settings["offload"] = {"optimizer": "cpu", "ratio": 2 / 3 if task.bf16 else 1}
    if task.mode == "offload":
        settings["offload"] = {"optimizer": "cpu", "gradients": "cpu", "params": "cpu"}
    if task.mode == "pipeline":
        settings["pipeline"] = {"stages": task.devices}
        settings["batch"]["micro"] = shared.PIPELINE_MICRO
    return Config(**settings)


def first_weights(model):
    blocks = [model.weights(layer) for layer in range(model.layers)]
    return model.weights() | {"blocks": jax.tree.map(lambda *rows: np.stack(rows), *blocks)}


def train(task, facts):
    keep_memory_on_cpu()  # as `jzero train` does
    sizes = task.model
    kind = models.Llama if sizes.is_llama else models.GPT2
    if sizes.experts:
        kind = functools.partial(models.Mixture, experts=sizes.experts, top_k=sizes.top_k)
    model = kind(
        vocab_size=sizes.vocab,
        max_length=sizes.length,
        layers=sizes.layers,
        width=sizes.width,
        heads=sizes.heads,
        hidden=sizes.hidden,
    )
    engine = initialize(model, config=config_of(task), devices=task.devices)
    state = engine.init(first_weights(sizes))
    segments = np.tile(np.arange(sizes.length) * task.documents // sizes.length, (task.rows, 1))
    marks = {"segment_ids": segments} if task.documents else {}
    for step, ids in enumerate(task.batches()):
        state, metrics = engine.step(state, {"input_ids": ids, **marks})
        if step == 0 and not task.on_gpu:
            memory = engine.lower(state, {"input_ids": ids}).compile().memory_analysis()
            kept = memory.argument_size_in_bytes + memory.output_size_in_bytes
            facts["compiled_bytes"] = kept - memory.alias_size_in_bytes + memory.temp_size_in_bytes
        yield metrics.loss if task.on_gpu else jax.block_until_ready((state, metrics))[1].loss
