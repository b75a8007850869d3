"""Memory, traffic and time of one layout, by arithmetic on a model's anatomy."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jzero.config.schema import Config, Offload
from jzero.mixture.rounds import ROOM
from jzero.pipeline.exchange import Exchange
from jzero.pipeline.partition import Share, partition
from jzero.pipeline.schedules import make_table, runs_ahead
from jzero.planner import speed
from jzero.planner.anatomy import Anatomy, Needs
from jzero.planner.machine import Machine
from jzero.planner.split_rows import needs_of_a_stripe
from jzero.planner.traffic import Flow, Links, ZeroTraffic, unsharded
from jzero.sharding.axes import CONTEXT, EXPERT, PIPE, SHARD, TENSOR, row_axes
from jzero.sharding.mesh import axis_sizes
from jzero.sharding.specs import DTYPES, ParamSpec
from jzero.step.layer_loop import FEWEST_OVERLAPPED

NO_OFFLOAD = Offload()


class Run(NamedTuple):
    """The settings that leave the specs as they are, and so are cheap to vary."""

    micro: int
    accumulation: int
    recompute: str
    offload: Offload


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The memory that a step takes, in bytes."""

    device: dict[str, float]  # on one GPU, by kind
    moved: dict[str, float]  # off that GPU, likewise
    host: float  # for all GPUs of a host
    disk: float  # likewise

    @property
    def device_total(self) -> float:
        return sum(self.device.values())


@dataclasses.dataclass(frozen=True)
class Estimate(Footprint):
    """A step's memory, and one GPU's traffic and time."""

    links: dict[str, float]
    idle_share: float
    kernels: float  # their seconds, by `speed.Roofline`
    seconds: float | None  # if the card's speed is known


class Placement:
    """A model under one ZeRO stage, mesh and schedule."""

    def __init__(self, anatomy: Anatomy, machine: Machine, config: Config) -> None:
        self._anatomy, self._machine, self.config = anatomy, machine, config
        self._sizes = axis_sizes(machine.gpus, config)
        self.data_devices = math.prod(self._sizes[axis] for axis in row_axes())
        self._partition = partition(anatomy.segments, config.pipeline)
        layout = anatomy.layout(config, self._sizes, self._partition)
        exchange = Exchange(layout.tensors, self._partition)
        held = [t for leaf, t in enumerate(exchange.params) if exchange.home(leaf) == leaf]
        fetched = [
            exchange.params[leaf]
            for leaf, t in enumerate(layout.tensors)
            if PIPE in t.parameter.over and exchange.home(leaf) == leaf
        ]
        at_rest = layout.bytes_per_device()
        trained = sum(t.optimizer.elements_per_device for t in layout.tensors if t.trainable)
        self._moments = trained * anatomy.optimizer_bytes(config.optimizer.state_dtype)
        self._state = {
            "parameters": at_rest["parameters"] + at_rest["second copy"],
            "gradients": sum(_gradient_bytes(t) for t in held) + at_rest["compression buffers"],
            "optimizer": at_rest["master weights"] + self._moments,
        }
        self._fetched = sum(t.parameter.elements_per_device * t.dtype.itemsize for t in fetched)
        is_plain = config.compress.gradients == "none" and config.pipeline.stages == 1
        self._spared = is_plain * sum(map(_spared_by_one_term, held))
        self._links = Links(self._sizes, machine.per_host)
        self._zero = ZeroTraffic(config, self._links, held)
        self._roofline = speed.Roofline.of(machine, config)
        self._layers = [
            [(exchange.params[leaf], leaf in segment.stacked) for leaf in segment.leaves]
            for segment in anatomy.segments
        ]
        self._heads_gradient = sum(_gradient_bytes(t) for t, _ in self._layers[-1])
        self._is_tied = bool({*anatomy.segments[0].leaves} & {*anatomy.segments[-1].leaves})
        self._layer_bytes = functools.cache(self._find_layer_bytes)
        self._stripe = functools.cache(functools.partial(needs_of_a_stripe, anatomy, self._sizes))
        self._layer_seconds = functools.cache(self._find_layer_seconds)

    def _needs(self, run: Run, recompute: str | None = None) -> list[Needs]:
        return self._stripe(recompute or run.recompute, run.micro, run.recompute == "full")

    def _slots_and_idle_share(self, run: Run) -> tuple[int, float]:
        pipeline, ahead = self.config.pipeline, runs_ahead(self.config.overlap, run.recompute)
        size = pipeline.stages, pipeline.all_chunks, run.accumulation
        return _schedule(pipeline.schedule, *size, ahead)

    def footprint(self, run: Run) -> Footprint:
        needs, tensor, places = self._needs(run), self._sizes[TENSOR], _places(run.offload)
        on_host = run.offload.activations != "none"
        parts = tensor if run.recompute == "full" else 1  # there, whatever the model
        kept = [n.saved / parts if on_host else n.kept(tensor) for n in needs[:-1]]
        if self.config.pipeline.schedule in ("zero_bubble", "zbv"):
            kept = [size + n.wgrad_inputs / tensor for size, n in zip(kept, needs, strict=False)]
        last = needs[-1].carry / (parts if on_host else self._carry_parts)
        shares = zip(self._partition.shares, [*kept, last], strict=True)
        stash = sum(max(share.counts) * size for share, size in shares)
        memory = {**self._state, "activations": self._slots_and_idle_share(run)[0] * stash}
        memory["parameters"] += self._fetched
        memory["gradients"] -= self._spared * (
            run.accumulation == 1 and places["gradients"] == "none"
        )

        moved = {kind: size * (places[kind] != "none") for kind, size in memory.items()}
        moved["optimizer"] *= run.offload.ratio
        device = {kind: size - moved[kind] for kind, size in memory.items()}
        device["working"] = self._working(run, needs)
        disk = sum(size for kind, size in moved.items() if places[kind] == "nvme")
        host = sum(moved.values()) - disk + bool(disk) * run.offload.buffer_mib * 2**20
        per_host = self._machine.per_host
        return Footprint(device, moved, host * per_host, disk * per_host)

    def estimate(self, run: Run) -> Estimate:
        footprint, (slots, idle) = self.footprint(run), self._slots_and_idle_share(run)
        flows, copies = list(self._flows(run)), list(self._copies(run, footprint.moved, slots))
        if footprint.device_total > speed.ROOM_TO_HIDE * self._machine.gpu_bytes:
            flows, copies = ([x._replace(hidden=0) for x in each] for each in (flows, copies))
        links = {
            "inside a host": sum(flow.inside for flow in flows),
            "between hosts": sum(flow.between for flow in flows),
            "to the host": sum(flow.inside for flow in copies),
            "to the disk": sum(flow.between for flow in copies),
        }
        # Each micro-batch adds to the gradients' sums, in a kernel of its own.
        sums = 2.5 * self._state["gradients"] / self._roofline.bytes_per_s
        passes = run.accumulation * (self._layer_seconds(run._replace(offload=NO_OFFLOAD)) + sums)
        kernels = passes, self._roofline.update(self._state["optimizer"])
        seconds = speed.seconds_of(self._machine, kernels, flows, copies, idle)
        known = seconds if self._machine.flops else None
        memory = footprint.device, footprint.moved, footprint.host, footprint.disk
        return Estimate(*memory, links, idle, sum(kernels), known)

    @property
    def _carry_parts(self) -> int:
        """The built-in models split their carry by token, over `tensor`."""
        return self._sizes[TENSOR] if self._anatomy.built_in else 1

    def _find_layer_seconds(self, run: Run) -> float:
        """For one micro-batch. Each tick of a pipeline lasts as long as its slowest chunk."""
        tensor, extra, wholes = (
            self._sizes[TENSOR],
            self._looks_ahead(run),
            self._needs(run, "none"),
        )
        weights = [tensor * brought for brought, _ in self._layer_bytes(True, False)]
        each = zip(self._needs(run), wholes, weights, self._anatomy.segments, strict=True)
        seconds = [
            self._roofline.layer(n, w, extra, size, bool(s.layers)) for n, w, size, s in each
        ]
        pairs = zip(self._partition.shares, seconds, strict=True)
        slowest = np.max(sum(np.multiply(share.counts, x) for share, x in pairs))
        return float(slowest) * self._partition.chunks / self._partition.stages

    def _looks_ahead(self, run: Run) -> bool:
        """Whether the step starts with a forward pass of its own, for a balancing loss."""
        return run.accumulation > 1 and self._anatomy.has_products

    def _busiest(self, per_layer: list[float]) -> float:
        """The largest sum over the layers of one stage."""
        pairs = zip(self._partition.shares, per_layer, strict=True)
        return float(np.max(sum(x * np.bincount(s.placement, s.counts) for s, x in pairs)))

    def _find_layer_bytes(self, weights_are_away: bool, sums: float) -> list[list[float]]:
        """For one layer of each segment: what is brought in for it, and its gradient."""

        def sizes(tensor: ParamSpec, is_stacked: bool) -> np.ndarray:
            is_brought = bool(tensor.parameter.over) or weights_are_away or is_stacked
            whole = unsharded(tensor) * tensor.dtype.itemsize
            brought = is_brought * whole + sums * _gradient_bytes(tensor)
            if tensor.quantised:  # it is widened for its matmuls
                growth = math.prod(tensor.true_shape) / math.prod(tensor.parameter.shape)
                brought += whole * growth * tensor.compute_dtype.itemsize
            layers = tensor.parameter.layers if is_stacked else None
            return np.array([brought, tensor.trainable * whole]) / (layers or 1)

        return [sum((sizes(*t) for t in each), np.zeros(2)).tolist() for each in self._layers]

    def _working(self, run: Run, needs: list[Needs]) -> float:
        """What the hungriest segment holds in its backward pass. The factors are rules of thumb."""
        tensor, offload = self._sizes[TENSOR], run.offload
        # A sum on the host comes back whole. A lone term is widened a tensor at a time.
        sums = (offload.gradients != "none") * (1 if run.accumulation > 1 else 0.25)
        layers = self._layer_bytes(offload.params != "none", sums)
        extras, wholes = self._in_flight(run, needs), self._needs(run, "none")

        def held(i: int) -> float:
            (brought, gradient), need = layers[i], needs[i]
            routed = 2 * ROOM * need.routed * (self._sizes[EXPERT] > 1)
            is_stack = self._anatomy.segments[i].layers
            if is_stack and (tile := self._tile(run, i)):
                # Its tiles add up their gradients in fp32.
                own = 2 * gradient + 2 * need.carry + tile + self._heads_sums(run)[1]
            elif is_stack and sums and not self._overlaps(self._partition.shares[i]):
                return self._beside_sums(run, i, brought) + wholes[i].kept(tensor) + routed
            else:  # the largest activation and its gradient are gone before the weights' is whole
                own = max(gradient, 2 * need.largest / tensor) + 4 * need.carry
            return brought + wholes[i].kept(tensor) + own + routed + extras[i]

        peaks = list(map(held, range(len(needs))))
        if sums and self._anatomy.has_fused_head:
            peaks[-1] = self._fused_head(run, wholes[-1])
        hungriest = max(peaks)
        # The update has a slice of four arrays at work, and the next on their way.
        slices = min(8 * offload.slice_mib * 2**20, max(map(sum, layers)))
        hungriest += max(_widened_bytes(*t) for each in self._layers for t in each)
        return max(hungriest, slices * (offload.optimizer != "none"))

    def _beside_sums(self, run: Run, segment: int, with_sums: float) -> float:
        """What a plain loop's layer holds besides its residuals, if gradients go to the host.

        Its own sums arrive only after its widest moment, when the MLP has the gradient of its
        hidden activation, those of two inputs, and that activation made again.
        """
        needs, model = self._needs(run), self._anatomy.built_in
        weights, gradient = self._layer_bytes(run.offload.params != "none", False)[segment]
        own = max(4 * needs[segment].largest / self._sizes[TENSOR], gradient, with_sums - weights)
        # A head of several chunks starts its sum from the same zeros as the embedding. In a loop
        # over micro-batches, XLA keeps those from the one to the other.
        itemsize = DTYPES[self.config.precision.dtype].itemsize
        has_chunks = model is not None and needs[-1].carry / itemsize > model.width**2
        zeros = (has_chunks and run.accumulation > 1) * self._heads_gradient
        return weights + own + 2 * needs[segment].carry + self._heads_sums(run)[1] + zeros

    def _tile(self, run: Run, segment: int) -> float:
        """What a layer holds for the tile at work, or 0 if its rows are whole."""
        stripe, tensor = self._anatomy.shortened(self._sizes[CONTEXT]), self._sizes[TENSOR]
        if run.recompute != "full" or stripe.tiles == 1:
            return 0
        need = stripe.shortened(stripe.tiles).needs("none", run.micro, False)[segment]
        return need.kept(tensor) + 2 * need.largest / tensor

    def _heads_sums(self, run: Run) -> tuple[float, float]:
        """The buffers of the head's gradient for the host, beside the head and beside the layers.

        XLA fetches an old sum before the head, and sends the new one only after the last layer.
        A table that the embedding shares has a sum even for one micro-batch.
        """
        size = (run.offload.gradients != "none") * self._heads_gradient
        if run.accumulation > 1:
            return 2 * size, 2 * size
        return (size, 2 * size) if self._is_tied else (0, size)

    def _fused_head(self, run: Run, need: Needs) -> float:
        """Its gradients are among its residuals. A chunk has fp32 logits, and narrow errors."""
        weights, gradient = self._layer_bytes(run.offload.params != "none", False)[-1]
        tensor, itemsize = self._sizes[TENSOR], DTYPES[self.config.precision.dtype].itemsize
        chunk = max(gradient, (1 + itemsize / 4) * need.largest / tensor)
        # A shared table's two terms and two sums are all there when the embedding's is added.
        adding = 4 * self._heads_gradient * self._is_tied
        running = weights + need.kept(tensor) + chunk + need.carry + self._heads_sums(run)[0]
        return max(running, adding)

    @property
    def stage_in_effect(self) -> int:
        """0 where ZeRO has nothing to shard over."""
        shards = self._sizes[SHARD] * self._sizes[EXPERT] * self._sizes[CONTEXT]
        return self.config.zero.stage * (shards > 1)

    def _overlaps(self, share: Share) -> bool:
        is_on = self.stage_in_effect >= 2 if self.config.overlap is None else self.config.overlap
        return is_on and max(share.counts) >= FEWEST_OVERLAPPED

    def _in_flight(self, run: Run, needs: list[Needs]) -> list[float]:
        """For each segment: what is on its way to or from it, beyond its own weights and sum."""
        stage, offload = self.stage_in_effect, run.offload
        fetches, sends = (
            stage == 3 or offload.params != "none",
            stage >= 2 or offload.gradients != "none",
        )
        saves, tensor = offload.activations != "none", self._sizes[TENSOR]
        adds_on_host = offload.gradients != "none" and run.accumulation > 1

        def held(share: Share, need: Needs, layer: list[float], with_sum: list[float]) -> float:
            weights, gradient = layer
            moved = max(fetches * weights, sends * gradient) + saves * need.kept(tensor)
            if self._overlaps(share) and moved:
                # With two layers in a round, the second starts before the first is done.
                return moved + need.largest / tensor
            # The old sum arrives early, and the new one takes a buffer of its own.
            return with_sum[0] - weights + saves * weights

        layers = self._layer_bytes(offload.params != "none", False)
        with_sums = self._layer_bytes(offload.params != "none", adds_on_host)
        return list(map(held, self._partition.shares, needs, layers, with_sums))

    def _flows(self, run: Run) -> Iterator[Flow]:
        """Between GPUs. XLA keeps one collective in flight, so only some of them are hidden."""
        sizes, links, needs, passes = self._sizes, self._links, self._needs(run), run.accumulation
        ahead, pipeline = self._looks_ahead(run), self.config.pipeline
        copies = {run.offload.params, run.offload.gradients, run.offload.activations} != {"none"}
        hidden = speed.HIDDEN_UNDER_TENSOR if sizes[TENSOR] > 1 else speed.HIDDEN_ALONE
        if copies or sizes[EXPERT] * sizes[CONTEXT] > 1:
            hidden = speed.HIDDEN_AMONG_OTHERS
        yield from self._zero.flows((2 + ahead) * passes, passes, hidden)

        # As in Megatron: two all-reduces of the carry in each pass over a layer.
        # Experts' tokens go there and back, and in a recomputation only there.
        reductions, swaps = (4, 4) if run.recompute == "none" else (6, 5)
        reductions, swaps = reductions + 2 * ahead, swaps + 2 * ahead
        attentions = 2 + (run.recompute != "none") + ahead
        pairs = zip(needs, self._anatomy.segments, strict=True)
        carries = self._busiest([need.carry * bool(segment.layers) for need, segment in pairs])
        routed, attended = ([getattr(n, name) for n in needs] for name in ("routed", "attended"))
        yield links.ring(TENSOR, 2 * reductions * passes * carries)
        if self._anatomy.built_in and run.recompute == "none":  # inputs are saved by token
            yield links.ring(TENSOR, carries).times(2 * passes, speed.HIDDEN_ALONE)
        yield links.direct(EXPERT, swaps * passes * ROOM * self._busiest(routed))
        yield links.direct(CONTEXT, attentions * passes * self._busiest(attended))

        # Interleaved, the last stage sends too. Each of zbv's six ticks uses both of its routes.
        around = pipeline.chunks * sizes[PIPE] / max(sizes[PIPE] - 1, 1)
        hops = {"interleaved": around, "zbv": 12}.get(pipeline.schedule, 1)
        message = max(need.carry for need in needs) / self._carry_parts
        hides = not _has_collectives(self.config, sizes) and pipeline.schedule != "zbv"
        hides &= pipeline.schedule != "1f1b" or runs_ahead(self.config.overlap, run.recompute)
        yield links.ring(PIPE, message).times(2 * passes * hops, speed.HIDDEN_ALONE * hides)
        yield links.ring(PIPE, self._fetched).times(3, is_once=True)

    def _copies(self, run: Run, moved: dict[str, float], slots: int) -> Iterator[Flow]:
        """To and from the host, and its disk. Those of the update are not hidden."""
        passes, places, chunks = run.accumulation, _places(run.offload), self._partition.chunks
        is_int8 = self.config.optimizer.state_dtype == "int8"  # one more pass finds the scales
        trips = {  # in the passes, and in the update
            "parameters": (2 * passes, 1),
            "gradients": (2 * passes + 1 if passes > 1 else 1, 2 + is_int8),  # one term is written
            "optimizer": (0, 2 + is_int8 * self._moments / (self._state["optimizer"] or 1)),
            "activations": (2 * passes * chunks / self._partition.stages / slots, 0),
        }
        is_alone = self._machine.gpus == 1 or self.config.zero.stage < 2
        hidden = speed.HIDDEN_COPIES if is_alone else speed.HIDDEN_COPIES_AMONG_OTHERS
        for kind, (in_passes, in_update) in trips.items():
            flow = Flow(moved[kind], moved[kind] * (places[kind] == "nvme"))
            yield from (flow.times(in_passes, hidden), flow.times(in_update, is_once=True))


def _has_collectives(config: Config, sizes: Mapping[str, int]) -> bool:
    """Whether a stage has collectives of its own in both passes."""
    gathers = config.zero.stage == 3 and sizes[SHARD] > 1
    return gathers or sizes[TENSOR] * sizes[EXPERT] * sizes[CONTEXT] > 1


def _places(offload: Offload) -> dict[str, str]:
    kinds = ("gradients", "optimizer", "activations")
    return {"parameters": offload.params, **{kind: getattr(offload, kind) for kind in kinds}}


def _spared_by_one_term(tensor: ParamSpec) -> float:
    """With one micro-batch, a gradient that is already summed may wait in 16 bits."""
    return (1 - tensor.lone_dtype.itemsize / tensor.grad_dtype.itemsize) * _gradient_bytes(tensor)


def _widened_bytes(tensor: ParamSpec, is_stacked: bool) -> float:
    """One layer of a quantised weight in the compute type. XLA widens each where it is used."""
    if not (form := tensor.quantised):
        return 0
    elements = unsharded(tensor) * math.prod(tensor.true_shape) / math.prod(tensor.parameter.shape)
    return elements * form.dtype.itemsize / ((tensor.parameter.layers if is_stacked else None) or 1)


def _gradient_bytes(tensor: ParamSpec) -> int:
    return tensor.trainable * tensor.gradient.elements_per_device * tensor.grad_dtype.itemsize


@functools.cache
def _schedule(
    name: str, stages: int, chunks: int, micro_batches: int, ahead: bool
) -> tuple[int, float]:
    """Its slots and idle share. Once the pipeline is full, more micro-batches add no idle time."""
    few = min(micro_batches, 2 * stages + micro_batches % stages)
    table = _table(name if stages > 1 else "1f1b", stages, chunks, few, ahead)
    slots = micro_batches if name == "gpipe" and stages > 1 else table[0]
    return slots, table[1] / (table[1] + 3 * chunks // stages * micro_batches)


@functools.cache
def _table(
    name: str, stages: int, chunks: int, micro_batches: int, ahead: bool
) -> tuple[int, float]:
    table = make_table(name, stages, chunks, micro_batches, ahead=ahead)
    return table.slots, table.duration * table.idle_share


def of(anatomy: Anatomy, machine: Machine, config: Config) -> Estimate:
    """The estimate for one given layout."""
    placement = Placement(anatomy, machine, config)
    micro, passes = config.batch.micro or 1, config.batch.accumulation or 1
    return placement.estimate(Run(micro, passes, config.recompute, config.offload))
