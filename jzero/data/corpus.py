"""One stream of tokens, cut into rows for training and for evaluation."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator
from pydoc_data import topics

import numpy as np

from jzero.errors import InputError

Batch = dict[str, np.ndarray]


def python_reference() -> str:
    """English that every Python has: the text behind `help()`, less its tables."""
    lines = "\n".join(dict.fromkeys(topics.topics.values())).splitlines(keepends=True)
    return "".join(line for line in lines if not line.lstrip().startswith(("|", "+-", "+=")))


@dataclasses.dataclass(frozen=True)
class Corpus:
    rows: np.ndarray  # [count, length], to train on
    held_out: np.ndarray  # the tokens at the end of the text

    @classmethod
    def split(cls, tokens: np.ndarray, length: int, held_out: float, name: str) -> "Corpus":
        """Tokens that fill no whole training row join the held-out ones, if there are any."""
        count = int(len(tokens) * (1 - held_out)) // length
        if count == 0:
            raise InputError(
                f"{name} has {len(tokens)} tokens, too few for one row of data.length={length} "
                f"once data.held_out={held_out} of it is set aside. Use more text or shorter rows."
            )
        end = count * length
        return cls(tokens[:end].reshape(count, length), tokens[end if held_out else len(tokens) :])

    @functools.cached_property
    def checksum(self) -> int:
        """Of the tokens to train on, so that a resumed run can tell that they have changed."""
        return zlib.crc32(self.rows.data)

    def training_batch(self, step: int, size: int, seed: int, skip: int = 0) -> Batch:
        """Each epoch has every row once, in an order that depends on the seed alone.

        Step 0 starts after `skip` rows of that order.
        """
        epochs, places = np.divmod(skip + step * size + np.arange(size), len(self.rows))
        chosen = [
            _order(seed, epoch, len(self.rows))[place]
            for epoch, place in zip(epochs, places, strict=True)
        ]
        return {"input_ids": self.rows[chosen].astype(np.int32)}

    def held_out_batches(self, size: int, limit: int) -> Iterator[Batch]:
        """Up to `limit` batches of one shape. The last is padded."""
        shape = (size, self.rows.shape[1])
        per_batch = shape[0] * shape[1]
        for start in range(0, min(len(self.held_out) - 1, limit * per_batch), per_batch):
            tokens = self.held_out[start : start + per_batch].astype(np.int32)
            yield {
                "input_ids": np.pad(tokens, (0, per_batch - len(tokens))).reshape(shape),
                "attention_mask": (np.arange(per_batch) < len(tokens)).reshape(shape),
            }


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
