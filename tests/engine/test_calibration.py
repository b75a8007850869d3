"""`Engine.init(params, calibration=batch)` rounds a frozen base to suit its inputs."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import ROOT, make_engine, normal, thorough
from test_quantised_base import (
    CHAIN,
    NF4,
    RULE,
    SGD,
    SHAPES,
    assert_same,
    assert_trains_as_rounded,
    engine_for,
    error,
    first_params,
    layer,
    rounded,
    unrolled,
)

import jzero
from jzero import models
from jzero.cli.main import main
from jzero.sharding.error_feedback import encoded_for, moments_of
from jzero.sharding.quantised import Quantised

SAMPLE, UNSEEN = (normal(seed, {"x": (256, 5), "y": (256,)}, std=1) for seed in (1, 2))


def calibrated(engine, params, batch=SAMPLE):
    return engine.params(engine.init(params, calibration=batch))


@pytest.mark.parametrize(
    ("kind", "shape", "axis"),
    [
        ("nf4", (200, 128), -2),
        thorough("int8", (128, 40), -2),
        thorough("nf4", (2, 130, 3, 60), -3),
    ],
)
def test_each_block_takes_up_earlier_errors_by_least_squares(kind, shape, axis):
    length, form = shape[axis], Quantised.of(kind, axis, shape)
    weights, factors, mixing = normal(0, [shape, (500, 20), (20, length)])
    inputs = factors @ mixing
    exact = inputs + np.roll(inputs, 1, 1) / 10
    stored = encoded_for(weights, moments_of(inputs.T, exact.T, 0), form)
    found, rows = (np.moveaxis(x, axis, 0) for x in (form.decode(np.asarray(stored)), weights))
    moments = np.float64(inputs.T) @ inputs
    moments += np.diag(0.1 * moments.diagonal() + 0.003 * moments.diagonal().mean())
    rows = rows + np.tensordot(np.linalg.solve(moments, inputs.T @ (exact - inputs)), rows, 1)
    for at in range(0, length, 64):
        pull = np.tensordot(moments[at:, :at], rows[:at] - found[:at], 1)
        best = np.float32(rows[at:] + np.tensordot(np.linalg.inv(moments[at:, at:]), pull, 1))[:64]
        block = Quantised.of(kind, -best.ndim, best.shape)
        expected = block.decode(np.asarray(jax.jit(block.encode)(best)))
        assert (found[at : at + 64] == expected).mean() > 0.99  # fp32 may tip a few


def test_it_brings_the_model_nearer_on_rows_that_it_has_not_seen():
    def result(p):
        x = UNSEEN["x"] @ p["in"]
        for i in range(4):
            x = layer(jax.tree.map(lambda w, i=i: w[i], p["layers"]), x)
        return x

    params = first_params()
    found = calibrated(engine_for(devices=2), params)
    ours, nearest = (np.linalg.norm(result(p) - result(params)) for p in (found, rounded(params)))
    assert ours < 0.8 * nearest
    assert_same(rounded(found), found)


@pytest.mark.thorough
def test_no_layout_changes_it_and_a_checkpoint_keeps_it(tmp_path):
    params, alone = first_params(), engine_for(devices=1, stage=0)
    expected = calibrated(alone, params)
    engine = engine_for(devices=8, pipeline={"stages": 2}, mesh={"tensor": 2}, tensor_rule=RULE)
    saved = jzero.save(tmp_path, engine, engine.init(params, calibration=SAMPLE))
    assert_same(alone.params(jzero.restore(saved, alone, params)), expected)
    assert_trains_as_rounded(engine, CHAIN, expected, expected)


def over_layers(loop):
    return lambda p, batch, key: error(p, loop(p["layers"], batch["x"] @ p["in"]), batch)


def indexed(layers, x):
    for i in range(4):
        x = jax.checkpoint(layer)({name: w[i] for name, w in layers.items()}, x)
    return x


def iterated(layers, x):
    for each in zip(*layers.values(), strict=True):
        x = jax.jit(layer)(dict(zip(layers, each, strict=True)), x)
    return x


def transposed(layers, x):
    def one(x, p):
        x += jnp.tanh((p["up"].T @ x.T).T * (1 + p["gain"])) @ p["down"].astype(x.dtype)
        return x, x.sum()

    return jax.lax.scan(one, x, layers)[0]


@pytest.mark.thorough
@pytest.mark.parametrize("loop", [indexed, iterated, transposed, None])
def test_it_follows_the_layers_of_a_plain_loss(loop):
    params = first_params()
    expected = calibrated(engine_for(devices=1), params)
    if loop is None:
        for tree in params, expected:
            tree["layers"] = [{name: tree["layers"][name][i] for name in SHAPES} for i in range(4)]
    found = calibrated(engine_for(over_layers(loop) if loop else unrolled, devices=2), params)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (ours == theirs).mean() > 0.99


@pytest.mark.thorough
def test_every_round_of_a_loop_over_the_rows_counts():
    def by_rows(p, batch, key):
        return jax.lax.map(lambda some: CHAIN(p, some, key), batch).mean()

    params, batch = (
        first_params(),
        jax.tree.map(lambda x: x[:32].reshape(4, 8, *x.shape[1:]), SAMPLE),
    )
    found = calibrated(engine_for(by_rows, devices=1), params, batch)
    expected = calibrated(engine_for(devices=1), params, jax.tree.map(lambda x: x[:32], SAMPLE))
    # Later matrices differ, since the loop ends before the first is rounded.
    assert (found["layers"]["up"][0] == expected["layers"]["up"][0]).mean() > 0.99


@pytest.mark.thorough
def test_what_it_cannot_follow_is_named_and_rounded_as_ever():
    def loss(p, batch, key):
        return CHAIN(
            p | {"layers": jax.tree.map(lambda w: w[:3], p["layers"]), "last": 2 * p["last"]},
            batch,
            key,
        )

    with pytest.warns(match="some or all of last, layers/down, layers/up."):
        found = calibrated(engine_for(loss), first_params())
    nearest = rounded(first_params())
    assert_same(found["last"], nearest["last"])
    is_same = (found["layers"]["down"] == nearest["layers"]["down"]).all((1, 2))
    assert is_same.tolist() == [False, False, False, True]


@pytest.mark.thorough
def test_a_batch_may_lie_on_the_user_s_mesh():
    rows = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    engine = engine_for(devices=2, precision=NF4 | {"dtype": "bf16"})
    found = calibrated(engine, first_params(), jax.device_put(SAMPLE, rows))
    assert_same(found, calibrated(engine, first_params()))


@pytest.mark.thorough
def test_a_teacher_is_left_as_a_resume_will_read_it(tmp_path):
    base = models.named("llama2-7b", layers=1, width=128, heads=2, hidden=128, vocab_size=50)
    models.save_pretrained(tmp_path / "base", base, jax.device_get(base.init(jax.random.key(0))))
    model, params = models.with_lora(*models.from_pretrained(tmp_path / "base"), 2)
    objective = {"name": "distill", "teacher": str(tmp_path / "base")}
    engine = make_engine(model, SGD, devices=1, precision=NF4, objective=objective)
    state = engine.init(params, calibration={"input_ids": np.arange(48).reshape(4, 12)})
    restored = jzero.restore(jzero.save(tmp_path / "run", engine, state), engine, params)
    assert_same(restored.weights, state.weights)


@pytest.mark.thorough
def test_what_it_cannot_do_is_refused():
    params = first_params()
    with pytest.raises(jzero.InputError, match=r"Set precision\.frozen"):
        calibrated(engine_for(kind=None), params)
    with pytest.raises(jzero.InputError, match="not a function"):
        calibrated(engine_for(), lambda key: jax.tree.map(jnp.asarray, params))
    with pytest.raises(jzero.InputError, match="inputs of 'layers/up' are not finite"):
        calibrated(engine_for(), params, SAMPLE | {"x": SAMPLE["x"] * np.nan})
    with pytest.raises(jzero.InputError, match="no rows"):
        calibrated(engine_for(), params, jax.tree.map(lambda x: x[:0], SAMPLE))
    with pytest.raises(jzero.InputError, match="no rows"):
        calibrated(engine_for(), params, jax.eval_shape(lambda: SAMPLE))
    with pytest.raises(jzero.InputError, match="cannot store 'last'"):
        calibrated(engine_for(), params | {"last": params["last"] * 1e5})
    with pytest.raises(jzero.ConfigError, match=r"precision\.frozen=None"):
        jzero.Config(data={"calibration_rows": 4})
    with pytest.raises(jzero.ConfigError, match="weights_from"):
        jzero.Config(data={"calibration_rows": 4}, precision=NF4, checkpoint={"weights_from": "a"})


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_run_calibrates_once_and_alike_in_two_processes(tmp_path, capsys):
    base = models.named("llama2-7b", layers=2, width=128, heads=2, hidden=162, vocab_size=256)
    weights = jax.device_get(base.init(jax.random.key(0)))
    models.save_pretrained(tmp_path / "base", base, weights)
    settings = {
        "model.pretrained": tmp_path / "base",
        "lora.rank": 2,
        "precision.frozen": "nf4",
        "data.path": ROOT / "README.md",
        "data.tokenizer": "bytes",
        "data.length": 16,
        "data.calibration_rows": 7,
        "batch.size": 8,
        "zero.stage": 3,
    }
    train = ["train", *(f"--config.{name}={value}" for name, value in settings.items())]
    assert main([*train, f"--workdir={tmp_path / 'none'}", "--config.model.pretrained=None"]) != 0
    assert "starts from random ones" in capsys.readouterr().err
    for steps in 1, 2:
        assert main([*train, f"--workdir={tmp_path / 'one'}", f"--config.steps={steps}"]) == 0
    assert capsys.readouterr().out.count("Calibrating") == 1
    command = [sys.executable, "-m", "jzero", *train, f"--workdir={tmp_path / 'two'}"]
    assert main(["launch", "--processes=2", "--", *command, "--config.steps=1"]) == 0
    model, params = models.with_lora(base, weights, 2)
    engine = make_engine(model, SGD, devices=1, precision=NF4)
    states = [
        jzero.restore(tmp_path / x, engine, params, weights_only=True) for x in ("one", "two")
    ]
    one, two, nearest = (
        engine.params(state)["blocks"]["mlp"]["down"]["kernel"]
        for state in (*states, engine.init(params))
    )
    assert (one == two).mean() > 0.99 > 0.9 > (one == nearest).mean()
