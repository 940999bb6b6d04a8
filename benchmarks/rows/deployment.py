"""Artifacts in use: a new process loads one file and gives a first result, and four processes serve it."""

import compileall
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.deployed import FILES
from benchmarks.onnx_models import Inputs
from benchmarks.row import OURS, Metric, Row, Run, Setup
from benchmarks.rows.encoder import _checkpoint, _inputs, _onnx_file

SHAPE = (1, 128)
WORKERS = 4
_Folder = tempfile.TemporaryDirectory[str]

# Whole programs, so that neither side imports anything of the harness. Each writes its result and waits to be closed.
_SCRIPT = """
import sys
import numpy as np
path, inputs_folder, threads = sys.argv[1:]
with open(f"{{inputs_folder}}/names") as file:
    names = file.read().split()
inputs = {{name: np.load(f"{{inputs_folder}}/{{name}}.npy") for name in names}}
{body}
sys.stdout.buffer.write(result.nbytes.to_bytes(8, "little") + result.tobytes())
sys.stdout.flush()
sys.stdin.read()
"""
_BODIES = {
    OURS: """
import brograph as bg
result = bg.load(path, compile=False)(*inputs.values())
result = (result[0] if isinstance(result, tuple) else result).numpy()
""",
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
result = session.run(None, inputs)[0]
""",
}


def _saved(program: Any, inputs: Inputs) -> _Folder:
    import brograph as bg

    # As pip does when it installs a package, unless that is editable.
    compileall.compile_dir(Path(bg.__file__).parent, quiet=1)
    folder = tempfile.TemporaryDirectory(prefix="brograph-benchmark-")
    program.save(Path(folder.name, "model.bgx"))
    Path(folder.name, "names").write_text(" ".join(inputs))
    for name, array in inputs.items():
        np.save(Path(folder.name, name), array)
    return folder


@functools.cache
def _minilm() -> tuple[_Folder, Path]:
    """A folder that holds the artifact and the inputs until the harness ends, and the ONNX file."""
    import brograph as bg
    from examples.minilm import TOKENS, Bert

    program = bg.compile(Bert.load(_checkpoint()).hidden_states, TOKENS, TOKENS, TOKENS)
    return _saved(program, _inputs(SHAPE)), _onnx_file()


@functools.cache
def _piper() -> tuple[_Folder, Path]:
    import brograph.onnx

    piper = FILES["piper"]
    return _saved(brograph.onnx.load(piper.file()).compile(), piper.sizes["5-words"]()), piper.file()


def _start(side: str, file: Path, folder: str, threads: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _SCRIPT.format(body=_BODIES[side]), str(file), folder, str(threads)]
    environment = os.environ | {"BROGRAPH_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _result_of(process: subprocess.Popen[bytes]) -> np.ndarray:
    assert process.stdout is not None
    size = int.from_bytes(process.stdout.read(8), "little")
    return np.frombuffer(process.stdout.read(size), np.float32)


def _cold_start(side: str, file: Path, folder: str, threads: int) -> Run:
    def run() -> np.ndarray:
        with _start(side, file, folder, threads) as process:
            result = _result_of(process)
            process.kill()  # Shutting down is not part of starting.
        return result

    return run


def _workers(side: str, file: Path, folder: str, threads: int) -> Run:
    processes = [_start(side, file, folder, threads) for _ in range(WORKERS)]
    results = {process: _result_of(process) for process in processes}
    return lambda: results[processes[-1]]


def _in_this_process(side: str, file: Path, folder: str, threads: int) -> Run:
    inputs = _inputs(SHAPE)
    if side != OURS:
        return peers.onnxruntime_run(file, inputs, threads)
    import brograph as bg

    program = bg.load(file, compile=False)
    return lambda: program(*inputs.values()).numpy()


def _sides(setup: Callable[..., Run], model: Callable[[], tuple[_Folder, Path]] = _minilm) -> dict[str, Setup]:
    folder, source = model()
    files = {OURS: Path(folder.name, "model.bgx"), "onnxruntime": source}
    return {side: partial(setup, side, file, folder.name) for side, file in files.items()}


ROWS = [
    Row("artifact/cold-start", partial(_sides, _cold_start), goal=1.4),
    Row("artifact/peak-memory", partial(_sides, _in_this_process), metric=Metric.PEAK_MEMORY),
    Row(f"artifact/{WORKERS}-processes", partial(_sides, _workers), metric=Metric.CHILDREN_MEMORY),
    Row("deployed/piper/cold-start", partial(_sides, _cold_start, _piper), tolerance=1e-3, rounds=5),
]
