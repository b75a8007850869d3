"""A weight that dwarfs the rest of a user's model is gathered and reduced a tile at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from reference import (
    assert_close,
    assert_law,
    compiled_bytes,
    make_engine,
    normal,
    offloaded,
    plain_loop,
    thorough,
    train,
)

import jzero
from jzero.step import tiling

SGD, WIDTH = optax.sgd(0.5), 8
LARGE = tiling._SMALLEST


@pytest.fixture(autouse=True)
def small_tables_count(monkeypatch):
    monkeypatch.setattr(tiling, "_SMALLEST", 1000)


def look_up(p, ids):
    return p["table"][ids]


def tied(p, x):
    return x @ p["table"].T


def model(embed=look_up, head=tied, cut=jzero.cut):
    def loss(p, batch, key):
        x = cut(embed(p, batch["x"]))
        x = cut(x + jnp.tanh(x @ p["w"]))
        logits = head(p, x).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    return loss


def parameters(rows, width=WIDTH, **more):
    return normal(0, {"table": (rows, width), "w": (width, width)} | more)


def batches(rows, count=8, beyond=0):
    """Half of the ids are among the last rows, which the shortest tile has."""
    rng = np.random.default_rng(1)

    def ids(beyond):
        last = rng.integers(rows - 5, rows + beyond, (count, 3))
        return np.int32(np.hstack([rng.integers(0, rows, (count, 3)), last]))

    return [{"x": ids(beyond), "y": ids(0)} for _ in range(2)]


def tiled_under_the_law(loss, params, data=None, **settings):
    data = data or batches(len(params["table"]))
    settings = {"devices": 4, "micro": 1} | settings
    return assert_law(loss, params, SGD, data, **settings)[0].layout.tiled


@pytest.mark.parametrize(
    ("rows", "width", "sharded"),
    [
        thorough(1203, 8, "P(-, shard)"),
        (1203, 7, "P(shard) +1 pad"),
        thorough(1204, 8, "P(shard)"),
        thorough(9001, 7, "P(shard) +3 pad"),
    ],
)
def test_a_tied_table_keeps_the_law_however_it_is_sharded(rows, width, sharded):
    engine, _ = assert_law(model(), parameters(rows, width), SGD, batches(rows), 4, micro=1)
    assert sharded in str(engine.layout)
    assert "Gathered and reduced a tile at a time: table" in str(engine.layout)


@pytest.mark.thorough
def test_an_untied_head_is_tiled_too():
    params = parameters(1203, head=(WIDTH, 1203))
    assert tiled_under_the_law(model(head=lambda p, x: x @ p["head"]), params) == ("head", "table")


def scaled(p, x):
    return x @ (-p["table"] * p["w"][0] / jnp.exp(p["w"][1, 1])).T


FORMS = {
    "learned scales": model(head=scaled),
    "the weight first": model(head=lambda p, x: jnp.einsum("vd,btd->btv", p["table"], x)),
    "one-hot rows": model(lambda p, ids: jax.nn.one_hot(ids, len(p["table"])) @ p["table"]),
    "a vmapped row": model(lambda p, ids: jax.vmap(jax.vmap(lambda i: p["table"][i]))(ids)),
    "columns": model(lambda p, ids: jnp.moveaxis(p["table"].T[:, ids], 0, -1)),
    "a batch axis": model(
        head=lambda p, x: jnp.einsum(
            "btvd,vd->btv", jnp.sin(x[:, :, None] + jnp.arange(1203)[:, None] % 3), p["table"]
        )
    ),
    "a stopped gradient": model(head=lambda p, x: x @ lax.stop_gradient(p["table"]).T),
    "remat": model(jax.checkpoint(look_up), jax.checkpoint(tied)),
    "one segment": model(jax.jit(look_up), jax.checkpoint(jax.jit(tied)), cut=lambda x: x),
}


@pytest.mark.thorough
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_lookup_and_matmul(form):
    assert tiled_under_the_law(FORMS[form], parameters(1203, 7)) == ("table",)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["fill", "clip", "promise_in_bounds"])
def test_ids_out_of_bounds_do_what_they_would_to_the_whole_table(mode):
    loss = model(lambda p, ids: p["table"].at[ids].get(mode=mode, fill_value=0.5))
    assert tiled_under_the_law(loss, parameters(1203, 7), batches(1203, beyond=4)) == ("table",)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"micro": 2},
        {"devices": 8, "mesh": {"shard": 4}, "clip_norm": 0.1},
        {"recompute": "full"},
        {"recompute": "matmuls"},
        {"frozen": {"table": True, "w": False}},
        {"offload": offloaded("cpu", 3, slice_mib=0.004)},
    ],
    ids=str,
)
def test_beside_other_settings(settings):
    assert tiled_under_the_law(model(), parameters(1203), **settings) == ("table",)


@pytest.mark.thorough
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("micro", [1, 2])
def test_with_the_choices_of_a_gpu(micro):
    assert tiled_under_the_law(model(), parameters(1203, 7), micro=micro) == ("table",)


def masked_by_example(p, batch, key):
    """The table is [width, rows]. Ids may be negative, or beyond either end."""

    def logits(x, y):
        x = jnp.take(p["table"], x, axis=1, fill_value=0.25) + p["table"][:, y - 600]
        return jnp.einsum("dt,dv->tv", jzero.cut(jnp.tanh(p["w"] @ x)), p["table"])

    def mean(x):
        return (x * (mask := batch["y"] % 3 > 0)).sum() / mask.sum()

    found = jax.vmap(logits)(batch["x"] * 3 - 2000, batch["y"])
    losses = optax.softmax_cross_entropy_with_integer_labels(found, batch["y"])
    return mean(losses), {"top": mean(found.max(-1))}


@pytest.mark.thorough
def test_a_masked_mean_in_steps_of_two_shapes_and_in_evaluate():
    params, loss = parameters(1203, 7, table=(7, 1203)), masked_by_example
    data = [batches(1203, count)[0] for count in (8, 16)]
    engine = make_engine(loss, SGD, micro=1, mesh={"shard": 4}, clip_norm=0.1)
    state, history = train(engine, params, data)
    expected = plain_loop(loss, params, SGD, data, clip=0.1)
    assert_close((engine.params(state), history), expected[::2])
    metrics = engine.evaluate(state, data[1])
    assert_close((metrics.loss, metrics.aux), jax.jit(loss)(expected[0], data[1], None))
    assert engine.layout.tiled == ("table",)


def layout_of(loss, params, tokens=6, **settings):
    engine = make_engine(loss, SGD, **{"devices": 4, "micro": 1} | settings)
    ids = np.zeros((8, tokens), "int32")
    engine.lower(engine.init(jax.eval_shape(lambda: params)), {"x": ids, "y": ids})
    return engine.layout


def normalised(p, x):
    return x @ (p["table"] / jnp.linalg.norm(p["table"], axis=1, keepdims=True)).T


@pytest.mark.thorough
@pytest.mark.parametrize(
    "head",
    [
        normalised,
        lambda p, x: lax.map(lambda row: tied(p, row), x),
        lambda p, x: tied(p, x) + tied(p, x * x) + tied(p, jnp.sin(x)),
        lambda p, x: tied(p, x @ (p["table"].T @ p["table"]) / 100),
    ],
)
def test_any_other_use_gathers_the_table_whole(head):
    assert layout_of(model(head=head), parameters(1203)).tiled == ()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 2},
        {"pipeline": {"stages": 2}},
        {"compress": {"weights": "int8"}},
        {"precision": {"dtype": "bf16", "reduce_dtype": "fp32"}},
        {"tokens": 512},  # the logits dwarf the table
    ],
    ids=str,
)
def test_other_layouts_gather_it_whole(settings):
    assert layout_of(model(), parameters(1203), **settings).tiled == ()


@pytest.mark.thorough
def test_nothing_is_tiled_if_as_large_a_weight_stays_whole():
    loss = model(head=lambda p, x: x @ jnp.tanh(p["head"]))
    assert layout_of(loss, parameters(1203, head=(WIDTH, 1203))).tiled == ()


@pytest.mark.thorough
def test_a_table_counts_in_the_widest_type_that_the_model_gives_it():
    params, bf16 = parameters(1203, unused=(50_000,)), {"precision": {"dtype": "bf16"}}
    assert layout_of(model(), params, **bf16).tiled == ()
    widened = model(head=lambda p, x: x.astype("float32") @ p["table"].astype("float32").T)
    assert layout_of(widened, params, **bf16).tiled == ("table",)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_in_16_bits_it_is_as_near_the_plain_loop_as_a_whole_gather(dtype, monkeypatch):
    params, data = parameters(1203), batches(1203)[:1]
    expected = plain_loop(model(), params, SGD, data, 1)[0]

    def errors(tiled):
        engine = make_engine(model(), SGD, devices=4, micro=1, precision={"dtype": dtype}, **scale)
        found = engine.params(train(engine, params, data)[0])
        assert engine.layout.tiled == tiled
        norm = np.linalg.norm
        return np.array([norm(found[k] - x) / norm(params[k] - x) for k, x in expected.items()])

    scale = {"loss_scale": {"initial_power": 8}} if dtype == "fp16" else {}
    with_tiles = errors(("table",))
    monkeypatch.setattr(tiling, "_SMALLEST", LARGE)
    assert (with_tiles < np.minimum(1.5 * errors(()), 0.02)).all()


def test_the_head_is_gathered_once_more_and_the_traffic_says_so(monkeypatch):
    params, batch = parameters(1203), batches(1203)[0]

    def sent():
        engine = make_engine(model(), SGD, devices=4, micro=1)
        return engine.traffic(engine.init(params), batch).total

    with_tiles = sent()
    monkeypatch.setattr(tiling, "_SMALLEST", LARGE)
    assert with_tiles - sent() == 2 * params["table"].nbytes * 3 // 4  # for two micro-batches


def separate_layers(p, batch, key):
    x = p["table"][batch["x"]]
    for layer in p["layers"]:
        x += jnp.tanh(x @ layer["up"] + layer["bias"]) @ layer["down"]
    return optax.softmax_cross_entropy_with_integer_labels(tied(p, x), batch["y"]).mean()


@pytest.mark.thorough
def test_a_table_of_half_the_parameters_is_within_the_formula(monkeypatch):
    monkeypatch.setattr(tiling, "_SMALLEST", LARGE)
    layer = {"up": (256, 2560), "bias": (2560,), "down": (2560, 256)}
    shapes = {"table": (33_001, 256), "layers": [layer] * 6}
    shapes = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, "float32"),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )
    engine = make_engine(separate_layers, optax.adamw(1e-3), devices=4, micro=1)
    ids = np.zeros(8, "int32")
    used = compiled_bytes(engine.lower(engine.init(shapes), {"x": ids, "y": ids}))
    assert used < 1.3 * 16 * sum(leaf.size for leaf in jax.tree.leaves(shapes)) / 4
