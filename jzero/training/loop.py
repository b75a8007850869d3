"""The training loop behind `jzero train`."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jzero import models
from jzero.checkpoint import series
from jzero.checkpoint.state import snapshot
from jzero.config import batch as batch_rules
from jzero.config.schema import Config
from jzero.engine.engine import Engine, Metrics, initialize
from jzero.engine.state import State
from jzero.errors import ConfigError, warn
from jzero.layout.layout import format_bytes
from jzero.layout.mesh import data_devices, make_mesh
from jzero.models import tokens
from jzero.training import guards, inputs, logs, resume
from jzero.training.saver import Saver

_PROMPT_TOKENS = 16


def train(config: Config, workdir: Path) -> bool:
    """Trains, or goes on from a checkpoint. False means that a signal stopped it, after a save."""
    if config.steps is None:
        raise ConfigError("The length of the run is missing. Set steps, as in --config.steps=100.")
    given, params = inputs.load(config)
    engine = initialize(given.model, config=config)
    size = batch_rules.resolve(config.batch, data_devices(make_mesh(None, config))).size
    assert size is not None
    folder, corpus = workdir / series.IN_WORKDIR, given.corpus

    with guards.locked(workdir):
        state, rows = resume.first_state(folder, engine, params, corpus)
        del params  # the host's copy
        done = int(state.step)
        if done >= config.steps:
            print(f"This run is finished, at step {done}. To train on, raise --config.steps.")
            return True
        _print_text(config, given, size)
        print(engine.layout, flush=True)
        _print_compiled_memory(engine.lower(state, corpus.training_batch(0, size, config.seed)))
        with (
            guards.StopSignals() as stop,
            logs.Logs(workdir, done, config.steps, config.log.every) as log,
            Saver(folder, config.checkpoint) as saver,
        ):
            run = _Run(engine, given, size, done * size if rows is None else rows, log, saver, stop)
            state = run.run(state, config.steps)
    if (done := int(state.step)) < config.steps:
        print(f"Stopped, and saved step {done} in {folder}. The same command resumes.")
        return False
    _print_sample(engine, state, given)
    print(f"Checkpoints are in {folder}")
    print(
        f"Metrics are in {workdir / logs.METRICS}, and for TensorBoard in {workdir / logs.EVENTS}"
    )
    return True


@dataclasses.dataclass
class _Run:
    engine: Engine
    given: inputs.Inputs
    size: int
    rows: int  # read so far, at whatever batch sizes
    log: logs.Logs
    saver: Saver
    stop: guards.StopSignals

    def __post_init__(self) -> None:
        length = self.engine.config.data.length
        self._tokens = self.size * length
        self._flops = self._tokens * self.given.model.flops_per_token(length) / jax.device_count()
        self._clock = time.perf_counter()

    def run(self, state: State, steps: int) -> State:
        config = self.engine.config
        # A step is logged after the next is under way, so the device never waits for the host.
        waiting: list[tuple[int, Metrics]] = []
        try:
            for step in range(int(state.step) + 1, steps + 1):
                batch = self.given.corpus.training_batch(0, self.size, config.seed, self.rows)
                state, metrics = self.engine.step(state, batch)
                self.rows += self.size
                waiting.append((step, metrics))
                if len(waiting) > 1:
                    self._record(*waiting.pop(0))
                if step == steps or (config.log.eval_every and step % config.log.eval_every == 0):
                    self._record(*waiting.pop(), evaluate=state)
                is_last = step == steps or self.stop.received
                if self.saver.is_due(step) or is_last:
                    if waiting:
                        self._record(*waiting.pop())
                    self._save(state)
                if is_last:
                    break
        finally:
            for entry in waiting:
                self._record(*entry)
        return state

    def _save(self, state: State) -> None:
        self.log.sync()
        self.saver.wait()
        data = {"rows": self.rows, "crc32": self.given.corpus.checksum}
        taken, tokenizer = snapshot(self.engine, state), self.given.tokenizer.to_json()
        self.saver.start(dataclasses.replace(taken, data=data, tokenizer=tokenizer))

    def _record(self, step: int, metrics: Metrics, evaluate: State | None = None) -> None:
        record: dict[str, Any] = {"step": step}
        record |= {name: value.item() for name, value in metrics.items() if value is not None}
        seconds = time.perf_counter() - self._clock
        self._clock += seconds
        record["tokens_per_s"] = self._tokens / seconds
        record["tflops_per_device"] = self._flops / seconds / 1e12
        if evaluate is not None:
            record |= self._held_out_loss(evaluate)
            self._clock = time.perf_counter()
        self.log.write(record, seconds)

    def _held_out_loss(self, state: State) -> dict[str, float]:
        limit = self.engine.config.log.eval_batches
        batches = list(self.given.corpus.held_out_batches(self.size, limit))
        losses = [float(self.engine.evaluate(state, batch).loss) for batch in batches]
        counts = [int((tokens.targets_of(batch) != tokens.IGNORED).sum()) for batch in batches]
        return {"eval_loss": float(np.average(losses, weights=counts))} if batches else {}


def _print_text(config: Config, given: inputs.Inputs, size: int) -> None:
    corpus = given.corpus
    print(
        f"Training on {given.text_name}: {corpus.rows.size:,} tokens and {len(corpus.held_out):,} "
        f"held out, in batches of {size} x {config.data.length}"
    )
    if config.data.held_out and len(corpus.held_out) < 2:
        warn("The text is too short to hold any of it out. Raise data.held_out to evaluate.")


def _print_compiled_memory(lowered: jax.stages.Lowered) -> None:
    if (memory := lowered.compile().memory_analysis()) is not None:
        kept = memory.argument_size_in_bytes + memory.output_size_in_bytes
        total = kept - memory.alias_size_in_bytes + memory.temp_size_in_bytes
        print(
            f"With activations, the compiler reports {format_bytes(total)} per device", flush=True
        )


def _print_sample(engine: Engine, state: State, given: inputs.Inputs) -> None:
    config, corpus = engine.config, given.corpus
    start = corpus.held_out if len(corpus.held_out) else corpus.rows[0]
    prompt = start[None, : min(_PROMPT_TOKENS, config.data.length // 2)].astype(np.int32)
    # Positions past data.length were never trained.
    count = min(config.log.sample_tokens, config.data.length - prompt.shape[1])
    if count == 0:
        return

    def sample(params: Any, prompt: jax.Array) -> jax.Array:
        return models.generate(given.model, params, prompt, count, 0.8, jax.random.key(config.seed))

    text = given.tokenizer.decode(np.asarray(engine.apply(state, sample, prompt))[0])
    # The model may write control characters, which a terminal would obey.
    text = "".join(
        c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text
    )
    print(f"Sample, from a prompt of {prompt.shape[1]} tokens:\n{text}\n")
