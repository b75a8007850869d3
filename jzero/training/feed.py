"""The batches of a run, from the data that its config names."""

import contextlib
import itertools
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from jzero.config.schema import Config
from jzero.data import order, sources
from jzero.data.pairs import SIDES, PairRows
from jzero.data.tokenizer import Tokenizer
from jzero.data.tokens import IGNORED, Batch, Rows, stack, with_padding_masked
from jzero.errors import ConfigError, InputError, warn
from jzero.text import read_text

_SAMPLE_CHARS = 200  # of each stretch of the masked sample


class Feed:
    """A run's data loader, for global batches of `size` rows.

    The padding of chats has no loss and is not attended to, so only a router needs `masks_padding`.
    """

    def __init__(
        self, config: Config, tokenizer: Tokenizer, size: int, masks_padding: bool = False
    ) -> None:
        data = config.data
        if config.steps is None and data.epochs is None:
            raise ConfigError(
                "The length of the run is missing. Set steps, as in --config.steps=100, "
                "or data.epochs."
            )
        if data.chat_template is not None:
            named = tokenizer.chat_templates.get(data.chat_template)
            tokenizer.use_chat_template(named or read_text(data.chat_template))
        self._config, self._tokenizer, self.size = config, tokenizer, size
        self._masks_padding = masks_padding
        self._sources, self._apart = sources.load(
            data, tokenizer, config.seed, config.objective.name == "dpo"
        )
        self._training = [source.training for source in self._sources]
        self._evaluated = [self._apart] if self._apart else self._sources
        self._held_out = [source.held_out for source in self._evaluated]
        self._are_tokens = isinstance(self._training[0], Rows | PairRows)
        self._are_pairs = isinstance(self._training[0], PairRows)
        self._chats = [r for r in self._training if self._are_tokens and "labels" in r.keys]
        self.has_chats = bool(self._chats)  # or prompts with their answers
        self._epoch = sum(map(len, self._training))
        weights = data.weights or list(map(len, self._training))
        self._shares = [weight / sum(weights) for weight in weights]

        # Rounded first, since 1.1 * 100 is a little over 110.
        self._epoch_steps = data.epochs and math.ceil(round(data.epochs * self._epoch, 6) / size)
        self.steps = int(min(filter(None, [config.steps, self._epoch_steps]), default=1))
        content = [[source.crc32, len(source.training)] for source in self._sources]
        self.checksum = zlib.crc32(json.dumps([content, data.weights]).encode())
        if config.log.early_stopping and not self._held_out_counts().any():
            raise ConfigError(
                "log.early_stopping goes by the held-out loss, but no rows are held out. "
                "Raise data.held_out, or set data.held_out_path."
            )
        if (data.held_out or self._apart) and not self._held_out_counts().any():
            fix = "Give data.held_out_path more" if self._apart else "Raise data.held_out"
            warn(f"The data is too short to hold any of it out. {fix} to evaluate.")

    def require_vocabulary(self, size: int) -> None:
        if not self._are_tokens:
            return
        known = self._tokenizer.vocab_size
        for source in filter(None, [*self._sources, self._apart]):
            highest = max(rows.tokens.highest for rows in (source.training, source.held_out))
            is_known = highest < known
            shown = f" ({self._tokenizer.decode(np.array([highest]), True)!r})" if is_known else ""
            if highest >= size:
                raise InputError(
                    f"{source.name} has the token {highest}{shown}, beyond the model's vocabulary "
                    f"of {size}. {self._to_fit(max(known, highest + 1))}"
                )
            if not is_known:
                warn(
                    f"{source.name} has the token {highest}, but the tokenizer only {known}. For "
                    "samples and export, set data.tokenizer to the one that made the file."
                )

    def _to_fit(self, needed: int) -> str:
        """How to make the data fit the model's vocabulary, by settings that this run accepts."""
        if self._config.model.pretrained:
            return (
                "Set data.tokenizer=None for the model's own, and make any token file with it. "
                f"Or grow the embedding, with model.vocab_size={needed}."
            )
        if self._config.model.factory:
            return f"Have model.factory make a model with at least {needed} tokens."
        return (
            "Set data.tokenizer to the one that fits both, or "
            f"model.vocab_size to at least {needed}."
        )

    def describe(self) -> str:
        data = self._config.data
        lines = [
            f"Training on {source.name}{f' for {share:.1%} of the rows' * (share < 1)}: "
            f"{source.summary}"
            for source, share in zip(self._sources, self._shares, strict=True)
        ]
        if self._apart is not None:
            lines.append(f"Evaluating on {self._apart.name}: {self._apart.summary}")
        shape = f"{self.size} x {data.length}" if self._are_tokens else self.size
        epochs = self.steps * self.size / self._epoch
        lines.append(f"{self.steps:,} batches of {shape} make {epochs:,.2f} epochs")
        if self._epoch_steps and self.steps < self._epoch_steps:
            lines[-1] += f". For all of data.epochs={data.epochs:g}, set --config.steps=None"
        if self.has_chats:
            lines.append("The first record, as the model sees it. Only the answers have a loss:")
            first = self._chats[0][0]
            for name, row in (first if self._are_pairs else {"answer": first}).items():
                lines += self._masked_sample(row, name)
        return "\n".join(lines)

    def _masked_sample(self, row: Batch, name: str) -> Iterator[str]:
        first = row.get("segment_ids", 0 * row["labels"]) == 0
        pairs = zip(row["input_ids"][first], row["labels"][first] != IGNORED, strict=True)
        for is_answer, stretch in itertools.groupby(pairs, key=lambda pair: pair[1]):
            text = self._tokenizer.decode(np.array([token for token, _ in stretch]), special=True)
            if len(text) > _SAMPLE_CHARS:
                text = f"{text[: _SAMPLE_CHARS // 2]} [...] {text[-_SAMPLE_CHARS // 2 :]}"
            yield f"  {name if is_answer else 'masked'}  {text!r}"

    @contextlib.contextmanager
    def batches(self, skip: int, local_rows: slice = slice(None)) -> Iterator[Iterator[Batch]]:
        """Yields `local_rows` of each global batch, after the first `skip` rows of the run."""
        rows = order.endless(self._training, self._config.data.weights, self._config.seed)
        places = range(self.size)[local_rows]

        def batch_at(step: int) -> Batch:
            chosen = [rows[skip + step * self.size + place] for place in places]
            return self._stack(chosen, self._training, len(places))

        with order.ahead(batch_at) as batches:
            yield batches

    def first(self, count: int) -> Batch:
        """So many of the run's first rows, as one batch."""
        rows = order.endless(self._training, self._config.data.weights, self._config.seed)
        return self._stack([rows[place] for place in range(count)], self._training, count)

    def held_out(self) -> list[Batch]:
        """The evaluation batches, all of one shape. Each source's last may be padded."""
        return [batch for _, batch in self.held_out_by_source()]

    def held_out_by_source(self) -> Iterator[tuple[str, Batch]]:
        """Each evaluation batch, after the name of its source."""
        for source, n in zip(self._evaluated, self._held_out_counts(), strict=True):
            # Spread over all that is held out, which may be sorted by subject.
            rows = [source.held_out[int(i * len(source.held_out) // n)] for i in range(n)]
            for start in range(0, n, self.size):
                chosen = rows[start : start + self.size]
                yield source.name, self._stack(chosen, self._held_out, self.size, masked=True)

    @property
    def held_out_checksum(self) -> int:
        """It changes with the rows that an evaluation reads, and with the objective."""
        content = [
            [s.held_out.tokens.crc32 if self._are_tokens else s.crc32, len(s.held_out), int(n)]
            for s, n in zip(self._evaluated, self._held_out_counts(), strict=True)
        ]
        return zlib.crc32(json.dumps([content, astuple(self._config.objective)]).encode())

    def _held_out_counts(self) -> np.ndarray:
        """How many rows of each source are evaluated: in the shares of training, if they last."""
        limit = self._config.log.eval_batches * self.size
        shares = np.array([1.0] if self._apart else self._shares)
        counts = np.minimum(np.ceil(limit * shares), list(map(len, self._held_out))).astype(int)
        counts[counts.argmax()] -= min(max(counts.sum() - limit, 0), counts.max())
        # Only the user knows how their own rows could be padded.
        return counts if self._are_tokens else counts // self.size * self.size

    def _stack(
        self, rows: Sequence[Any], parts: Sequence[Rows], size: int, masked: bool = False
    ) -> Any:
        if not self._are_tokens:
            return self._training[0].stack(rows)
        shape = size, self._config.data.length
        if self._are_pairs:  # each chat has a row to itself, which is padded on the right
            keys = parts[0].keys | ({"attention_mask"} if self._masks_padding else set())
            return {side: stack([row[side] for row in rows], keys, shape) for side in SIDES}
        keys = {key for part in parts for key in part.keys} | (
            {"attention_mask"} if masked else set()
        )
        batch = stack(rows, sorted(keys), shape)
        return with_padding_masked(batch) if self._masks_padding and "labels" in keys else batch

    def prompt(self, tokens: int) -> np.ndarray:
        """The prompt for a sample, i32[1, length]: a whole question, or else `tokens` of a text."""
        if self.has_chats:
            parts = filter(len, [*self._held_out, *self._training])
            row = next(part for part in parts if "labels" in part.keys)[0]
            row = row.get("chosen", row)
            return row["input_ids"][None, : 1 + np.argmax(row["labels"][1:] != IGNORED)]
        row = next(filter(len, [*self._held_out, *self._training]))[0]
        ids = row.get("input_ids", []) if isinstance(row, dict) else []
        return np.asarray(ids, np.int32)[None, :tokens]
