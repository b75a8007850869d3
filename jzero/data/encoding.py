"""Documents and chats as tokens, a few megabytes at a time."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from jzero.data.cache import Writer
from jzero.data.records import Chat
from jzero.data.template import Template
from jzero.data.tokenizer import Tokenizer

T = TypeVar("T")

_PIECE_CHARS = 2**15  # one thread's work
_GROUP_CHARS = 2**22  # what is in memory at once
_LEAD_CHARS = 16
# Where no token reaches across: before a space between words, else after a line, else anywhere.
_CUTS = [
    re.compile(pattern, re.DOTALL) for pattern in (r".*\w(?= \w)", r".*\S\n(?=\S)", r".+(?=.)")
]


class _Piece(NamedTuple):
    lead: str  # the end of the piece before it, in the same document
    text: str
    is_last: bool


def write_documents(out: Writer, documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> None:
    """Each document comes in parts of any length."""

    def pieces() -> Iterator[_Piece]:
        for parts in documents:
            for piece in _cut(parts):
                if piece.lead or not piece.is_last or piece.text.strip():
                    yield piece
                else:
                    out.counts["empty"] += 1

    for group in _groups(pieces(), lambda piece: len(piece.text)):
        # A tokenizer may add a space to the start of its input, so a piece follows its lead.
        encoded = tokenizer.encode_all([piece.lead + piece.text for piece in group])
        leads = iter(tokenizer.encode_all([piece.lead for piece in group if piece.lead]))
        for piece, tokens in zip(group, encoded, strict=True):
            if not piece.lead:
                out.add(tokenizer.start)
            elif _shared(lead := next(leads), tokens) == len(lead):
                tokens = tokens[len(lead) :]
            else:
                tokens = tokenizer.encode(piece.text)
            out.add(tokens)
            if piece.is_last:
                out.add(tokenizer.end)
                out.end_document()


def _cut(parts: Iterable[str]) -> Iterator[_Piece]:
    lead, text = "", ""
    for part in parts:
        for start in range(0, len(part), _PIECE_CHARS):
            if len(text) >= _PIECE_CHARS:
                end = next(filter(None, (cut.match(text) for cut in _CUTS))).end()
                yield _Piece(lead, text[:end], False)
                lead, text = text[:end][-_LEAD_CHARS:], text[end:]
            text += part[start : start + _PIECE_CHARS]
    yield _Piece(lead, text, True)


def write_chats(out: Writer, chats: Iterable[Chat], tokenizer: Tokenizer) -> None:
    """The tokens are those of the whole text. One that reaches into an answer is trained on."""
    template = Template(tokenizer)

    def rendered() -> Iterator[tuple[list[str], bool]]:
        """The whole text and its starts up to each edge of an answer, and whether it is bare."""
        for chat in chats:
            if not chat.answers:
                out.counts["unanswered"] += 1
                continue
            if is_bare := chat.is_plain and not tokenizer.chat_templates:
                *prompt, answer = (message["content"] for message in chat.messages)
                text = "\n\n".join(prompt) + answer
                spans = [(len(text) - len(answer), len(text))]
            else:
                text, spans = template.apply(chat)
            try:
                text.encode()
            except UnicodeEncodeError:
                raise chat.record.error("it has half of a character. Remove that.") from None
            # tokenizers 1.0 cannot say where in the text a token stands.
            yield [text, *(text[:edge] for span in spans for edge in span)], is_bare

    for group in _groups(rendered(), lambda item: sum(map(len, item[0]))):
        encoded = iter(tokenizer.encode_all([text for texts, _ in group for text in texts]))
        for texts, is_bare in group:
            tokens, *starts = itertools.islice(encoded, len(texts))
            answers = np.zeros(len(tokens), bool)
            for before, through in zip(starts[::2], starts[1::2], strict=True):
                answers[_shared(before, tokens) : _shared(through, tokens)] = True
            out.add(tokenizer.start if is_bare else (), False)
            out.add(tokens, answers)
            out.add(tokenizer.end if is_bare else (), True)
            out.end_document()


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _groups(items: Iterable[T], chars: Callable[[T], int]) -> Iterator[list[T]]:
    group, total = [], 0
    for item in items:
        group.append(item)
        total += chars(item) + 256  # short items cost memory too
        if total >= _GROUP_CHARS:
            yield group
            group, total = [], 0
    yield group
