"""Random loss functions, written in the ways that people write models."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from reference import normal

import jzero

WIDTH = 8


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scale_gradient(factor, x):
    return x


scale_gradient.defvjp(lambda _, x: (x, None), lambda factor, _, g: (factor * g,))


@jax.custom_jvp
def rounded(w):
    return jnp.round(4 * w) / 4


rounded.defjvp(lambda primals, tangents: (rounded(*primals), *tangents))


class Writer:
    """Each block is `block(p, s)`. It changes `s`: x, the key and what was set aside."""

    def __init__(self, seed):
        self.draw, self.shapes = random.Random(seed), {}

    def weight(self, *shape):
        name = f"w{len(self.shapes)}"  # "w10" sorts before "w2", so the tree's order is no help
        self.shapes[name] = shape
        return name

    def layer(self):
        """`layer(w, b, x, number, key) -> x`, where `number` may be a Python integer."""
        table = np.linspace(-1, 1, WIDTH, dtype=np.float32)

        def plain(w, b, x, number, key):
            return x + jnp.tanh(x @ w + b)

        def dropping(w, b, x, number, key):
            keep = jax.random.bernoulli(jax.random.fold_in(key, number), 0.8, x.shape)
            return x + keep * jax.nn.relu(x @ w.T + b) / (2 + number)

        def branching(w, b, x, number, key):
            return lax.cond(x[0, 0] > 0, lambda: jnp.sin(x @ w), lambda: x * b + table)

        def with_rules(w, b, x, number, key):
            factor = 0.5 + number // 3 if isinstance(number, int) else 0.5
            return x + jnp.tanh(scale_gradient(factor, x) @ rounded(w) + b)

        def sorting(w, b, x, number, key):
            return x + jnp.take_along_axis(jnp.tanh(x @ w), jnp.argsort(x + b), 1) * table

        layer = self.draw.choice([plain, dropping, branching, with_rules, sorting])
        return self.draw.choice([layer, layer, jax.jit(layer), jax.checkpoint(layer)])

    def loop(self):
        layer, count = self.layer(), self.draw.randint(2, 6)
        names = [(self.weight(WIDTH, WIDTH), self.weight(WIDTH)) for _ in range(count)]
        names *= self.draw.choice([1, 1, 2])
        keys, keeps, lags = self.draw.choice("abc"), self.draw.random(), self.draw.random() < 0.2

        def block(p, s):
            each, before = jax.random.split(s["key"], len(names)), s["x"]
            for number, (w, b) in enumerate(names):
                key = each[number] if keys == "a" else s["key"]
                if keys == "b":
                    s["key"], key = jax.random.split(s["key"])
                x = layer(p[w], p[b], s["x"], number, key)
                before, s["x"] = s["x"], x - before / 9 if lags else x
                if keeps < 0.3:
                    s["skips"].append(s["x"])
                elif keeps < 0.6:
                    s["aux"].append(jnp.sqrt(jnp.sum(0 * s["x"] ** 2)))  # its slope is infinite

        return block

    def stack(self):
        layer, count = self.layer(), self.draw.randint(2, 5)
        w, b = self.weight(count, WIDTH, WIDTH), self.weight(count, WIDTH)
        how = self.draw.choice(["scan", "scan", "reverse", "index", "iterate", "some", "fori"])
        prepare = self.draw.choice([lambda w: w, lambda w: 0.5 * w.swapaxes(1, 2)])

        def block(p, s):
            def body(x, row):
                x = layer(*row[:2], x, row[2], s["key"])
                return x, x.mean()

            rows = prepare(p[w]), p[b], jnp.arange(count)
            if how in ("scan", "reverse"):
                s["x"], means = lax.scan(body, s["x"], rows, reverse=how == "reverse")
                s["x"] += means[0] - means[-1]
            elif how == "fori":
                s["x"] = lax.fori_loop(
                    0, count, lambda i, x: body(x, [r[i] for r in rows])[0], s["x"]
                )
            elif how == "iterate":
                for row in zip(*rows, strict=True):
                    s["x"], _ = body(s["x"], row)
            else:
                for i in range(how == "some", count):
                    s["x"], _ = body(s["x"], (rows[0][i], rows[1][i], i))

        return block

    def bottleneck(self):
        inner = self.draw.choice([3, 5, 16])
        down, up = self.weight(WIDTH, inner), self.weight(inner, WIDTH)

        def block(p, s):
            s["skips"].append(s["x"])
            s["x"] = jax.nn.gelu(s["x"] @ p[down]) @ p[up]

        return block

    def shared(self):
        square = [name for name, shape in self.shapes.items() if shape == (WIDTH, WIDTH)]
        name = self.draw.choice(square or [self.weight(WIDTH, WIDTH)])
        return lambda p, s: s.update(x=jnp.tanh(s["x"] @ p[name]))

    def skips_back(self):
        names = [self.weight(WIDTH, WIDTH) for _ in range(4)]

        def block(p, s):
            for name in names[: len(s["skips"])]:
                s["x"] = jnp.tanh(s["x"] @ p[name]) + s["skips"].pop() / 2

        return block

    def undifferentiable(self):
        name = self.weight(WIDTH, WIDTH)

        def block(p, s):
            size = jax.jit(lambda x: lax.stop_gradient(jnp.abs(x).max()))(s["x"])
            x = jzero.cut(jnp.tanh(s["x"] @ p[name]))
            s["x"] = x * lax.while_loop(lambda size: size > 1, lambda size: size / 2, size)

        return block

    def nested(self):
        blocks = [self.block(), self.block()]
        wrap = self.draw.choice([jax.jit, jax.checkpoint])

        def run(p, s):
            s = jax.tree.map(lambda x: x, s)
            for block in blocks:
                block(p, s)
            return s

        return lambda p, s: s.update(wrap(run)(p, s))

    def block(self):
        kinds = [self.loop, self.stack] * 3 + [self.bottleneck, self.shared, self.skips_back]
        return self.draw.choice([*kinds, self.undifferentiable, self.nested])()


def random_program(seed):
    """A loss function for `regression_batches`, and its parameters."""
    writer = Writer(seed)
    blocks = [writer.block() for _ in range(writer.draw.randint(2, 3))]
    decays, casts = writer.draw.random() < 0.3, writer.draw.random() < 0.3
    params = normal(seed, writer.shapes | {"tied": (5, WIDTH), "unused": (3, 4)})

    def loss_fn(p, batch, key):
        p = jax.tree.map(lambda w: w * 0.9 if casts and w.dtype == "float32" else w, p)
        counted = batch["y"] > -0.5
        s = {"x": (batch["x"] @ p["tied"])[:, p["order"]], "key": key, "skips": [], "aux": []}
        for block in blocks:
            block(p, s)
        fit = ((s["x"] + sum(s["skips"]) / 9) @ p["tied"].T).mean(1)
        loss = jzero.Mean(jnp.sum(counted * jnp.log1p((fit - batch["y"]) ** 2)), counted.sum())
        if decays:
            loss += 0.01 * sum(jnp.sum(p[name] ** 2) for name in writer.shapes)
        return loss, {"fit": fit.mean(), "norms": s["aux"]}

    return loss_fn, params | {"order": np.arange(WIDTH, dtype=np.int32)[::-1]}
