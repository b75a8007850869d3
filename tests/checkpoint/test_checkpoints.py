"""`jzero.save` and `jzero.restore`."""

import dataclasses
import itertools
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import (
    MLP,
    ROOT,
    assert_close,
    bytes_on_first_device,
    every_leaf_loss,
    make_engine,
    mlp_loss,
    mlp_params,
    normal,
    offloaded,
    plain_loop,
    regression_batches,
    run_page,
    shapes_of,
    train,
)

import jzero
from jzero import backend
from jzero.checkpoint import arrays, boxes, shards, staging
from jzero.checkpoint.export import export
from jzero.checkpoint.files import Stored
from jzero.checkpoint.state import start_save
from jzero.checkpoint.writing import Save
from jzero.optim.optimizers import build_optimizer
from jzero.paths import leaf_paths
from jzero.sharding import pieces
from jzero.sharding.pieces import whole
from jzero.sharding.specs import ShardSpec

ADAM = optax.adam(1e-2)
BATCHES = regression_batches(rows=24, steps=4)
PARAMS = mlp_params(hidden=13)  # which no device count here divides


def contents(engine, state):
    return engine.params(state), engine.optimizer_state(state)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two steps at stage 3 on 8 devices."""
    engine = make_engine(MLP, ADAM)
    state, _ = train(engine, PARAMS, BATCHES[:2])
    return jzero.save(tmp_path_factory.mktemp("saved"), engine, state), engine, state


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("stage", "devices", "stages"), [(1, 4, 1), (2, 3, 1), (3, 6, 1), (0, 1, 1), (0, 4, 2)]
)
def test_another_layout_loads_bit_for_bit_and_trains_on(saved, stage, devices, stages):
    path, *old = saved
    engine = make_engine(MLP, ADAM, stage, devices, pipeline={"stages": stages})
    state = jzero.restore(path.parent, engine, PARAMS)
    chex.assert_trees_all_equal(contents(engine, state), contents(*old))
    for batch in BATCHES[2:]:
        state, _ = engine.step(state, batch)
    assert_close(contents(engine, state), plain_loop(mlp_loss, PARAMS, ADAM, BATCHES)[:2])


def test_checksums_do_not_depend_on_the_layout_or_the_chunks(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_BYTES", 100)
    engine = make_engine(MLP, ADAM, devices=6, pipeline={"stages": 2})
    again = jzero.save(tmp_path, engine, jzero.restore(saved[0], engine, PARAMS))
    first, second = (json.loads((p / "manifest.json").read_text()) for p in (saved[0], again))
    assert first["tensors"] == second["tensors"]
    assert first["tensors"]["params/layers/w"]["shape"] == [3, 13, 13]
    assert len(second["files"]) > len(first["files"]) + 50

    # The formula in docs/checkpoints.md
    bits = saved[1].params(saved[2])["layers"]["w"].view(np.uint32).ravel().tolist()
    total = sum(word * pow(0x9E3779B97F4A7C15, i, 2**64) for i, word in enumerate(bits))
    assert first["tensors"]["params/layers/w"]["checksum"] == f"{total % 2**64:016x}"


@pytest.mark.thorough
def test_a_weight_that_two_stages_read_is_saved_and_exported_once(tmp_path):
    model = jzero.models.named("gpt2-tiny", layers=2, vocab_size=51, width=8, heads=2, max_length=8)
    params = normal(0, jax.tree.map(lambda x: x.shape, shapes_of(model)))
    batches, sgd = [{"input_ids": np.arange(32).reshape(4, 8)}] * 2, optax.sgd(0.1)
    engine = make_engine(model, sgd, stage=1, devices=4, micro=1, pipeline={"stages": 2})
    path = jzero.save(tmp_path, engine, train(engine, params, batches[:1])[0])
    state, _ = engine.step(jzero.restore(path, engine, params), batches[1])
    assert_close(engine.params(state), plain_loop(model, params, sgd, batches)[0])

    stored = Stored(jzero.save(tmp_path, engine, state))
    assert [x["shape"] for x in stored.tensors.values()].count([51, 8]) == 1
    with pytest.warns(jzero.JzeroWarning, match="no tokenizer"):
        export(stored, tmp_path / "model")
    found_model, found = jzero.models.from_pretrained(tmp_path / "model")
    assert found_model.tied
    chex.assert_trees_all_equal(found, engine.params(state))


def test_a_model_that_hugging_face_lacks_is_saved_too(tmp_path):
    model = jzero.models.named("llama-tiny", qk_norm=True, qkv_bias=True)
    engine = make_engine(model, optax.sgd(0.1), devices=1)
    state = engine.init(normal(0, jax.tree.map(lambda x: x.shape, shapes_of(model))))
    path = jzero.save(tmp_path, engine, state)
    assert Stored(path).model is None
    chex.assert_trees_all_equal(jzero.restore(path, engine, model.init), state)


def test_no_two_flipped_sign_bits_cancel():
    def checksum(*places):
        array = np.ones(40, np.float32)
        array[list(places)] = -1
        return boxes.checksum((whole((5, 8)), array.reshape(5, 8)), (5, 8))

    pairs = [(), *itertools.combinations(range(40), 2)]
    assert len({checksum(*pair) for pair in pairs}) == len(pairs)


def test_chunks_at_an_edge_are_padded_as_zarr_has_them(tmp_path, monkeypatch):
    from orbax.checkpoint import v1 as ocp

    monkeypatch.setattr(arrays, "_SLAB_BYTES", 8)
    monkeypatch.setattr(shards, "chunks_of", lambda x, *_, **__: uneven(x.shape))

    def uneven(shape):
        chunk = (2, 5)[: len(shape)]
        return chunk, np.zeros([-(-size // n) for size, n in zip(shape, chunk, strict=True)], int)

    params, engine = normal(0, {"w": (5, 7)}), make_engine(every_leaf_loss, ADAM, devices=1)
    stored = Stored(jzero.save(tmp_path, engine, engine.init(params)))
    theirs = ocp.load(stored.folder / "arrays")[stored.tensors["params/w"]["array"]]
    np.testing.assert_array_equal(
        [theirs, dict(stored.read(["params/w"]))["params/w"]], [params["w"]] * 2
    )


def test_the_host_holds_only_a_few_chunks_of_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_BYTES", 2**16)
    engine = make_engine(MLP, ADAM)
    state = engine.init(mlp_params(hidden=256, layers=16))
    jzero.save(tmp_path, engine, state)  # which imports Orbax
    for in_background, share in [(False, 0.1), (True, 0.35)]:
        tracemalloc.start()
        start_save(tmp_path, engine, state, in_background=in_background).finish()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < share * sum(x.nbytes for x in jax.tree.leaves(state))


def test_restore_runs_no_init_and_gives_each_device_its_share(tmp_path, compiles, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_BYTES", 2000)

    def init(key):
        return jax.tree.map(lambda x: jax.random.normal(key, x.shape), mlp_params(hidden=64))

    engine = make_engine(MLP, ADAM)
    first = engine.init(init)
    compiles.clear()
    state = jzero.restore(jzero.save(tmp_path, engine, first), engine, init)
    assert compiles == []
    chex.assert_trees_all_equal(state, first)
    assert bytes_on_first_device(state) < 1.05 * sum(x.nbytes for x in jax.tree.leaves(state)) / 8


@pytest.mark.parametrize("skew", [pieces._SKEW, 0], ids=["copied", "taken over"])
@pytest.mark.parametrize("stage", [1, 3])
def test_no_tensor_of_a_restore_leaves_a_trace_in_another(tmp_path, monkeypatch, skew, stage):
    """They share buffers, and are large enough to be copied in the background. Some are padded."""
    monkeypatch.setattr(pieces, "_SKEW", skew)
    params = normal(0, {"a": (512, 512), "b": (512, 512), "c": (511, 509), "d": (509, 511)})
    engine = make_engine(every_leaf_loss, ADAM, stage, 2, precision={"dtype": "bf16"})
    state = engine.init(params)
    restored = jzero.restore(jzero.save(tmp_path, engine, state), engine, params)
    chex.assert_trees_all_equal(restored, state, strict=True)


@pytest.mark.parametrize(
    ("reads_ahead", "limit", "buffers"), [(True, 2**20, 2), (True, 100, 1), (False, 2**20, 1)]
)
def test_the_host_reads_ahead_only_where_it_has_room(monkeypatch, reads_ahead, limit, buffers):
    monkeypatch.setattr(staging, "_AHEAD_BYTES", limit)
    like, device = jax.ShapeDtypeStruct((100,), np.float32), jax.devices()[0]
    targets, seen = [(like, backend.on_one_device(device), ShardSpec(like.shape))], []

    def fill(given):
        seen.append(given[0][1])
        seen[-1][...] = len(seen)

    found = [array for (array,) in staging.staged([(targets, fill)] * 5, reads_ahead)]
    np.testing.assert_array_equal(found, np.arange(1, 6).repeat(100).reshape(5, 100))
    assert len({array.ctypes.data for array in seen}) == buffers


def test_a_restored_state_is_overwritten_in_place(tmp_path):
    params = normal(0, {str(i): (64, 64 + 2 * i) for i in range(8)})
    engine = make_engine(every_leaf_loss, ADAM, devices=2)
    state = jzero.restore(jzero.save(tmp_path, engine, engine.init(params)), engine, params)
    negated = jax.jit(jnp.negative, donate_argnums=0)
    for array in state.weights:
        before = array.addressable_data(0).unsafe_buffer_pointer()
        assert negated(array).addressable_data(0).unsafe_buffer_pointer() == before


def test_awkward_leaves_and_a_random_key_in_the_optimizer(tmp_path):
    params = normal(0, {"a": {"b": (5,)}, "a/b": (5,), "a.b": (), "cold": (5,), "empty": (0, 3)})
    params |= {"count": np.arange(3, dtype=np.int32), "mask": np.array([True, False])}

    def loss(p, batch, key):
        return jnp.mean(batch["x"] * p["a"]["b"] * p["a/b"] * p["cold"] + p["a.b"]) ** 2

    optimizer = optax.chain(optax.add_noise(0.1, 0.5, key=0), ADAM)
    settings = {"precision": {"dtype": "bf16"}, "frozen": lambda path: path == "cold"}
    engine = make_engine(loss, optimizer, devices=2, **settings)
    state, _ = train(engine, params, BATCHES[:1])
    restored = jzero.restore(jzero.save(tmp_path, engine, state), engine, params)
    after = [engine.params(engine.step(each, BATCHES[1])[0]) for each in (state, restored)]
    chex.assert_trees_all_equal(*after, strict=True)


def fp16_run(folder, first, last):
    """Steps `first` to `last` with dropout and a warm-up. Step 2 overflows."""

    def loss(params, batch, key):
        x = jnp.tanh(batch["x"].astype(jnp.float16) @ params["in"])
        x *= jax.random.bernoulli(key, 0.8, x.shape)
        return jnp.mean((x @ params["out"] - batch["y"]) ** 2)

    engine = make_engine(
        loss,
        devices=2,
        precision={"dtype": "fp16"},
        loss_scale={"initial_power": 8, "window": 4, "hysteresis": 1},
        schedule={"name": "warmup", "warmup_steps": 10},
    )
    state = engine.init(PARAMS) if first == 1 else jzero.restore(folder, engine, PARAMS)
    batches, history = regression_batches(steps=last), []
    batches[1]["y"] *= 1e6
    for batch in batches[first - 1 :]:
        state, m = engine.step(state, batch)
        weights = jax.tree.map(np.ndarray.tolist, engine.params(state))
        history.append([m.loss.item(), m.learning_rate.item(), m.loss_scale.item(), weights])
        if int(state.step) == 5:
            jzero.save(folder, engine, state)
    return history


def in_a_new_process(call, folder):
    """What a call of this module's function returns, as text."""
    code = f"import conftest, sys, test_checkpoints as t; folder = sys.argv[1]; print(t.{call})"
    folders = ROOT, ROOT / "tests", Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-c", code, folder]
    return subprocess.check_output(command, env=environment, text=True).strip()


@pytest.mark.thorough
def test_fp16_resumes_bit_for_bit_in_a_new_process(tmp_path):
    unbroken = fp16_run(tmp_path, 1, 12)
    assert [scale for _, _, scale, _ in unbroken] == [256] + [128] * 5 + [256] * 4 + [512] * 2
    assert in_a_new_process("fp16_run(folder, 6, 12)", tmp_path) == str(unbroken[5:])


def on_nvme(folder):
    return make_engine(MLP, ADAM, devices=2, offload=offloaded("nvme", 3, folder))


def last_three_steps(engine, state):
    for batch in regression_batches(steps=6)[3:]:
        state, _ = engine.step(state, batch)
    return jax.tree.map(np.ndarray.tolist, contents(engine, state))


def resumed_on_nvme(folder):
    engine = on_nvme(folder)
    return last_three_steps(engine, jzero.restore(folder, engine, PARAMS))


@pytest.mark.thorough
def test_a_state_on_nvme_needs_neither_its_swap_files_nor_offload(tmp_path):
    (swap := tmp_path / "swap").mkdir()
    engine = on_nvme(swap)
    state, _ = train(engine, PARAMS, regression_batches(steps=3))
    at_step_3 = contents(engine, state)
    save = start_save(tmp_path, engine, state, in_background=True)
    unbroken = last_three_steps(engine, state)  # which overwrite the swap files
    save.finish()
    shutil.rmtree(swap)
    assert in_a_new_process("resumed_on_nvme(folder)", tmp_path) == str(unbroken)
    for place in ("none", "cpu"):
        other = make_engine(MLP, ADAM, devices=3, offload=offloaded(place, 3))
        state = jzero.restore(tmp_path, other, PARAMS)
        chex.assert_trees_all_equal(contents(other, state), at_step_3)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state) if x.size > 2} == {"pinned_host"}


def test_a_state_on_nvme_passes_the_host_a_tensor_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_BYTES", 2**18)
    params, size = normal(0, {str(i): (512, 512) for i in range(16)}), 3 * 16 * 2**20
    engine = make_engine(every_leaf_loss, ADAM, devices=2, offload=offloaded("nvme", 3, tmp_path))
    state = engine.init(params)
    jzero.save(tmp_path, engine, state)  # which imports Orbax
    live, add = [], Save._add

    def watched(*arguments):
        live.append(sum(array.nbytes for array in jax.live_arrays()))
        add(*arguments)

    monkeypatch.setattr(Save, "_add", watched)
    tracemalloc.start()
    start_save(tmp_path, engine, state, in_background=True).finish()
    restored = jzero.restore(tmp_path, engine, params)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + max(live) - min(live) < size / 6
    chex.assert_trees_all_equal(engine.params(restored), params)


def test_another_precision_keeps_the_master_weights_and_starts_its_own_loss_scale(saved):
    path, *old = saved
    engine = make_engine(MLP, ADAM, precision={"dtype": "fp16"}, loss_scale={"initial_power": 5})
    state = jzero.restore(path, engine, PARAMS)
    chex.assert_trees_all_equal(contents(engine, state), contents(*old))
    assert engine.step(state, BATCHES[2])[1].loss_scale == 32


def test_weights_alone_start_any_optimizer_afresh(saved):
    path, old, old_state = saved
    engine = make_engine(MLP, optax.lion(1e-3), stage=1, precision={"dtype": "bf16"})
    state = jzero.restore(path, engine, PARAMS, weights_only=True)
    chex.assert_trees_all_equal(state, engine.init(old.params(old_state)))


@pytest.mark.parametrize(
    ("params", "optimizer", "message"),
    [
        (mlp_params(hidden=16), ADAM, r"model: 'params/in' is float\[5, 13\] there and .*5, 16"),
        (PARAMS | {"new": np.ones(2)}, ADAM, "model: 'params/new' is absent there"),
        (PARAMS, optax.sgd(0.1), "optimizer.*'optimizer/0/count' is int32.* absent.*weights_only"),
    ],
    ids=["wider", "one more tensor", "sgd"],
)
def test_another_model_or_optimizer_is_refused(saved, params, optimizer, message):
    with pytest.raises(jzero.InputError, match=f"is of another {message}"):
        jzero.restore(saved[0], make_engine(MLP, optimizer), params)


def test_another_kind_of_random_key_is_refused(saved):
    with jax.default_prng_impl("rbg"), pytest.raises(jzero.InputError, match="kind of random key"):
        jzero.restore(saved[0], make_engine(MLP, ADAM), PARAMS)


ONE_BIT = "count nu_count mu/w nu/w unsynced_rate"


@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("adam", "0/1/count 0/1/mu/w 0/1/nu/w"),
        ("adamw", "0/0/count 0/0/mu/w 0/0/nu/w"),
        ("lamb", "0/count 0/mu/w 0/nu/w"),
        ("lion", "0/0/count 0/0/mu/w"),
        ("adagrad", "0/1/sum_of_squares/w"),
        ("sgd", "0/1/trace/w"),
        (
            "muon",
            "0/0/inner_states/adam/inner_state/count 0/0/inner_states/muon/inner_state/0/1/trace/w",
        ),
        ("onebit_adam", ONE_BIT),
        ("onebit_lamb", f"{ONE_BIT} trust/w/mean trust/w/mass trust/w/factor trust/w/fresh_nu"),
        ("zero_one_adam", ONE_BIT),
    ],
)
def test_the_names_of_an_optimizers_tensors_never_change(name, inner):
    """Users' checkpoints have these, and would be refused. Translate old names on loading."""
    config = jzero.Config(optimizer={"name": name} | ({"momentum": 0.9} if name == "sgd" else {}))
    shapes = {"w": jax.ShapeDtypeStruct((4, 4), np.float32)}
    state = jax.eval_shape(build_optimizer(config, shapes, {"w": False}).init, shapes)
    outer = ["count", "hyperparams/learning_rate", "hyperparams_states/learning_rate/count"]
    assert list(leaf_paths(state)) == [*outer, *(f"inner_state/{path}" for path in inner.split())]


def test_lora_starts_from_a_checkpoint_of_the_bare_model(tmp_path):
    model = jzero.models.named("llama-tiny", layers=1, hf_extras={"labels": {2: "a", 10: "b"}})
    params = normal(0, jax.tree.map(lambda x: x.shape, shapes_of(model)))
    engine = make_engine(model, optax.sgd(0.1), devices=1)
    path = jzero.save(tmp_path / "bare", engine, engine.init(params))
    other = make_engine(dataclasses.replace(model, rope_theta=7.0), optax.sgd(0.1), devices=1)
    with pytest.warns(jzero.JzeroWarning, match=r"model: rope_theta is \S+ there and 7.0 here\."):
        jzero.restore(path, other, params)

    adapted, expected = jzero.models.with_lora(model, params, rank=2, seed=engine.config.seed)
    engine = make_engine(adapted, optax.sgd(0.1), devices=3)
    state = jzero.restore(path, engine, adapted.init, weights_only=True)
    chex.assert_trees_all_equal(engine.params(state), expected)
    with pytest.raises(jzero.InputError, match="lora_a' is absent there"):
        jzero.restore(path, engine, adapted.init)

    path = jzero.save(tmp_path / "adapted", engine, state)
    louder = dataclasses.replace(adapted, lora=dataclasses.replace(adapted.lora, alpha=8))
    with pytest.warns(jzero.JzeroWarning, match="lora.rank is 1.0 there and 4.0 here"):
        jzero.restore(path, make_engine(louder, optax.sgd(0.1), devices=1), adapted.init)


def test_checkpoints_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/checkpoints.md")
    weights = names["engine"].params(names["state"])
    np.testing.assert_array_equal(names["embedding"], weights["embed"]["tokens"])
