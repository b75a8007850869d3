"""`optimizer.state_dtype` and `precision.master` lose bits, but the same ones under any layout."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from reference import (
    MLP,
    make_engine,
    mlp_loss,
    mlp_params,
    normal,
    offloaded,
    plain_loop,
    regression_batches,
    thorough,
    train,
)

import jzero
from jzero.sharding.specs import Memory

PARAMS, BATCHES = mlp_params(width=9, hidden=20, layers=3), regression_batches(24, 4, width=9)
ADAM = optax.adam(1e-2, eps=1e-3)
BF16 = {"dtype": "bf16", "master": "bf16", "reduce_dtype": "fp32"}
RULE = {"layers/w": P(None, "tensor"), "in": P(None, "tensor")}.get


def _add(params, total, key):
    for w in jax.tree.leaves(params):
        noise = np.arange(w.size).reshape(w.shape) * (jax.random.key_data(key)[0] % 997) // 31 % 19
        total += jnp.sum(w.astype(jnp.float32) * (noise - 9.0))
    return total


# Its gradients are random, and owe nothing to the weights. So a tipped rounding does not spread.
NOISE = jzero.Chain(
    [
        jzero.Segment(lambda p, _, batch, key: _add(p["in"], batch["y"], key), "in"),
        jzero.Segment(lambda p, total, _, key: _add(p["layers"], total, key), repeat="layers"),
        jzero.Segment(lambda p, total, _, key: _add(p["out"], total, key).mean(), "out"),
    ]
)


def narrow(model=MLP, optimizer=ADAM, state="int8", stage=3, devices=1, frozen=None, **settings):
    settings |= {"zero": {"stage": stage}, "optimizer": {"state_dtype": state}}
    config = jzero.Config(**{"batch": {"micro": 2, "accumulation": 1024}} | settings)
    return jzero.initialize(model, optimizer, config, devices, frozen, RULE)


def contents(engine, state):
    return engine.params(state), engine.optimizer_state(state)


def run(engine, params=PARAMS, batches=BATCHES):
    return contents(engine, train(engine, params, batches)[0])


def flat(tree):
    return np.concatenate([np.ravel(x).astype(np.float32) for x in jax.tree.leaves(tree)])


def assert_same_roundings(found, expected):
    """Sums in another order may tip a few. Other random bits would change about half."""
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.isclose(flat(ours), flat(theirs), rtol=1e-4, atol=0).mean() > 0.99


def error(found, expected, start):
    """As a share of the distance that training moves the weights."""
    return np.linalg.norm(flat(found) - flat(expected)) / np.linalg.norm(
        flat(start) - flat(expected)
    )


@functools.cache
def on_one_device(state):
    return run(narrow(NOISE, state=state, stage=0, precision=BF16))


@pytest.mark.parametrize(
    ("state", "stage", "devices", "place", "settings"),
    [
        ("int8", 1, 3, "none", {}),
        thorough("int8", 3, 8, "cpu", {"pipeline": {"stages": 2}, "mesh": {"tensor": 2}}),
        thorough("int8", 2, 4, "host", {"mesh": {"shard": 2}}),
        thorough("int8", 2, 6, "gpu", {"pipeline": {"stages": 2}}),
        thorough("bf16", 3, 3, "nvme", {}),
    ],
)
def test_layouts_round_alike(state, stage, devices, place, settings, tmp_path, request):
    expected = on_one_device(state)
    if place == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    elif place == "host":
        settings = settings | {"offload": offloaded("cpu", stage, update="host")}
    else:
        settings = settings | {"offload": offloaded(place, stage, tmp_path, slice_mib=1e-4)}
    engine = narrow(NOISE, state=state, stage=stage, devices=devices, precision=BF16, **settings)
    assert_same_roundings(run(engine), expected)


def test_int8_moments_follow_the_plain_loop():
    params, state = run(narrow())
    expected, moments, _ = plain_loop(mlp_loss, PARAMS, ADAM, BATCHES)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, moments)
    assert 1e-3 < error(params, expected, PARAMS) < 0.05


def deep_loss(params, batch, key):
    x = batch["x"].astype(params[0].dtype)
    for w in params:
        x += jnp.tanh(x @ w)
    return jnp.mean((x.mean(1) - batch["y"]) ** 2)


@pytest.mark.thorough
def test_stacked_leaves_round_as_separate_ones_and_resume(tmp_path):
    params = normal(0, [(9, 9)] * 8)
    stacked = narrow(deep_loss, devices=2, precision=BF16)
    apart = narrow(deep_loss, precision=BF16, offload={"optimizer": "cpu"})
    state, _ = train(stacked, params, BATCHES)
    assert_same_roundings(contents(stacked, state), run(apart, params))
    assert stacked.layout.leaf_stacks and not apart.layout.leaf_stacks
    state = stacked.edit_optimizer_state(state, lambda s: optax.tree.set(s, mu=s[0].nu))
    jzero.save(tmp_path, stacked, state)
    restored = contents(stacked, jzero.restore(tmp_path, stacked, params))
    chex.assert_trees_all_equal(restored, contents(stacked, state))
    chex.assert_trees_all_equal(restored[1][0].mu, restored[1][0].nu)


def expert_loss(params, batch, key):
    chosen = (batch["x"][:, :1] > 0).astype(int)
    y = jzero.experts(
        lambda matmul, w, x: matmul(x, w), params["experts"], batch["x"], chosen, chosen * 0 + 1.0
    )
    return jnp.mean((jnp.tanh(y).mean(1) - batch["y"]) ** 2)


@pytest.mark.thorough
def test_split_experts_round_alike():
    params = normal(0, {"experts": (2, 9, 20)})
    split = narrow(expert_loss, devices=4, mesh={"expert": 2})
    assert_same_roundings(run(split, params), run(narrow(expert_loss), params))


def linear(params, batch, key):
    """Its gradient is the batch."""
    return jnp.sum(params["w"].astype(jnp.float32) * batch.mean(0))


def with_gradients(optimizer, grads, start=0.0, **settings):
    engine = narrow(linear, optimizer, batch={}, **settings)
    params = {"w": np.full(grads[0].shape, start, np.float32)}
    batches = [np.float32(g)[None] for g in grads]
    return run(engine, params, batches), plain_loop(linear, params, optimizer, batches)[:2]


@pytest.mark.parametrize("state", ["int8", thorough("bf16")])
def test_second_moments_keep_decaying(state):
    """By 0.1% in a step, which rounding to the nearest would undo."""
    grads = [np.ones((64, 64))] + [np.zeros((64, 64))] * 300
    (_, found), (_, expected) = with_gradients(optax.adam(1e-3), grads, state=state)
    assert found[0].nu["w"].mean() == pytest.approx(flat(expected[0].nu).mean(), rel=0.02)


def test_small_moments_beside_large_ones_blow_no_update_up():
    rng = np.random.default_rng(0)
    grads = [rng.normal(size=(64, 64)) * 10 ** rng.uniform(-12, 0, (64, 64))]
    grads += [np.zeros((64, 64))] * 3
    (found, _), (expected, _) = with_gradients(optax.adam(1, eps=1e-20), grads)
    assert (abs(found["w"]) < 1.25 * abs(expected["w"])).all()


@pytest.mark.filterwarnings("ignore:optimizer.state_dtype")
@pytest.mark.parametrize("inside", [True, thorough(False)])
def test_a_variance_from_two_moments_stays_positive(inside):
    """With a steady gradient, nu and mu² come nearer than a rounding."""
    optimizer = optax.rmsprop(1e-3, centered=True, eps_in_sqrt=inside)
    grads = [np.random.default_rng(0).normal(size=(16, 16))] * 40
    (found, _), (expected, _) = with_gradients(optimizer, grads)
    np.testing.assert_allclose(found["w"], expected["w"], rtol=1e-3)


def test_bf16_masters_add_up_steps_too_small_for_them():
    grads = [np.ones((64, 64))] * 100
    (found, _), _ = with_gradients(optax.sgd(5e-4), grads, 1, state="fp32", precision=BF16)
    assert found["w"].dtype == jnp.bfloat16
    assert 1 - flat(found).mean() == pytest.approx(0.05, rel=0.02)


def test_an_edit_that_bf16_masters_lose_is_warned_of():
    engine = narrow(linear, state="fp32", precision=BF16)
    with pytest.warns(UserWarning, match="rounded away"):
        engine.edit(engine.init({"w": np.ones(4, "f")}), lambda p: optax.tree.scale(1.001, p))


def test_a_skipped_step_changes_no_bit():
    engine = narrow(linear, batch={}, precision=BF16)
    grads = normal(1, (1, 16, 16))
    state, _ = train(engine, normal(0, {"w": (16, 16)}), [grads])
    before = contents(engine, state)
    state, metrics = engine.step(state, grads * np.inf)
    assert metrics.skipped
    chex.assert_trees_all_equal(contents(engine, state), before)


@pytest.mark.parametrize("place", ["none", "cpu"])
def test_memory_falls(place):
    def per_parameter(**settings):
        engine = narrow(linear, devices=4, offload=offloaded(place, 3), **settings)
        engine.init({"w": jax.ShapeDtypeStruct((1024, 1024), np.float32)})
        sizes = engine.layout.bytes_per_device(Memory.DEVICE if place == "none" else Memory.HOST)
        return sum(sizes.values()) * 4 / 2**20

    assert per_parameter(state="fp32", precision={"dtype": "bf16"}) == pytest.approx(18, abs=0.1)
    assert per_parameter(state="bf16", precision={"dtype": "bf16"}) == pytest.approx(14, abs=0.1)
    assert per_parameter(precision=BF16 | {"grad_dtype": "bf16"}) == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize("place", ["none", thorough("nvme")])
def test_a_resume_is_exact_and_a_checkpoint_moves_between_widths(place, tmp_path):
    engine = narrow(stage=1, devices=3, precision=BF16, offload=offloaded(place, 1, tmp_path))
    state, _ = train(engine, PARAMS, BATCHES[:2])
    jzero.save(tmp_path / "narrow", engine, state)
    saved, resumed = contents(engine, state), jzero.restore(tmp_path / "narrow", engine, PARAMS)
    for batch in BATCHES[2:]:
        state, resumed = engine.step(state, batch)[0], engine.step(resumed, batch)[0]
    chex.assert_trees_all_equal(contents(engine, resumed), contents(engine, state))

    other = narrow(devices=8, pipeline={"stages": 2}, mesh={"tensor": 2}, precision=BF16)
    wide = narrow(state="fp32", devices=2)
    for each in other, wide:
        state = jzero.restore(tmp_path / "narrow", each, PARAMS)
        np.testing.assert_array_equal(flat(contents(each, state)), flat(saved))
    state = wide.edit_optimizer_state(state, lambda s: optax.tree.set(s, mu=PARAMS))
    jzero.save(tmp_path / "wide", wide, state)
    found = other.optimizer_state(jzero.restore(tmp_path / "wide", other, PARAMS))
    chex.assert_trees_all_close(found[0].mu, PARAMS, rtol=2**-4, atol=2**-14)


@pytest.mark.parametrize("place", ["none", thorough("nvme")])
def test_the_optimizers_state_is_read_and_edited_at_full_width(place, tmp_path):
    engine = narrow(devices=3, offload=offloaded(place, 3, tmp_path))
    state = engine.edit_optimizer_state(engine.init(PARAMS), lambda s: optax.tree.set(s, mu=PARAMS))
    (found, _) = engine.optimizer_state(state)
    chex.assert_trees_all_close(found.mu, PARAMS, rtol=2**-4, atol=2**-14)
    assert not flat(found.nu).any()
    chex.assert_trees_all_equal(engine.optimizer_state(state, lambda s: s[0].mu), found.mu)
    args = state, lambda p, batch: batch["x"] @ p["in"] @ p["layers"]["w"][1], BATCHES[0]
    expected = args[1](found.mu, BATCHES[0])
    np.testing.assert_allclose(
        engine.apply(*args, weights=lambda _, s: s[0].mu), expected, atol=1e-5
    )


def averaging():
    """Keeps an average of the weights, from zero."""
    return optax.GradientTransformation(
        optax.tree.zeros_like, lambda g, mean, p: (g, optax.incremental_update(p, mean, 0.1))
    )


@pytest.mark.parametrize(
    ("optimizer", "types"),
    [
        (optax.chain(optax.lion(1e-3), averaging()), ["int8", "float32"]),
        (optax.contrib.schedule_free_adamw(1e-3), ["int8", "float32"]),
        (optax.lbfgs(1e-3, linesearch=None), ["float32", "int8"]),  # the last weights and gradient
        (optax.adam(1e-3, mu_dtype=jnp.bfloat16), ["int8", "int8"]),
        (optax.rmsprop(1e-3, centered=True, momentum=0.9), ["float32", "float32", "int8"]),
        (optax.chain(optax.trace(0.9), optax.adabelief(1e-3)), ["int8"] * 3),  # it squares g - mu
    ],
)
def test_only_moments_are_narrowed(optimizer, types):
    engine = narrow(linear, optimizer)
    engine.init({"w": jax.ShapeDtypeStruct((16, 16), np.float32)})
    assert [t.name for spec, t in engine.layout.opt_state if spec.shape == (16, 16)] == types


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["lamb", "muon"])
def test_the_configs_optimizers_learn_as_fast(name):
    def gain(state, devices):
        settings = {"name": name, "lr": 0.01, "state_dtype": state}
        engine = make_engine(MLP, settings, devices=devices, clip_norm=1)
        losses = train(engine, PARAMS, BATCHES[:1] * 8)[1][:, 0]
        return losses[0] - losses[-1]

    assert gain("int8", 3) == pytest.approx(gain("fp32", 1), rel=0.02)


def test_what_cannot_work_is_refused():
    with pytest.raises(jzero.ConfigError, match=r"precision\.dtype is fp16"):
        jzero.Config(precision={"dtype": "fp16", "master": "bf16"})
    with pytest.raises(jzero.ConfigError, match="no effect"):
        jzero.Config(optimizer={"name": "sgd", "state_dtype": "int8"})
    with pytest.raises(jzero.ConfigError, match="state_dtype=bf16 cannot go with"):
        make_engine(MLP, {"name": "onebit_adam", "state_dtype": "bf16"})
    with pytest.raises(jzero.ConfigError, match="master=bf16 cannot go with"):
        make_engine(MLP, {"name": "onebit_adam"}, precision=BF16)
    with pytest.warns(UserWarning, match="state_dtype=int8 has no effect"):
        narrow(optimizer=optax.sgd(0.1)).init(jax.eval_shape(lambda: PARAMS))


def test_deepspeeds_keys():
    def read(**keys):
        file = {"train_batch_size": 8, "gradient_clipping": 0, "optimizer": {"type": "AdamW"}}
        config = jzero.Config.from_deepspeed(file | keys)
        return config.precision.master, config.precision.grad_dtype, config.optimizer.state_dtype

    masters = {"enabled": True, "bf16_master_weights_and_grads": True}
    assert read(bf16=masters | {"bf16_optimizer_states": True}) == ("bf16", "bf16", "bf16")
    assert read(bf16=masters, data_types={"grad_accum_dtype": "fp32"}) == ("bf16", "fp32", "fp32")
    with pytest.warns(UserWarning, match="bf16 is off"):
        assert read(bf16=masters | {"enabled": False}) == ("fp32", "fp32", "fp32")
    states = {"enabled": True, "bf16_optimizer_states": True}
    with pytest.warns(UserWarning, match="bf16_optimizer_states has no effect, since SGD"):
        assert read(bf16=states, optimizer={"type": "SGD"})[2] == "fp32"
    assert read(bf16=states, optimizer={"type": "SGD", "params": {"momentum": 0.9}})[2] == "bf16"
    with pytest.raises(jzero.ConfigError, match="bf16_master_weights_and_grads=True with a 1-bit"):
        read(bf16=masters, optimizer={"type": "OneBitAdam"})
