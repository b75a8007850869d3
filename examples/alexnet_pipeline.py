"""A narrow AlexNet as a list of unlike layers, in a 2-stage pipeline with ZeRO-2.

It learns to tell the direction of stripes in noisy 32 x 32 images, which it draws itself.
"""

import flax.linen as nn
import jax
import numpy as np
import optax

import jzero

jax.config.update("jax_num_cpu_devices", 4)  # has no effect on a machine with GPUs
CLASSES, ROWS = 4, 32


def pool(x):
    return nn.max_pool(x, (2, 2), (2, 2))


def flatten(x):
    return x.reshape(len(x), -1)


LAYERS = {
    "conv1": nn.Sequential([nn.Conv(8, (5, 5), strides=2), nn.relu, pool]),
    "conv2": nn.Sequential([nn.Conv(24, (3, 3)), nn.relu, pool]),
    "conv3": nn.Sequential([nn.Conv(48, (3, 3)), nn.relu]),
    "conv4": nn.Sequential([nn.Conv(32, (3, 3)), nn.relu]),
    "conv5": nn.Sequential([nn.Conv(32, (3, 3)), nn.relu, pool, flatten]),
    "dense1": nn.Sequential([nn.Dense(256), nn.relu]),
    "dense2": nn.Sequential([nn.Dense(256), nn.relu]),
    "classes": nn.Dense(CLASSES),
}


def init(key):
    params, x = {}, np.zeros((1, 32, 32, 1), np.float32)
    for (name, layer), own in zip(LAYERS.items(), jax.random.split(key, len(LAYERS)), strict=True):
        x, params[name] = layer.init_with_output(own, x)
    return params


def segment(name):
    def run(params, x, batch, key):
        return LAYERS[name].apply(params[name], batch["images"] if x is None else x)

    return jzero.Segment(run, reads=name)


def loss(params, logits, batch, key):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return losses.mean(), {"accuracy": (logits.argmax(-1) == batch["labels"]).mean()}


def stripes(rng):
    labels = rng.integers(CLASSES, size=ROWS)
    angles, (y, x) = labels[:, None, None] * np.pi / CLASSES, np.mgrid[:32, :32]
    images = np.sin(x * np.cos(angles) + y * np.sin(angles) + rng.uniform(0, 7, (ROWS, 1, 1)))
    return {"images": rng.normal(images)[..., None], "labels": labels}


model = jzero.Chain([*map(segment, LAYERS), jzero.Segment(loss)])
config = jzero.Config(zero={"stage": 2}, pipeline={"stages": 2}, batch={"size": ROWS, "micro": 4})
engine = jzero.initialize(model, optax.adam(1e-3), config)
state, rng = engine.init(init), np.random.default_rng(0)
for step in range(31):
    state, metrics = engine.step(state, stripes(rng))
    if step % 10 == 0:
        print(f"step {step}  loss {metrics.loss:.3f}  accuracy {metrics.aux['accuracy']:.0%}")
print(engine.layout)
