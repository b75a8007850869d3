"""Everything that the step does differently on one platform or release of JAX, in one record.

An engine chooses its record once, and traces its programs under it. Code in a trace asks
`current()`, and never asks for the platform. So a test can run the GPU's program on a CPU.
The functions at the end apply the workarounds, and do nothing where the record needs none.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import compute_on as _compute_on
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import DTypeLike

from jzero.workarounds import cpu_matmuls, ordering

T = TypeVar("T")
NO_PASSES = "xla_disable_hlo_passes"
# JAX releases name these differently.
compute_on: Any = getattr(_compute_on, "compute_on2", _compute_on.compute_on)
on_one_device: Callable[..., jax.sharding.Sharding] = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


@dataclasses.dataclass(frozen=True)
class Backend:
    """A platform's choices. The defaults are plain JAX, which code outside an engine gets."""

    card: str | None = None  # the kind of GPU
    capability: tuple[int, ...] = (0, 0)  # CUDA's compute capability
    is_described: bool = False  # the devices can compile a program, but not run it
    matmul_precision: str | None = None  # of fp32 operands, by JAX's name
    deterministic: bool = False  # a GPU's kernels give the same bits in every run

    # Choices
    kernels: tuple[str, ...] = ()  # the fused attention kernels to try, fastest first
    interprets_kernels: bool = False  # as plain JAX, which a CPU can run
    overlaps: bool = True  # by default, in a loop over layers that has collectives
    unrolls: bool = False  # short stacks of layers, as far as `Config.unroll` allows
    splits_tick: bool = True  # a pipeline sends after each pass, and not after all of a tick's
    updates_by_layer: bool = False  # also where the optimizer state is on the device
    matmul_multiple: int = 1  # XLA pads a matmul's operands to multiples of this, at each call
    tile: int | None = None  # tokens of a long row that a feed-forward takes at a time
    sent_alone: int = 2**15  # elements. Smaller arrays share a message, at the cost of a copy
    unset: Literal["zeros", "garbage", "nan"] = "zeros"  # what `empty` holds

    # Workarounds for XLA's GPU backend
    host_steers_loops: bool = False  # of unknown length, and branches: see `hlo.waits_for_host`
    bakes_wrong_addresses: bool = False  # into copies from the host
    repeats_matmuls: bool = False

    # Workarounds for XLA's CPU backend
    aborts_on_bf16_sums: bool = False  # under tensor parallelism
    ignores_barriers: bool = False
    allocates_early: bool = False  # it would hold 4 or 5 copies of a tied table, and not 2
    mixes_up_collectives: bool = False  # see workarounds/ordering.py
    copies_what_it_updates: bool = False
    hangs_in_large_callbacks: bool = False
    connects_late: bool = False  # processes, at their first collective and with a short deadline
    hangs_in_cached_programs: bool = False  # of several processes
    reduce_scatters_slowly: bool = False  # Gloo: an all-to-all of as many bytes takes half as long
    has_slow_messages: bool = False  # Gloo: it sends the arrays of one all-reduce one by one
    rearranges_matmuls: bool = False  # these two are for speed: see workarounds/cpu_matmuls.py
    transposes_matmuls: bool = False

    @property
    def kernel_options(self) -> dict[str, Any]:
        """XLA's options that decide which form of a fused kernel runs."""
        return {"xla_gpu_deterministic_ops": True} if self.deterministic else {}

    def workaround_options(
        self, has_tensor_axis: bool, is_offloaded: bool, stacks_residuals: bool
    ) -> dict[str, Any]:
        """XLA's options that switch off what does harm in such a step."""
        is_harmful = {
            "all-reduce-promotion": self.aborts_on_bf16_sums and has_tensor_axis,
            # It overrates the memory of loops and of host arrays, and repeats matmuls to fit.
            "rematerialization": self.repeats_matmuls,
            # It bakes the loop's counter into a copy from the host, whatever index the program
            # makes of it. A backward pass then gets the first layers' arrays for the last.
            "dynamic-slice-annotator": self.bakes_wrong_addresses and is_offloaded,
        }
        passes = ",".join(name for name, applies in is_harmful.items() if applies)
        options: dict[str, Any] = {NO_PASSES: passes} if passes else {}
        # With it, JAX 0.11 runs a matmul twice if its result is both used and saved in a stack.
        no_fusion = {"xla_gpu_enable_dynamic_slice_fusion": False}
        return options | no_fusion if self.repeats_matmuls and stacks_residuals else options


def for_cpu(processes: int = 1) -> Backend:
    release = jax.__version_info__
    return Backend(
        overlaps=False,
        splits_tick=release >= (0, 12),
        updates_by_layer=True,
        tile=1024,
        sent_alone=2**20 if processes > 1 else Backend.sent_alone,  # Gloo takes 1 ms a message
        aborts_on_bf16_sums=True,
        ignores_barriers=release < (0, 11),
        allocates_early=True,
        mixes_up_collectives=release < (0, 12),
        copies_what_it_updates=True,
        hangs_in_large_callbacks=True,
        connects_late=True,
        hangs_in_cached_programs=release >= (0, 11),
        reduce_scatters_slowly=processes > 1,
        has_slow_messages=processes > 1,
        rearranges_matmuls=True,
        transposes_matmuls=release < (0, 12),
    )


def for_gpu(card: str, capability: tuple[int, ...], is_described: bool = False) -> Backend:
    return Backend(
        card=card,
        capability=capability,
        is_described=is_described,
        kernels=("cuDNN", "Triton"),
        unrolls=True,
        matmul_multiple=8,
        tile=8192,  # each tile adds to the weights' gradients, which is cheap beside so many tokens
        unset="garbage",
        host_steers_loops=True,
        repeats_matmuls=True,
        bakes_wrong_addresses=jax.__version_info__ < (0, 11, 2),
    )


def of(device: Any) -> Backend:
    """The record for a device of this process, or for a described one."""
    if device.platform != "gpu":
        return for_cpu(jax.process_count()) if device.platform == "cpu" else Backend()
    # Only NVIDIA's cards have numbers here.
    parts = str(device.compute_capability).split(".")
    capability = tuple(map(int, parts)) if all(map(str.isdigit, parts)) else (0, 0)
    return for_gpu(device.device_kind, capability, "compile_only" in device.client.runtime_type)


_PLAIN = Backend()
_active = jax.make_user_context(_PLAIN)  # it is part of the key by which JAX reuses a trace


def current() -> Backend:
    return _active.value


@contextlib.contextmanager
def using(backend: Backend) -> Iterator[None]:
    """What is traced in here gets these choices."""
    with _active(backend), jax.default_matmul_precision(backend.matmul_precision):
        yield


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """A buffer of which every part is written before it is read. A GPU spends no time on it."""
    # XLA would allocate it whole on each device of `tensor`, the one axis that is left to it.
    is_whole = not jax.sharding.get_abstract_mesh().auto_axes
    if current().unset == "garbage" and is_whole:
        return lax.empty(shape, dtype)
    if current().unset == "nan" and jnp.issubdtype(dtype, jnp.inexact):
        return jnp.full(shape, jnp.nan, dtype)
    return jnp.zeros(shape, dtype)


def ordered(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`, a device's whole step, with its collectives in an order that the CPU can run."""
    return ordering.in_order(fn, *args) if current().mixes_up_collectives else fn(*args)


def in_one_go(fn: Callable[[T], T], operand: T) -> T:
    """`fn(operand)` as one operation, whose temporaries are gone before any later work starts."""
    # A branch that is always taken, which XLA cannot tell.
    return lax.cond(lax.optimization_barrier(True), fn, lambda same: same, operand)


def in_turns(fns: Sequence[Callable[[T], T]], operands: Sequence[T]) -> list[T]:
    """As `in_one_go` for each function and its operand, with each waiting for the one before."""

    def run(fn: Callable[[T], T], operand: T) -> tuple[jax.Array, T]:
        return lax.optimization_barrier(True), fn(operand)

    goes, results = lax.optimization_barrier(True), []
    for fn, operand in zip(fns, operands, strict=True):
        goes, result = lax.cond(goes, functools.partial(run, fn), lambda x: (False, x), operand)
        results.append(result)
    return results


def as_one(fn: Callable[[], T]) -> T:
    """As `in_one_go`, for a function of what it closes over."""
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn))
    return lax.cond(lax.optimization_barrier(True), fn, lambda: zeros)


def layer_backward(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`, a backward pass in a loop, with its matmuls in the backend's fastest form."""
    if not current().rearranges_matmuls:
        return fn(*args)
    return cpu_matmuls.rearranged(fn, *args, transposes=current().transposes_matmuls)


def matmul_sum(shape: tuple[int, ...]) -> cpu_matmuls.MatmulSum:
    """A sum of `a.T @ b` over the rounds of a loop, in the backend's fastest form."""
    return cpu_matmuls.MatmulSum(shape, current().transposes_matmuls)


def large_callback(fn: Callable[..., np.ndarray], like: Any, *args: jax.Array) -> jax.Array:
    """`jax.pure_callback` for large operands."""
    if not current().hangs_in_large_callbacks:
        return jax.pure_callback(fn, like, *args)

    # A pure callback would wait for a copy of them, by threads that may all be in callbacks.
    def on_buffers(_: Any, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = fn(*map(np.asarray, buffers))

    return buffer_callback(on_buffers, like)(*args)
