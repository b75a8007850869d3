"""Text files, tokens and batches."""

import numpy as np
import pytest

from jzero import InputError
from jzero.data.corpus import Corpus
from jzero.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "a.txt").write_text("café\n€\n", encoding, newline=newline)
    assert read_text(tmp_path / "a.txt") == "café\n€\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\ncafé au lait".encode("latin-1"), "line 2: byte 0xe9 is not valid utf-8"),
        ("text".encode("utf-16-le"), "NUL bytes"),
        (b" \n", "is empty"),
    ],
)
def test_unreadable_text_is_refused(content, message, tmp_path):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "a.txt")


def test_each_epoch_has_every_training_row_once_and_no_held_out_token():
    corpus = Corpus.split(np.arange(103), length=4, held_out=0.2, name="text")
    rows = np.concatenate([corpus.training_batch(i, 8, seed=0)["input_ids"] for i in range(5)])
    first, second = rows[:20], rows[20:]
    assert sorted(first.ravel()) == sorted(second.ravel()) == list(range(80))
    assert first.tolist() != second.tolist()
    assert corpus.training_batch(0, 8, seed=1)["input_ids"].tolist() != rows[:8].tolist()

    held = [b["input_ids"][b["attention_mask"]] for b in corpus.held_out_batches(2, limit=9)]
    assert np.concatenate(held).tolist() == list(range(80, 103))
