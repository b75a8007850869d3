"""The public engine. It checks what the user passes, and hands it to the compiled program."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jzero import heap
from jzero.compress.traffic import Traffic, read_traffic
from jzero.config import batch as batch_rules
from jzero.config.schema import Batch
from jzero.engine import batches, generation
from jzero.engine.calibration import calibrated
from jzero.engine.checks import refuse_permutes_within_a_stage, settle_kernels
from jzero.engine.host import (
    as_floats,
    shapes_made_by,
    shapes_of,
    to_host,
    true_shapes,
)
from jzero.engine.options import with_matmuls_of
from jzero.engine.program import Program, Recipe, StepId
from jzero.errors import DivergedError, InputError, JzeroError, warn
from jzero.models import objectives
from jzero.models.decoder import Decoder
from jzero.models.generation import Sampling
from jzero.offload.limits import warn_of_limits
from jzero.optim import phases
from jzero.optim.phases import Phase
from jzero.paths import PyTree, is_function, leaf_paths
from jzero.processes import job
from jzero.sharding import stacking
from jzero.sharding.batch import unwrapped
from jzero.sharding.layout import Layout
from jzero.sharding.mesh import data_devices
from jzero.sharding.pieces import Streamed
from jzero.sharding.specs import ShardSpec
from jzero.sharding.stacking import LeafStacks
from jzero.sharding.state import State, master_params
from jzero.step.non_finite import culprit
from jzero.step.step import Health
from jzero.tracing.annotations import users_mesh_aside


@jax.tree_util.register_pytree_node_class
class Metrics(dict[str, Any]):
    """A dict whose entries are attributes too. Reading a value waits for the device."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no metric {name!r}, only {', '.join(self)}.")
        return self[name]

    def tree_flatten(self) -> tuple[tuple[dict[str, Any]], None]:
        return (dict(self),), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[dict[str, Any]]) -> "Metrics":
        return cls(*children)


class Engine:
    """Trains one model under one layout. Make it with `initialize`."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._mesh = recipe, recipe.mesh
        self.config = config = recipe.config
        self._devices = data_devices(recipe.mesh)
        if config.batch != Batch():
            batch_rules.resolve(config.batch, self._devices)
        self._bound: Program | None = None
        self._health: Health | None = None
        self._evaluates_with_key = False
        self._prepared: set[object] = set()  # the steps whose kernels and collectives are checked

    @property
    def _program(self) -> Program:
        if self._bound is None:
            raise InputError("The engine has not seen the parameters. Call engine.init first.")
        return self._bound

    @property
    def layout(self) -> Layout:
        """Each tensor's specs and the memory per device. Print it."""
        return self._program.layout

    @property
    def kernels(self) -> list[str]:
        """For each kind of attention so far: which kernel runs it, and why no faster one does."""
        return list(map(str, self._program.kernels))

    @users_mesh_aside()
    def init(
        self, params: PyTree | Callable[[jax.Array], PyTree], *, calibration: PyTree = None
    ) -> State:
        """The state before the first step.

        `params` is a tree of arrays, which is copied, or a function of a random key, which runs
        sharded. A tree of `jax.ShapeDtypeStruct` gives a state of shapes, for `lower`.
        With a batch for `calibration`, `precision.frozen` rounds each matrix to suit its inputs.
        """
        job.meet("engine.init")
        params = objectives.completed(self._recipe.chain, params)
        shapes = shapes_made_by(params)
        if self._bound is None or _describe(shapes) != _describe(self._bound.shapes):
            self._bound = Program(self._recipe, shapes)
        program, self._health = self._bound, None
        leaves = [] if is_function(params) else jax.tree.leaves(params)
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            return program.store.shapes
        warn_of_limits(program.layout)
        program.store.require_room()
        if is_function(params):
            if calibration is not None:
                raise InputError("Calibration is for trained weights. Pass arrays, not a function.")
            key, teacher = (
                jax.random.key(self.config.seed),
                objectives.streamed_by(self._recipe.chain),
            )
            return program.builder.start(*program.builder.made(params, key, teacher))
        arrays: Iterable[Any] = (x if isinstance(x, Streamed) else to_host(x) for x in leaves)
        if calibration is not None:
            arrays = calibrated(self._recipe.chain, program.layout, list(arrays), calibration)
        return program.builder.start(*program.store.place_params(arrays))

    @users_mesh_aside()
    def step(self, state: State, batch: PyTree) -> tuple[State, Metrics]:
        """One optimizer step on one global batch. `state` is donated: use the one returned.

        A last batch may have fewer rows than `batch.size`. If the loss or the gradient is not
        finite, the step is skipped; when steps can only be skipped, it raises `DivergedError`.
        """
        job.meet("engine.step")
        batch, rows = self._checked(batch)
        micro = batch_rules.training_micro(self.config.batch, self._devices, rows)
        self._check_state(state)
        phase = self._program.phase_of(state)
        new, metrics, health = self._run(self._program.step, state, batch, micro, True, phase)
        state = self._program.store.from_results(state, new)
        # Waiting for the step before this one keeps the device busy, and still tells whether
        # this one can be fatal. It also bounds the queue, which JAX 0.10's CPU backend needs.
        earlier, self._health = self._health, health
        if health.sightings and metrics["skipped"]:
            warn(f"A step is not finite, and is skipped. {culprit(health.sightings)}")
        if (earlier is None or earlier.last_chance) and health.stuck:
            reason = self._program.plan.scaler.why_stuck()
            raise DivergedError(f"Training stopped at step {int(state.step)}: {reason}", state)
        heap.between_steps()
        return state, Metrics(metrics)

    @users_mesh_aside()
    def lower(
        self,
        state: State,
        batch: PyTree,
        phase: str | None = None,
        *,
        apply: Callable[[PyTree, PyTree], PyTree] | None = None,
    ) -> jax.stages.Lowered:
        """The program of `step`, for its HLO or `.compile().memory_analysis()`. Shapes suffice.

        For a 1-bit optimizer, `phase` names another phase than the state's, such as "momentum".
        With `apply`, it is the program of `Engine.apply` for that function.
        """
        if apply is not None:
            args = self._apply_args(state, batch, batches.shapes)
            return self._program.apply.lower(*args, (apply, None))
        return self._program.despite_annotations(lambda: self._traced(state, batch, phase).lower())

    def _settle_kernels(self, state: State, batch: PyTree) -> None:
        """Agrees on kernels with the other processes, before they compile what `lower` gives."""
        settle = functools.partial(
            settle_kernels, self._program, lambda: self._bound_step(state, batch)
        )
        self._program.despite_annotations(settle)

    @users_mesh_aside()
    def traffic(self, state: State, batch: PyTree, phase: str | None = None) -> Traffic:
        """The bytes that a device sends in `step`, read from the program that `lower` gives."""
        traced = self._program.despite_annotations(lambda: self._traced(state, batch, phase))
        return read_traffic(traced, self._mesh, self.config.compress.host_size)

    def _traced(self, state: State, batch: PyTree, phase: str | None) -> jax.stages.Traced:
        batch, step = self._bound_step(state, batch, phase)
        return self._program.step.trace(self._program.store.to_args(state), batch, step)

    def _bound_step(
        self, state: State, batch: PyTree, phase: str | None = None
    ) -> tuple[PyTree, StepId]:
        """The batch's shapes, and the training step for them."""
        batch, rows = self._checked(batch)
        micro = batch_rules.training_micro(self.config.batch, self._devices, rows)
        self._check_state(state)
        program, settings = self._program, self.config.optimizer
        chosen = phases.named(settings, phase) if phase else program.phase_of(state)
        batch = batches.shapes(batch, program.rows)
        return batch, program.bind(batch, micro, True, chosen)

    @users_mesh_aside()
    def evaluate(self, state: State, batch: PyTree) -> Metrics:
        """`loss` and `aux` of a batch of any size that the devices divide. The key is None."""
        job.meet("engine.evaluate")
        batch, rows = self._checked(batch)
        micro = batch_rules.fitting_micro(self.config.batch, self._devices, rows)
        self._check_state(state)
        args = (self._program.evaluate, state, batch, micro)
        try:
            metrics = self._run(*args, self._evaluates_with_key)
        except (TypeError, ValueError, AttributeError) as error:
            if self._evaluates_with_key or isinstance(error, JzeroError):
                raise
            metrics = self._run(*args, True)
            self._evaluates_with_key = True
            warn(
                "The loss fails with key=None, so `evaluate` passes a key and dropout stays on. "
                "To switch it off, skip dropout when key is None."
            )
        self._program.store.settle(state, metrics)
        return Metrics(jax.block_until_ready(metrics))

    @users_mesh_aside()
    def apply(
        self,
        state: State,
        fn: Callable[[PyTree, PyTree], PyTree],
        batch: PyTree,
        *,
        weights: Callable[[PyTree, PyTree], PyTree] | None = None,
    ) -> PyTree:
        """`fn(params, batch)` on the compute-type weights, which it gathers layer by layer.

        `weights(params, opt_state)` gives others to use, such as an average that the optimizer
        keeps. It compiles once for each function object, so define them outside your loop.
        """
        job.meet("engine.apply")
        args = self._apply_args(state, batch, batches.place)
        outputs = self._program.apply(*args, (fn, weights))
        self._program.store.settle(state, outputs)
        return jax.block_until_ready(outputs)

    def generate(
        self,
        state: State,
        prompts: Sequence[Sequence[int]],
        new_tokens: int,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: int | Sequence[int] | None = None,
        key: jax.Array | None = None,
        *,
        model: Decoder | None = None,
    ) -> list[list[int]]:
        """For each prompt, up to `new_tokens` more tokens, from the weights as they are stored.

        Args:
            prompts: lists of token ids, of any lengths.
            temperature: 0 takes the likeliest token. A higher one samples, and needs `key`.
            stop: the tokens that end an answer, as its last. Default: the model's end tokens.
            model: under your own loss, the built-in model that it calls. Once a step has run,
                the engine knows the one that is trained.
        """
        self._check_state(state)
        model, path = self._program.find_model(model)
        if model is None:
            raise InputError(
                "`generate` finds no built-in model in the parameters. If your loss calls one, "
                "pass it as model=. For any other model, sample inside engine.apply."
            )
        settings = Sampling(temperature, top_k, top_p), generation.stop_tokens(model, stop)
        request = generation.Request(model, tuple(path.split("/")[:-1]), new_tokens, *settings)
        apply = functools.partial(self.apply, state)
        return generation.generate(apply, request, prompts, key, self._devices)

    def _apply_args(self, state: State, batch: PyTree, place: Callable[..., PyTree]) -> tuple:
        self._check_state(state)
        batch, rows = batches.checked(batch)
        self._recipe.chain.check_batch(unwrapped(batch), for_loss=False)
        splits = rows % self._devices == 0
        sharding = self._program.rows if splits else NamedSharding(self._mesh, PartitionSpec())
        return self._program.store.to_args(state), place(batch, sharding)

    @users_mesh_aside()
    def params(self, state: State) -> PyTree:
        """The user's tree with the master weights, as NumPy arrays on the host."""
        job.meet("engine.params")
        self._check_state(state)
        specs = master_params(self._program.store.leaf_specs)
        leaves = _leaves_on_host(master_params(state), self.layout.leaf_stacks, specs)
        params = self.layout.tree.unflatten(map(as_floats, leaves, self.layout.tensors))
        chain = self._recipe.chain
        return chain.own(params) if isinstance(chain, objectives.Objective) else params

    @users_mesh_aside()
    def optimizer_state(self, state: State, fn: Callable[[PyTree], PyTree] | None = None) -> PyTree:
        """The optimizer's state as optax made it, as NumPy arrays on the host.

        With `fn`, only `fn(opt_state)` comes to the host. It runs where the state is.
        """
        job.meet("engine.optimizer_state")
        self._check_state(state)
        if fn is not None:
            return self._program.opt_state.read(state, with_matmuls_of(self._program.backend, fn))
        specs = self._program.store.leaf_specs.opt_state
        leaves = _leaves_on_host(state.opt_state, self.layout.opt_state_stacks, specs)
        return self._program.plan.optimizer.unflatten(leaves)

    @users_mesh_aside()
    def edit_optimizer_state(self, state: State, fn: Callable[[PyTree], PyTree]) -> State:
        """Replaces the optimizer's state with `fn(opt_state)`, run where that state is."""
        job.meet("engine.edit_optimizer_state")
        self._check_state(state)
        return self._program.opt_state.edited(state, with_matmuls_of(self._program.backend, fn))

    @users_mesh_aside()
    def edit(self, state: State, fn: Callable[[PyTree], PyTree]) -> State:
        """Replaces the parameters with `fn(params)`, run sharded. The optimizer state stays.

        It compiles once for as long as `fn` computes the same.
        """
        job.meet("engine.edit")
        self._check_state(state)
        program = self._program

        def checked(params: PyTree) -> PyTree:
            params = fn(params)
            _require_same_tree(shapes_of(params), program.shapes)
            return params

        state, lost = program.builder.edited(checked, state)
        if lost:
            form = next(x.quantised for x in self.layout.tensors if x.path == lost[0])
            stored_in = form.kind if form else self.config.precision.dtype
            program.warn_once(
                "edit",
                f"`edit` changes {len(lost)} frozen or bf16 parameters, such as {lost[0]!r}, by "
                f"less than {stored_in} can hold, so most of the change is "
                "rounded away. Name them in precision.keep_fp32.",
            )
        return state

    def _checked(self, batch: PyTree) -> tuple[PyTree, int]:
        batch, rows = batches.checked(batch)
        self._recipe.chain.check_batch(unwrapped(batch))
        return batch, rows

    def _run(
        self,
        compiled: jax.stages.Wrapped,
        state: State,
        batch: PyTree,
        micro: int,
        has_key: bool,
        phase: Phase = Phase.EXACT,
    ) -> PyTree:
        program = self._program
        batch = batches.place(batch, program.rows)
        args = program.store.to_args(state), batch
        bind = functools.partial(program.bind, batch, micro, has_key, phase)

        def attempt() -> PyTree:
            if (compiled, step := bind()) not in self._prepared:
                settle_kernels(program, bind)
                step = bind()
                if self.config.pipeline.stages > 1 and self.config.mesh.tensor > 1:
                    refuse_permutes_within_a_stage(compiled.lower(*args, step))
                self._prepared.add((compiled, step))
            return compiled(*args, step)

        return program.despite_annotations(attempt)

    def _check_state(self, state: State) -> None:
        specs = self._program.store.specs
        structure: Any = jax.tree.structure(state)
        if structure != jax.tree.structure(specs) or not self._program.store.has_kept(state):
            raise InputError(
                "`state` is not a state of this engine. Pass what its init or step returned; "
                "to move weights between engines, use new.init(old.params(state))."
            )
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in (state.step, *state.weights)):
            raise InputError(
                "This state was donated to an earlier step. "
                "Go on with the one it returned: state, metrics = engine.step(state, batch)."
            )


def _leaves_on_host(
    arrays: Sequence[Any], stacks: LeafStacks, specs: Sequence[ShardSpec]
) -> list[Any]:
    on_host = jax.tree.map(to_host, arrays)
    return true_shapes(stacking.split(on_host, stacks, operator.getitem), specs)


def _describe(shapes: PyTree) -> tuple[Any, dict[str, str]]:
    types = (f"{np.dtype(x.dtype)}{list(x.shape)}" for x in jax.tree.leaves(shapes))
    return jax.tree.structure(shapes), dict(zip(leaf_paths(shapes), types, strict=True))


def _require_same_tree(found: PyTree, expected: PyTree) -> None:
    (found_tree, new), (expected_tree, old) = _describe(found), _describe(expected)
    changes = [
        f"{path!r} went from {old.get(path, 'nothing')} to {new.get(path, 'nothing')}"
        for path in old | new
        if old.get(path) != new.get(path)
    ]
    if changes or found_tree != expected_tree:
        change = "; ".join(changes[:3]) or "its containers changed"
        raise InputError(
            f"`edit` must return the tree that it got, but {change}. "
            "For other shapes, call engine.init on the new parameters."
        )
