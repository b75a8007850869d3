"""The 1-bit optimizers in plain NumPy, worker by worker, as docs/compression.md states them.

Each takes a dict of tensors and `gradient(weights, step, worker)`, the gradient of that worker's
mean loss. A layer of a stack is a tensor of its own.
"""

import ml_dtypes
import numpy as np

# Exact in fp32. A sign or a scale can flip on a rounding error, so those must stay tiny.
B1, B2, EPS = 7 / 8, 63 / 64, 1e-8


def signs(blocks):
    rms = np.sqrt(np.mean(blocks**2, -1, keepdims=True))
    return np.where(blocks < 0, -1, 1) * rms.astype(ml_dtypes.bfloat16).astype(float)


class AllReduce:
    """Of one tensor, with its errors."""

    def __init__(self):
        self.worker = self.server = 0

    def __call__(self, arrays):
        if len(arrays) == 1:
            return arrays[0]
        size = arrays[0].size
        blocks = [
            [np.resize(x.ravel()[i : i + 128], 128) for i in range(0, size, 128)] for x in arrays
        ]
        a = np.array(blocks) + self.worker
        self.worker = a - signs(a)
        b = signs(a).mean(0) + self.server
        self.server = b - signs(b)
        return signs(b).ravel()[:size].reshape(arrays[0].shape)


class Adam:
    """1-bit Adam, for one tensor."""

    def __init__(self, w, workers, settings):
        self.w, self.workers, self.s = np.asarray(w, float), workers, settings
        self.m = self.v = self.sent = np.zeros_like(self.w)
        self.reduce, self.v_updates = AllReduce(), 0

    def weights(self, worker):
        return self.w

    def exact(self, grads):
        g = np.mean(grads, 0)
        self.m, self.v = B1 * self.m + (1 - B1) * g, B2 * self.v + (1 - B2) * g * g
        self.v_updates += 1

    def momentum(self, grads):
        """The momentum from before the switch decays apart from what is sent."""
        before = self.m - self.sent
        self.sent = self.reduce([B1 * self.sent + (1 - B1) * g for g in grads])
        self.m = B1 * before + self.sent

    def unit(self):
        with np.errstate(divide="ignore"):
            return 2 ** np.round(np.log2(np.sqrt(self.v / (1 - B2**self.v_updates))))

    def clamped(self, m, is_plain):
        limit = np.inf if is_plain else 3 * np.sqrt(self.v / (1 - B2**self.v_updates))
        return np.clip(m, -limit, limit)

    def direction(self, m, t, is_plain):
        m, v = self.clamped(m, is_plain), self.v
        if self.s.bias_correction:
            m, v = m / (1 - B1**t), v / (1 - B2**self.v_updates)
        return m / (np.sqrt(v) + EPS) + self.s.weight_decay * self.w

    def step(self, grads, t, lr):
        is_plain = t <= self.s.freeze_step
        self.exact(grads) if is_plain else self.momentum(grads)
        self.w = self.w - lr * self.direction(self.m, t, is_plain)


class Lamb(Adam):
    mean = mass = 0.0
    factor = 1.0

    def momentum(self, grads):
        unit = self.unit()
        before = self.m - unit * self.sent
        own = B1 * self.sent + (1 - B1) * np.array(grads) / np.where(unit > 0, unit, 1)
        self.sent = self.reduce(np.clip(own, -24, 24) * (unit > 0))
        self.m = B1 * before + unit * self.sent

    def step(self, grads, t, lr):
        s, old, is_plain = self.s, self.m, t <= self.s.freeze_step
        self.exact(grads) if is_plain else self.momentum(grads)
        root = np.sqrt(self.v) + EPS
        adam = self.clamped(self.m, is_plain) / root
        u = adam + s.weight_decay * self.w
        if is_plain:
            ratio, self.fresh = 1.0, self.v
            if self.w.any() and u.any():
                ratio = np.clip(
                    np.linalg.norm(self.w) / np.linalg.norm(u), s.min_trust, s.max_trust
                )
                self.mean = s.trust_beta * self.mean + (1 - s.trust_beta) * ratio
                self.mass = s.trust_beta * self.mass + (1 - s.trust_beta)
        else:
            self.fresh = B2 * self.fresh + (1 - B2) * ((self.m - B1 * old) / (1 - B1)) ** 2
            bias = (1 - B2**s.freeze_step) / (1 - B2**t) if s.bias_correction else 1
            f = np.max(root / (np.sqrt(bias * self.fresh) + EPS))
            if s.weight_decay:
                r = min(1, np.linalg.norm(adam) / np.linalg.norm(u))
                f = r * f + 1 - r
            f = np.clip(f, s.min_factor, s.max_factor)
            self.factor *= np.clip(f / self.factor, 1 - s.factor_change, 1 + s.factor_change)
            ratio = self.factor * self.mean / (self.mass if s.bias_correction else 1)
        correction = np.sqrt(1 - B2**t) / (1 - B1**t) if s.bias_correction else 1
        self.w = self.w - lr * correction * ratio * u


class ZeroOneAdam(Adam):
    interval = sync_interval = 1
    rates = 0.0  # summed since the last sync

    def weights(self, worker):
        if not self.rates:
            return self.w
        return self.w - self.rates * self.direction(self.drift[worker] / self.rates, self.t, False)

    def step(self, grads, t, lr):
        s, self.t = self.s, t
        if t == s.freeze_step + 1:
            self.reduce = AllReduce()
        if t > s.freeze_step and s.max_sync_interval > 1:
            return self.local_step(grads, t, lr)
        if t <= s.freeze_step and t % self.interval == 0:
            self.exact(grads)
            self.interval *= 1 if self.v_updates % s.variance_doubling else 2
        else:
            limit = 4 * np.sqrt(self.workers) * self.unit() if t <= s.freeze_step else np.inf
            self.m = self.reduce(B1 * self.m + (1 - B1) * np.clip(grads, -limit, limit))
        self.w = self.w - lr * self.direction(self.m, t, self.v_updates == t)

    def local_step(self, grads, t, lr):
        if not self.rates:
            self.own, self.drift = np.array([self.m] * self.workers), 0
        self.own = B1 * self.own + (1 - B1) * np.array(grads)
        self.drift, self.rates = self.drift + lr * self.own, self.rates + lr
        if t % self.sync_interval == 0:
            self.m = self.reduce(self.drift / self.rates)
            self.w, self.rates = self.w - self.rates * self.direction(self.m, t, False), 0.0
        if (t - self.s.freeze_step) % self.s.sync_doubling == 0:
            self.sync_interval = min(2 * self.sync_interval, self.s.max_sync_interval)


def run(tensors, gradient, workers, settings, rates, clip_factors):
    """Returns the last weights, and the norm of each step's true gradient."""
    kind = {"onebit_adam": Adam, "onebit_lamb": Lamb, "zero_one_adam": ZeroOneAdam}[settings.name]
    states = {name: kind(w, workers, settings) for name, w in tensors.items()}
    norms = []
    for step, (lr, factor) in enumerate(zip(rates, clip_factors, strict=True)):
        grads = [
            gradient({name: state.weights(i) for name, state in states.items()}, step, i)
            for i in range(workers)
        ]
        means = (np.mean([own[name] for own in grads], 0) for name in states)
        norms.append(np.sqrt(sum(np.sum(g * g) for g in means)))
        for name, state in states.items():
            state.step([factor * np.asarray(own[name], float) for own in grads], step + 1, lr)
    return {name: state.w for name, state in states.items()}, np.array(norms)
