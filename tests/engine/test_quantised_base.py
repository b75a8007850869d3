"""`precision.frozen` in the engine. The plain loop gets the base as the format rounds it."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from reference import (
    assert_close,
    make_engine,
    normal,
    offloaded,
    plain_loop,
    regression_batches,
    thorough,
    train,
)

import jzero
from jzero import models
from jzero.checkpoint.export import export
from jzero.checkpoint.files import Stored
from jzero.cli.main import main
from jzero.paths import map_with_paths
from jzero.sharding.quantised import Quantised

SGD, NF4 = optax.sgd(0.05), {"frozen": "nf4"}
WIDTH, HIDDEN, LAYERS = 72, 128, 4
BATCHES = regression_batches(rows=8, steps=2)
SHAPES = {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH), "gain": (HIDDEN,)}
RULE = {"layers/up": P("tensor"), "layers/down": P("tensor"), "last": P(None, "tensor")}.get
pytestmark = pytest.mark.filterwarnings("ignore:offload.")


def is_frozen(path):
    return path.endswith(("up", "down", "last"))


def first_params():
    layers = {name: (LAYERS, *shape) for name, shape in SHAPES.items()}
    return normal(0, {"in": (5, WIDTH), "layers": layers, "last": (WIDTH, 40)}, std=0.1)


def rounded(params, kind="nf4", chosen=is_frozen):
    def round_leaf(path, x):
        if not chosen(path):
            return x
        form = Quantised.of(kind, -2, x.shape)
        return form.decode(np.asarray(jax.jit(type(form).encode, static_argnums=0)(form, x)))

    return map_with_paths(round_leaf, params)


def layer(p, x):
    return x + jnp.tanh(x @ p["up"] * (1 + p["gain"])) @ p["down"]


def error(p, x, batch):
    return jnp.mean(((x @ p["last"]).mean(1) - batch["y"]) ** 2)


CHAIN = jzero.Chain(
    [
        jzero.Segment(lambda p, _, batch, key: batch["x"].astype(p["in"].dtype) @ p["in"], "in"),
        jzero.Segment(lambda p, x, *_: layer(p["layers"], x), repeat="layers"),
        jzero.Segment(lambda p, x, batch, key: error(p, x, batch), "last"),
    ]
)


def scanned(p, batch, key):
    return CHAIN(p, batch, key)


def unrolled(p, batch, key):
    x = batch["x"] @ p["in"]
    for each in p["layers"]:
        x = layer(each, x)
    return error(p, x, batch)


def engine_for(model=CHAIN, kind="nf4", devices=4, **settings):
    settings = {"frozen": is_frozen, "precision": {"frozen": kind}} | settings
    return make_engine(model, SGD, devices=devices, **settings)


def assert_trains_as_rounded(engine, model, params, expected, frozen=is_frozen, batches=BATCHES):
    state, history = train(engine, params, batches)
    flags = map_with_paths(lambda path, _: frozen(path), expected)
    expected, _, losses = plain_loop(model, expected, SGD, batches, frozen=flags)
    assert_close((engine.params(state), history), (expected, losses))
    return state


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize(
    ("model", "kind", "place", "settings"),
    [
        (CHAIN, "nf4", "nvme", {"devices": 2, "recompute": "full"}),
        (scanned, "int8", "none", {"mesh": {"tensor": 2}, "tensor_rule": RULE}),
        thorough(CHAIN, "nf4", "none", {"stage": 0}),
        thorough(CHAIN, "int8", "cpu", {"overlap": True}),
        thorough(scanned, "nf4", "none", {"pipeline": {"stages": 2}}),
        thorough(
            CHAIN,
            "nf4",
            "none",
            {"devices": 8, "pipeline": {"stages": 2}, "mesh": {"tensor": 2}, "tensor_rule": RULE},
        ),
    ],
)
def test_it_trains_and_applies_as_the_rounded_base_does(model, kind, place, settings, tmp_path):
    engine = engine_for(model, kind, offload=offloaded(place, 3, tmp_path), **settings)
    state = assert_trains_as_rounded(engine, CHAIN, first_params(), rounded(first_params(), kind))
    found = engine.apply(state, CHAIN, BATCHES[0])
    assert_close(found, jax.jit(CHAIN)(engine.params(state), BATCHES[0]))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [{"mesh": {"tensor": 2}}, {"mesh": {"tensor": 4}, "devices": 8, "pipeline": {"stages": 2}}],
    ids=["between tiles", "within them"],
)
def test_tensor_splits_the_outputs(settings):
    engine = engine_for(tensor_rule={"layers/up": P(None, "tensor")}.get, **settings)
    state = assert_trains_as_rounded(engine, CHAIN, first_params(), rounded(first_params()))
    found = engine.apply(state, CHAIN, BATCHES[0])
    assert_close(found, jax.jit(CHAIN)(engine.params(state), BATCHES[0]))


@pytest.mark.thorough
def test_separate_leaves_are_stacked_as_bytes_and_edited():
    params = first_params() | {"layers": normal(1, [SHAPES] * 8, std=0.1)}
    engine = engine_for(unrolled)
    state = assert_trains_as_rounded(engine, unrolled, params, rounded(params))
    assert len(engine.layout.leaf_stacks) == 3 and "layers of" in str(engine.layout)

    def double_one(p):
        p["layers"][3]["up"] = 2 * p["layers"][3]["up"]
        return p

    assert_same(engine.params(engine.edit(state, double_one)), double_one(engine.params(state)))


@pytest.mark.thorough
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["along the blocks", "after them", "along tiles"])
def test_a_model_may_scan_over_any_axis(axis):
    def model(p, batch, key):
        def one(x, w):
            return x.at[:, : w.shape[1]].add(jnp.tanh(x[:, : len(w)] @ w)), None

        x, _ = jax.lax.scan(one, batch["x"] @ p["in"], jnp.moveaxis(p["up"], axis, 0))
        return jnp.mean((x.mean(1) - batch["y"]) ** 2)

    params = normal(0, {"in": (5, 120), "up": (70, 12, 120)}, std=0.05)
    form = Quantised("nf4", -3, 70, 120)
    expected = params | {"up": form.decode(np.asarray(jax.jit(form.encode)(params["up"])))}
    assert_trains_as_rounded(engine_for(model), model, params, expected)


@pytest.mark.thorough
def test_fp8_matmuls_take_the_widened_weights():
    params, fp8 = rounded(first_params()), {"dtype": "bf16", "matmul": "fp8"}
    engines = [engine_for(devices=2, precision=fp8 | more) for more in (NF4, {})]
    found, expected = (train(engine, params, BATCHES)[1] for engine in engines)
    np.testing.assert_allclose(found, expected, rtol=0.02)
    assert engines[0].kernels == engines[1].kernels != []


def test_only_bytes_are_stored_and_gathered():
    params, sent = first_params(), {}
    for kind in None, "nf4":
        engine = engine_for(kind=kind, devices=2)
        state = engine.init(jax.eval_shape(lambda: params))
        sent[kind] = engine.traffic(state, BATCHES[0]).total
    weights = LAYERS * 2 * WIDTH * HIDDEN + WIDTH * 40
    assert sum(x.size for x in state.weights if x.dtype == np.uint8) < 4.3 / 8 * weights
    assert sent["nf4"] < 0.15 * sent[None]
    assert engine.layout.parameters == sum(x.size for x in jax.tree.leaves(params))
    assert f"4x{WIDTH}x{HIDDEN}  nf4" in str(engine.layout)


@pytest.mark.parametrize("place", ["none", thorough("cpu")])
def test_a_function_makes_and_edits_it(place):
    engine = engine_for(offload=offloaded(place, 3))
    state = engine.init(lambda key: first_params())
    assert_same(before := engine.params(state), rounded(first_params()))
    edited = engine.edit(state, lambda p: p | {"in": -p["in"], "last": -p["last"]})
    changed = {"in": -before["in"], "last": -before["last"]}
    assert_same(engine.params(edited), before | rounded(changed))
    assert sum(x is y for x, y in zip(state.weights, edited.weights, strict=True)) == 2
    with pytest.warns(match="'last', by less than nf4 can hold"):
        engine.edit(state, lambda p: p | {"last": p["last"] + 1e-4})


def test_a_checkpoint_moves_between_layouts_and_widths_and_is_quantised_once(tmp_path):
    params = first_params()

    def moved(source, target, **settings):
        engine = engine_for(**settings)
        state = jzero.restore(tmp_path / source, engine, params)
        jzero.save(tmp_path / target, engine, state)
        return engine.params(state)

    wide = engine_for(kind=None)
    jzero.save(tmp_path / "wide", wide, wide.init(params))
    assert_same(moved("wide", "nf4", pipeline={"stages": 2}), rounded(params))
    assert_same(moved("nf4", "other", devices=3), rounded(params))
    assert_same(moved("other", "widened", kind=None), rounded(params))
    assert_same(moved("widened", "again", devices=3), rounded(params))
    manifest = json.loads((tmp_path / "again/step-0/manifest.json").read_text())
    assert manifest["tensors"]["params/layers/down"]["shape"] == [LAYERS, 2 * 33, WIDTH]
    assert manifest["tensors"]["params/layers/up"]["shape"] == [LAYERS, 33 + 5, 2 * 65]
    with pytest.warns(match="quantised a second time"):
        moved("nf4", "int8", kind="int8")


def test_a_checkpoint_without_tiles_keeps_its_weights(tmp_path, monkeypatch):
    params = first_params()
    params["layers"]["up"][0, :, 3] = 0
    with monkeypatch.context() as patch:
        patch.setattr("jzero.sharding.quantised._FEWEST_COLUMNS", 65)
        old = engine_for(devices=1)
        jzero.save(tmp_path / "usual", old, state := old.init(params))
        params["layers"]["up"][0, :, 3] = 1e-4
        jzero.save(tmp_path / "faint", old, old.init(params))
    engine, expected = engine_for(devices=3), old.params(state)
    assert_same(engine.params(jzero.restore(tmp_path / "usual", engine, params)), expected)
    with pytest.warns(match="'layers/up' was saved in nf4 without tiles"):
        found = engine.params(jzero.restore(tmp_path / "faint", engine, params))
    np.testing.assert_allclose(found["layers"]["up"], expected["layers"]["up"], rtol=0, atol=2e-4)


def test_what_it_cannot_store_is_refused():
    params = first_params()
    with pytest.raises(jzero.ConfigError, match="finds no frozen matrix"):
        engine_for(frozen=None).init(params)
    params["last"][3, 4] = -np.inf
    for given in params, lambda key: params:
        with pytest.raises(jzero.InputError, match=r"cannot store 'last'.*keep_fp32"):
            engine_for().init(given)
    engine = engine_for(precision=NF4 | {"keep_fp32": ("last",)})
    assert_same(engine.params(engine.init(params))["last"], params["last"])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "sizes", "mesh"),
    [
        ("llama2-7b", {}, {"tensor": 2}),
        ("mixtral-8x7b", {"kv_heads": 2}, {"expert": 2}),
    ],
)
def test_lora_from_hugging_face_files_to_a_merged_export(name, sizes, mesh, tmp_path):
    sizes = sizes | {"layers": 2, "width": 64, "heads": 2, "hidden": 96, "vocab_size": 50}
    base = models.named(name, **sizes)
    models.save_pretrained(tmp_path / "base", base, jax.device_get(base.init(jax.random.key(0))))
    model, params = models.with_lora(*models.from_pretrained(tmp_path / "base", stream=True), 2)

    def is_matrix(path):
        return path.endswith("kernel") and "router" not in path

    batches = [{"input_ids": np.random.default_rng(0).integers(50, size=(4, 8))}] * 2
    engine = make_engine(model, SGD, devices=4, precision=NF4, mesh=mesh)
    expected = rounded(jax.tree.map(np.asarray, params), chosen=is_matrix)
    state = assert_trains_as_rounded(engine, model, params, expected, model.is_frozen, batches)
    with pytest.warns(match="no tokenizer"):
        export(Stored(jzero.save(tmp_path / "run", engine, state)), tmp_path / "merged")
    merged, weights = models.from_pretrained(tmp_path / "merged")
    found = engine.apply(state, model.logits, batches[0])
    assert_close(found, merged.logits(weights, batches[0]))


@pytest.mark.thorough
@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_an_objective_s_frozen_model_survives_a_checkpoint(objective, tmp_path):
    """A teacher is quantised. DPO's reference equals the policy, so its adapters are not."""
    base = models.named("llama-tiny", layers=1)
    models.save_pretrained(tmp_path / "base", base, jax.device_get(base.init(jax.random.key(0))))
    model, params = models.with_lora(*models.from_pretrained(tmp_path / "base"), 32, targets="q")
    settings = {
        "name": objective,
        "teacher": str(tmp_path / "base") if objective != "dpo" else None,
    }
    engine = make_engine(model, SGD, devices=1, precision=NF4, objective=settings)
    state = engine.init(params)
    quantised = {x.path.partition("/")[0] for x in engine.layout.tensors if x.quantised}
    assert quantised == {"blocks"} | ({"teacher"} if objective == "distill" else set())
    restored = jzero.restore(jzero.save(tmp_path / "run", engine, state), engine, params)
    assert_same(restored.weights, state.weights)


def two_steps(folder, source, target, devices):
    """Loads a base, trains, and saves. Then it reads `source`, and saves that too."""
    model, params = models.with_lora(*models.from_pretrained(f"{folder}/base", stream=True), 2)
    engine = make_engine(model, SGD, devices=devices, micro=1, precision=NF4)
    batches = [{"input_ids": np.random.default_rng(0).integers(50, size=(4, 8))}] * 2
    jzero.save(f"{folder}/{target}", engine, train(engine, params, batches)[0])
    state = jzero.restore(f"{folder}/{source}", engine, params)
    jzero.save(f"{folder}/{target}-again", engine, engine.edit(state, lambda p: p))
    return engine, params


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:os.fork")
def test_two_processes_quantise_and_train_as_one_does(tmp_path):
    """The down projection's bytes are sharded in the middle of a block."""
    base = models.named("llama2-7b", layers=2, width=64, heads=2, hidden=162, vocab_size=50)
    models.save_pretrained(tmp_path / "base", base, jax.device_get(base.init(jax.random.key(0))))
    engine, params = two_steps(tmp_path, "one", "one", 1)
    code = f"""
import sys
sys.path[:0] = {[str(Path(__file__).parent), str(Path(__file__).parent.parent)]!r}
from test_quantised_base import jzero, two_steps
jzero.join_processes()
engine, _ = two_steps({str(tmp_path)!r}, "one", "two", None)
assert [x.parameter.axis for x in engine.layout.tensors if "down/kernel" in x.path] == [-2]
"""
    assert main(["launch", "--processes=2", "--", sys.executable, "-c", code]) == 0
    one, two, again = (
        engine.params(jzero.restore(tmp_path / name, engine, params))
        for name in ("one", "two", "two-again")
    )
    assert_close(two, one)
    assert_same(again, one)


def test_a_base_in_fp8_is_quantised_as_its_values_are():
    def stored(last):
        params = {"last": last, "bias": np.zeros(64, "f4")}
        engine = make_engine(lambda *_: 0.0, SGD, devices=1, frozen=is_frozen, precision=NF4)
        return engine.params(engine.init(params))["last"]

    last = normal(0, (64, 64)).astype(jnp.float8_e4m3fn)
    np.testing.assert_array_equal(stored(last), stored(last.astype("f4")))
