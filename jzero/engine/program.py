"""The compiled functions for one model, optimizer and parameter tree."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Set
from typing import Any, NamedTuple, TypeVar

import jax
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jzero import backend
from jzero.backend import Backend
from jzero.chain.chain import Chain, bind
from jzero.config.schema import Config
from jzero.engine import inference
from jzero.engine.builder import StateBuilder, stored_shapes
from jzero.engine.opt_state import OptimizerState
from jzero.engine.options import compiler_options
from jzero.engine.store import StateStore
from jzero.errors import JzeroError, warn
from jzero.kernels.attention import Choice
from jzero.models import uses
from jzero.models.decoder import Decoder
from jzero.models.lora import warning_of_trained_base
from jzero.models.objectives import built_in
from jzero.offload.swap import SwapSpace
from jzero.optim.phases import Phase
from jzero.paths import PyTree, parts_by_path
from jzero.sharding import tensor_axis
from jzero.sharding.batch import BatchSplit, splits_of
from jzero.sharding.layout import Layout
from jzero.sharding.specify import Rules
from jzero.sharding.state import State
from jzero.step.binding import BoundStep, bind_step
from jzero.step.plan import plan, unrolls_all
from jzero.step.step import Health, eval_step, train_step
from jzero.tracing.annotations import unannotated_chain

T = TypeVar("T")


class Recipe(NamedTuple):
    """What `initialize` was given."""

    chain: Chain
    optimizer: optax.GradientTransformation | None
    config: Config
    mesh: Mesh
    rules: Rules
    swap: SwapSpace | None
    backend: Backend


@jax.tree_util.register_static
class StepId(int):
    """Stands for a `BoundStep` in JAX's caches, which would keep its model alive."""


class Program:
    """A plan, the store of its state, and the step as it is bound to each shape of batch."""

    def __init__(self, recipe: Recipe, shapes: PyTree) -> None:
        chain, optimizer, config, mesh, rules, swap, self.backend = recipe
        with backend.using(self.backend):
            self.plan = plan(chain, optimizer, config, mesh, rules, shapes)
        self.plan.optimizer.warn_of_surprises()
        self.shapes, self.rows = shapes, NamedSharding(mesh, BatchSplit.ROWS.pspec)
        self.store = StateStore(self.plan.layout, stored_shapes(self.plan), swap)
        self.builder = StateBuilder(self.plan, self.store, shapes, self.backend)
        self.opt_state = OptimizerState(self.plan, self.store)
        self.models: list[Decoder] = []  # the built-in ones that a user's loss calls
        self.restored_models: list[Decoder] = []  # and what a checkpoint says, until a step tells
        self._bound: dict[StepId, BoundStep] = {}
        # Each trace gives a new id, so JAX's own rules decide when to bind again.
        ids = map(StepId, itertools.count())
        self._id = jax.jit(lambda batch, settings: next(ids), static_argnums=1)
        self._warned: set[Hashable] = set()
        self._is_unannotated = False

        state, everywhere = self.store.arg_shardings, NamedSharding(mesh, P())
        options = compiler_options(self.backend, config, unrolls_all(self.plan, self.backend))
        jit = functools.partial(jax.jit, static_argnums=2, compiler_options=options)
        # Described devices would drop the memory kinds from these.
        inputs: Any = {} if self.backend.is_described else {"in_shardings": (state, None)}
        outputs = state, everywhere, everywhere
        self.step = jit(self._step, **inputs, out_shardings=outputs, donate_argnums=0)
        self.evaluate = jit(self._evaluate)
        self.apply = jit(self._apply)

    @property
    def layout(self) -> Layout:
        """The plan's layout, with the segments and stages of the latest step that was bound."""
        steps = sorted(self._bound.values(), key=lambda step: step.has_key)
        return steps[-1].layout if steps else self.plan.layout

    @property
    def kernels(self) -> list[Choice]:
        return list(dict.fromkeys(x for step in self._bound.values() for x in step.kernels))

    def find_model(self, given: Decoder | None = None) -> tuple[Decoder | None, str]:
        """The built-in model that is trained, and the start of its parameters' paths."""
        if given is None and (known := built_in(self.plan.chain)):
            return known, ""
        params = {param.path: param for param in self.layout.tensors}
        for model in [given] if given else self.models or self.restored_models:
            shapes = {path: x.shape for path, x in parts_by_path(model.param_shapes())}
            first = next(iter(shapes))
            for start in (path.removesuffix(first) for path in params if path.endswith(first)):
                found = {path: params[start + path] for path in shapes if start + path in params}
                is_it = {path: param.true_shape for path, param in found.items()} == shapes
                if is_it and any(param.trainable for param in found.values()):
                    return model, start
        return None, ""

    def drop_kernels(self, names: Set[str]) -> None:
        kept = tuple(name for name in self.backend.kernels if name not in names)
        self.backend = dataclasses.replace(self.backend, kernels=kept)
        self._bound.clear()

    def despite_annotations(self, attempt: Callable[[], T]) -> T:
        """Runs what traces the model. If that fails, runs it again without the model's annotations.

        Most models have none, and are spared the second trace that it takes to drop them.
        """
        plan = self.plan
        try:
            return attempt()
        except Exception as error:
            is_final = isinstance(error, JzeroError | jax.errors.JaxRuntimeError)
            if is_final or self._is_unannotated or built_in(plan.chain):
                raise
        chain = unannotated_chain(plan.chain)
        segments = bind(chain, self.shapes)
        chunks = dataclasses.replace(plan.partition, segments=segments)
        self.plan, self._is_unannotated = plan._replace(chain=chain, partition=chunks), True
        try:
            return attempt()
        except Exception:
            self.plan, self._is_unannotated = plan, False
            raise

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def phase_of(self, state: State) -> Phase:
        return self.plan.workers.phase_of(state) if self.plan.workers else Phase.EXACT

    def bind(self, batch: PyTree, micro: int, has_key: bool, phase: Phase) -> StepId:
        """Binds the step to batches of this type, unless that is done already."""
        step_id = self._id.eval_shape(
            batch, (micro, has_key, phase, self.backend, self._is_unannotated)
        )
        if step_id not in self._bound:
            found = list[BoundStep]()

            def trace(_: None, batch: PyTree) -> None:
                found.append(bind_step(self.plan, micro, has_key, phase, batch))

            with uses.recording(self.models):
                jax.eval_shape(self._on_shards(trace, P(), P()), None, batch)
            self._bound[step_id] = found[0]
            unfrozen = warning_of_trained_base(self.models, self.layout.tensors)
            for topic, message in (found[0].warnings | unfrozen).items():
                self.warn_once(topic, message)
        return step_id

    def _step(self, state: State, batch: PyTree, step: StepId) -> tuple[State, dict, Health]:
        def run(state: State, batch: PyTree) -> tuple[State, dict, Health]:
            state, metrics, health = train_step(
                self._bound[step], self.store.to_shards(state), batch
            )
            return self.store.from_shards(state), metrics, health

        pspecs = self.store.manual_pspecs
        ordered = functools.partial(backend.ordered, run)
        return self._on_shards(ordered, pspecs, (pspecs, P(), P()))(state, batch)

    def _evaluate(self, state: State, batch: PyTree, step: StepId) -> dict:
        def run(state: State, batch: PyTree) -> dict:
            return eval_step(self._bound[step], self.store.to_shards(state), batch)

        ordered = functools.partial(backend.ordered, run)
        return self._on_shards(ordered, self.store.manual_pspecs, P())(state, batch)

    def _on_shards(self, fn: Callable[..., Any], in_specs: PyTree, out_specs: PyTree) -> Any:
        """Makes `fn(state, batch)` run on each device's shards, which look whole along `tensor`."""
        mesh = self.plan.layout.mesh

        def on_mesh(state: State, batch: PyTree) -> PyTree:
            leaves, tree = jax.tree.flatten(batch)

            def on_device(state: State, leaves: list[jax.Array]) -> PyTree:
                with backend.using(self.backend):
                    return fn(state, jax.tree.unflatten(tree, leaves))

            return jax.shard_map(
                on_device,
                mesh=mesh,
                in_specs=(in_specs, [split.pspec for split in splits_of(batch)]),
                out_specs=out_specs,
                axis_names=frozenset(tensor_axis.manual_axes(mesh)),
                check_vma=False,
            )(state, leaves)

        return on_mesh

    def _apply(self, state: State, batch: PyTree, functions: tuple[Any, Any]) -> PyTree:
        def run(state: State, batch: PyTree) -> PyTree:
            return inference.apply(self.plan, self.store, state, batch, *functions)

        with backend.using(self.backend):
            return backend.ordered(run, state, batch)
