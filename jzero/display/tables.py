"""A titled table, as text and as HTML."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]  # the first is the heading


def as_text(title: str, rows: Rows, notes: Sequence[str] = ()) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([title, *lines, *notes])


def as_html(title: str, rows: Rows, notes: Sequence[str] = ()) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        start = f'<{tag} style="text-align: left; white-space: pre-wrap">'
        return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    table = row(rows[0], "th") + "".join(row(cells, "td") for cells in rows[1:])
    below = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    return f"<p><b>{html.escape(title)}</b></p><table>{table}</table>{below}"
