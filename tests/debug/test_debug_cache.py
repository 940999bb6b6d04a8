"""`brograph cache`, and the progress of a compile that the cache cannot spare."""

import io
import json
import sys
import threading

import pytest

import brograph as bg
from brograph.codegen import llvm
from brograph.compiler import progress

SPEC = bg.Spec((4,), "float32")


def test_info_counts_entries_and_clear_removes_only_those(command, tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("BROGRAPH_CACHE_DIR", str(folder))
    assert "Entries: 0" in command("cache", "info").out
    assert command("cache", "clear").status == 0
    assert not folder.exists()

    bg.compile(lambda x: -x, SPEC)
    (folder / "notes.txt").write_text("mine")
    sizes = [path.stat().st_size for path in folder.glob("*.bgcache") if path.stem != "tally"]
    report = json.loads(command("cache", "info", "--json").out)
    assert (report["folder"], report["entries"], report["bytes"]) == (str(folder), len(sizes), sum(sizes))
    assert len(sizes) >= 2
    assert command("cache", "clear").out.startswith(f"Removed {len(sizes)} entries")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.saw_kernel = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "compiling kernel 1 of " in text:
            self.saw_kernel.set()
        return super().write(text)


@pytest.fixture
def compile_with(tmp_path, monkeypatch):
    def call(stream, delay, terminal="xterm"):
        monkeypatch.setenv("TERM", terminal)
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
        with bg.options(cache_dir=tmp_path):
            bg.compile(lambda x: -x, SPEC)
        return stream.getvalue()

    return call


def test_a_slow_compile_shows_progress_on_a_terminal_and_erases_it(compile_with, monkeypatch):
    stream, parsed = Stream(is_terminal=True), llvm.parsed
    monkeypatch.setattr(llvm, "parsed", lambda *given: stream.saw_kernel.wait(30) and parsed(*given))
    shown = compile_with(stream, delay=0)
    assert "brograph: compiling kernel 1 of " in shown
    assert shown.endswith("\r\x1b[K") and "\n" not in shown


@pytest.mark.parametrize(
    ("is_terminal", "delay", "terminal"), [(False, 0, "xterm"), (True, 3600, "xterm"), (True, 0, "dumb")]
)
def test_otherwise_a_compile_is_silent(compile_with, is_terminal, delay, terminal):
    assert compile_with(Stream(is_terminal), delay, terminal) == ""
