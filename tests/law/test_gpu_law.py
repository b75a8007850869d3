"""The law for the program that a GPU gets, run on simulated devices. test_law.py has more."""

import dataclasses
import functools
import json
import random
import re

import jax
import numpy as np
import optax
import pytest
from gpu_choices import gpu_record
from jax.sharding import PartitionSpec as P
from random_models import OPTIMIZERS, random_model
from reference import (
    MLP,
    ROOT,
    SCHEDULES,
    assert_law,
    make_engine,
    mlp_params,
    offloaded,
    regression_batches,
    thorough,
    train,
)

import jzero
from jzero import backend
from jzero.cli.main import main
from jzero.step.buffers import Stash

pytestmark = [
    pytest.mark.usefixtures("as_on_a_gpu"),
    pytest.mark.filterwarnings("ignore:The optimizer treats", "ignore:offload."),
]
RULE = {"tied": P("tensor"), "stack/w": P(None, "tensor"), "shared": P("tensor")}.get
SGD = OPTIMIZERS["sgd"]
# Before JAX 0.12 the CPU's runtime mixes up a permute with a stage's own collectives.
needs_newest = pytest.mark.skipif(not backend.for_cpu().splits_tick, reason="needs JAX 0.12")


@functools.cache
def model_of(seed, least_layers):
    return random_model(random.Random(seed), least_layers)


def test_the_record_differs_from_a_cards_only_where_a_cpu_cannot_follow():
    card, ours = (dataclasses.asdict(x) for x in (backend.for_gpu("", (9, 0)), gpu_record()))
    allowed = {"card", "interprets_kernels", "unset", "aborts_on_bf16_sums"}
    if jax.__version_info__ < (0, 12):
        allowed |= {"mixes_up_collectives", "splits_tick"}
    assert {name for name in card if card[name] != ours[name]} == allowed


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("shard", "tensor"),
    [(1, 1), pytest.param(2, 2, marks=needs_newest), pytest.param(2, 1, marks=needs_newest)],
)
@pytest.mark.sampled(4)
def test_split_tick(as_on_a_gpu, schedule, shard, tensor):
    as_on_a_gpu(splits_tick=True)
    chain, params = model_of(schedule, least_layers=9)
    layout = {"pipeline": {"stages": 2, "schedule": schedule}, "mesh": {"tensor": tensor}}
    batches = regression_batches(3 * shard, steps=2)
    assert_law(chain, params, SGD, batches, 2 * shard * tensor, 1, tensor_rule=RULE, **layout)


@pytest.mark.parametrize("stage", [thorough(0), thorough(1), thorough(2), 3])
@pytest.mark.parametrize("dtype", ["fp32", thorough("bf16")])
def test_gradients_of_one_micro_batch_are_written_over_garbage(monkeypatch, stage, dtype):
    """With the default overlap. In bf16 the CPU's own program is the measure."""
    chain, params = model_of(1, least_layers=5)
    batches = regression_batches(8, steps=2)
    if dtype == "fp32":
        assert_law(chain, params, SGD, batches, 4, 2, stage=stage)
        return

    def trained():
        engine = make_engine(MLP, SGD, stage, 4, 2, precision={"dtype": dtype})
        return engine.params(train(engine, mlp_params(layers=5), batches)[0])

    found = trained()
    monkeypatch.setattr(backend, "of", lambda _: backend.for_cpu())
    for x, y, start in zip(
        *map(jax.tree.leaves, (found, trained(), mlp_params(layers=5))), strict=True
    ):
        assert np.linalg.norm(x - y) < 0.02 * np.linalg.norm(y - start)


def test_nvme(tmp_path):
    offload = offloaded("nvme", 3, tmp_path, activations="cpu")
    adam = optax.adam(1e-2, eps=1e-3)
    assert_law(MLP, mlp_params(layers=4), adam, regression_batches(8, 2), 2, 2, offload=offload)


@pytest.mark.thorough
def test_train_script_on_packed_text(monkeypatch, tmp_path, capsys):
    """The README, as documents of a few lines each. The CPU's own program is the measure."""
    lines = (ROOT / "README.md").read_text().split("\n\n")
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in lines))
    settings = {"steps": 3, "log.sample_tokens": 0, "data.path": tmp_path / "texts.jsonl"}
    flags = [f"--config.{name}={value}" for name, value in settings.items()]

    def figures(name):
        assert main(["train", "--config=tiny", f"--workdir={tmp_path / name}", *flags]) == 0
        steps = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return [(step["loss"], step["grad_norm"]) for step in steps]

    found = figures("gpu")
    assert re.search("Attention for packed .*: Triton", capsys.readouterr().out)
    monkeypatch.setattr(backend, "of", lambda _: backend.for_cpu())
    np.testing.assert_allclose(found, figures("cpu"), rtol=1e-4)


def test_reading_an_unset_buffer_would_show(monkeypatch):
    monkeypatch.setattr(Stash, "put", lambda self, at, loop, new: loop)
    _, history = train(make_engine(MLP, SGD, devices=1), mlp_params(), regression_batches(2, 1))
    assert np.isnan(history).all()


@pytest.mark.parametrize(("matmul", "asked"), [(None, "HIGHEST"), ("tf32", "HIGH")])
def test_fp32_matmuls_are_tf32_only_by_choice(matmul, asked):
    """In the model, in the optimizer and in `apply`."""
    engine = make_engine(MLP, {"name": "muon"}, devices=1, precision={"matmul": matmul})
    state, batch = engine.init(mlp_params()), regression_batches(2, 1)[0]
    lines = engine.lower(state, batch).as_text().splitlines()
    matmuls = [line for line in lines if "stablehlo.dot_general" in line]
    assert matmuls and all(f"precision = [{asked}, {asked}]" in line for line in matmuls)
    seen = []
    engine.apply(state, lambda *_: seen.append(jax.config.jax_default_matmul_precision), batch)
    assert seen == ["tensorfloat32" if matmul else "highest"]


def test_jaxs_own_setting_of_the_precision_stays():
    with jax.default_matmul_precision("bfloat16"):
        assert make_engine(MLP, SGD)._recipe.backend.matmul_precision == "bfloat16"


def test_matmul_takes_only_known_names():
    with pytest.raises(jzero.ConfigError, match="tf32"):
        jzero.Config(precision={"matmul": "tf16"})
