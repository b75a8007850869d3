"""Ways to write a loss: masked means, means over rows, and those that are neither."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from reference import normal

import jzero

ROWS, LENGTH = 8, 6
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
