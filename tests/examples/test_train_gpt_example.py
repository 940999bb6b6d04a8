import importlib
import re
from pathlib import Path

import numpy as np
import pytest

TEXT = "Zoë sells sea shells by the sea shore.\n" * 40
TINY = ["--layers=1", "--width=16", "--heads=2", "--context=16", "--batch=8", "--steps=200", "--lr=0.02", "--sample=40"]


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("train_gpt")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def test_it_learns_and_an_interrupted_run_ends_with_the_same_bits(example, file, tmp_path, capsys, monkeypatch):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    example.main([str(file), *TINY, f"--checkpoint={whole}"])
    output = capsys.readouterr().out
    held_out = [float(loss) for loss in re.findall(r"held out (\d\S+)", output)]
    assert len(held_out) == 10 and held_out[-1] < 0.5 < held_out[0]
    assert "steps 1 to 200" in output and "sea" in output

    schedule = example.learning_rate

    def interrupting(number, args):
        if number == 70:
            raise KeyboardInterrupt
        return schedule(number, args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(example, "learning_rate", interrupting)
        example.main([str(file), *TINY, f"--checkpoint={resumed}"])
    example.main([str(file), *TINY, f"--checkpoint={resumed}"])
    assert "after step 60" in capsys.readouterr().out
    assert resumed.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8", "\r")])
def test_how_a_text_was_saved_does_not_change_it(example, file, encoding, newline):
    file.write_text(TEXT, encoding=encoding, newline=newline)
    assert np.concatenate(example.read_text(file, 16)).tobytes() == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (TEXT.encode("cp1252"), [], "not UTF-8"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (("plain " * 99).encode("utf-16-le"), [], "not UTF-8"),
        (b"short", [], "has 5 bytes of text, but --context 64 needs 130"),
        (TEXT.encode(), ["--heads=5"], "must divide the width"),
        (TEXT.encode(), ["--steps=0"], "--steps must be at least 1"),
        (TEXT.encode(), ["--checkpoint=no/such/folder"], "a folder that exists"),
    ],
    ids=range(7),
)
def test_a_mistake_gets_one_message(example, file, capsys, content, options, words):
    file.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        example.main([str(file), *options])
    assert words in capsys.readouterr().err
