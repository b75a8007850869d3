"""A masked mean, however it is written, is that of the whole batch. Other losses get a warning."""

import functools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from loss_forms import (
    BATCH,
    LENGTH,
    MASKED,
    OTHERS,
    PARAMS,
    ROW_MEANS,
    ROWS,
    as_loss,
    errors,
    ratio,
    standard,
    with_closure,
)
from reference import assert_close, make_engine, normal, offloaded, plain_loop, thorough, train

import jzero
from jzero.tracing.jaxprs import Body
from jzero.tracing.means import GlobalMeans
from jzero.tracing.rows import relations
from jzero.tracing.scalar_conds import without_scalar_conds

pytestmark = pytest.mark.filterwarnings("error:The loss is not a mean")

SGD = optax.sgd(0.3)


def rows_of(batch, start, stop):
    return jax.tree.map(lambda x: x[start:stop] if x.ndim else x, batch)


def split_loss(loss, micro):
    """The average of the rewritten loss over micro-batches, with no engine to compile."""
    sizes = [(PARAMS, rows_of(BATCH, 0, rows)) for rows in (2, 4, micro)]
    few, many, body = (
        without_scalar_conds(Body.of(loss, *x)[0], jax.tree.leaves(x), 2) for x in sizes
    )
    (relation,) = relations(few, many, len(PARAMS))
    assert relation.is_masked_mean
    assert not relation.flaw
    means = GlobalMeans(body, {0: relation}, ROWS // micro)
    batches = {k: x.reshape(-1, micro, *x.shape[1:]) if x.ndim else x for k, x in BATCH.items()}
    over = functools.partial(
        jax.vmap, in_axes=({k: 0 if x.ndim else None for k, x in BATCH.items()},)
    )

    def average(params):
        nothing = jax.tree.map(lambda x: x * np.nan, PARAMS)
        counts = over(lambda b: means.local_counts(jax.tree.leaves((nothing, b))))(batches)
        counts = [count.sum(0) for count in counts]
        return over(lambda b: means(jax.tree.leaves((params, b)), counts)[0])(batches).mean()

    return average


@pytest.mark.sampled(3)
@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("name", MASKED)
def test_a_form_gives_the_whole_batch_its_value_and_gradient(name, micro):
    loss = as_loss(MASKED[name])
    both = split_loss(loss, micro), lambda params: loss(params, BATCH)
    assert_close(*jax.jit(lambda p: [jax.value_and_grad(fn)(p) for fn in both])(PARAMS))


def bound(model, micro=2, devices=2, shapes=None, **settings):
    """The layout's masked means and the warnings, once a step is bound."""
    engine = make_engine(model, SGD, devices=devices, micro=micro, **settings)
    state = engine.init(shapes or jax.eval_shape(lambda: PARAMS))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine._bound_step(state, BATCH)
        engine._bound_step(state, rows_of(BATCH, 0, ROWS // 2 if devices > 1 else ROWS))
    return engine.layout.means, [str(w.message) for w in caught if w.category is jzero.JzeroWarning]


@pytest.mark.thorough
@pytest.mark.parametrize("name", MASKED)
def test_the_engine_finds_each_form(name):
    means, told = bound(as_loss(MASKED[name]), micro=1)
    assert means and not told


@pytest.mark.parametrize("name", ROW_MEANS)
def test_a_mean_over_rows_is_left_alone(name, monkeypatch):
    monkeypatch.setattr("jzero.step.means._is_plain", lambda *_: False)
    means, told = bound(as_loss(ROW_MEANS[name]), micro=1 + ("pairs" in name))
    assert (means, [text for text in told if "all_rows joins" not in text]) == ((), [])


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_loss_gets_one_warning_with_its_cause(name):
    form, cause = OTHERS[name]
    means, (warning,) = bound(as_loss(form))
    assert cause in warning
    assert "loss_forms.py:" in warning
    assert "4 micro-batches" in warning
    assert bool(means) == ("beside" in name)


@pytest.mark.thorough
def test_a_thousand_terms_may_follow_a_masked_mean():
    means, told = bound(as_loss(lambda e, m, p, b: sum([b["scale"]] * 1100, ratio(e, m))))
    assert (len(means), told) == (1, [])


@pytest.mark.parametrize("name", ["mean", "a penalty", "Mean", "a ratio for each row"])
def test_a_plain_mean_is_traced_only_once(name):
    rows = []

    def loss(params, batch, key):
        rows.append(len(batch["y"]))
        logits = batch["x"] @ params["w"]
        e = optax.softmax_cross_entropy_with_integer_labels(logits, batch["mask"].astype(int))
        return ROW_MEANS[name](e, batch["mask"] * 1.0, params, batch), {"low": jnp.mean(e < 1)}

    bound(loss)
    assert rows == [2, 2]  # for each of two batch sizes


def test_experts_on_other_devices_mix_no_rows():
    def loss(params, batch, key):
        routing = batch["mask"][..., None] * 1, batch["y"][..., None]
        y = jzero.experts(
            lambda matmul, w, x: matmul(x, w), params["experts"], batch["x"], *routing
        )
        return y.mean()

    shapes = {"experts": jax.ShapeDtypeStruct((2, 4, 4), "float32")}
    assert bound(loss, shapes=shapes, mesh={"expert": 2}) == ((), [])


@pytest.mark.parametrize("objective", [None, thorough("dpo")])
def test_a_built_in_mixture_gets_no_warning(objective):
    model = jzero.models.named("mixture-tiny", layers=1)
    text = {"input_ids": np.ones((ROWS, 5), "int32")}
    settings = {"objective": {"name": objective}} if objective else {}
    engine = make_engine(model, SGD, devices=2, micro=2, mesh={"expert": 2}, **settings)
    batch = {"chosen": text, "rejected": text} if objective else text
    engine._bound_step(engine.init(model.param_shapes()), batch)
    (step,) = engine._program._bound.values()
    assert not step.warnings


def test_batch_norm_with_no_scale_may_be_the_last_layer():
    norm = nn.BatchNorm(False, use_scale=False, use_bias=False)
    module = nn.Sequential([nn.Dense(4), norm, nn.Dropout(0.2, deterministic=False)])
    variables = jax.eval_shape(module.init, jax.random.key(0), BATCH["x"])

    def warnings_of(last):
        model, params = jzero.from_linen(module, lambda m, b: last(m(b["x"])).mean(), variables)
        return bound(model, shapes=params)[1]

    assert warnings_of(jnp.tanh) == []
    assert "across the rows" in warnings_of(standard)[0]


def test_nothing_is_read_of_a_whole_batch_or_with_the_setting_off():
    loss = as_loss(OTHERS["beside a masked mean"][0])
    assert bound(loss, micro=ROWS, devices=1) == bound(loss, masked_means=False) == ((), [])


def with_reports(e, m, p, batch):
    loss = (e * m).sum() / jnp.maximum(m.sum(), 9)
    aux = {"right": ratio(e < 1, m), "y": ratio(batch["y"], m), "mean": e.mean()}
    return loss + 0.1 * e.mean(), aux | {"count": m.sum()}


def as_chain(form):
    """The mask comes to the last segment in the carry."""

    def first(p, _, batch, key):
        return batch["x"], batch["mask"] * 1.0

    def last(p, carry, batch, key):
        return form((carry[0] @ p["out"] - batch["y"]) ** 2, carry[1], p, batch)

    layer = jzero.Segment(lambda p, c, *_: (jnp.tanh(c[0] @ p["w"]), c[1]), repeat="w")
    return jzero.Chain([jzero.Segment(first), layer, jzero.Segment(last, reads="out")])


@pytest.mark.parametrize(
    ("kind", "micro", "stages"),
    [("plain", 1, 1), thorough("chain", 2, 2), thorough("plain", 2, 2), thorough("chain", 1, 1)],
)
def test_step_and_evaluate_give_the_whole_batch_s_loss_and_ratios(kind, micro, stages):
    chain, params = as_chain(with_reports), PARAMS | normal(2, {"w": (4, 4, 4)})
    model = chain if kind == "chain" else lambda *args: chain(*args)
    engine = make_engine(model, SGD, devices=2 * stages, micro=micro, pipeline={"stages": stages})
    state = engine.init(params)
    (loss, aux), grads = jax.jit(jax.value_and_grad(chain, has_aux=True))(params, BATCH)
    aux["count"] /= ROWS // micro  # what is no ratio is still averaged
    assert_close(dict(engine.evaluate(state, BATCH)), {"loss": loss, "aux": aux})
    state, metrics = engine.step(state, BATCH)
    expected = jax.tree.map(lambda p, g: p - 0.3 * g, params, grads)
    assert_close((engine.params(state), metrics.loss, metrics.aux), (expected, loss, aux))
    assert str(engine.layout).count("Masked mean over the global batch: ") == 2


def assert_trains_like(loss, reference, micro=2, **settings):
    batches = [{key: x for key, x in BATCH.items() if x.ndim}] * 2
    engine = make_engine(loss, SGD, devices=2, micro=micro, **settings)
    state, history = train(engine, PARAMS, batches)
    expected, _, expected_history = plain_loop(reference, PARAMS, SGD, batches, micro)
    assert_close((engine.params(state), history), (expected, expected_history))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 1, "mesh": {"shard": 2}, "recompute": "matmuls"},
        {"mesh": {"tensor": 2}, "tensor_rule": {"w": jax.P(None, "tensor")}.get},
        {"offload": offloaded("cpu", 3)},
    ],
    ids=["replicas", "tensor", "offload"],
)
def test_the_layout_does_not_change_a_masked_mean(settings):
    loss, batches = as_loss(MASKED["maximum"]), [{k: x for k, x in BATCH.items() if x.ndim}] * 2
    engine = make_engine(loss, SGD, devices=4, micro=1, **settings)
    state, history = train(engine, PARAMS, batches)
    expected, _, expected_history = plain_loop(loss, PARAMS, SGD, batches)
    assert_close((engine.params(state), history), (expected, expected_history))


def test_a_mask_may_be_drawn():
    def loss(params, batch, key):
        m = jax.random.bernoulli(key, 0.6, batch["y"].shape)
        return jnp.mean(errors(params, batch) * m / m.mean())

    means, told = bound(loss)
    assert means and not told


def test_draws_and_batch_statistics_stay_with_their_micro_batch():
    def loss(divide, params, batch, key):
        m = jax.random.bernoulli(key, 0.6, batch["y"].shape).at[:, 0].set(True)
        count = m.sum()
        x = batch["x"] - jnp.sum(batch["x"] * m[..., None], (0, 1)) / count
        e = errors(params, batch | {"x": x})
        return divide(jnp.sum(e * m), count) + jzero.Mean(jnp.sum(jnp.sin(e) * m), count)

    assert_trains_like(functools.partial(loss, jnp.divide), functools.partial(loss, jzero.Mean))


@pytest.mark.thorough
def test_a_rule_may_close_over_the_mask():
    loss = as_loss(lambda e, m, *_: with_closure(e, m))
    assert_trains_like(loss, as_loss(lambda e, m, *_: jzero.Mean(*_halves(e, m))))


def _halves(e, m):
    return jnp.sum((e * (1 + m) - lax.stop_gradient(e * m)) * m), m.sum()


@pytest.mark.thorough
def test_a_masked_mean_beside_joined_rows_and_a_whole_leaf():
    def loss(params, batch, key):
        e = errors(params, batch)
        return ratio(e, batch["mask"] * batch["by_position"]) + jzero.all_rows(e).std()

    weights = np.linspace(1, 2, LENGTH, dtype=np.float32)
    engine = make_engine(loss, SGD, devices=4)
    state, _ = train(engine, PARAMS, [BATCH | {"by_position": jzero.Whole(weights)}])
    grads = jax.grad(loss)(PARAMS, BATCH | {"by_position": weights}, None)
    assert_close(engine.params(state), jax.tree.map(lambda p, g: p - 0.3 * g, PARAMS, grads))


@pytest.mark.thorough
def test_a_global_count_may_pass_the_range_of_fp16():
    def loss(w, batch, key):
        return ratio(w * jnp.ones_like(batch, w.dtype), batch.astype(w.dtype))

    fp16 = {"precision": {"dtype": "fp16"}, "loss_scale": {"initial_power": 8}}
    engine = make_engine(loss, SGD, devices=2, micro=1, **fp16)
    _, history = train(engine, np.float32(1), [np.ones((8, 2**14), bool)])
    assert history.tolist() == [[1, 1]]


@pytest.mark.thorough
def test_a_linen_module_keeps_its_statistics():
    module = nn.Sequential([nn.Dense(4), nn.BatchNorm(False), nn.Dropout(0.2, deterministic=False)])
    variables = module.init(jax.random.key(0), BATCH["x"])

    def after_a_step(divide):
        def loss(module, batch):
            return divide(
                jnp.sum(module(batch["x"])[..., 0] ** 2 * batch["mask"]), batch["mask"].sum()
            )

        model, params = jzero.from_linen(module, loss, variables)
        engine = make_engine(model, SGD, devices=2, micro=2)
        return engine.params(train(engine, params, [BATCH])[0])

    assert_close(after_a_step(jnp.divide), after_a_step(jzero.Mean))


def test_a_checkpoint_around_the_loss_still_recomputes():
    loss = jax.checkpoint(as_loss(MASKED["plain"]))
    assert "remat2" in Body.of(jax.grad(split_loss(loss, 2)), PARAMS)[0].names


def test_a_division_before_the_last_segment_gets_a_warning():
    first = jzero.Segment(lambda p, _, batch, key: ratio(errors(p, batch), batch["mask"]), reads="")
    means, (warning,) = bound(jzero.Chain([first, jzero.Segment(lambda p, x, *_: 2 * x)]))
    assert not means
    assert "is in an earlier segment" in warning
