"""From the data settings to rows: for each source, those to train on and those held out."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pydoc_data import topics
from typing import Any

import tqdm

from jzero.config.data import Data
from jzero.data import cache, encoding, files, own, packing, records
from jzero.data.files import File, Kind
from jzero.data.token_files import TokenFiles
from jzero.data.tokenizer import Tokenizer
from jzero.data.tokens import Rows, Tokens
from jzero.errors import ConfigError, InputError

_REFERENCE = "Python's language reference"
_SMALL_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    training: Any  # Rows, or own.ReadyRows
    held_out: Any
    crc32: int
    summary: str


@dataclasses.dataclass(frozen=True)
class _Plan:
    """What a look at the files shows, before any long work."""

    name: str
    files: list[File]  # none for the default text
    fields: records.Fields = ()
    is_chat: bool = False


def python_reference() -> str:
    """English that every Python has: the text behind `help()`, less its tables."""
    lines = "\n".join(dict.fromkeys(topics.topics.values())).splitlines(keepends=True)
    return "".join(line for line in lines if not line.lstrip().startswith(("|", "+-", "+=")))


def load(data: Data, tokenizer: Tokenizer, seed: int) -> tuple[list[Source], Source | None]:
    """The sources to train on, and that of `data.held_out_path`."""
    share = 0 if data.held_out_path else data.held_out
    kept = cache.folder_of(data.cache)
    with contextlib.ExitStack() as scratch:
        apart = files.find(data.held_out_path, [kept]) if data.held_out_path else []
        if data.source is not None:
            made = own.load(data.source, scratch, length=data.length, seed=seed)
            if isinstance(made, own.ReadyRows):
                return [_ready(made, data)], None
            found = [(made.name, [made])]
        elif paths := (data.path,) if data.path else data.mix:
            without = [kept, *(file.path for file in apart)]
            found = [(path, files.find(path, without)) for path in paths]
        else:
            found = [(_REFERENCE, [])]
        plans = _plans([*found, *([(str(data.held_out_path), apart)] if apart else [])], data)
        held_out = _source(plans.pop(), data, tokenizer, 1) if apart else None
        return [_source(plan, data, tokenizer, share) for plan in plans], held_out


def _plans(found: Sequence[tuple[str, list[File]]], data: Data) -> list[_Plan]:
    choices = [data.fields] if data.fields else []
    if not data.fields or len(data.mix) > 1:  # the sources of a mix need not be alike
        choices += records.USUAL_FIELDS
    plans = []
    for name, group in found:
        if not group or group[0].kind in (Kind.TEXT, Kind.TOKENS):
            plans.append(_Plan(name, group))
            continue
        if (first := next(itertools.chain(*map(records.read, group)), None)) is None:
            raise InputError(f"{name} is empty. Give a file with records in it.")
        fields = records.fields_of(first, choices)
        plans.append(_Plan(name, group, fields, records.is_chat(first, fields)))
    if data.fields and data.fields not in [plan.fields for plan in plans]:
        raise ConfigError(
            f"data.fields is {','.join(data.fields)}, but none of the data has records with that. "
            "Check the names, or leave it out."
        )
    named = [file for plan in plans if plan.fields == data.fields for file in plan.files]
    for field in data.fields[1:-1]:
        records.require_somewhere(itertools.chain(*map(records.read, named)), field)
    return plans


def _source(plan: _Plan, data: Data, tokenizer: Tokenizer, share: float) -> Source:
    if plan.files and plan.files[0].kind is Kind.TOKENS:
        tokens = TokenFiles(plan.files, next(iter(tokenizer.end), None))
        return _documents(plan.name, tokens, data, share, [f"stored in {tokens.bits} bits"])
    # Little text takes a moment to tokenise, so it is kept only if the user names a folder.
    is_kept = data.cache is not None or sum(file.size for file in plan.files) >= _SMALL_BYTES
    store = cache.Cache(cache.folder_of(data.cache)) if is_kept and plan.files else None
    entry = _tokenised(plan, tokenizer, store)
    if plan.is_chat:

        def packed(chosen: range) -> cache.Entry:
            fill = functools.partial(packing.pack, chats=entry, chosen=chosen, length=data.length)
            if store is None:
                return cache.in_memory(tokenizer.vocab_size, fill)
            key = ["packed", entry.key, chosen.start, chosen.stop, data.length]
            return store.entry(key, tokenizer.vocab_size, fill)

        return _chats(plan.name, entry, packed, data, share)
    if entry.size == 0:
        raise InputError(f"{plan.name} is empty. Give data with text in it.")
    notes = [f"from {len(entry.ends):,} documents"] if entry.has_boundaries else []
    notes += [f"{entry.counts['empty']:,} empty and left out"] if entry.counts["empty"] else []
    return _documents(plan.name, entry, data, share, notes)


def _tokenised(plan: _Plan, tokenizer: Tokenizer, store: cache.Cache | None) -> cache.Entry:
    states = cache.state_of(plan.files)

    def fill(out: cache.Writer) -> None:
        if store is not None:
            print(f"Tokenising {plan.name} into {store.folder}", flush=True)
        total = sum(file.size for file in plan.files)
        hidden = None if store else True  # None shows it on a terminal only
        with tqdm.tqdm(total=total, unit="B", unit_scale=True, disable=hidden, leave=False) as bar:
            read: Iterator[records.Record] = itertools.chain.from_iterable(
                records.read(file, plan.fields, bar.update) for file in plan.files
            )
            if plan.is_chat:
                encoding.write_chats(out, (records.chat(r, plan.fields) for r in read), tokenizer)
            elif plan.fields:
                texts = ([records.document(record, plan.fields[0])] for record in read)
                encoding.write_documents(out, texts, tokenizer)
            elif plan.files:
                encoding.write_documents(out, (f.chunks(bar.update) for f in plan.files), tokenizer)
            else:
                encoding.write_documents(out, [[python_reference()]], tokenizer)
        cache.require_unchanged(plan.files, states)

    if store is None:
        return cache.in_memory(tokenizer.vocab_size, fill)
    key: list[Any] = [store.digest(plan.files), plan.fields, tokenizer.to_json(), tokenizer.end]
    if plan.is_chat:
        key += [tokenizer.chat_templates, tokenizer.roles]
    return store.entry(key, tokenizer.vocab_size, fill)


def _documents(name: str, tokens: Tokens, data: Data, share: float, notes: list[str]) -> Source:
    """Tokens that fill no whole training row join the held-out ones, if there are any."""
    end = int(tokens.size * (1 - share)) // data.length * data.length
    if end == 0 and share < 1:
        raise InputError(
            f"{name} has {tokens.size} tokens, too few for one row of data.length={data.length} "
            f"once data.held_out={share} of it is set aside. Use more text or shorter rows."
        )
    stop = tokens.size if share else end
    stop -= (stop - end) % data.length == 1  # one token alone predicts nothing
    training = Rows(tokens, 0, end, data.length, data.boundaries)
    held_out = dataclasses.replace(training, start=end, stop=stop)
    summary = ", ".join([_amounts(end, stop - end, "tokens"), *notes])
    return Source(name, training, held_out, tokens.crc32, summary)


def _chats(
    name: str, chats: cache.Entry, packed: Callable[[range], cache.Entry], data: Data, share: float
) -> Source:
    parts = _split(range(len(chats.ends)), share)
    entries = [packed(part) for part in parts]
    counts = chats.counts + entries[0].counts + entries[1].counts
    if entries[share == 1].size == 0:
        raise InputError(
            f"In {name}, no answer starts within data.length={data.length} tokens. Raise it."
            if counts["lost"]
            else f"{name} has no answer to train on. An answer is a message of the role assistant."
        )
    summary = _amounts(len(parts[0]), len(parts[1]), "records")
    summary += f", {counts['truncated']:,} truncated to {data.length} tokens"
    if counts["lost"]:
        summary += f" ({counts['lost']:,} before their answer, and so left out)"
    if counts["unanswered"]:
        summary += f", {counts['unanswered']:,} with no answer left out"
    summary += f", {counts['padding'] / sum(entry.size for entry in entries):.1%} padding"
    training, held_out = (Rows(entry, 0, entry.size, data.length, True) for entry in entries)
    return Source(name, training, held_out, entries[0].crc32, summary)


def _ready(rows: own.ReadyRows, data: Data) -> Source:
    for name in ("fields", "chat_template", "held_out_path"):
        if getattr(data, name):
            raise ConfigError(f"data.{name} has no effect, since {rows.name} gives ready rows.")
    parts = _split(rows.chosen, data.held_out)
    training, held_out = (dataclasses.replace(rows, chosen=part) for part in parts)
    summary = _amounts(len(training), len(held_out), "rows")
    return Source(rows.name, training, held_out, training.crc32(), summary)


def _split(items: range, share: float) -> tuple[range, range]:
    count = max(int(len(items) * (1 - share)), share < 1)
    return items[:count], items[count:]


def _amounts(training: int, held_out: int, unit: str) -> str:
    if training and held_out:
        return f"{training:,} {unit} and {held_out:,} held out"
    return f"{training or held_out:,} {unit}"
