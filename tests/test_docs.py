"""The manual's examples run, and the ops that it lists exist."""

import re
from pathlib import Path

import pytest

import brograph as bg

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize("page", ["guide.md", "training.md"])
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (DOCS / page).read_text("utf-8"), {}
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert blocks
    for block in blocks:
        # Blank lines in front make a traceback point at the page's own line.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(DOCS / page), "exec"), names)


def test_the_ops_in_the_guide_are_public():
    section = (DOCS / "guide.md").read_text("utf-8").partition("\n## Ops\n")[2].partition("\n## ")[0]
    names = set(re.findall(r"`([a-z]\w*[a-z0-9])`", section.partition("| Family |")[2]))
    assert names and names <= set(bg.__all__)
