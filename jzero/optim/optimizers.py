"""The optimizer that a config describes, as an optax transformation."""

from typing import Any

import jax
import optax

from jzero.config.schema import Config, Optimizer
from jzero.errors import ConfigError
from jzero.optim import schedules, transforms
from jzero.paths import PyTree, map_with_paths

_WITH_BETAS = ("adam", "adamw", "lamb", "lion", "muon")
_NOT_HIDDEN = ("embed", "lm_head")  # Muon leaves matrices with these in their path to Adam


def build_optimizer(
    config: Config, shapes: PyTree, stacked: PyTree
) -> optax.GradientTransformation:
    """`shapes` is the tree to train; `stacked` says which of its leaves have a layer axis."""
    settings, schedule = config.optimizer, config.schedule
    b1, b2 = settings.betas
    scheduled = {"learning_rate": schedules.learning_rate(config)}
    if schedule.name == "one_cycle" and schedule.cycle_beta1 and settings.name in _WITH_BETAS:
        scheduled["b1"], b2 = schedules.cycled_beta1(schedule), 0.99

    def at(learning_rate: Any, b1: Any = b1) -> optax.GradientTransformation:
        rule = _rule(settings, b1, b2, shapes, stacked)
        return optax.chain(rule, optax.scale_by_learning_rate(learning_rate))

    constant = () if "b1" in scheduled else ("b1",)
    return optax.inject_hyperparams(at, static_args=constant)(**scheduled)


def learning_rate_in(optimizer_state: PyTree) -> jax.Array | None:
    """The rate of the last update, if `optax.inject_hyperparams` has recorded just one."""
    nodes = jax.tree.leaves(optimizer_state, is_leaf=lambda node: hasattr(node, "hyperparams"))
    recorded = [getattr(node, "hyperparams", {}).get("learning_rate") for node in nodes]
    rates = [rate for rate in recorded if rate is not None]
    return rates[0] if len(rates) == 1 else None


def _rule(
    settings: Optimizer, b1: Any, b2: float, shapes: PyTree, stacked: PyTree
) -> optax.GradientTransformation:
    """From gradients to the direction that the learning rate scales."""
    is_matrix = jax.tree.map(lambda leaf, is_stack: leaf.ndim - is_stack >= 2, shapes, stacked)
    decays = jax.tree.map(lambda flag: flag or not settings.decay_matrices_only, is_matrix)
    decay = optax.identity()
    if settings.weight_decay:
        decay = optax.add_decayed_weights(settings.weight_decay, lambda _: decays)
    default_eps = 1e-10 if settings.name == "adagrad" else 1e-8
    eps = default_eps if settings.eps is None else settings.eps
    adam = optax.scale_by_adam(b1, b2, eps)
    match settings.name:
        case "adam":
            return optax.chain(decay, adam)
        case "adamw":
            return optax.chain(adam, decay)
        case "lion":
            return optax.chain(optax.scale_by_lion(b1, b2), decay)
        case "adagrad":
            return optax.chain(decay, transforms.scale_by_adagrad(eps))
        case "sgd" if settings.momentum:
            return optax.chain(decay, optax.trace(settings.momentum, settings.nesterov))
        case "sgd":
            return decay
        case "lamb":
            rates = jax.tree.map(lambda flag: flag * settings.weight_decay, decays)
            bounds = settings.min_trust, settings.max_trust
            return transforms.scale_by_lamb(b1, b2, eps, rates, bounds, stacked)
        case "muon":
            return _muon(settings, adam, decay, is_matrix, stacked)
    raise ConfigError(f"The engine cannot run optimizer.name={settings.name} yet.")


def _muon(
    settings: Optimizer,
    adam: optax.GradientTransformation,
    decay: optax.GradientTransformation,
    is_matrix: PyTree,
    stacked: PyTree,
) -> optax.GradientTransformation:
    def label(path: str, flag: bool) -> str:
        return "muon" if flag and not any(word in path.lower() for word in _NOT_HIDDEN) else "adam"

    labels = map_with_paths(label, is_matrix)
    momentum = 0.95 if settings.momentum is None else settings.momentum
    average = optax.chain(optax.scale(1 - momentum), optax.trace(momentum, nesterov=True))
    rules = {"muon": optax.chain(average, transforms.orthogonalize(stacked)), "adam": adam}
    ratio = 1.0 if settings.adam_lr is None or not settings.lr else settings.adam_lr / settings.lr
    rates = {"muon": optax.identity(), "adam": optax.scale(ratio)}
    return optax.chain(
        optax.partition(rules, lambda _: labels), decay, optax.partition(rates, lambda _: labels)
    )
