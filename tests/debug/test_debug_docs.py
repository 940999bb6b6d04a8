"""What the debugging page shows is what the command prints."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from brograph.cli import main

PAGE = (Path(__file__).parents[2] / "docs/debugging.md").read_text("utf-8")


def test_the_example_of_check_has_todays_passes_kernels_and_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    command, shown = re.search(r"\$ brograph (check .*?)\n.*?\n\n(.*?)```", PAGE, re.DOTALL).groups()
    with pytest.raises(SystemExit):
        main(shlex.split(command))
    assert capsys.readouterr().out.endswith(shown)
