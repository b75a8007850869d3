"""The reduction of the 1-bit optimizers: what each worker keeps, sends and gets back.

A worker is a device of the data axes, or with hybrid sharding a group of them. It needs the whole
momentum, which ZeRO shards. But the momentum is the last message, so each worker keeps just that,
at 1.125 bits an element. The optimizer gets the gradient that leads to the new message, and so it
stays sharded or offloaded, and its momentum never has to be read.

The momentum from before the switch is not sent. It stays in the optimizer, and decays there.
"""

import dataclasses
import functools
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzero.compress import codes, signs, sketch
from jzero.compress.packing import Pack, own_tiling, packs_of
from jzero.compress.plan import worker_axis
from jzero.config.schema import Config
from jzero.layout import tensor_axis
from jzero.layout.layout import FP32, Layout, Tensor
from jzero.layout.mesh import PIPE, REPLICA, SHARD
from jzero.layout.tiling import Tiling
from jzero.layout.windows import Window
from jzero.offload import shards
from jzero.offload.plan import MEMORIES
from jzero.offload.shards import Shard
from jzero.optim import phases
from jzero.optim.one_bit import FrozenState, OneBit
from jzero.optim.phases import Phase
from jzero.zero import collectives
from jzero.zero.reduction import Gradients, Sums

Buffers = dict[str, Shard]
_SERVER = "server_error"
_MOST_UNITS = 24  # or an element whose frozen size is near zero would drown its block


class Workers:
    """`rule_at(count)` is the optimizer's rule after so many updates."""

    def __init__(self, config: Config, layout: Layout, rule_at: Callable[[Any], OneBit]) -> None:
        self.config, self.mesh, self.rule_at = config, layout.mesh, rule_at
        self.axis = worker_axis(self.mesh)
        self.count = self.mesh.shape[self.axis]
        self.trained = {i: t for i, t in enumerate(layout.tensors) if t.trainable}
        # As the passes must see them, to leave each worker its own gradient.
        self.tensors: Sequence[Tensor] = [
            dataclasses.replace(t, optimizer=t.optimizer.without(self.axis)) for t in layout.tensors
        ]
        self.packs = packs_of({leaf: self.tensors[leaf].reduced for leaf in self.trained})
        self.buffers = self._plan_buffers()
        # LAMB sends each element in units of its gradients' frozen size, so that large elements
        # do not drown the small ones of their block. For that a worker needs all of `nu`.
        self.evens_out = (
            config.optimizer.name == "onebit_lamb"
            and self.count > 1
            and not any(self.axis in t.optimizer.over for t in self.trained.values())
        )

    def _plan_buffers(self) -> dict[str, tuple[Tiling, Any]]:
        memory = MEMORIES[self.config.offload.gradients]
        is_local = phases.has_local_steps(self.config.optimizer)
        kinds = ["own_momentum", "drift"] if is_local else []
        buffers: dict[str, tuple[Tiling, Any]] = {}
        if self.count > 1:
            kinds.append("worker_error")
            blocks = sum(pack.blocks * (pack.layers or 1) for pack in self.packs)
            shape = signs.server_shape(blocks, self.count)
            buffers[_SERVER] = own_tiling(self.mesh, *shape, codes.BLOCK, memory), FP32
        for index, pack in enumerate(self.packs):
            tiling = functools.partial(own_tiling, self.mesh, pack.layers or 1, pack.blocks)
            buffers |= {f"{kind}/{index}": (tiling(codes.BLOCK, memory), FP32) for kind in kinds}
            if self.count > 1 and not is_local:
                message = tiling(signs.ROW_BYTES, MEMORIES["none"])
                buffers[f"message/{index}"] = message, np.dtype("uint8")
        return buffers

    def act_in(self, phase: Phase) -> bool:
        """A single worker has nothing to send, but it still takes local steps."""
        return phase is not Phase.EXACT if self.count > 1 else phase in (Phase.LOCAL, Phase.SYNC)

    @property
    def fingerprint(self) -> str:
        """Equal for layouts in which the buffers mean the same."""
        tiles = [
            (leaf, t.device_shape, t.by_stage, t.axis, t.tensor_axis)
            for pack in self.packs
            for leaf, t in pack.tilings.items()
        ]
        shapes = {name: tiling.shape for name, (tiling, _) in self.buffers.items()}
        facts = json.dumps([self.mesh.devices.shape, tiles, shapes] + ["evened"] * self.evens_out)
        return f"{zlib.crc32(facts.encode()):08x}"

    def own_sums(self, sums: Sums) -> Sums:
        """What is left of `sums` within a worker."""
        return Sums(sums.within_group if self.axis == REPLICA else None, None)


class Round:
    """One step of the workers. Make and use it inside `shard_map`.

    The `mu` and `nu` of `optimizer` hold shards, by the index of the leaf.
    """

    def __init__(
        self, workers: Workers, phase: Phase, buffers: Buffers, optimizer: FrozenState
    ) -> None:
        self._workers, self._phase, self._optimizer = workers, phase, optimizer
        self.buffers = dict(buffers)
        self._rule = workers.rule_at(optimizer.count)
        # What came before the freeze was of gradients, not of momenta.
        self._starts_afresh = ~phases.is_frozen(workers.config.optimizer, optimizer.count) & (
            phase is not Phase.GRADIENT
        )
        self._is_applied: Any = True

    def own_weights(self, weights: Sequence[Shard], master: Sequence[Shard]) -> list[Shard]:
        """The weights of the last sync, moved by this worker's local steps since."""
        if self._phase not in (Phase.LOCAL, Phase.SYNC):
            return list(weights)
        state, trained = self._optimizer, self._workers.trained
        decays = dict(zip(trained, jax.tree.leaves(self._rule.decay), strict=True))
        rate = state.unsynced_rate

        def move(index: int, pack: Pack, own: Gradients, row: Any) -> tuple[Gradients, None]:
            drift = self._read(self.buffers, f"drift/{index}", row)
            m = pack.unpack(drift / jnp.where(rate > 0, rate, 1))
            w, v = pack.read(dict(enumerate(master)), row), pack.read(state.nu, row)

            def moved(i: int) -> Shard:
                step = rate * self._rule.adam_direction(w[i], m[i], v[i], decays[i], state)
                part = (w[i] - step).astype(trained[i].dtype)
                return shards.write(own[i], trained[i].parameter, pack.window(row), part)

            return {leaf: moved(leaf) for leaf in own}, None

        moved: Gradients = {}
        for index, pack in enumerate(self._workers.packs):
            own = {i: shards.empty(trained[i].parameter, trained[i].dtype) for i in pack.tilings}
            moved |= pack.each_layer(functools.partial(move, index, pack), own)[0]
        return [moved.get(leaf, shard) for leaf, shard in enumerate(weights)]

    def reduce(self, sums: Gradients, loss: Any, scale: Any) -> tuple[Gradients, jax.Array]:
        """From this worker's scaled sums: the optimizer's gradient, and the true one's norm.

        Unless the norm and the loss are finite, `buffers` keeps its values.
        """
        workers, clip_norm = self._workers, self._workers.config.clip_norm
        norm = sketch.norm_of_sum(
            workers.packs, sums, self._optimizer.count, workers.mesh, workers.axis
        )
        norm /= scale
        self._is_applied = jnp.isfinite(norm) & jnp.isfinite(loss)
        # The sums over the workers add up to the gradient, and the algorithms take a mean.
        factor = workers.count / scale
        if clip_norm:
            factor *= jnp.minimum(1, clip_norm / (norm + 1e-6))
        messages = []
        for index, pack in enumerate(workers.packs):
            send = functools.partial(self._send, index, pack, sums, factor)
            own = {name: x for name, x in self.buffers.items() if name.endswith(f"/{index}")}
            own, message = pack.each_layer(send, own)
            self.buffers |= own
            messages.append(message)
        if self._phase is Phase.LOCAL:
            return {i: shards.zeros(t.reduced, FP32) for i, t in workers.trained.items()}, norm
        if workers.count > 1 and messages:
            server = {_SERVER: self.buffers[_SERVER]}
            messages, server = signs.all_reduce(messages, self._serve, server, workers.axis)
            self.buffers |= server
        grads = {leaf: _room_for(t.reduced, sums[leaf]) for leaf, t in workers.trained.items()}
        for index, (pack, message) in enumerate(zip(workers.packs, messages, strict=True)):
            receive = functools.partial(self._receive, index, pack, message)
            grads |= pack.each_layer(receive, {leaf: grads[leaf] for leaf in pack.tilings})[0]
            if self._phase is Phase.MOMENTUM:
                name = f"message/{index}"
                self.buffers[name] = jnp.where(self._is_applied, message, self.buffers[name])
        return grads, norm

    def _send(
        self, index: int, pack: Pack, sums: Gradients, factor: Any, own: Buffers, row: Any
    ) -> tuple[Buffers, Any]:
        wanted, b1 = factor * pack.pack(pack.read(sums, row)), self._rule.b1
        if self._workers.evens_out:
            unit = self._unit(pack, row)
            wanted = b1 * self._last_momentum(index, row) + (1 - b1) * wanted / unit
            wanted = jnp.where(unit > 0, jnp.clip(wanted, -_MOST_UNITS, _MOST_UNITS), 0)
        elif self._phase is Phase.MOMENTUM:
            wanted = b1 * self._last_momentum(index, row) + (1 - b1) * wanted
        elif self._phase is not Phase.GRADIENT:
            own, wanted = self._local_step(index, pack, wanted, own, row)
        if self._phase is Phase.LOCAL:
            return own, None
        if self._workers.count == 1:
            return own, wanted[0]
        own, message = self._compress(f"worker_error/{index}", own, row, wanted)
        return own, message[0]

    def _local_step(
        self, index: int, pack: Pack, gradient: jax.Array, own: Buffers, row: Any
    ) -> tuple[Buffers, jax.Array]:
        """Also returns this worker's mean momentum since the last sync, weighted by the rates."""
        rule, names = self._rule, (f"own_momentum/{index}", f"drift/{index}")
        # Both count from the last sync, so zeros are a worker that is in step with the others.
        shared = pack.pack(pack.read(self._optimizer.mu, row))
        olds = [self._read(own, name, row) for name in names]
        ahead, drift = (jnp.where(self._starts_afresh, 0, old) for old in olds)
        momentum = rule.b1 * (shared + ahead) + (1 - rule.b1) * gradient
        drift += rule.rate * momentum
        for name, old, new in zip(names, olds, (momentum - shared, drift), strict=True):
            new = jnp.zeros_like(new) if self._phase is Phase.SYNC else new
            own = self._write(own, name, row, old, new)
        rate = self._optimizer.unsynced_rate + rule.rate
        return own, jnp.where(rate > 0, drift / rate, momentum)

    def _serve(self, own: Buffers, row: Any, mean: jax.Array) -> tuple[Buffers, jax.Array]:
        return self._compress(_SERVER, own, row, mean)

    def _compress(
        self, name: str, own: Buffers, row: Any, blocks: jax.Array
    ) -> tuple[Buffers, jax.Array]:
        """With the error feedback of the buffer `name`."""
        old = self._read(own, name, row)
        message, error = signs.compress(blocks + jnp.where(self._starts_afresh, 0, old))
        return self._write(own, name, row, old, error), message

    def _receive(
        self, index: int, pack: Pack, message: jax.Array, grads: Gradients, row: Any
    ) -> tuple[Gradients, None]:
        mean = lax.dynamic_index_in_dim(message, row)
        mean = signs.read(mean) if self._workers.count > 1 else mean
        if self._phase is Phase.MOMENTUM:
            mean = (mean - self._rule.b1 * self._last_momentum(index, row)) / (1 - self._rule.b1)
        if self._workers.evens_out:
            mean *= self._unit(pack, row)

        def put(leaf: int, part: jax.Array) -> Shard:
            tiling = self._workers.trained[leaf].reduced
            if self._workers.axis in tiling.over:
                part = _own_shard(part, tiling)
            return shards.write(grads[leaf], tiling, pack.window(row), part)

        return {leaf: put(leaf, part) for leaf, part in pack.unpack(mean).items()}, None

    def _unit(self, pack: Pack, row: Any) -> jax.Array:
        nu = pack.pack(pack.read(self._optimizer.nu, row))
        return self._rule.gradient_rms(nu, self._optimizer)

    def _last_momentum(self, index: int, row: Any) -> jax.Array:
        message = self._read(self.buffers, f"message/{index}", row)
        return jnp.where(self._starts_afresh, 0, signs.read(message))

    def _read(self, own: Mapping[str, Shard], name: str, row: Any) -> jax.Array:
        return shards.read(own[name], self._workers.buffers[name][0], Window(row))

    def _write(self, own: Buffers, name: str, row: Any, old: jax.Array, new: jax.Array) -> Buffers:
        tiling, part = self._workers.buffers[name][0], jnp.where(self._is_applied, new, old)
        return own | {name: shards.write(own[name], tiling, Window(row), part)}


def _room_for(tiling: Tiling, spent: Shard) -> Shard:
    """An fp32 shard to overwrite. XLA would not reuse the sum that has been sent by itself."""
    fits = spent.tiling == tiling if shards.is_away(spent) else spent.shape == tiling.local_shape
    return spent if fits and spent.dtype == FP32 else shards.empty(tiling, FP32)


def _own_shard(part: jax.Array, tiling: Tiling) -> jax.Array:
    """This device's shard, of an array that all workers have alike."""
    if PIPE not in tiling.over:
        return collectives.own_part(part, tiling)
    # A stage has a run of neighbouring shards, while the optimizer deals them out in turn.
    (workers, stages), axis = tiling.sizes, tiling.axis_in(part)
    wanted = lax.axis_index(SHARD) * stages + jnp.arange(stages) - lax.axis_index(PIPE) * workers
    held = jnp.stack(jnp.split(part, workers, axis))
    sent = held.at[wanted].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def deal(own: Sequence[jax.Array]) -> list[jax.Array]:
        return [lax.psum_scatter(own[0], PIPE)[None]]

    return tensor_axis.on_own_parts(deal, [sent], [tiling])[0][0]
