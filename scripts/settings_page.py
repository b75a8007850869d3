"""Writes the table of settings in docs/settings.md from the schema."""

from pathlib import Path

from jzero.config.files import all_settings

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
HEAD = "| name | default | meaning |\n|---|---|---|\n"

if __name__ == "__main__":
    before, _, rest = PAGE.read_text().partition(HEAD)
    _, gap, after = rest.partition("\n\n")
    rows = [f"| `{key}` | `{f.default!r}` | {f.metadata['doc']} |" for key, _, f in all_settings()]
    PAGE.write_text(before + HEAD + "\n".join(rows) + (gap + after or "\n"))
