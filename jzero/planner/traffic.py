"""What a GPU sends to the others in a step, and how much of it travels beside arithmetic."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jzero.compress import codes
from jzero.config.schema import Config
from jzero.sharding.axes import CONTEXT, EXPERT, REPLICA, SHARD
from jzero.sharding.mesh import along_shard
from jzero.sharding.specs import ParamSpec

_CODE_BYTES = {
    name: bits / 8 + codes.SCALE_BYTES / codes.BLOCK
    for name, bits in {"int8": 8, "int4": 4, "signs": 1}.items()
}


class Flow(NamedTuple):
    """Bytes that one GPU sends in a step."""

    inside: float
    between: float  # hosts
    hidden: float = 0  # the share that the compiler schedules beside a matmul
    is_once: bool = False  # before or after all micro-batches, so no pipeline bubble adds to it

    def times(self, count: float, hidden: float = 0, is_once: bool = False) -> "Flow":
        return Flow(count * self.inside, count * self.between, hidden, is_once)


class Links:
    """A mesh's axes as links. The later axes lie within a host."""

    def __init__(self, sizes: Mapping[str, int], per_host: int) -> None:
        self.sizes, names = sizes, list(sizes)
        strides = {a: math.prod(sizes[b] for b in names[i + 1 :]) for i, a in enumerate(names)}
        self._beside = {axis: max(per_host // stride, 1) for axis, stride in strides.items()}

    def ring(self, axis: str, size: float, group: int | None = None) -> Flow:
        """An all-gather or reduce-scatter of so many bytes, over the axis or groups along it."""
        devices, beside = group or self.sizes[axis], self._beside[axis]
        total = size * (devices - 1) / devices
        # The GPUs of a ring that share a host share its way out.
        leaving = total / beside if devices > beside else 0
        return Flow(total - leaving, leaving)

    def direct(self, axis: str, size: float, stride: int = 1) -> Flow:
        """An all-to-all of so many bytes, among the devices that are `stride` apart on the axis."""
        devices = self.sizes[axis] // stride
        near = min(max(self._beside[axis] // stride, 1), devices)
        return Flow(size * (near - 1) / devices, size * (devices - near) / devices)


class ZeroTraffic:
    """The all-gathers and reductions of a stage's parameters, with any compression."""

    def __init__(self, config: Config, links: Links, held: Sequence[ParamSpec]) -> None:
        self._config, self._links, self._sizes = config, links, links.sizes
        inner, settings = self._sizes[EXPERT] * self._sizes[CONTEXT], config.compress
        self._host = along_shard(settings.host_size, inner)
        self._flows: dict[tuple[str, bool], Flow] = {}  # by kind, and whether of a stack
        for tensor in held:
            for kind, flow in self._of(tensor):
                old = self._flows.get((kind, tensor.is_stack), Flow(0, 0))
                new = Flow(old.inside + flow.inside, old.between + flow.between)
                self._flows[kind, tensor.is_stack] = new

    def flows(self, gathers: int, passes: int, hidden: float) -> Iterator[Flow]:
        """For so many micro-batches, and gathers at stage 3. Only a stack's may be `hidden`."""
        stage, counts = self._config.zero.stage, dict[str, int]()
        counts |= {"gather": gathers} if stage == 3 else {}
        counts |= {"scatter": passes} if stage >= 2 else {}
        for (kind, is_stack), flow in self._flows.items():
            if kind not in counts:
                yield flow.times(1, is_once=True)
            elif is_stack:
                yield flow.times(counts[kind], hidden)
            else:  # the first and the last segment are gathered for one pass only
                yield flow.times(counts[kind] - passes * (kind == "gather"))

    def _of(self, tensor: ParamSpec) -> Iterator[tuple[str, Flow]]:
        """One tensor's flows: of a "gather", of a "scatter", and those that come "once" a step."""
        config, sizes, ring = self._config, self._sizes, self._links.ring
        stage, whole = config.zero.stage, unsharded(tensor)
        # The elements that each axis spans. Experts stay on their side of `expert`.
        spans = {CONTEXT: whole, EXPERT: whole / sizes[CONTEXT] * (not tensor.split)}
        last = whole / sizes[CONTEXT] / (1 if tensor.split else sizes[EXPERT])
        if stage == 3 or (stage and tensor.trainable):
            width = self._gathered_width(tensor)
            yield from (("gather", ring(axis, n * width)) for axis, n in spans.items())
            yield from self._gathers(tensor, last, width)
        if tensor.trainable:
            width = tensor.term_dtype.itemsize
            rounds = 1 if stage else 2  # an all-reduce is a reduce-scatter and an all-gather
            yield from (("scatter", ring(axis, rounds * n * width)) for axis, n in spans.items())
            yield from self._sums(tensor, last, rounds)

    def _gathered_width(self, tensor: ParamSpec) -> int:
        config = self._config
        in_fp8 = config.precision.matmul == "fp8" and config.zero.stage == 3 and tensor.is_stack
        return 1 if in_fp8 and not tensor.is_exact else tensor.dtype.itemsize

    def _gathers(self, tensor: ParamSpec, elements: float, width: int) -> list[tuple[str, Flow]]:
        settings, links = self._config.compress, self._links
        is_asked = "int8" in (settings.weights, not tensor.trainable and settings.frozen_weights)
        sent = elements * (_CODE_BYTES["int8"] if is_asked and not tensor.is_exact else width)
        if not settings.second_copy:
            return [("gather", links.ring(SHARD, sent))]
        across = links.direct(SHARD, sent / self._host, self._host)
        return [("once", across), ("gather", links.ring(SHARD, elements * width, self._host))]

    def _sums(self, tensor: ParamSpec, elements: float, rounds: int) -> Iterator[tuple[str, Flow]]:
        config, sizes, links = self._config, self._sizes, self._links
        width = tensor.reduce_dtype.itemsize
        code, has_replicas = _CODE_BYTES.get(config.compress.gradients), sizes[REPLICA] > 1
        is_one_bit, signs = config.optimizer.is_one_bit, _CODE_BYTES["signs"]
        host = sizes[SHARD] if has_replicas and config.compress.host_size == 1 else self._host
        if is_one_bit and not has_replicas:
            yield "once", links.direct(SHARD, 2 * elements * signs)
        elif code:
            yield "scatter", links.ring(SHARD, rounds * elements * width, host)
            yield "scatter", links.direct(SHARD, rounds * elements * code / host, host)
        elif tensor.term_dtype != tensor.reduce_dtype:
            yield "scatter", links.direct(SHARD, elements * tensor.term_dtype.itemsize)
        else:
            yield "scatter", links.ring(SHARD, rounds * elements * width)
        shard = elements / (sizes[SHARD] if config.zero.stage else 1)
        if narrow := signs if is_one_bit else code:
            yield "once", links.direct(REPLICA, 2 * shard * narrow)
        else:
            yield "once", links.ring(REPLICA, 2 * shard * width)


def unsharded(tensor: ParamSpec) -> int:
    """The elements that a GPU would hold without ZeRO."""
    return tensor.parameter.elements_per_device * tensor.parameter.shards
