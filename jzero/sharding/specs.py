"""How an array is split over the mesh, and the three such specs of a parameter."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jzero.paths import PyTree
from jzero.sharding.axes import PIPE, TENSOR, AxisNames
from jzero.sharding.quantised import Quantised

Array = TypeVar("Array", np.ndarray, jax.Array)
LayersByStage = tuple[tuple[int, ...], ...]  # the layers of a stack that each stage has


class Memory(enum.Enum):
    DEVICE = "device"
    HOST = "host memory"
    DISK = "NVMe"


class Split(NamedTuple):
    """A mesh axis that splits a parameter for good, as experts are split. No step gathers it."""

    axis: int  # of the array
    over: str
    size: int


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    """How an array of true shape `shape` is padded with zeros, and split over the mesh.

    Axes count from the end, so they also hold for one layer of a stacked array.
    """

    shape: tuple[int, ...]
    stacked: bool = False  # the first axis counts layers
    # In a pipeline, the layers that each stage holds. Stages with fewer are padded.
    by_stage: LayersByStage | None = None
    axis: int | None = None  # the axis that ZeRO shards, if any
    over: AxisNames = ()  # the mesh axes that shard it, outermost first
    sizes: tuple[int, ...] = ()  # and their sizes
    padding: int = 0
    split: Split | None = None
    # The axis that is split over `tensor`. XLA does that, so `shard_map` sees it whole.
    tensor_axis: int | None = None
    tensor_size: int = 1
    # With offload, each layer of a shard streams through the device in equal pieces.
    piece_axis: int | None = None
    pieces: int = 1
    # Specs are equal if they split alike, wherever the shards live.
    memory: Memory = dataclasses.field(default=Memory.DEVICE, compare=False)

    def sharded(self, mesh_axes: Mapping[str, int]) -> "ShardSpec":
        """Shards the axis that needs the least padding, and of those the outermost."""
        over = {name: size for name, size in mesh_axes.items() if size > 1}
        shape, shards = self.shape, math.prod(over.values())
        axes = [a for a in range(self.stacked - len(shape), 0) if shape[a] > 1]
        axes = [axis for axis in axes if not self.split or axis != self.split.axis]
        if not over or not axes or 0 in shape:
            return self
        axis = min(axes, key=lambda a: (a == self.tensor_axis, -shape[a] % shards / shape[a]))
        spec = dataclasses.replace(
            self,
            axis=axis,
            over=tuple(over),
            sizes=tuple(over.values()),
            padding=-shape[axis] % shards,
        )
        # A vector has no second axis for `tensor`. It is small, so it goes without.
        is_taken = axis == self.tensor_axis
        return dataclasses.replace(spec, tensor_axis=None, tensor_size=1) if is_taken else spec

    def without(self, *mesh_axes: str) -> "ShardSpec":
        """The same, but not sharded over these mesh axes."""
        over = {a: n for a, n in zip(self.over, self.sizes, strict=True) if a not in mesh_axes}
        spec = dataclasses.replace(self, over=tuple(over), sizes=tuple(over.values()))
        return spec if over else dataclasses.replace(spec, axis=None, padding=0)

    @property
    def shards(self) -> int:
        return math.prod(self.sizes)

    @property
    def layers(self) -> int | None:
        """How many layers one device holds."""
        if self.by_stage:
            return max(map(len, self.by_stage))
        return self.shape[0] if self.stacked else None

    @property
    def layer_size(self) -> int:
        return math.prod(self.shape[self.stacked :])

    @property
    def layer_table(self) -> np.ndarray:
        """[stages, layers]: the layer in each row of each stage, or -1."""
        assert self.by_stage and self.layers
        return np.array([[*rows, *[-1] * (self.layers - len(rows))] for rows in self.by_stage])

    @property
    def gathered_shape(self) -> tuple[int, ...]:
        """The shape after ZeRO's all-gather: the true one, unless it is split for good."""
        shape = list(self.shape)
        if self.split:
            shape[self.split.axis] //= self.split.size
        return tuple(shape)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shard's shape inside `shard_map`."""
        shape = [self.layers, *self.gathered_shape[1:]] if self.layers else [*self.gathered_shape]
        if self.axis is not None:
            shape[self.axis] = (shape[self.axis] + self.padding) // self.shards
        return tuple(shape)

    @property
    def device_shape(self) -> tuple[int, ...]:
        """The shape that one device holds, which is also split over `tensor`."""
        shape = list(self.local_shape)
        if self.tensor_axis is not None:
            shape[self.tensor_axis] = -(-shape[self.tensor_axis] // self.tensor_size)
        return tuple(shape)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The global shape of the stored array."""
        shape = list(self.shape)
        if self.by_stage:
            shape[0] = self.layer_table.size
        for axis, padding in self._paddings().items():
            shape[axis] += padding
        return tuple(shape)

    @property
    def elements_per_device(self) -> int:
        return math.prod(self.device_shape)

    @property
    def manual_spec(self) -> PartitionSpec:
        """The part of `spec` that `shard_map` handles."""
        return self._spec(None)

    @property
    def spec(self) -> PartitionSpec:
        return self._spec(self.tensor_axis)

    def axis_in(self, array: jax.Array) -> int:
        """The sharded axis, counted from the front of `array`: the stack, or one layer of it."""
        assert self.axis is not None
        return array.ndim + self.axis

    def pad(self, array: Array) -> Array:
        """True shape to stored shape. A NumPy array stays on the host."""
        if self.by_stage:
            array = _take_rows(array, self.layer_table.ravel())
        return pad_axes(array, self._paddings())

    def unpad(self, array: Array) -> Array:
        return self.layers_in_order(trim_axes(array, self._paddings()))

    def layers_in_order(self, array: Array) -> Array:
        """All stages' rows -> the true layers."""
        if not self.by_stage:
            return array
        return _take_rows(array, np.argsort(self.layer_table.ravel())[-self.shape[0] :])

    @property
    def zero_padding(self) -> dict[int, int]:
        return {} if self.axis is None else {self.axis: self.padding}

    @property
    def tensor_padding(self) -> dict[int, int]:
        axis = self.tensor_axis
        return {} if axis is None else {axis: -self.shape[axis] % self.tensor_size}

    def _paddings(self) -> dict[int, int]:
        return self.zero_padding | self.tensor_padding

    def _spec(self, tensor_axis: int | None) -> PartitionSpec:
        entries: list[Any] = [None] * len(self.shape)
        if self.by_stage:
            entries[0] = PIPE
        if self.axis is not None:
            entries[self.axis] = self.over
        if self.split:
            entries[self.split.axis] = self.split.over
        if tensor_axis is not None:
            entries[tensor_axis] = TENSOR
        while entries and entries[-1] is None:
            entries.pop()
        return PartitionSpec(*entries)


def pad_axes(array: Array, paddings: Mapping[int, int]) -> Array:
    """Appends zeros along axes that count from the end."""
    if not any(paddings.values()):
        return array
    widths = [(0, paddings.get(axis, 0)) for axis in range(-array.ndim, 0)]
    return np.pad(array, widths) if isinstance(array, np.ndarray) else jnp.pad(array, widths)


def trim_axes(array: Array, paddings: Mapping[int, int]) -> Array:
    if not any(paddings.values()):
        return array
    return array[tuple(slice(array.shape[a] - paddings.get(a, 0)) for a in range(-array.ndim, 0))]


def _take_rows(array: Array, rows: np.ndarray) -> Array:
    """Row -1 is zeros."""
    if np.array_equal(rows, np.arange(len(array))):
        return array
    return pad_axes(array, {-array.ndim: int(rows.min() < 0)})[rows]


DTYPES = {"fp32": np.dtype("float32"), "bf16": np.dtype(jnp.bfloat16), "fp16": np.dtype("float16")}
FP32 = DTYPES["fp32"]
# Among so many shards, an all-to-all of 16 bits sends about as much between hosts as a ring of 32,
# or less, wherever the hosts' borders lie. With more, it sends up to 4 times as much.
_MOST_DIRECT = 8


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """One leaf of the user's tree. A ZeRO stage only decides which of its specs are sharded."""

    path: str
    trainable: bool
    dtype: np.dtype  # as the forward pass reads it, and as it is all-gathered
    grad_dtype: np.dtype  # as its gradient accumulates
    reduce_dtype: np.dtype  # as its gradient is summed over devices
    parameter: ShardSpec
    gradient: ShardSpec  # while it accumulates, on the stage that makes it
    optimizer: ShardSpec  # of the master copy and the optimizer state
    # Mesh axes of more than one device.
    zero_over: AxisNames  # those that ZeRO shards it over, from the stage that shards it
    sum_over: AxisNames  # those that its gradient is summed over
    gathers_once: bool = False  # `parameter` is sharded only between steps
    quantised: Quantised | None = None  # if so, `dtype` and the specs are those of its bytes
    is_stack: bool = False  # the model says that its first axis counts layers
    is_exact: bool = False  # an integer, or kept in fp32: never to be rounded
    is_overwritten: bool = False  # state that its gradient replaces, unseen by the optimizer
    is_rounded: bool = False  # trained in bf16 with no master copy, by stochastic rounding
    rounds_sum: bool = False  # its gradient is summed in fp32, and only the total rounded to bf16

    @property
    def term_dtype(self) -> np.dtype:
        """The type in which one micro-batch's gradient travels, if it is summed as it is made."""
        is_direct = self.rounds_sum and 1 < self.gradient.shards <= _MOST_DIRECT
        return self.dtype if is_direct else self.reduce_dtype

    @property
    def lone_dtype(self) -> np.dtype:
        """The type in which the gradient of a lone micro-batch can wait, with nothing lost."""
        if not self.sum_over:  # there is one device, or no other has these experts
            arrives = self.dtype
        elif self.gradient.over and not self.replicas_over:  # it is summed as it is made
            arrives = DTYPES["bf16"] if self.rounds_sum else self.reduce_dtype
        else:
            return self.grad_dtype
        return min(self.grad_dtype, arrives, key=lambda dtype: dtype.itemsize)

    @property
    def true_shape(self) -> tuple[int, ...]:
        shape = self.parameter.shape
        return self.quantised.true_shape(shape) if self.quantised else shape

    @property
    def compute_dtype(self) -> np.dtype:
        return self.quantised.dtype if self.quantised else self.dtype

    @property
    def is_optimized(self) -> bool:
        return self.trainable and not self.is_overwritten

    @property
    def split(self) -> Split | None:
        """The mesh axis that splits it for good. It is in neither `zero_over` nor `sum_over`."""
        return self.parameter.split

    @property
    def scatters_over(self) -> AxisNames:
        """The axes of `sum_over` that ZeRO shards it over: all of those, but for 1-bit workers."""
        return tuple(axis for axis in self.sum_over if axis in self.zero_over)

    @property
    def replicas_over(self) -> AxisNames:
        """The axes of `sum_over` along which devices hold the same shard."""
        return tuple(axis for axis in self.sum_over if axis not in self.zero_over)

    @property
    def reduced(self) -> ShardSpec:
        """The gradient's spec, once it is summed over the devices."""
        return dataclasses.replace(self.optimizer, memory=self.gradient.memory)

    @property
    def has_master(self) -> bool:
        """Whether it has an fp32 copy. A weight that is fp32 already, or rounded, is its own."""
        return self.trainable and self.dtype != FP32 and not self.is_rounded

    def with_specs(self, change: Callable[[ShardSpec], ShardSpec]) -> "ParamSpec":
        names = ("parameter", "gradient", "optimizer")
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in names}
        return dataclasses.replace(self, **changed)

    def on_stage(self) -> "ParamSpec":
        """The spec that a pipeline stage works with, once it has the other stages' parts."""
        parameter, optimizer = (
            dataclasses.replace(spec.without(PIPE), by_stage=self.gradient.by_stage)
            for spec in (self.parameter, self.optimizer)
        )
        parameter = parameter.without(*self.zero_over) if self.gathers_once else parameter
        return dataclasses.replace(self, parameter=parameter, optimizer=optimizer)


def trainable_tree(tree: PyTreeDef, params: Sequence[ParamSpec], leaves: Iterable[Any]) -> PyTree:
    """The user's tree as the optimizer sees it, with None for each leaf that is not trained."""
    pairs = zip(params, leaves, strict=True)
    return tree.unflatten([leaf if param.is_optimized else None for param, leaf in pairs])
