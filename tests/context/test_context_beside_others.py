"""`mesh.context` beside compression, checkpoints, DeepSpeed's config and the planner."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close, make_engine, normal, plain_loop, thorough, train

import jzero
from jzero.planner import estimate, machine
from jzero.planner.anatomy import Anatomy

SGD = optax.sgd(0.1)


def _layer(p, x, batch, key):
    y = jnp.tanh(x @ p["layers"])[:, :, None]
    return x + jzero.attention(y, y, y)[:, :, 0]


# Its rows have the length of a block, so that the blocks are the same however the rows are split.
MODEL = jzero.Chain(
    [
        jzero.Segment(lambda p, _, batch, key: batch["x"] @ p["in"], "in"),
        jzero.Segment(_layer, repeat="layers"),
        jzero.Segment(lambda p, x, batch, key: jnp.mean((x.mean(2) - batch["y"]) ** 2)),
    ]
)
PARAMS = normal(0, {"in": (8, 128), "layers": (2, 128, 128)}, 0.1)
BATCHES = [normal(step, {"x": (32, 5, 8), "y": (32, 5)}, std=1) for step in range(4)]


def assert_near(found, expected, most):
    def distance(one, other):
        return optax.tree.norm(optax.tree.sub(one, other))

    assert distance(found, expected) < most * distance(PARAMS, expected)


@pytest.mark.thorough
def test_a_one_bit_worker_is_a_group_that_has_whole_rows():
    """So two such groups train as two devices do."""
    optimizer = {"name": "onebit_adam", "freeze_step": 2, "eps": 1e-4}
    engines = (
        make_engine(MODEL, optimizer, devices=4, mesh={"context": 2}),
        make_engine(MODEL, optimizer, stage=0, devices=2),
    )
    assert_near(*(each.params(train(each, PARAMS, BATCHES)[0]) for each in engines), 1e-2)


@pytest.mark.thorough
def test_zero_plus_only_rounds():
    compress = {"weights": "int8", "gradients": "int8", "second_copy": True, "host_size": 4}
    engine = make_engine(MODEL, SGD, mesh={"context": 2}, compress=compress)
    found = engine.params(train(engine, PARAMS, BATCHES[:2])[0])
    assert_near(found, plain_loop(MODEL, PARAMS, SGD, BATCHES[:2])[0], 0.05)


@pytest.mark.thorough
def test_a_checkpoint_goes_from_split_rows_and_back(tmp_path):
    optimizer = optax.sgd(0.1, momentum=0.9)
    split = make_engine(MODEL, optimizer, mesh={"context": 3}, devices=3)
    whole = make_engine(MODEL, optimizer, stage=1, devices=2)
    state, _ = train(split, PARAMS, BATCHES[:1])
    for old, new, batch in (split, whole, BATCHES[1]), (whole, split, BATCHES[2]):
        jzero.save(tmp_path, old, state)
        state, _ = new.step(jzero.restore(tmp_path, new, PARAMS), batch)
    assert_close(split.params(state), plain_loop(MODEL, PARAMS, optimizer, BATCHES[:3])[0])


def test_the_batch_rule_and_mesh_shard():
    engine = make_engine(MODEL, SGD, mesh={"context": 2, "shard": 4}, batch={"size": 4, "micro": 1})
    assert [engine._mesh.shape[axis] for axis in ("replica", "shard", "context")] == [2, 2, 2]
    with pytest.raises(jzero.ConfigError, match=r"mesh.context=3 does not divide the 8 devices"):
        make_engine(MODEL, SGD, mesh={"context": 3})


def test_deepspeeds_key_is_honoured():
    sizes = {"sequence_parallel_size": 4, "data_parallel_size": 2}  # DeepSpeed needs both
    with pytest.warns(jzero.JzeroWarning, match="no effect in jzero: data_parallel_size"):
        config = jzero.Config.from_deepspeed({"gradient_clipping": 1, **sizes})
    assert config.mesh.context == 4


@pytest.mark.parametrize(
    ("heads", "recompute"), [thorough(8, "none"), thorough(6, "full")], ids=["traded", "gathered"]
)
def test_the_planner_knows_the_traffic(heads, recompute):
    sizes = {"width": 48, "hidden": 64, "heads": heads, "kv_heads": 2}
    model = jzero.models.Llama(vocab_size=64, max_length=4096, layers=2, **sizes)
    shapes, batch = model.param_shapes(), {"input_ids": np.zeros((4, 4096), np.int32)}
    layout = {"zero": {"stage": 3}, "mesh": {"context": 4}, "recompute": recompute}
    config = jzero.Config(batch={"micro": 1, "accumulation": 2}, **layout)
    engine = jzero.initialize(model, config=config)
    sent = engine.traffic(engine.init(shapes), batch)
    found = estimate.of(Anatomy(model, shapes, batch, config), machine.describe(gpus=8), config)
    assert found.links["inside a host"] == pytest.approx(sent.total, rel=0.02)
    assert sent.by_axis["context"] > sent.by_axis["shard"] > 0


@pytest.mark.thorough
def test_the_planner_splits_one_long_row():
    """On 8 GPUs, `mesh.tensor=8` fits too and is about as fast. It cannot use 16."""
    few, more = (jzero.plan("llama3.1-8b", length=131_072, rows=1, gpus=n) for n in (8, 16))
    assert any(x.fits and x.config.mesh.context == 8 for x in few.choices)
    assert more.config.mesh.context > 1 and "context " in str(more)
