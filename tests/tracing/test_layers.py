"""Layers as people store them: on any axis, under a penalty, in a pattern, and in a pipeline."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P
from reference import (
    assert_law,
    compiled_bytes,
    make_engine,
    normal,
    offloaded,
    regression_batches,
    thorough,
    train,
)
from test_cutting import assert_same_gradient, cut_of, depths, shaped

import jzero
from jzero.pipeline.trading import Traded
from jzero.step import cuts, tiling

SGD, ADAM = optax.sgd(0.05), optax.adam(1e-3, eps=1e-3)


def layer(x, p, activation=jnp.tanh):
    return x + activation(x @ p["w"] + p["b"])


def scanned(axis):
    def run(layers, x):
        layers = jax.tree.map(lambda w: jnp.moveaxis(w, axis, 0), layers)
        return lax.scan(lambda x, p: (layer(x, p), None), x, layers)[0]

    return run


def indexed(layers, x):
    for i in range(layers["b"].shape[1]):
        x = layer(x, {"w": layers["w"][:, i], "b": layers["b"][:, i]})
    return x


def in_groups(layers, x):
    """Groups of three along axis 1, and a scan over what is left."""
    whole = layers["b"].shape[1] // 3 * 3
    groups = jax.tree.map(lambda w: w[:, :whole].reshape(len(w), -1, 3, *w.shape[2:]), layers)
    groups = jax.tree.map(lambda w: w.swapaxes(0, 1), groups)
    x = lax.scan(lambda x, group: (scanned(1)(group, x), None), x, groups)[0]
    return scanned(1)(jax.tree.map(lambda w: w[:, whole:], layers), x)


def listed(period=0):
    def run(layers, x):
        for i, p in enumerate(layers):
            x = layer(x, p, jnp.sin if period and i % period == period - 1 else jnp.tanh)
            x = x @ p["down"] @ p["up"] + x if "up" in p else x
        return x

    return run


def stack(axis, layers=8, width=8):
    def shape(*sizes):
        return tuple(np.insert(sizes, axis % (len(sizes) + 1), layers).tolist())

    return {"w": shape(width, width), "b": shape(width)}


def apart(layers=8, width=8, period=0):
    """With a `period`, its last layer has two more matrices."""
    more = {"down": (width, width // 2), "up": (width // 2, width)}
    kinds = [period and i % period == period - 1 for i in range(layers)]
    return [{"w": (width, width), "b": (width,)} | (more if kind else {}) for kind in kinds]


def squares(params):
    return sum(jnp.sum(w**2) for w in jax.tree.leaves(params))


def loss_of(run, penalty=None, is_first=False):
    def loss_fn(params, batch, key):
        early = penalty(params) if is_first else None
        loss = jnp.mean(run(params["layers"], batch["x"] @ params["in"]) ** 2)
        if penalty is None:
            return loss, ()
        size = early if is_first else penalty(params)
        return loss + 0.01 * jnp.sum(size), {"norm": optax.tree.norm(params)}

    return loss_fn


def params_of(layers, width=8):
    return normal(0, {"in": (5, width), "layers": layers}, std=0.5 / width**0.5)


def is_read_by_rows(cut):
    """Whether no segment reads a stack whole. Leaf 0 is "in"."""
    return all(part.leaf == 0 or part.row is not None for s in cut.sources for part in s.parts)


@pytest.mark.parametrize(
    ("run", "axis"), [(scanned(1), 1), (scanned(-1), -1), (indexed, 1), (in_groups, 1)]
)
def test_stack_on_any_axis_is_one_loop(run, axis):
    cut = cut_of(loss_of(run), params := params_of(stack(axis, layers=7)))
    assert depths(cut) == [7] and is_read_by_rows(cut)
    assert_same_gradient(cut, loss_of(run), params)


def test_heads_along_an_inner_axis_are_no_layers():
    def run(layers, x):
        for w in layers:
            x = sum(jnp.tanh(x @ w[:, head]) for head in range(4))
        return x

    cut = cut_of(loss_of(run), params_of([(8, 4, 8)] * 6), limit=300)
    assert depths(cut) == [6] and len(cut.sources) == 2


PENALTIES = {
    "squares": squares,
    "global_norm": optax.tree.norm,
    "ravel": lambda p: jnp.linalg.norm(ravel_pytree(p)[0]),
    "vdot": lambda p: sum(jnp.vdot(w, w) for w in jax.tree.leaves(p)),
    "norms": lambda p: sum(jnp.linalg.norm(w) + jnp.abs(w).max() for w in jax.tree.leaves(p)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("penalty", "axis"),
    [*zip(PENALTIES, [0, 1, None, 1, 0], strict=True), ("squares", None), ("ravel", -1)],
)
def test_penalty_moves_into_the_loop(penalty, axis):
    run, layers = (listed(), apart(11)) if axis is None else (scanned(axis), stack(axis, 11))
    loss_fn = loss_of(run, PENALTIES[penalty], is_first=axis is None or penalty == "vdot")
    cut = cut_of(loss_fn, params := params_of(layers))
    assert depths(cut) == [11] and len(cut.sources) == 3
    assert_same_gradient(cut, loss_fn, params)


def test_a_penalty_on_a_convolution_s_kernel_is_no_obstacle():
    def loss_fn(params, batch, key):
        x = batch["x"].reshape(len(batch["x"]), -1, 1, 1)
        y = lax.conv(x, params["kernel"], (1, 1), "SAME")
        return jnp.mean(y**2) + jnp.sum(params["kernel"] ** 2)

    assert not cut_of(loss_fn, normal(0, {"kernel": (4, 5, 3, 3)})).obstacles


def test_statistics_by_layer_and_of_two_passes_read_rows():
    def penalty(params):
        w = params["layers"]["w"]
        return jnp.sum(w**2, (0, 2)) * jnp.arange(8) + jnp.std(w)

    cut = cut_of(loss_fn := loss_of(scanned(1), penalty), params := params_of(stack(1)))
    assert is_read_by_rows(cut) and not cut.obstacles
    assert_same_gradient(cut, loss_fn, params)


@pytest.mark.parametrize(
    ("layers", "period", "differ", "expected"),
    [(14, 6, False, [5, 5, 2]), (12, 4, True, [3, 3, 3]), (6, 2, False, [])],
)
def test_pattern_is_cut_into_its_layers(layers, period, differ, expected):
    loss_fn, params = loss_of(listed(period)), params_of(apart(layers, period=period * differ))
    cut = cut_of(loss_fn, params, limit=40)
    assert depths(cut) == expected
    assert_same_gradient(cut, loss_fn, params)


def test_pattern_whose_rounds_are_small_stays_one_loop():
    assert depths(cut_of(loss_of(listed(2)), params_of(apart(40)), limit=90)) == [20]


@pytest.mark.parametrize(("rows", "expected"), [(2**10, [4]), (2**20, [3, 3, 3, 3])])
def test_pattern_is_cut_beside_a_table_that_may_be_tiled(rows, expected):
    def loss_fn(params, batch, key):
        x = params["table"][jnp.int32(batch["y"])]
        return jnp.mean(listed(4)(params["layers"], x) ** 2)

    params = {"table": shaped(rows, 8), "layers": normal(0, apart(16))}
    assert depths(cut_of(loss_fn, params, limit=80)) == expected


# With a width of 9, only the layers' axis needs no padding, so ZeRO shards that.
MODELS = {
    "axis 1": (loss_of(scanned(1), squares), params_of(stack(1, 6))),
    "sharded by layer": (loss_of(scanned(1), squares), params_of(stack(1, 8, 9), 9)),
    "padded by layer": (loss_of(scanned(-1)), params_of(stack(-1, 11, 5), 5)),
    "even stack": (loss_of(scanned(0)), params_of(stack(0, 4, 33), 33)),
    "pattern": (loss_of(listed(4), squares), params_of(apart(13, period=4))),
    "pattern in a stack": (
        loss_of(lambda s, x: listed(3)([{k: s[k][i] for k in s} for i in range(7)], x)),
        params_of(stack(0, 7, 32), 32),
    ),
}
PIPE = {"stages": 2}
LAYOUTS = {
    "zero 0": {"stage": 0},
    "zero 1": {"stage": 1},
    "zero 2": {"stage": 2, "overlap": True},
    "zero 3": {"stage": 3},
    "host": {"stage": 3, "offload": "cpu"},
    "host at 1": {"stage": 1, "offload": "cpu"},
    "disk": {"stage": 3, "offload": "nvme"},
    "pipeline": {"stage": 0, "pipeline": {"stages": 4, "schedule": "zero_bubble"}},
    "pipeline at 1": {"stage": 1, "pipeline": PIPE | {"schedule": "interleaved"}},
    "pipeline at 3": {"stage": 3, "pipeline": PIPE, "offload": "cpu"},
    "traded": {"stage": 3, "pipeline": {"stages": 4, "layers": (2, 1, 1, 2)}},
    "traded at 0": {"stage": 0, "pipeline": PIPE | {"layers": (3, 3)}},
    "traded at 3": {
        "stage": 3,
        "pipeline": PIPE | {"schedule": "interleaved", "layers": (2, 1, 1, 2)},
    },
    "traded unequally": {"stage": 0, "pipeline": PIPE | {"layers": (2, 4)}, "mesh": {"shard": 1}},
    "traded unequally at 3": {"stage": 3, "pipeline": PIPE | {"layers": (4, 2)}},
    "traded at 2": {"stage": 2, "pipeline": PIPE | {"layers": (2, 4)}, "overlap": True},
    "traded at 1": {
        "stage": 1,
        "devices": 6,
        "pipeline": PIPE | {"schedule": "zbv", "layers": (3, 1, 1, 1)},
    },
    "tensor": {"stage": 3, "mesh": {"tensor": 2}},
    "second copy": {"stage": 3, "compress": {"second_copy": True, "host_size": 2}},
}
QUICK = [("sharded by layer", "zero 3"), ("pattern in a stack", "pipeline at 1")]
SLOW = [
    *(("axis 1", layout) for layout in ("zero 1", "disk", "tensor", "pipeline at 3")),
    *(("sharded by layer", layout) for layout in ("zero 2", "pipeline", "second copy")),
    *(("padded by layer", layout) for layout in ("zero 0", "host", "tensor")),
    *(("pattern", layout) for layout in ("host at 1", "zero 3")),
    *(("even stack", layout) for layout in ("traded", "traded at 0", "traded at 3")),
    *(("even stack", layout) for layout in ("traded unequally", "traded unequally at 3")),
    *(("even stack", layout) for layout in ("traded at 1", "traded at 2")),
]


@pytest.mark.parametrize(("model", "layout"), [*QUICK, *(thorough(*case) for case in SLOW)])
def test_layers_obey_the_law(model, layout, monkeypatch, tmp_path):
    monkeypatch.setattr(cuts, "SMALLEST_SEGMENT", 0)
    settings = {"zero": {"keep_whole_below": 0}} if LAYOUTS[layout]["stage"] == 3 else {}
    settings |= LAYOUTS[layout]
    settings["offload"] = offloaded(settings.get("offload", "none"), settings["stage"], tmp_path)
    settings["tensor_rule"] = lambda path: P("tensor") if path.endswith("w") else None
    is_even = (list(MODELS).index(model) + list(LAYOUTS).index(layout)) % 2 == 0
    optimizer = optax.sgd(0.05, momentum=0.9) if is_even else ADAM
    settings.setdefault("devices", 4)
    batches = regression_batches(steps=2, **({"rows": 12} if settings["devices"] == 6 else {}))
    engine, _ = assert_law(*MODELS[model], optimizer, batches, micro=2, **settings)
    assert any("layers of" in name for name in engine.layout.segments)
    (step,) = engine._program._bound.values()
    views = step.regrouping.views.values()
    assert "traded" not in layout or any(isinstance(view.weights, Traded) for view in views)


@pytest.mark.thorough
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("kind", ["bf16", "frozen"])
def test_traded_weights_are_back_after_a_step_and_after_a_skipped_one(kind):
    model, params = MODELS["even stack"]
    settings = {"precision": {"dtype": "bf16"}} if kind == "bf16" else {}
    settings["frozen"] = (lambda path: path.endswith("w")) if kind == "frozen" else None
    first, last = regression_batches(steps=2)
    batches, results = [first, first | {"x": first["x"] * np.nan}, last], []
    for layout in {"pipeline": PIPE | {"layers": (3, 3)}, "devices": 4}, {"devices": 2}:
        engine = make_engine(model, SGD, micro=2, mesh={"shard": 1}, **settings, **layout)
        state, _ = train(engine, params, batches)
        results.append((engine.params(state), engine.evaluate(state, first).loss))
    # To the type's rounding. A layer in the wrong place would be off by its size.
    chex.assert_trees_all_close(*results, rtol=2**-7 if kind == "bf16" else 1e-5, atol=2**-12)


def over_formula(model, shapes, width, stage=3, **settings):
    """Compiled bytes on each of 4 devices, over the state and gradient that the layout lists."""
    engine = make_engine(model, optax.adam(1e-3), stage, devices=4, micro=1, **settings)
    lowered = engine.lower(engine.init(shapes), {"x": shaped(8, width)})
    return compiled_bytes(lowered) / (4 * sum(leaf.size for leaf in jax.tree.leaves(shapes)))


def shapes_of(layers, width=256):
    shapes = {"in": (5, width), "layers": layers}
    return jax.tree.map(lambda s: shaped(*s), shapes, is_leaf=lambda x: isinstance(x, tuple))


@pytest.mark.parametrize(
    ("loss_fn", "layers", "width", "most"),
    [
        (loss_of(scanned(1), squares), stack(1, 32, 255), 255, 1.2),  # ZeRO shards its layers
        thorough(loss_of(scanned(-1)), stack(-1, 32, 256), 256, 1.2),
        thorough(loss_of(indexed), stack(1, 32, 256), 256, 1.2),
        thorough(loss_of(scanned(0), optax.tree.norm), stack(0, 32, 256), 256, 1.2),
        thorough(loss_of(listed(), squares, True), apart(32, 256), 256, 1.2),
        thorough(loss_of(listed(6)), apart(32, 256), 256, 1.2),
        thorough(loss_of(listed(2)), apart(30, 256), 256, 1.2),
        thorough(loss_of(listed(6)), apart(32, 256, period=6), 256, 1.2),
    ],
    ids=["axis 1", "last", "indexed", "norm", "penalty", "pattern", "alternating", "kinds"],
)
def test_memory_at_stage_3(loss_fn, layers, width, most):
    assert 1 <= over_formula(loss_fn, shapes_of(layers, width), 5) <= most


@pytest.mark.parametrize(
    ("run", "layers", "stages", "most"),
    [
        (listed(), apart(32, 256), 4, 1.2),
        thorough(scanned(0), stack(0, 32, 256), 4, 1.2),
        thorough(scanned(1), stack(1, 32, 256), 4, 1.2),
        thorough(listed(6), apart(32, 256), 4, 1.2),
        thorough(scanned(0), stack(0, 32, 256), 2, 1.2),
    ],
    ids=["listed", "scanned", "axis 1", "pattern", "beside zero"],
)
@pytest.mark.thorough
def test_memory_in_a_pipeline(run, layers, stages, most):
    ratio = over_formula(loss_of(run, squares), shapes_of(layers), 5, pipeline={"stages": stages})
    assert 1 <= ratio <= most


def chain_over_formula(layers, **settings):
    chain = jzero.Chain(
        [
            jzero.Segment(lambda p, _, batch, key: batch["x"] @ p["in"], "in"),
            jzero.Segment(lambda p, x, *_: x + jnp.tanh(x @ p["layers"]), repeat="layers"),
            jzero.Segment(lambda p, x, *_: jnp.mean(x**2)),
        ]
    )
    return over_formula(chain, shapes_of((layers, 256, 256)), 5, **settings)


@pytest.mark.thorough
@pytest.mark.parametrize("axis", [0, 1])
def test_unequal_stages_take_no_more_than_a_chains(axis):
    loss_fn, settings = loss_of(scanned(axis)), {"pipeline": {"stages": 4}}
    plain = over_formula(loss_fn, shapes_of(stack(axis, 26, 256)), 5, **settings)
    assert 1 <= plain <= chain_over_formula(26, **settings)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("stage", "run", "layers"),
    [(1, scanned(0), stack(0, 32, 256)), (2, listed(), apart(32, 256))],
    ids=["stage 1", "stage 2"],
)
def test_zero_beside_a_pipeline_takes_what_a_chain_does(stage, run, layers):
    """A second copy of a device's shard of the weights would add 0.25."""
    settings = {"stage": stage, "pipeline": {"stages": 2}}
    plain = over_formula(loss_of(run), shapes_of(layers), 5, **settings)
    assert 1 <= plain <= chain_over_formula(32, **settings) + 0.05


def tied(params, batch, key):
    x = scanned(0)(params["layers"], params["table"][batch["x"]])
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["table"].T, batch["y"]).mean()


@pytest.mark.thorough
def test_a_large_table_that_is_not_tiled_is_whole_only_twice(monkeypatch):
    """As the gathered weight and its gradient, or as either and its copy in the order of shards."""
    monkeypatch.setattr(tiling, "_SMALLEST", 2**40)
    shapes = shapes_of(stack(0, 4, 256)) | {"table": shaped(33_001, 256)}
    engine = make_engine(tied, optax.adam(1e-3), devices=8, micro=1)
    ids = np.zeros(16, "int32")
    used = compiled_bytes(engine.lower(engine.init(shapes), {"x": ids, "y": ids}))
    formula = 2 * sum(leaf.size for leaf in jax.tree.leaves(shapes))
    assert used - formula < 2.5 * 4 * shapes["table"].size


def linen_scan():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.gelu(nn.Dense(256)(x)), None

    axes = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}}
    module = nn.scan(nn.remat(Block), **axes, length=32)()
    return jzero.from_linen(
        module,
        lambda bound, batch: jnp.mean(bound(batch["x"], None)[0] ** 2),
        lambda key: module.init(key, jnp.zeros((1, 256)), None),
    )


def nnx_scan():
    def make(rngs):
        linear = nnx.vmap(lambda key: nnx.Linear(256, 256, rngs=nnx.Rngs(key)), out_axes=1)
        return linear(jax.random.split(rngs.params(), 32))

    @nnx.scan(in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)
    def run(x, linear):
        return x + jnp.tanh(linear(x))

    return jzero.from_nnx(make, lambda layers, batch: jnp.mean(run(batch["x"], layers) ** 2))


@pytest.mark.parametrize("make", [thorough(linen_scan), thorough(nnx_scan)])
def test_memory_of_a_flax_scan_on_axis_1(make):
    model, init = make()
    assert 1 <= over_formula(model, jax.eval_shape(init, jax.random.key(0)), 256) <= 1.2
