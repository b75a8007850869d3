"""Decides each parameter's spec, from the config, the mesh and what the model says of itself."""

import dataclasses
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jzero.config.schema import Config
from jzero.errors import ConfigError, InputError, suggest, warn
from jzero.optim.stacks import named_axes, require_matches
from jzero.paths import PyTree, expert_axes, is_function, leaf_paths, matches
from jzero.sharding import axes
from jzero.sharding.axes import EXPERT, PIPE, TENSOR
from jzero.sharding.quantised import BLOCK, SHORTEST_SIDE, Quantised, block_axis
from jzero.sharding.specs import DTYPES, FP32, LayersByStage, ParamSpec, ShardSpec, Split

TensorRule = Callable[[str], PartitionSpec | None]
Frozen = PyTree | Callable[[str], bool] | None


class Rules(NamedTuple):
    """What the user and the model say of the parameters. All but two are as in `Chain`."""

    frozen: Frozen = None
    tensor_rule: TensorRule | None = None
    untrained: Container[str] = ()
    state: Container[str] = ()
    param_splits: Mapping[str, PartitionSpec] = {}
    in_fp32: tuple[str, ...] = ()
    unquantised: Container[str] = ()


def specify(
    shapes: PyTree,
    rules: Rules,
    config: Config,
    sizes: Mapping[str, int],
    stacks: Mapping[int, LayersByStage | None] | None,
    stores_by_layer: bool = True,
) -> tuple[ParamSpec, ...]:
    """A spec for each leaf of `shapes`, on a mesh of these `sizes`.

    `stacks` has the leaves whose first axis counts layers, and the layers that each stage runs.
    None says that only a batch will tell which leaves are stacks. Unless `stores_by_layer`, a
    stage has its layers only within a step.
    """
    guesses_stacks, stacks = stacks is None, stacks or {}
    leaves, paths = jax.tree.leaves(shapes), leaf_paths(shapes)
    precision, stage = config.precision, config.zero.stage
    globs = [(key, x) for key in ("keep_fp32", "fp8_exclude") for x in getattr(precision, key)]
    for key, pattern in globs:
        if not any(matches(path, pattern) for path in paths):
            names = dict.fromkeys(name for path in paths for name in path.split("/"))
            raise ConfigError(
                f"precision.{key} has {pattern!r}, which matches no parameter. "
                + suggest(pattern, names)
            )

    experts = expert_axes(shapes, [i in stacks for i in range(len(leaves))])
    if sizes[EXPERT] > 1 and set(experts) == {None} and not rules.param_splits:
        raise ConfigError(
            f"mesh.expert is {sizes[EXPERT]}, but the model has no experts. Leave it out, or keep "
            'the weights of jzero.experts under a key named "experts", as [experts, in, out]. '
            f"The paths look like {paths[:3]}."
        )

    require_matches(config.optimizer, paths)
    named = named_axes(config.optimizer, {p: x.shape for p, x in zip(paths, leaves, strict=True)})

    in_fp32 = (*precision.keep_fp32, *rules.in_fp32)

    def spec_of(index: int, is_frozen: bool) -> ParamSpec:
        leaf, path = leaves[index], paths[index]
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        keep_fp32 = path in rules.state or any(matches(path, p) for p in in_fp32)
        dtype = leaf.dtype if not is_float else FP32 if keep_fp32 else DTYPES[precision.dtype]
        by_stage = stacks.get(index)
        whole = ShardSpec(leaf.shape, index in stacks, by_stage if stores_by_layer else None)
        if rules.tensor_rule and sizes[TENSOR] > 1:
            whole = _over_tensor(whole, path, rules.tensor_rule(path), sizes[TENSOR])
        if path in rules.param_splits:
            whole = _split_for_good(whole, path, rules.param_splits[path], sizes)
        if sizes[EXPERT] > 1 and (axis := experts[index]) is not None:
            whole = _over_experts(whole, path, axis - len(leaf.shape), sizes[EXPERT])
        trainable = is_float and not is_frozen and path not in rules.untrained
        quantised = None
        is_exempt = trainable or keep_fp32 or not is_float or path in rules.unquantised
        if precision.frozen and not is_exempt:
            leading = whole.stacked if (axis := experts[index]) is None else axis + 1
            if axis := block_axis(path, leaf.shape[leading:]):
                quantised = Quantised.of(precision.frozen, axis, leaf.shape, dtype)
                (whole, quantised), dtype = _as_bytes(whole, quantised), np.dtype("uint8")
        taken = whole.split.over if whole.split else None
        sum_over = tuple(axis for axis in axes.data_axes() if sizes[axis] > 1 and axis != taken)
        zero_over = tuple(axis for axis in axes.zero_axes() if axis in sum_over)
        # What the stages do not split by layer, they shard like one more axis of ZeRO's.
        over = {axis: sizes[axis] for axis in (*zero_over, *[PIPE] * (not whole.by_stage))}
        sharded = whole.sharded(over)
        if guesses_stacks:
            sharded = _guessed(whole, over, named.get(path), config.optimizer.is_one_bit)
        replicated = sharded.without(*zero_over)
        gradient = (sharded if stage >= 2 else replicated).without(PIPE)
        if PIPE in sharded.over:
            gradient = dataclasses.replace(gradient, by_stage=by_stage)
        is_zero_3 = stage >= 3 and sharded.layer_size >= config.zero.keep_whole_below
        # It travels to its stages in any case. Gathered in the update, it would be whole on all.
        gathers_once = trainable and stage >= 1 and PIPE in sharded.over and not is_zero_3
        rounds_sum = trainable and dtype != FP32 and _sums_in_fp32(config)
        reduce_dtype = DTYPES[precision.reduce_dtype] if precision.reduce_dtype else dtype
        return ParamSpec(
            path=path,
            trainable=trainable,
            dtype=dtype,
            grad_dtype=FP32 if keep_fp32 else DTYPES[precision.grad_dtype],
            reduce_dtype=FP32 if rounds_sum else reduce_dtype,
            parameter=sharded if is_zero_3 or gathers_once else replicated,
            gradient=gradient,
            optimizer=sharded if stage >= 1 else replicated,
            zero_over=zero_over,
            sum_over=sum_over,
            gathers_once=gathers_once,
            quantised=quantised,
            is_stack=index in stacks,
            is_exact=keep_fp32 or not is_float or bool(quantised),
            is_rounded=trainable and precision.master == "bf16" and not keep_fp32,
            rounds_sum=rounds_sum,
        )

    params = tuple(spec_of(i, flag) for i, flag in enumerate(frozen_flags(rules.frozen, shapes)))
    if not any(param.trainable for param in params):
        raise InputError(
            f"None of the {len(params)} parameters can be trained: each is frozen or holds "
            "integers. Pass at least one float array that `frozen` leaves out."
        )
    if precision.frozen and not any(param.quantised for param in params):
        raise ConfigError(
            f"precision.frozen={precision.frozen} finds no frozen matrix. Use LoRA or pass "
            "`frozen` to initialize, or leave it out. It passes over embeddings, heads, routers "
            f"and any matrix with a side under {SHORTEST_SIDE}."
        )
    if sizes[TENSOR] > 1 and not any(param.parameter.tensor_axis for param in params):
        raise ConfigError(
            f"mesh.tensor is {sizes[TENSOR]}, but no parameter is split over it. Pass "
            f"initialize a tensor_rule that maps the paths of matrices to PartitionSpecs. "
            f"The paths look like {paths[:3]}."
        )
    return params


def rounds_coarsely(config: Config) -> bool:
    """Whether a setting magnifies any difference in the last bit of a 16-bit value."""
    precision, moments = config.precision, config.optimizer.state_dtype
    return precision.matmul == "fp8" or precision.master == "bf16" or moments == "int8"


def _sums_in_fp32(config: Config) -> bool:
    precision = config.precision
    # These make the sum depend on the layout in any case, so the wider messages would buy nothing.
    is_compressed = config.compress.gradients != "none" or config.optimizer.is_one_bit
    is_noisy = is_compressed or precision.grad_dtype != "fp32"
    return rounds_coarsely(config) and not is_noisy and precision.reduce_dtype is None


def _as_bytes(spec: ShardSpec, form: Quantised) -> tuple[ShardSpec, Quantised]:
    """The spec of a quantised leaf's bytes, before ZeRO shards them."""
    if spec.tensor_axis and form.lengths.get(spec.tensor_axis, 0) % (BLOCK * spec.tensor_size):
        form = dataclasses.replace(form, resplit=spec.tensor_axis)
        spec = dataclasses.replace(spec, tensor_axis=-1)
    return dataclasses.replace(spec, shape=form.stored_shape(spec.shape)), form


def _guessed(
    spec: ShardSpec, over: Mapping[str, int], layer_axis: int | None, is_one_bit: bool
) -> ShardSpec:
    """Shards a plain loss function's leaf, and spares the axis that may count its layers."""
    shape = spec.shape
    if layer_axis == 0 and -len(shape) not in (spec.tensor_axis, spec.split and spec.split.axis):
        return dataclasses.replace(spec, stacked=True).sharded(over)
    spec = _in_rows_if_free(spec, over) if layer_axis is None else spec
    sharded = spec.sharded(over)
    # Scans that do not use the first axis mostly use the second. But a 1-bit optimizer's saved
    # buffers are valid only for the axis that they were sharded along.
    may_be_second = len(shape) > 2 and shape[1] < shape[0] and not is_one_bit
    if 0 in shape or not (axis := layer_axis or int(may_be_second)):
        return sharded
    others = dataclasses.replace(spec, shape=(*shape[:axis], 1, *shape[axis + 1 :])).sharded(over)
    others = dataclasses.replace(others, shape=shape)
    return others if others.elements_per_device <= sharded.elements_per_device else sharded


def _in_rows_if_free(spec: ShardSpec, over: Mapping[str, int]) -> ShardSpec:
    """Stores what looks like a stack of matrices in rows, in case the model loops over it."""
    shape, rows = spec.shape, dataclasses.replace(spec, stacked=True)
    if spec.split and spec.tensor_axis != -len(shape):  # any axis before the experts' counts layers
        return rows if spec.split.axis > -len(shape) else spec
    if len(shape) < 3 or shape[0] < 2 or spec.tensor_axis == -len(shape):
        return spec
    if rows.layer_size < max(2**10, 16 * shape[0]):  # the update takes a round for each row
        return spec
    as_rows, as_one = (each.sharded(over).elements_per_device for each in (rows, spec))
    return rows if as_rows <= 1.125 * as_one else spec


def _over_tensor(spec: ShardSpec, path: str, pspec: object, size: int) -> ShardSpec:
    """Applies what `tensor_rule` gave, which describes one layer of a stack."""
    if pspec is None:
        return spec
    shape = spec.shape[spec.stacked :]
    if not (
        isinstance(pspec, PartitionSpec) and len(pspec) <= len(shape) and {*pspec} <= {None, TENSOR}
    ):
        raise ConfigError(
            f"tensor_rule gives {pspec!r} for {path!r}, whose layers have the shape {shape}. "
            "Return None, or a PartitionSpec of at most that rank that names only 'tensor'."
        )
    if TENSOR not in pspec or 0 in shape:
        return spec
    axis = list(pspec).index(TENSOR) - len(shape)
    return dataclasses.replace(spec, tensor_axis=axis, tensor_size=size)


def _over_experts(spec: ShardSpec, path: str, axis: int, size: int) -> ShardSpec:
    if (count := spec.shape[axis]) % size:
        fitting = (str(n) for n in range(1, count + 1) if count % n == 0)
        raise ConfigError(
            f"mesh.expert={size} does not divide the {count} experts of {path!r}. "
            f"Use one of {', '.join(fitting)}."
        )
    if axis == spec.tensor_axis:
        raise ConfigError(
            f"tensor_rule splits the experts' axis of {path!r}, as mesh.expert does. "
            "Split one of its other axes."
        )
    return dataclasses.replace(spec, split=Split(axis, EXPERT, size))


def _split_for_good(
    spec: ShardSpec, path: str, pspec: PartitionSpec, sizes: Mapping[str, int]
) -> ShardSpec:
    shape = spec.shape[spec.stacked :]
    ((axis, over),) = ((i - len(shape), name) for i, name in enumerate(pspec) if name)
    if sizes[over] == 1:
        return spec
    if shape[axis] % sizes[over] or axis == spec.tensor_axis:
        raise ConfigError(
            f"The model splits {path!r} of the shape {shape} as {pspec}, over {sizes[over]} "
            "devices. Use a number that divides that axis, and leave the axis out of tensor_rule."
        )
    return dataclasses.replace(spec, split=Split(axis, over, sizes[over]))


def frozen_flags(frozen: Frozen, shapes: PyTree) -> list[bool]:
    paths = leaf_paths(shapes)
    if frozen is None:
        return [False] * len(paths)
    if is_function(frozen):
        flags = [bool(frozen(path)) for path in paths]
        if not any(flags):
            warn(f"`frozen` is true of no parameter. Their paths look like {paths[:3]}.")
        return flags
    fix = "Pass a tree of booleans like the parameters, or a function of a path such as 'a/b'."
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(frozen, shapes))
    except ValueError as cause:
        raise InputError(f"`frozen` does not match the parameters: {cause}\n{fix}") from cause
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise InputError(f"`frozen` is {frozen!r:.80}. {fix}")
    return [bool(flag) for flag in flags]
