"""The processes in which chat templates run. Starting one takes a tenth of a second, so one is kept for the next."""

import atexit
import contextlib
import importlib.util
import json
import marshal
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from brograph import limits
from brograph.system import forks

# Only for a renderer that neither computes nor ends. A busy machine must not make a good template fail.
_MOST_WAIT_SECONDS = 120
_idle: list[subprocess.Popen[bytes]] = []
# A forked child must neither use its parent's nor wait for it.
_inherited: list[subprocess.Popen[bytes]] = []


def rendered(source: str, variables: dict[str, Any]) -> str:
    size = len(marshal.dumps(variables))
    request = {
        "source": source.removeprefix("\N{BYTE ORDER MARK}"),
        "variables": variables,
        "seconds": limits.MAX_TEMPLATE_SECONDS,
        "bytes": limits.MAX_TEMPLATE_BYTES + 64 * size,
        "characters": limits.MAX_TEMPLATE_CHARACTERS + 8 * size,
    }
    process, is_sound = _process(), False
    try:
        answer = _exchange(process, marshal.dumps(request))
        is_sound = "error" not in answer
    finally:
        if is_sound and not _idle:
            _idle.append(process)
        else:
            _end(process)
    if not is_sound:
        raise ValueError(f"chat: the model's chat template failed: {answer['error']}")
    return answer["text"]


def _process() -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while (process := _idle.pop()).poll() is not None:
            _end(process)
        return process
    packages = (importlib.util.find_spec(name) for name in ("jinja2", "markupsafe"))
    folders = [str(Path(package.origin).parent.parent) for package in packages if package and package.origin]
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("renderer.py")), *folders]
    pipe = subprocess.PIPE
    with forks.SUBPROCESS:
        # In a session or group of its own, Ctrl-C at the terminal does not reach it. It ends when its input does.
        apart: dict[str, Any] = {"creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, **apart)


def _exchange(process: subprocess.Popen[bytes], request: bytes) -> dict[str, str]:
    assert process.stdin and process.stdout and process.stderr
    watchdog = threading.Timer(_MOST_WAIT_SECONDS, process.kill)
    watchdog.daemon = True
    try:
        watchdog.start()
        with contextlib.suppress(OSError):  # It has ended, and its status says why.
            process.stdin.write(request)
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        complaint, status = process.stderr.read().decode(errors="replace"), process.wait()
    finally:
        watchdog.cancel()
    if sys.platform == "win32":
        is_slow = complaint.startswith("Timeout")
    else:
        is_slow = status == -signal.SIGXCPU
    if is_slow:
        return {"error": f"it computes for over {limits.MAX_TEMPLATE_SECONDS} seconds"}
    return {"error": f"its process ended with {status}: {complaint[-200:]}"}


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.pop())


def _leave_to_parent() -> None:
    while _idle:
        _inherited.append(process := _idle.pop())
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            pipe.close()


forks.repair_in_child("models", _leave_to_parent)
