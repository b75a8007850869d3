"""A Flax Linen ResNet with BatchNorm reads handwritten digits, under ZeRO-2.

The 1,797 images of 8 x 8 come with scikit-learn: pip install scikit-learn
"""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jzero

DIGITS = load_digits()
DATA = {"images": DIGITS.images[..., None].astype(np.float32) / 16, "labels": DIGITS.target}
HELD_OUT = 200


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        conv = functools.partial(nn.Conv, x.shape[-1], (3, 3), use_bias=False)
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.8)
        return nn.relu(x + norm()(conv()(nn.relu(norm()(conv()(x))))))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for features in (16, 64):
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
            x = Block()(x, train)
        return nn.Dense(10)(x.mean((1, 2)))


def init(key):
    return ResNet().init(key, DATA["images"][:1], train=False)


def loss(module, batch, train):
    logits = module(batch["images"], train)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return losses.mean(), {"accuracy": (logits.argmax(-1) == batch["labels"]).mean()}


def draw_batch(rng, rows=32):
    chosen = rng.integers(HELD_OUT, len(DATA["labels"]), rows)
    return {name: array[chosen] for name, array in DATA.items()}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)  # has no effect on a machine with GPUs
    model, params = jzero.from_linen(ResNet(), loss, init)
    engine = jzero.initialize(model, optax.adam(3e-3), jzero.Config(zero={"stage": 2}))
    state, rng = engine.init(params), np.random.default_rng(0)
    for step in range(41):
        state, metrics = engine.step(state, draw_batch(rng))
        if step % 10 == 0:
            print(f"step {step}  loss {metrics.loss:.3f}")

    # Evaluation uses the running statistics.
    metrics = engine.evaluate(state, {name: array[:HELD_OUT] for name, array in DATA.items()})
    print(f"held out: loss {metrics.loss:.3f}  accuracy {metrics.aux['accuracy']:.0%}")
