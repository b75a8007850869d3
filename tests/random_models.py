"""Seeded models and the optimizers that the tests of the law draw from."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from reference import normal

import jzero
from jzero.models.router import Router
from jzero.sharding.quantised import LEVELS

ROUTER = Router(experts=4, top_k=2, balance_loss=0.1, z_loss=0.01)


def on_matrices(tree):
    return jax.tree.map(lambda leaf: leaf.ndim >= 2 and leaf.size > 0, tree)


def labels(tree):
    return jax.tree.map(lambda is_matrix: "big" if is_matrix else "small", on_matrices(tree))


# Where an optimizer divides by the gradient's size, eps keeps it from magnifying rounding noise.
OPTIMIZERS = {
    "sgd": optax.sgd(0.05),
    "momentum": optax.sgd(0.02, momentum=0.9, nesterov=True),
    "adamw": optax.adamw(optax.linear_schedule(1e-2, 0, 9), eps=1e-3, mask=on_matrices),
    "lamb": optax.lamb(1e-2, eps=1e-3, weight_decay=0.1),
    "adafactor": optax.masked(
        optax.adafactor(1e-2, min_dim_size_to_factor=3, eps=1e-6), on_matrices
    ),
    "clipped": optax.chain(optax.clip_by_global_norm(0.3), optax.rmsprop(1e-3, eps=1e-3)),
    "partition": optax.multi_transform({"big": optax.lars(1.0), "small": optax.sgd(0.02)}, labels),
    "multi_steps": optax.MultiSteps(optax.adam(1e-2, eps=1e-3), 2).gradient_transformation(),
    "noisy": optax.noisy_sgd(0.02, eta=1e-3, key=1),
    "polyak": optax.polyak_sgd(max_learning_rate=0.05),
    "muon": optax.contrib.muon(
        1e-2,
        eps=1e-3,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map(
            lambda x: optax.contrib.MuonDimensionNumbers() if x.ndim == 2 and x.size else None, tree
        ),
    ),
}


def random_model(draw, least_layers=1, has_experts=False, has_tokens=False):
    """A chain with a stack, tied and shared weights, dropout, an integer carry and two terms."""
    width, layers = draw.choice([3, 8, 13]), least_layers + draw.randint(0, 4)
    sizes = [0, 1, 2, 3, 7, 8, 16, 25]
    odd = [tuple(draw.choices(sizes, k=draw.randint(0, 3))) for _ in range(draw.randint(1, 3))]
    stack = {"w": (layers, width, width), "gate": (layers, *draw.choice([(), (1,), (width,)]))}
    shapes = {"tied": (5, width), "stack": stack, "shared": (width,), "odd": odd, "unused": (4, 6)}
    params = normal(draw.randrange(1000), shapes) | {
        "order": np.arange(width, dtype=np.int32)[::-1]
    }

    if has_experts:  # most tokens choose the first, so they need later rounds
        shapes = {"w": (layers, 4, width, width), "b": (layers, 4, width)}
        params["stack"] |= normal(
            draw.randrange(1000), {"experts": shapes, "router": (layers, width, 4)}
        )

    # Each feature is a head, so some widths divide over the devices, and so do some lengths.
    steps = np.linspace(1, -1, draw.choice([2, 5, 12]), dtype="f4")[:, None] if has_tokens else None

    def expert(matmul, p, x):
        return jnp.tanh(matmul(x, p["w"], p["b"]))

    def enter(p, _, batch, key):
        x = (jnp.sin(batch["x"][:, None] + steps) if has_tokens else batch["x"]) @ p["tied"]
        return {"x": x, "depth": jnp.int32(0), "counted": batch["y"] > -0.5}

    def layer(p, carry, batch, key):
        y = jnp.tanh(carry["x"] @ p["stack"]["w"].T + p["shared"])[..., p["order"]]
        if has_tokens:
            y = jzero.attention(*[y[..., None]] * 3, window=4)[..., 0]
        y *= jax.random.bernoulli(key, 0.8, y.shape) * p["stack"]["gate"]
        if has_experts:
            routing = ROUTER(y, p["stack"]["router"], jnp.array([1.0, 0.1, 0.2, 0.0]))
            y += jzero.experts(expert, p["stack"]["experts"], y, routing.chosen, routing.gates)
        carry = carry | {"x": carry["x"] + y / (1 + carry["depth"]), "depth": carry["depth"] + 1}
        counted = carry["counted"][:, None] if has_tokens else carry["counted"]
        return ROUTER.emit(carry, routing, counted, layers) if has_experts else carry

    def leave(p, carry, batch, key):
        fit = (carry["x"] @ p["tied"].T).mean((1, 2) if has_tokens else 1)
        fit += sum(jnp.sin(w).sum() for w in p["odd"]) / 50
        errors = jnp.where(carry["counted"], (fit - batch["y"]) ** 2, 0)
        penalty = jnp.mean(carry["x"] ** 2) + jnp.mean(p["stack"]["gate"] ** 2)
        return jzero.Mean(errors.sum(), carry["counted"].sum()) + 0.1 * penalty

    segments = [
        jzero.Segment(enter, reads="tied"),
        jzero.Segment(layer, reads=("shared", "order"), repeat="stack"),
        jzero.Segment(leave, reads=("tied", "odd", "stack/gate")),
    ]
    return jzero.Chain(segments), params


def with_a_division(chain):
    """The chain with `total / count` for its masked mean."""
    *others, last = chain.segments

    def leave(p, carry, batch, key):
        fit, penalty = last.fn(p, carry | {"counted": batch["y"] > -0.5}, batch, key).means
        return fit.total / jnp.maximum(fit.count, 1) + penalty.total

    return jzero.Chain([*others, jzero.Segment(leave, last.reads)])


def with_a_base(chain, params, kind):
    """The model with one more matrix in each layer, which `kind` holds exactly."""
    (enter, inner, leave), (layers, width, _) = chain.segments, params["stack"]["w"].shape
    base = np.random.default_rng(0).choice(LEVELS[kind], (layers, 70, 56)) / 4
    base[:, ::64] = base[..., 0] = 1 / 4
    into, back = normal(1, [(width, 70), (56, width)], std=0.1)

    def layer(p, carry, batch, key):
        x = carry["x"] + jnp.tanh(carry["x"] @ into @ p["stack"]["base"]) @ back
        return inner.fn(p, carry | {"x": x}, batch, key)

    chain = jzero.Chain([enter, dataclasses.replace(inner, fn=layer), leave])
    return chain, params | {"stack": params["stack"] | {"base": base}}


def with_a_table(chain, params):
    """The model with a table that dwarfs it, which both of its ends read."""
    (enter, inner, leave), width = chain.segments, len(params["shared"])

    def look_up(p, carry, batch, key):
        rows = p["table"][(batch["y"] * 999).astype(int) % len(p["table"])]
        return enter.fn(p, carry, batch | {"x": batch["x"] + rows[:, :1]}, key)

    def head(p, carry, batch, key):
        back = jnp.sin(np.arange(len(p["table"]) * width, dtype="f4")).reshape(-1, width)
        x = carry["x"] + jax.nn.softmax(carry["x"] @ p["table"].T) @ back
        return leave.fn(p, carry | {"x": x}, batch, key)

    ends = jzero.Segment(look_up, ("tied", "table")), jzero.Segment(head, (*leave.reads, "table"))
    return jzero.Chain([ends[0], inner, ends[1]]), params | normal(2, {"table": (9001, width)})


def in_fp32(chain):
    """The chain with bf16 weights widened, so that only they and their gradients are rounded."""

    def wide(w):
        return w.astype("f4") if isinstance(w, jax.Array) and w.dtype == jnp.bfloat16 else w

    def widening(old):
        return dataclasses.replace(old, fn=lambda p, *args: old.fn(jax.tree.map(wide, p), *args))

    return jzero.Chain(list(map(widening, chain.segments)))
