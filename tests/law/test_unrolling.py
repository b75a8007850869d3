"""On a GPU, a short stack of layers runs without a loop. That changes no result."""

import random

import jax
import numpy as np
import own_models
import pytest
from random_models import OPTIMIZERS, random_model
from reference import MLP, assert_law, make_engine, mlp_params, normal, regression_batches, thorough

SGD = OPTIMIZERS["momentum"]


def has_loop(engine, state, batch):
    return "layers1/while" in engine.lower(state, batch).as_text(debug_info=True)


@pytest.mark.parametrize(
    ("devices", "micro", "settings"),
    [
        (2, 1, {"stage": 1, "recompute": "matmuls"}),
        thorough(1, 4, {"stage": 3}),
        thorough(2, 2, {"stage": 0, "offload": {"optimizer": "cpu"}}),
    ],
)
def test_law(as_on_a_gpu, devices, micro, settings):
    chain, params = random_model(random.Random(devices + micro), 3, has_experts=micro == 2)
    batches = regression_batches(4, steps=2)
    engine, state = assert_law(chain, params, SGD, batches, devices, micro, **settings)
    assert not has_loop(engine, state, batches[0])


@pytest.mark.parametrize("model", ["gpt2", thorough("scan")])
def test_law_for_a_plain_loss_function(as_on_a_gpu, monkeypatch, model):
    monkeypatch.setattr("jzero.step.cuts.SMALLEST_SEGMENT", 1)
    sizes = {"vocab": 16, "length": 4} if model == "gpt2" else {}
    shapes = getattr(own_models, f"{model}_shapes")(layers=4, width=8, **sizes)
    params, rng = normal(0, {name: x.shape for name, x in shapes.items()}), np.random.default_rng(0)
    batch = {"input_ids": rng.integers(16, size=(4, 4)), "x": normal(1, (4, 8))}
    loss = getattr(own_models, f"{model}_loss")
    engine, _ = assert_law(loss, params, SGD, [batch] * 2, 2, 1, stage=1)
    assert all(step.unrolled for step in engine._program._bound.values())


@pytest.mark.parametrize(
    ("settings", "stays"),
    [
        ({"unroll": 4}, False),
        ({"unroll": 3}, True),
        ({"unroll": 0}, True),
        ({"stage": 2}, True),
        ({"recompute": "full"}, True),
        ({"offload": {"activations": "cpu"}}, True),
        ({"pipeline": {"stages": 2}}, True),
    ],
    ids=str,
)
def test_where_the_loop_stays(as_on_a_gpu, settings, stays):
    engine = make_engine(MLP, SGD, devices=2, **{"stage": 0} | settings)
    state = engine.init(jax.eval_shape(lambda: mlp_params(layers=4)))
    assert has_loop(engine, state, regression_batches(4, 1)[0]) == stays
