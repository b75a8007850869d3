"""Records from JSON and Parquet files, as documents or as chats."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jzero.data.files import File, Kind, Progress
from jzero.errors import InputError, suggest

Fields = tuple[str, ...]
Message = dict[str, Any]

_CHAT_FIELDS = ("messages", "conversations")
USUAL_FIELDS: tuple[Fields, ...] = (
    *((name,) for name in _CHAT_FIELDS),
    ("prompt", "completion"),
    ("instruction", "input", "output"),
    ("text",),
    ("content",),
)
_BESIDE_A_CHAT = ("system", "tools")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}
_DECODER = json.JSONDecoder(strict=False)  # a tab within a string stands for itself
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class Record(NamedTuple):
    place: str  # such as "a.jsonl, line 3"
    values: Mapping[str, Any]

    def error(self, finding: str) -> InputError:
        return InputError(f"{self.place}: {finding}")


class Chat(NamedTuple):
    record: Record
    messages: list[Message]
    answers: list[int]  # the messages to train on
    tools: Any
    is_plain: bool  # a prompt and a completion, which need no template


def read(
    file: File, fields: Fields | None = None, progress: Progress = lambda _: None
) -> Iterator[Record]:
    """Fields other than `fields` may be left out."""
    if file.kind is Kind.PARQUET:
        yield from _parquet(file, fields, progress)
        return
    for line, value in _json(file.name, _lines(file.chunks(progress))):
        record = Record(f"{file.name}, line {line}", value)
        if not isinstance(value, dict):
            raise record.error(f'{value!r:.40} is no record. Write {{"text": ...}}, one a line.')
        yield record


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    parts: list[str] = []
    for chunk in chunks:
        *ends, rest = chunk.split("\n")
        for end in ends:
            yield "".join([*parts, end])
            parts = []
        parts.append(rest)
    yield "".join(parts)


def _json(name: str, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    is_first = True
    for number, line in enumerate(lines, 1):
        # Files that were joined end to end keep their byte-order marks.
        if not (bare := line.strip().lstrip("\ufeff")):
            continue
        if is_first and (bare == "{" or re.match(r"\[\s*(\{|\]|$)", bare)):
            yield from _values(name, "\n".join(itertools.chain([line], lines)), number)
            return
        is_first = False
        yield from _values(name, line.lstrip("\ufeff"), number, is_line=True)


def _values(name: str, text: str, line: int, is_line: bool = False) -> Iterator[tuple[int, Any]]:
    """The values in `text`, or in its one array, and the line on which each starts."""
    first_line, text = line, text.rstrip()
    is_array = not is_line and text.lstrip().startswith("[")
    start, end = 0, text.index("[") + 1 if is_array else 0
    while True:
        following = _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        if following == len(text) - is_array and (not is_array or text.endswith("]")):
            return
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as cause:
            found = text[cause.pos : cause.pos + 20].partition("\n")[0]
            raise InputError(
                f"{name}, line {first_line + cause.lineno - 1}, column {cause.colno}, is not JSON "
                f"({cause.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}). "
                "Mend the record or remove it."
            ) from cause
        except (RecursionError, ValueError) as cause:
            raise InputError(f"{name}, line {line}: {cause}. Remove the record.") from cause
        yield line, value


def _parquet(file: File, fields: Fields | None, progress: Progress) -> Iterator[Record]:
    import pyarrow.parquet  # slow to import

    row = 0
    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            if fields is not None and set(fields) <= set(names):
                names = [name for name in names if name in (*fields, *_BESIDE_A_CHAT)]
            row_bytes = file.size / max(table.metadata.num_rows, 1)
            for batch in table.iter_batches(256, columns=names, use_threads=False):
                progress(len(batch) * row_bytes)
                for values in batch.to_pylist():
                    row += 1
                    yield Record(f"{file.name}, row {row}", values)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as cause:
        where = f" after row {row}" if row else ""
        raise InputError(f"Cannot read {file.name} as Parquet{where}: {cause}") from cause


def fields_of(record: Record, choices: Sequence[Fields]) -> Fields:
    """The first of `choices` that the record has, and if possible one that is not null.

    A record may lack the fields between the first and the last.
    """
    if present := [names for names in choices if {names[0], names[-1]} <= record.values.keys()]:
        return min(present, key=lambda fields: record.values[fields[-1]] is None)
    if len(choices) == 1:
        return choices[0]  # reading it will name the field
    raise record.error(
        f"none of the fields {', '.join(record.values):.200} is known to hold text. Name it, as in "
        "--config.data.fields=body, or the prompt's and the answer's, as in question,answer."
    )


def require_somewhere(records: Iterable[Record], field: str) -> None:
    """A field that no record has is misspelt."""
    seen: dict[str, None] = {}
    for record in records:
        if field in record.values:
            return
        seen |= dict.fromkeys(record.values)
    raise InputError(f"No record has the field {field!r} of data.fields. {suggest(field, seen)}")


def is_chat(record: Record, fields: Fields) -> bool:
    return len(fields) > 1 or isinstance(_value(record, fields[0]), list)


def document(record: Record, field: str) -> str:
    return _text(record, _value(record, field), repr(field))


def chat(record: Record, fields: Fields) -> Chat:
    last = _value(record, fields[-1])
    prompt: list[Message] = []
    if len(fields) > 1:
        first = _value(record, fields[0])
        given = [name for name in fields[:-1] if record.values.get(name) not in (None, "")]
        if len(given) == 1 and isinstance(first, list):
            prompt = _messages(record, first, fields[0])
        else:
            parts = (document(record, name) for name in given or fields[:1])
            prompt = [{"role": "user", "content": "\n\n".join(parts)}]
    if len(fields) == 1 or isinstance(last, list):
        rest, is_plain = _messages(record, last, fields[-1]), False
    else:
        rest = [{"role": "assistant", "content": document(record, fields[-1])}]
        is_plain = not isinstance(first, list)
    has_system = any(message["role"] == "system" for message in prompt + rest)
    if record.values.get("system") and "system" not in fields and not has_system:
        prompt.insert(0, {"role": "system", "content": document(record, "system")})
    answers = [
        i
        for i, message in enumerate(rest, len(prompt))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    return Chat(record, prompt + rest, answers, _tools(record), is_plain)


def _value(record: Record, field: str) -> Any:
    if field not in record.values:
        raise record.error(f"there is no field {field!r}. {suggest(field, record.values)}")
    value = record.values[field]
    # Data that has been through a table holds each chat as one text.
    if field in _CHAT_FIELDS and isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        try:
            return _DECODER.decode(value)
        except (RecursionError, ValueError) as cause:
            raise record.error(f"{field!r} is a text, and not JSON. Give a list.") from cause
    return value


def _text(record: Record, value: Any, what: str) -> str:
    if not isinstance(value, str):
        shown = json.dumps(value, default=repr)
        raise record.error(f"{what} is {shown:.40}, not text. Mend the record or remove it.")
    try:
        value.encode()
    except UnicodeEncodeError as cause:
        raise record.error(
            f"{what} has {value[cause.start]!a}, which is half of a character. Remove it."
        ) from None
    return value


def _messages(record: Record, items: Any, field: str) -> list[Message]:
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise record.error(
            f'{field!r} is {items!r:.40}. A chat is a list of {{"role": ..., "content": ...}}.'
        )
    return [_message(record, item, f"message {i} of {field!r}") for i, item in enumerate(items, 1)]


def _message(record: Record, item: Message, what: str) -> Message:
    # Parquet gives each message the keys of all the others, as nulls.
    message = {key: value for key, value in item.items() if value is not None}
    role = str(message.pop("role" if "role" in message else "from", None))
    if role.lower() not in _ROLES:
        raise record.error(f"{what} has the role {role!r}. {suggest(role, _ROLES)}")
    content = message.pop("content" if "content" in message else "value", None)
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "".join(_text(record, part["text"], what) for part in content)
    content = _text(record, content, f"the content of {what}")
    return {"role": _ROLES[role.lower()], "content": content, **message}


def _tools(record: Record) -> Any:
    tools = record.values.get("tools") or None
    try:
        return json.loads(tools) if isinstance(tools, str) else tools
    except json.JSONDecodeError as cause:
        raise record.error(f"'tools' is not JSON ({cause.msg}). Give a list.") from cause
