"""`precision.matmul="fp8"` equals a plain loop over a model that rounds by hand, in any layout."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fp8_reference import experts_dot, fp8_dot, off_by
from jax import lax
from jax.sharding import PartitionSpec as P
from reference import make_engine, normal, offloaded, plain_loop, thorough, train

import jzero
from jzero import backend

FP8, SGD = {"matmul": "fp8"}, optax.sgd(0.05)
# A sum in another order can tip an element over to the next fp8 value. fp8 itself costs 0.04.
NEAR = 2e-3
LAYERS, WIDTH, EXPERTS = 4, 8, 4
RULE = {
    "layers/up": P(None, "tensor"),
    "layers/down": P("tensor"),
    "layers/experts/a": P(None, None, "tensor"),
    "layers/experts/b": P(None, "tensor"),
}.get


def parameters(has_experts):
    stack = {"up": (LAYERS, WIDTH, 12), "down": (LAYERS, 12, WIDTH)}
    if has_experts:
        experts = {"a": (LAYERS, EXPERTS, WIDTH, 6), "b": (LAYERS, EXPERTS, 6, WIDTH)}
        stack |= {"gating": (LAYERS, WIDTH, EXPERTS), "experts": experts}
    return normal(0, {"in": (5, WIDTH), "layers": stack, "head": (WIDTH, 3)})


def batches(rows=8, steps=2):
    return [normal(100 + i, {"x": (rows, 6, 5), "y": (rows, 6, 3)}, std=1) for i in range(steps)]


def routed(p, x):
    """Most tokens choose the first expert, so they need later rounds."""
    best, chosen = lax.top_k(x @ p["gating"] + jnp.array([3.0, 1, 0, 0]), 2)
    return chosen, jax.nn.softmax(best)


def layer(params, x, *_):
    p = params["layers"]
    x += jnp.tanh(x @ p["up"]) @ p["down"]
    if "experts" not in p:
        return x

    def expert(matmul, w, rows):
        return matmul(jnp.tanh(matmul(rows, w["a"])), w["b"])

    return x + jzero.experts(expert, p["experts"], x, *routed(p, x))


CHAIN = jzero.Chain(
    [
        jzero.Segment(lambda p, _, batch, key: batch["x"] @ p["in"], "in"),
        jzero.Segment(layer, repeat="layers"),
        jzero.Segment(lambda p, x, b, key: jnp.mean((x @ p["head"] - b["y"]) ** 2), "head"),
    ]
)


@functools.cache
def by_hand(wide=()):
    """The same loss. The head and the router stay wide, and so do the weights so named."""

    def dot(p, name, x, index=...):
        rounding = fp8_dot if index is ... else experts_dot
        return (jnp.matmul if name in wide else rounding)(x, p[name][index])

    def one_layer(x, p):
        x += dot(p, "down", jnp.tanh(dot(p, "up", x)))
        if w := p.get("experts"):
            chosen, gates = routed(p, x)
            each = [dot(w, "b", jnp.tanh(dot(w, "a", x, e)), e) for e in range(EXPERTS)]
            x += jnp.einsum("rtc,rtce,ertw->rtw", gates, jax.nn.one_hot(chosen, 4), jnp.stack(each))
        return x, None

    def loss(params, batch, key):
        x, _ = lax.scan(one_layer, dot(params, "in", batch["x"]), params["layers"])
        return jnp.mean((x @ params["head"] - batch["y"]) ** 2)

    return loss


def assert_as_by_hand(model, reference, params, data, precision=FP8, frozen=None, **settings):
    engine = make_engine(model, SGD, micro=1, precision=precision, frozen=frozen, **settings)
    state, history = train(engine, params, data)
    expected, _, figures = plain_loop(reference, params, SGD, data, frozen=frozen)
    assert off_by(engine.params(state), expected, params) < NEAR
    np.testing.assert_allclose(history, figures, rtol=NEAR)
    return engine


def plain(params, batch, key):
    return CHAIN(params, batch, key)


def annotated(params, batch, key):
    """The engine traces such a model outside its mesh, and replays it."""
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), P("data"))
    return CHAIN(params, lax.with_sharding_constraint(batch, rows), key)


TENSOR = {"mesh": {"tensor": 2}, "tensor_rule": RULE}


@pytest.mark.parametrize(
    ("model", "has_experts", "settings"),
    [
        (CHAIN, False, {"devices": 4, "overlap": True}),
        thorough(CHAIN, False, {"devices": 1, "stage": 0, "recompute": "matmuls"}),
        thorough(plain, False, {"devices": 4, "offload": offloaded("cpu", 3, activations="cpu")}),
        thorough(CHAIN, False, {"pipeline": {"stages": 2, "schedule": "zero_bubble"}, **TENSOR}),
        thorough(plain, False, {"devices": 4, "compress": {"second_copy": True, "host_size": 2}}),
        thorough(CHAIN, True, {"devices": 4, "recompute": "full", **TENSOR}),
        thorough(annotated, True, {"devices": 4, "mesh": {"expert": 2}}),
    ],
)
def test_law(model, has_experts, settings):
    engine = assert_as_by_hand(model, by_hand(), parameters(has_experts), batches(), **settings)
    assert f"weights: fp8, except head{', layers/gating' * has_experts}" in engine.kernels


@pytest.mark.thorough
@pytest.mark.usefixtures("as_on_a_gpu")
def test_weights_and_experts_are_excluded_by_path():
    precision, reference = FP8 | {"fp8_exclude": ["up", "experts/b"]}, by_hand(("up", "b"))
    settings = {"devices": 4, "mesh": {"expert": 2}}
    engine = assert_as_by_hand(CHAIN, reference, parameters(True), batches(), precision, **settings)
    assert "experts in float8_e4m3fn: Triton" in engine.kernels


@pytest.mark.parametrize(
    ("combined", "wide"),
    [
        (lambda p: p["w"] * p["gain"], "head"),
        (lambda p: p["w"] + p["lora_a"] @ p["lora_b"], "head, lora_a, lora_b, w"),
        (lambda p: p["w"] * p["mask"], "head, mask, w"),
        (lambda p: p["w"] * p["norm"], "head, w"),
    ],
)
def test_a_weight_of_several_leaves_is_in_fp8_or_is_named(combined, wide):
    def loss(params, batch, key):
        return jnp.mean(jnp.tanh(batch @ combined(params)) @ params["head"])

    params = normal(0, dict.fromkeys(["w", "lora_a", "lora_b", "head"], (8, 8)))
    params |= normal(1, {"gain": (8,), "norm": (8,)}) | {"mask": np.eye(8, dtype=bool)}
    precision = FP8 | {"dtype": "bf16", "keep_fp32": ["norm"]}
    engine = make_engine(loss, SGD, devices=1, precision=precision)
    with warnings.catch_warnings(record=True, action="always") as caught:
        text = engine.lower(engine.init(params), np.ones((2, 8), "f4")).as_text()
    assert f"weights: fp8, except {wide}" in engine.kernels
    is_warned = any("fp8 has no effect" in str(each.message) for each in caught)
    assert ("f8E4M3" in text) == (not is_warned) == (wide == "head")


def awkward(dot, params, batch, key):
    """Weights in many forms. `dot(subscripts, x, w)` is the matmul of those that get fp8."""
    x = jax.jit(lambda x, w: dot("rti,oi->rto", x, w))(batch["x"], params["transposed"])
    heads = jax.checkpoint(lambda x: dot("rti,ihs->rths", x, params["by_head"]))(x)
    x += dot("rths,hso->rto", jnp.tanh(heads), params["from_heads"])
    x = lax.fori_loop(0, 2, lambda i, x: jnp.tanh(dot("rti,io->rto", x, params["stack"][i])), x)
    x = lax.cond(x.sum() < 1e9, lambda: dot("rti,io->rto", x, 2 * params["frozen"]), lambda: x)
    for name, w in params["apart"].items():
        x += jnp.tanh(x @ w if name == "1" else dot("rti,io->rto", x, w))
    x += jnp.einsum("rti,rui,ruo->rto", x, x, x) / 50 + x @ params["lora_a"] @ params["lora_b"]
    errors = (batch["y"] > 0) * (x @ params["out"] - batch["y"]) ** 2
    return errors.sum() / (batch["y"] > 0).sum()


@pytest.mark.thorough
def test_a_plain_function_is_followed_through_calls_loops_and_branches():
    def weight_first(subscripts, x, w):
        of_x, of_w, result = subscripts.replace("->", ",").split(",")
        return jnp.einsum(f"{of_w},{of_x}->{result}", w, x)

    def rounding(subscripts, x, w):
        w, inputs = w.T if ",oi" in subscripts else w, np.prod(x.shape[2:])
        y = fp8_dot(x.reshape(*x.shape[:2], inputs), w.reshape(inputs, -1))
        return y.reshape(*x.shape[:2], *w.shape[x.ndim - 2 :])

    square = WIDTH, WIDTH
    shapes = {"transposed": (WIDTH, 5), "by_head": (WIDTH, 2, 3), "from_heads": (2, 3, WIDTH)}
    shapes |= {"stack": (2, *square), "frozen": square, "apart": dict.fromkeys("012", square)}
    params = normal(0, shapes | {"lora_a": (WIDTH, 2), "lora_b": (2, WIDTH), "out": (WIDTH, 3)})
    frozen = jax.tree.map(lambda _: False, params) | {"frozen": True}
    models = (functools.partial(awkward, dot) for dot in (weight_first, rounding))
    precision = FP8 | {"fp8_exclude": "apart/1"}
    engine = assert_as_by_hand(*models, params, batches(4, 1), precision, frozen, devices=2)
    assert engine.kernels == ["weights: fp8, except apart/1, lora_a, lora_b, out"]


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [{}, TENSOR], ids=["zero", "tensor"])
def test_a_shard_is_rounded_with_the_scale_of_its_whole_matrix(settings):
    """One shard holds an outlier, under whose scale the others keep few bits."""
    params, data = parameters(False), batches(steps=1)
    params["layers"]["up"][:, 0, 0] = 2**14
    assert_as_by_hand(CHAIN, by_hand(), params, data, devices=4, **settings)


def test_a_custom_rule_reads_the_exact_weight():
    scaling = jax.custom_vjp(lambda w: w)
    scaling.defvjp(lambda w: (w, w), lambda w, d: (d * w,))

    def loss(dot, params, batch, key):
        return jnp.mean(dot(batch["x"], scaling(params["in"])) @ params["head"])

    params = normal(0, {"in": (5, WIDTH), "head": (WIDTH, 3)})
    models = (functools.partial(loss, dot) for dot in (jnp.matmul, fp8_dot))
    assert_as_by_hand(*models, params, batches(2, 1), devices=2)


LLAMA = jzero.models.Llama(vocab_size=64, max_length=16, width=32, layers=2, heads=2, hidden=64)
TOKENS = [{"input_ids": np.random.default_rng(i).integers(64, size=(4, 16))} for i in range(3)]


@pytest.mark.thorough
def test_a_built_in_model_learns_the_same_with_its_rows_split_and_tiled(monkeypatch):
    monkeypatch.setattr(backend, "of", lambda _: dataclasses.replace(backend.for_cpu(), tile=2))
    params, split = LLAMA.init(jax.random.key(0)), {"mesh": {"context": 2, "tensor": 2}}
    whole, found = (
        engine.params(train(engine, params, TOKENS[:1])[0])
        for engine in (
            make_engine(LLAMA, SGD, 0, 1, 2, precision=FP8),
            make_engine(LLAMA, SGD, 3, 8, 2, precision=FP8, recompute="full", **split),
        )
    )
    assert off_by(found, whole, params) < NEAR


@pytest.mark.thorough
def test_a_users_rows_are_split():
    def loss(dot, params, batch, key):
        x = dot(batch["x"], params["in"])
        q, k, v = jnp.unstack(dot(x, params["qkv"]).reshape(*x.shape[:2], 3, 2, 4), axis=2)
        x += jzero.attention(q, k, v).reshape(x.shape)
        return jnp.mean((x @ params["head"] - batch["y"]) ** 2)

    params = normal(0, {"in": (5, WIDTH), "qkv": (WIDTH, 24), "head": (WIDTH, 3)})
    models = (functools.partial(loss, dot) for dot in (jnp.matmul, fp8_dot))
    assert_as_by_hand(*models, params, batches(2, 1), devices=4, mesh={"context": 2})


def test_zero_3_gathers_a_byte_for_each_weight_of_a_matrix():
    def sent(**precision):
        engine = make_engine(LLAMA, SGD, devices=4, precision={"dtype": "bf16"} | precision)
        return engine.traffic(engine.init(LLAMA.param_shapes()), TOKENS[0]).total

    matrices = LLAMA.layers * (4 * 32 * 32 + 3 * 32 * 64)
    scales = LLAMA.layers * 7 * 4 * 4  # in fp32, for each shard
    assert sent() - sent(**FP8) == 2 * (matrices - scales) * 3 / 4  # in both passes


@pytest.mark.thorough
def test_a_checkpoint_moves_to_another_layout_and_to_and_from_full_width(tmp_path):
    params, data = parameters(False), batches(steps=3)
    engines = [
        make_engine(CHAIN, SGD, 3, 4, precision=FP8),
        make_engine(CHAIN, SGD, 1, 2),
        make_engine(CHAIN, SGD, 0, 1, precision=FP8),
    ]
    state, expected = engines[0].init(params), params
    for step, (engine, batch) in enumerate(zip(engines, data, strict=True)):
        state = jzero.restore(tmp_path / str(step - 1), engine, params) if step else state
        state, _ = engine.step(state, batch)
        jzero.save(tmp_path / str(step), engine, state)
        expected = plain_loop(CHAIN if step == 1 else by_hand(), expected, SGD, [batch])[0]
    assert off_by(engine.params(state), expected, params) < NEAR


def test_what_cannot_work_is_refused(as_on_a_gpu):
    with pytest.raises(jzero.ConfigError, match=r"fp8_exclude.*no effect"):
        jzero.Config(precision={"fp8_exclude": ["up"]})
    with pytest.raises(jzero.ConfigError, match=r"fp8_exclude has 'upp'.*'up'"):
        make_engine(CHAIN, precision=FP8 | {"fp8_exclude": ["upp"]}).init(parameters(False))
    engine = make_engine(CHAIN, SGD, devices=1, precision=FP8 | {"fp8_exclude": ["*"]})
    with pytest.warns(UserWarning, match="fp8 has no effect"):
        engine.lower(engine.init(jax.eval_shape(lambda: parameters(False))), batches()[0])
    as_on_a_gpu(card="A100", capability=(8, 0))
    with pytest.raises(jzero.ConfigError, match="The A100 has no fp8"):
        make_engine(CHAIN, precision=FP8)
