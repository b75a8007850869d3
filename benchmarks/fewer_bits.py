"""The loss that fewer bits cost: two small models on the bytes of a text, in bf16.

python benchmarks/fewer_bits.py TEXT [--seeds 3] [--only NAME ...] [--model NAME] [--cache FILE]

It exits with an error if a setting's held-out loss, averaged over the seeds, is over 1% above full
width's. The rate and the schedule are those of `convergence.py`, found for its GPT-2 in fp32.
Nothing was tuned on the Llama. Runs that the cache holds are not repeated. After ± comes the
standard error of the differences, seed by seed.
"""

import argparse
import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
from convergence import ADAM, COMMON, LENGTH, batches_of
from convergence import MODEL as GPT2

import jzero

STEPS, LORA_STEPS, ROWS, HELD_OUT = 1800, 200, 16, 64  # the last counts batches
RANK, MOST = 8, 0.01
LLAMA = jzero.models.Llama(
    vocab_size=256, max_length=LENGTH, width=64, layers=2, heads=4, hidden=192
)
MODELS = {"GPT-2": GPT2, "Llama": LLAMA}
FULL, LORA = "full width", "LoRA"


@dataclasses.dataclass(frozen=True)
class Run:
    """Settings, and the run that they are compared with."""

    baseline: str | None = FULL
    precision: dict = dataclasses.field(default_factory=dict)
    optimizer: dict = dataclasses.field(default_factory=dict)


RUNS = {
    FULL: Run(None),
    "fp8": Run(precision={"matmul": "fp8"}),
    "bf16 moments": Run(optimizer={"state_dtype": "bf16"}),
    "int8 moments": Run(optimizer={"state_dtype": "int8"}),
    "bf16 masters": Run(precision={"master": "bf16"}),
    # These go on from the full-width run's weights.
    LORA: Run(None),
    "int8 base": Run(LORA, {"frozen": "int8"}),
    "nf4 base": Run(LORA, {"frozen": "nf4"}),
}


class Trainer:
    """Trains one model. A seed decides the first weights and the rows. No row comes twice."""

    def __init__(self, model, text):
        self._model, self._text = model, text
        self._engine, self._trained = functools.cache(self._engine), functools.cache(self._trained)

    def held_out_loss(self, name, seed):
        """As the engine evaluates it, so with the setting's own arithmetic."""
        engine, state = self._trained(name, seed)
        return float(engine.evaluate(state, {"input_ids": np.vstack(self._rows(seed)[2])}).loss)

    def _rows(self, seed):
        rows = batches_of(self._text, seed, STEPS + LORA_STEPS + HELD_OUT, ROWS)
        return np.split(rows, [STEPS, STEPS + LORA_STEPS])

    def _engine(self, name, model, steps):
        run = RUNS[name]
        config = jzero.Config(
            **COMMON | {"steps": steps},
            optimizer=ADAM | run.optimizer,
            precision={"dtype": "bf16"} | run.precision,
        )
        return jzero.initialize(model, config=config, devices=1)

    def _trained(self, name, seed):
        model, (rows, lora_rows, _) = self._model, self._rows(seed)
        params = model.init(jax.random.key(seed))
        if LORA in (name, RUNS[name].baseline):
            engine, state = self._trained(FULL, seed)
            model, params = jzero.models.with_lora(model, engine.params(state), RANK, seed=seed)
            rows = lora_rows
        engine = self._engine(name, model, len(rows))
        state = engine.init(params)
        for ids in rows:
            state, _ = engine.step(state, {"input_ids": ids})
        return engine, state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--cache", type=Path)
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("Ask for 1 seed or more.")
    jax.config.update("jax_platforms", "cpu")
    done = json.loads(args.cache.read_text()) if args.cache and args.cache.exists() else {}
    wanted, missed = {*args.only, *(RUNS[name].baseline for name in args.only)}, []
    for title in args.model:
        trainer, found = Trainer(MODELS[title], args.text), {}
        for name in filter(wanted.__contains__, RUNS):
            losses = done.setdefault(label := f"{title}, {name}", [])
            losses += [trainer.held_out_loss(name, seed) for seed in range(len(losses), args.seeds)]
            if args.cache:
                args.cache.write_text(json.dumps(done))
            found[name] = own = np.array(losses[: args.seeds])
            line = f"{label:22}{own.mean():.4f}  ({', '.join(f'{x:.4f}' for x in own)})"
            if baseline := RUNS[name].baseline:
                loses = (own - found[baseline]) / found[baseline].mean()
                error = f" ± {loses.std(ddof=1) / len(own) ** 0.5:.2%}" if len(own) > 1 else ""
                line += f"  {loses.mean():+.2%}{error} against {baseline}"
                missed += [] if loses.mean() <= MOST else [label]
            print(line, flush=True)
    if missed:
        raise SystemExit(f"These lose over {MOST:.0%}: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
