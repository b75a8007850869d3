"""The examples and the manual's code run."""

import re
import subprocess
import sys

import pytest
from reference import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_example_learns(path):
    shown = subprocess.run(
        [sys.executable, path], capture_output=True, text=True, check=True
    ).stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", shown)]
    assert losses[-1] < losses[0] / 2


def test_library_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "library.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert not names["metrics"].skipped
