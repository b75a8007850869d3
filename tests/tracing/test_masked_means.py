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
from reference import assert_close, make_engine, normal, offloaded, plain_loop, thorough, train

import jzero
from jzero.tracing.jaxprs import Body
from jzero.tracing.means import GlobalMeans
from jzero.tracing.rows import relations
from jzero.tracing.scalar_conds import without_scalar_conds

pytestmark = pytest.mark.filterwarnings("error:The loss is not a mean")

ROWS, LENGTH, SGD = 8, 6, optax.sgd(0.3)
PARAMS = normal(0, {"w": (4, 4), "out": (4,)}, std=0.7)
# The rows have unequal counts. Rows 2 and 3, and so some micro-batches, have none.
BATCH = normal(1, {"x": (ROWS, LENGTH, 4), "y": (ROWS, LENGTH)}, std=1) | {
    "mask": np.arange(LENGTH) < np.array([1, 6, 0, 0, 2, 5, 3, 1])[:, None],
    "scale": np.float32(1.5),
}


def errors(params, batch):
    return (jnp.tanh(batch["x"] @ params["w"]) @ params["out"] - batch["y"]) ** 2


def as_loss(form):
    """`form(e, m, params, batch)` takes each token's error and a float mask."""
    return lambda p, batch, key=None: form(errors(p, batch), batch["mask"] * 1.0, p, batch)


def ratio(e, m):
    return jnp.sum(e * m) / jnp.sum(m)


def standard(x, axis=None):
    return (x - x.mean(axis, keepdims=True)) / (x.std(axis, keepdims=True) + 1e-5)


def contrastive(left, right, scale=1.0):
    labels = jnp.arange(len(left))
    return optax.softmax_cross_entropy_with_integer_labels(left @ right.T * scale, labels).mean()


def chunked(e, m, chunks):
    @jax.checkpoint
    def add(sums, chunk):
        return (sums[0] + jnp.sum(chunk[0] * chunk[1]), sums[1] + chunk[1].sum()), None

    return jnp.divide(*lax.scan(add, (0.0, 0.0), (chunks(e), chunks(m)))[0])


def by_index(e, m):
    def add(i, total):
        return total + jnp.sum(lax.dynamic_slice_in_dim((e * m).ravel(), 3 * i, 3))

    return lax.fori_loop(0, e.size // 3, add, 0.0) / m.sum()


def with_rule(fn):
    """`fn` with half its gradient."""
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *xs: jax.vjp(fn, *xs), lambda pull, d: pull(d / 2))
    return wrapped


def with_closure(e, m):
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, d: (d * (1 + m),))
    return ratio(scaled(e), m)


def in_a_ref(e, m, *_):
    total = jax.new_ref(0.0)
    total[...] += jnp.sum(e * m)
    return total[...] / m.sum()


MASKED = {
    "plain": lambda e, m, *_: ratio(e, m),
    "bool": lambda e, _, p, b: jnp.where(b["mask"], e, 0).sum() / b["mask"].sum(),
    "int8": lambda e, m, *_: ratio(e, m.astype(jnp.int8)),
    "count_nonzero": lambda e, m, *_: (e * m).sum() / jnp.count_nonzero(m),
    # These guards would act on a micro-batch's count, or act on the global one.
    "maximum": lambda e, m, *_: (e * m).sum() / jnp.maximum(m.sum(), 9),
    "maximum that acts": lambda e, m, *_: (e * m).sum() / jnp.maximum(m.sum(), 40),
    "epsilon": lambda e, m, *_: (e * m).sum() / (m.sum() + 0.5),
    "clip": lambda e, m, *_: (e * m).sum() / jnp.clip(m.sum(), 3, 12),
    "where outside": lambda e, m, *_: jnp.where(m.sum() > 7, ratio(e, m), 0),
    "where inside": lambda e, m, *_: (e * m).sum() / jnp.where(m.sum() == 0, 1, m.sum()),
    "cond": lambda e, m, *_: lax.cond(m.sum() > 7, ratio, lambda *_: 0.0, e, m),
    "cond on no count": lambda e, m, *_: (
        e.mean()
        + jax.jit(lambda t, c: lax.cond(c > 0, lambda: t / c, lambda: 0.0))(e.sum(), (0 * m).sum())
    ),
    "nan_to_num": lambda e, m, *_: jnp.nan_to_num(ratio(e, m)),
    "nan_to_num that acts": lambda e, m, *_: (
        e.mean() + jnp.nan_to_num(ratio(lax.stop_gradient(e), 0 * m), nan=3)
    ),
    "isfinite": lambda e, m, *_: jnp.where(jnp.isfinite(r := ratio(e, m)), r, 5),
    "value of a Mean": lambda e, m, *_: (jzero.Mean((e * m).sum(), m.sum()) + e.mean()).value,
    "any": lambda e, m, *_: jnp.where(m.any(), (e * m).sum() / (m.sum() + (m.sum() == 0)), 3),
    "guard of a mean": lambda e, m, *_: (e * m).mean() / jnp.maximum(m.mean(), 0.3),
    "guard by the rows": lambda e, m, *_: (e * m).sum() / jnp.maximum(m.sum(), 3 * len(m)),
    "smoothed": lambda e, m, *_: ((e * m).sum() + 2) / (m.sum() + 1),
    "mean where": lambda e, _, p, b: jnp.mean(e, where=b["mask"]),
    "mean where, by row": lambda e, _, p, b: jnp.mean(e, where=b["mask"][:, :1]),
    "average": lambda e, m, p, b: jnp.average(e, weights=m * jnp.abs(b["y"])),
    "means": lambda e, m, *_: jnp.mean(e * m) / jnp.mean(m),
    "weights first": lambda e, m, *_: jnp.sum(e * (m / m.sum())),
    "weights of mean 1": lambda e, m, *_: jnp.mean(e * m / m.mean()),
    "weights in a dot": lambda e, m, *_: jnp.vdot(e, m / m.sum(keepdims=True)),
    "inverse": lambda e, m, *_: -jnp.sum(-e * m) * (1 / (m.sum() + 1e-8)),
    "reciprocal": lambda e, m, *_: jnp.reciprocal(m.sum()) * jnp.sum(e * m),
    "two steps": lambda e, m, *_: (e * m).sum(1).sum() / m.sum(0).sum(),
    "merged": lambda e, m, *_: ratio(e.reshape(-1), m.T.reshape(-1) * 0 + m.reshape(-1)),
    "squeezed": lambda e, m, *_: ratio(e.squeeze(), m.squeeze()),
    "shifted": lambda e, m, *_: ratio(e[:, :-1], m[:, 1:]),
    "einsum": lambda e, m, *_: jnp.einsum("bt,bt->", e, m) / jnp.einsum("bt->", m),
    "vmapped": lambda e, m, *_: jax.vmap(jnp.dot)(e, m).sum() / jax.vmap(jnp.sum)(m).sum(),
    "mapped": lambda e, m, *_: lax.map(lambda x: x[0] @ x[1], (e, m)).sum() / m.sum(),
    "for each position": lambda e, m, *_: jnp.mean((e * m).sum(0) / m.sum(0)),
    "for each task": lambda e, m, *_: jnp.mean(
        jnp.stack([e * m, e]).sum((1, 2)) / jnp.stack([m, 1 + m]).sum((1, 2))
    ),
    "by class": lambda e, m, *_: jnp.sum(
        jax.ops.segment_sum(e.ravel(), m.ravel().astype(int), 2)
        / jnp.bincount(m.ravel().astype(int), length=2)
    ),
    "chunks of positions": lambda e, m, *_: chunked(e, m, lambda x: x.T),
    "chunks of tokens": lambda e, m, *_: chunked(e, m, lambda x: x.reshape(-1, 3)),
    "chunks by index": lambda e, m, *_: by_index(e, m),
    "scaled": lambda e, m, p, b: b["scale"] * ratio(e, m) / jnp.log(2) * jnp.exp(p["out"][0]),
    "added terms": lambda e, m, p, _: (
        ratio(e, m) - 0.3 * ratio(jnp.sin(e), 1 - m) + e.mean() + 0.1 * jnp.sum(p["w"] ** 2)
    ),
    "stacked terms": lambda e, m, *_: jnp.stack([ratio(e, m), ratio(e, 1 - m), e.mean()]).mean(),
    "jit": lambda e, m, *_: jax.jit(lambda e: 2 * jax.jit(ratio)(e, m))(e),
    "checkpoint": lambda e, m, *_: jax.checkpoint(lambda e: jax.checkpoint(ratio)(e**2, m))(e),
    "stop_gradient": lambda e, m, *_: (
        (e * m).sum() / lax.stop_gradient(m.sum()) + lax.stop_gradient(ratio(e, 1 - m))
    ),
    "custom sum": lambda e, m, *_: with_rule(lambda e, m: jnp.sum(e * m))(e, m) / m.sum(),
    "custom rows": lambda e, m, *_: ratio(with_rule(jnp.sin)(jax.nn.relu(e - 1)), m),
}
ROW_MEANS = {
    "joined and parted": lambda e, m, *_: jnp.multiply(*jnp.split(jnp.vstack([e, m]), 2)).mean(),
    "pairs by stride": lambda e, *_: jnp.tanh(e[::2] - e[1::2]).mean(),
    "mean": lambda e, *_: e.mean(),
    "by hand": lambda e, *_: e.sum() / len(e) + jnp.sum(e / e.size) + e.sum() * (0.5 / len(e)),
    "guarded by hand": lambda e, *_: e.sum() / jnp.maximum(len(e), 1),
    "masked, over all": lambda e, m, *_: jnp.mean(e * m),
    "a ratio for each row": lambda e, m, *_: jnp.mean((e * m).sum(1) / jnp.maximum(m.sum(1), 1)),
    "a vmapped ratio": lambda e, m, *_: jax.vmap(ratio)(e, m + 1).mean(),
    "a mapped ratio": lambda e, m, *_: lax.map(lambda x: ratio(*x), (e, m + 1)).mean(),
    "a loop over rows": lambda e, *_: jnp.stack([row.max() for row in e]).mean(),
    "by position": lambda e, *_: lax.scan(lambda c, x: (0.9 * c + x.mean(), x), 0.0, e.T)[0],
    "each row's worst": lambda e, *_: lax.top_k(e, 2)[0].mean() + jnp.sort(e)[:, 3:].mean(),
    "sorted and put back": lambda e, *_: e[i := jnp.argsort(e[:, 0])][jnp.argsort(i)].mean(),
    "pairs of rows": lambda e, *_: jnp.tanh(e[::2] - e[1::2]).sum() / (len(e) // 2),
    "reshaped to pairs": lambda e, *_: jnp.tanh(jnp.subtract(*e.reshape(2, -1))).mean(),
    "a branch": lambda e, m, p, b: lax.cond(b["scale"] > 1, jnp.mean, lambda e: 0.0, e),
    "a penalty": lambda e, m, p, _: e.mean() + jnp.sum(p["w"] ** 2) / jnp.abs(p["out"]).sum(),
    "nan_to_num": lambda e, *_: jnp.nan_to_num(e.mean()),
    "a softmax in each row": lambda e, *_: jnp.mean(jax.nn.softmax(e) * e.cumsum(1)[:, ::-1]),
    "groups of pairs": lambda e, *_: jnp.mean(e * standard(e.reshape(-1, 12), 1).reshape(-1, 6)),
    "padded to chunks": lambda e, *_: jnp.sin(jnp.pad(e, ((0, 16 - len(e)), (0, 0))))[
        : len(e)
    ].mean(),
    "a counted loop": lambda e, *_: lax.scan(lambda i, x: (i + 1, x + 0 * i), 0, e)[1].mean(),
    "batch norm": lambda e, m, p, b: jnp.tanh(standard(b["x"] @ p["w"], 0) * p["out"]).mean(),
    "batch norm in a scan": lambda e, m, p, b: lax.scan(
        lambda x, _: (x + standard(x, 0) @ p["w"], None), b["x"], length=3
    )[0].mean(),
    "experts": lambda e, m, p, b: jzero.experts(
        lambda matmul, w, rows: matmul(rows, w),
        jnp.stack([p["w"], -p["w"]]),
        b["x"],
        m[..., None].astype(int),
        e[..., None],
    ).mean(),
    "inputs normalised": lambda e, m, p, b: jnp.mean(b["x"] / jnp.abs(b["x"]).mean() @ p["w"]),
    "Mean": lambda e, m, *_: jzero.Mean(jnp.sum(e * m), m.sum()) + e.mean(),
    "Mean of weights": lambda e, m, *_: jzero.Mean(jnp.sum(e * m), e.sum()),
    "all_rows": lambda e, m, *_: jnp.sqrt(ratio(*jzero.all_rows((e, m)))) + e.mean(),
    "joined statistics": lambda e, m, *_: jnp.mean(e * m / jzero.all_rows(m).max()),
    "joined negatives": lambda e, *_: contrastive(*jzero.all_rows((e, jnp.sin(e)))),
}
# A row's loss depends on the other rows.
MIXING = {
    "over the largest": (lambda e, m, *_: jnp.mean(e * m / m.max()), "'reduce_max' across"),
    "advantages": (lambda e, m, p, b: jnp.mean(e * standard(b["y"])), "'reduce_sum' across"),
    "standardize": (lambda e, m, p, b: jnp.mean(e * jax.nn.standardize(b["y"], 0)), "across"),
    "advantages, beside a mask": (lambda e, m, p, b: ratio(e * standard(b["y"]), m), "across"),
    "in a Mean": (lambda e, m, *_: 2 * jzero.Mean(jnp.sum(e * m / m.max()), m.sum()), "across"),
    "variance": (lambda e, *_: e.var(), "across"),
    "variance by feature": (lambda e, *_: jnp.var(e, 0).mean(), "across"),
    "masked statistics": (lambda e, m, *_: jnp.mean((e - ratio(e, m + 1)) ** 2), "across"),
    "weights that meet": (lambda e, m, *_: jnp.mean((z := e / m.mean()) * jnp.tanh(z)), "across"),
    "weights by class": (
        lambda e, m, *_: jnp.mean(
            e / jnp.bincount((i := m.astype(int)).ravel(), length=2)[i] ** 0.5
        ),
        "across",
    ),
    "above the mean": (lambda e, *_: jnp.where(e > e.mean(), e, 0).mean(), "across"),
    "above the median": (lambda e, *_: jnp.where(e > jnp.median(e), e, 0).mean(), "median"),
    "contrastive": (lambda e, *_: contrastive(e, jnp.sin(e)), "across"),
    "with a temperature": (lambda e, m, p, _: contrastive(e, jnp.sin(e), p["out"][:1]), "across"),
    "nearest row": (lambda e, *_: (e[:, :1] - e[:, 0].reshape(1, -1)).min(1).mean(), "across"),
    "rolled negatives": (lambda e, *_: jnp.mean(e * jnp.roll(e, 1, 0)), "across"),
    "reversed negatives": (lambda e, *_: jnp.mean(e * e[::-1]), "'rev' across"),
    "two halves": (lambda e, *_: jnp.tanh(e[: len(e) // 2] - e[len(e) // 2 :]).mean(), "'slice' a"),
    "split in two": (lambda e, *_: jnp.mean(jnp.multiply(*jnp.split(e, 2))), "'split' across"),
    "reshaped in two": (lambda e, *_: jnp.multiply(*e.reshape(2, -1, 6)).mean(), "'reshape' a"),
    "softmax": (lambda e, *_: jnp.mean(e * jax.nn.softmax(e, 0)), "across"),
    "cumsum": (lambda e, *_: jnp.mean(e * jnp.cumsum(e, 0)), "'cumsum' across"),
    "ranks": (lambda e, *_: jnp.mean(e * e.argsort(0).argsort(0)), "sort' of the rows"),
    "hardest, by index": (lambda e, *_: e[e[:, 0].argsort()][: len(e) // 2].mean(), "sort' of"),
    "hardest, after batch norm": (
        lambda e, m, p, b: (z := standard(b["x"], 0)[:, 0] @ p["out"])[
            z.argsort()[: len(z) // 2]
        ].mean(),
        "sort' of",
    ),
    "returns": (
        lambda e, *_: lax.scan(lambda c, x: (c + x,) * 2, jnp.zeros(6), e)[1].mean(),
        "'scan'",
    ),
}
OTHERS = MIXING | {
    "sum": (lambda e, *_: e.sum(), "sum over the rows"),
    "sum over a constant": (lambda e, *_: e.sum() / 8, "sum over the rows"),
    "sum over 2": (lambda e, *_: e.mean(1).sum() / 2, "sum over the rows"),
    "sum over 12": (lambda e, *_: jnp.sum(e) / 12, "sum over the rows"),
    "nan_to_num of a sum": (lambda e, *_: jnp.nan_to_num(e.sum()), "sum over the rows"),
    "log of a mean": (lambda e, *_: jnp.log(jnp.exp(e).mean()), "'log'"),
    "mean over the rows twice": (lambda e, *_: e.mean() / len(e), "sum over the rows"),
    "sum over a mean": (lambda e, m, *_: (e * m).sum() / m.mean(), "sum over the rows"),
    "dice": (lambda e, m, *_: 1 - 2 * (e * m).sum() / (e.sum() + m.sum()), "on the parameters"),
    "count of errors": (lambda e, *_: ratio(e, lax.stop_gradient(e > 1)), "on the parameters"),
    "root": (lambda e, *_: jnp.sqrt(e.mean()), "'sqrt'"),
    "root of a masked mean": (lambda e, m, *_: jnp.sqrt(ratio(e, m)), "'sqrt'"),
    "root of a count": (lambda e, m, *_: e.sum() / jnp.sqrt(m.sum()), "'sqrt'"),
    "dice by class": (lambda e, m, *_: jnp.mean((e * m).sum(0) / (e + m).sum(0)), "on the param"),
    "dice of columns": (lambda e, m, *_: jnp.mean((e * m).T.sum(1) / e.T.sum(1)), "on the param"),
    "mean times the rows": (lambda e, *_: len(e) * e.mean(), "sum over the rows"),
    "max": (lambda e, *_: e.max(), "'reduce_max'"),
    "product": (lambda e, *_: e.mean() * jnp.sin(e).mean(), "'mul'"),
    "pairs": (lambda e, *_: jnp.abs(e[:, None] - e).mean(), "'reduce_sum'"),
    "over a variance": (lambda e, m, p, b: e.mean() / b["y"].var(), "'div'"),
    "hardest": (lambda e, *_: lax.top_k(e.ravel(), len(e))[0].mean(), "'top_k'"),
    "worse half": (lambda e, *_: jnp.sort(e.ravel())[::-1][: e.size // 2].mean(), "'sort'"),
    "first row": (lambda e, m, *_: ratio(e[0], m[0]), "slice"),
    "custom ratio": (lambda e, m, *_: with_rule(ratio)(e, m), "'custom_vjp_call'"),
    "a sum in a Ref": (in_a_ref, "because of its"),
    "decaying sum": (
        lambda e, *_: lax.scan(lambda c, x: (0.9 * c + x.sum(), x), 0.0, e)[0] / len(e),
        "'scan'",
    ),
    "beside a masked mean": (lambda e, m, *_: ratio(e, m) + e.max(), "'reduce_max'"),
    "a sum beside one": (lambda e, m, *_: ratio(e, m) + e.sum(), "sum"),
    "fixed rows": (lambda e, m, *_: ratio(e.reshape(2, 6), m.reshape(2, 6)), "other numbers of"),
}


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
    assert "test_masked_means.py:" in warning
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
