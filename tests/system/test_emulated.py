"""Other systems, through the scripts in `tools/emulated/`. Those can also run any other test."""

import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from kernel_kinds import INPUTS, compiled
from onnx_models import parse

import brograph as bg
from brograph.cli import main

pytestmark = pytest.mark.emulated

PROJECT = Path(__file__).parents[2]
WINE, QEMU = PROJECT / "tools/emulated/wine", PROJECT / "tools/emulated/aarch64"


def run(*command, folder=PROJECT):
    done = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_windows_runs_the_demo():
    assert "The loaded program gives the same bits." in run(WINE, "-m", "brograph", "demo")


def test_windows_passes_the_tests_of_what_touches_the_system():
    files = "runtime", "system/test_files.py", "system/test_mapped_files.py", "compiler/test_disk_cache.py"
    run(WINE, "-m", "pytest", "-p", "no:cacheprovider", *(f"tests/{each}" for each in files))


def test_windows_runs_every_kernel_from_an_artifact_that_was_made_here(tmp_path):
    program = compiled(target="x86-64-v2")
    program.save(tmp_path / "m.bgx", targets=["windows/x86-64-v2"])
    np.savez(tmp_path / "in.npz", **INPUTS)
    script = """
import numpy as np, brograph as bg
results = bg.load("m.bgx", compile=False)(**np.load("in.npz"))
np.savez("out.npz", **{name: each.numpy().view(np.uint8) for name, each in results.items()})
"""
    run(WINE, "-c", script, folder=tmp_path)
    theirs = np.load(tmp_path / "out.npz")
    for name, ours in program(**INPUTS).items():
        if name == "float64":  # Each system has its own functions for these.
            np.testing.assert_allclose(theirs[name].view(np.float64), ours.numpy(), 1e-14, 1e-14)
        else:
            assert theirs[name].tobytes() == ours.numpy().tobytes(), name


def test_windows_runs_an_onnx_model_through_the_command(tmp_path):
    weight, x = INPUTS["rows"].T.copy(), INPUTS["levels"] / 100
    model = parse("g (float[n, 256] x) => (float[n, 9] y) { p = MatMul(x, w) y = Relu(p) }", w=weight)
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    run(WINE, "-m", "brograph", "run", "m.onnx", "--input", "x=x.npy", "-o", "out.npz", folder=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], np.maximum(x @ weight, 0), atol=1e-4)


def test_a_ctrl_c_of_the_console_ends_an_endless_call():
    script = """
import numpy as np, brograph as bg
endless = bg.compile(lambda n: bg.while_loop(lambda i: i < n, lambda i: i + 1, n * 0), np.int64(1))
try:
    print("calling", flush=True)
    endless(np.int64(2**62))
except KeyboardInterrupt:
    print(endless(np.int64(7)).item())
"""
    with subprocess.Popen([WINE, "-c", script], stdin=-1, stdout=-1, stderr=-1, text=True) as process:
        assert process.stdout.readline() == "calling\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        process.send_signal(signal.SIGINT)  # Wine makes it the console's event.
        try:
            assert process.communicate(timeout=120)[0] == "7\n"
        finally:
            process.kill()


PROGRAM = """
#include <stdio.h>
#include "m.h"
int main(void) {
    static float x[100000], y[100000];
    for (int i = 0; i < 100000; i++) x[i] = i % 100;
    m_model *model;
    m_error error;
    m_lengths lengths = {100000};
    m_inputs inputs = {{x, 100000}};
    m_outputs outputs = {{y, 100000}};
    if (m_open("absent", 3, &model, &error)) puts(error.message);
    if (m_open("m.weights", 3, &model, &error) || m_run(model, &lengths, &inputs, &outputs, &error))
        puts(error.message);
    m_close(model);
    printf("%g %g\\n", y[2], y[99999]);
}
"""


def test_an_export_for_windows_links_and_runs(tmp_path):
    weight = bg.asarray(np.arange(100, dtype=np.float32))
    program = bg.compile(lambda x: weight[x.astype("int64")] * x, bg.Spec(("n",), "float32"))
    program.save(tmp_path / "m.bgx", targets=["windows/x86-64-v2"])
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "m.bgx"), "-o", str(tmp_path)])
    (tmp_path / "main.c").write_text(PROGRAM)
    run(
        "x86_64-w64-mingw32-gcc",
        "main.c",
        "m.o",
        "-Wl,--defsym,__chkstk=___chkstk_ms",
        "-o",
        "main.exe",
        folder=tmp_path,
    )
    printed = run(WINE, "-c", "import subprocess; subprocess.run('main.exe', check=True)", folder=tmp_path)
    assert printed == "absent: No such file or directory\n4 9801\n"


def test_aarch64_compiles_and_runs_on_its_threads():
    script = """
import numpy as np, brograph as bg
from brograph.codegen.target import parse_target
x = np.arange(256 * 64, dtype=np.float32).reshape(256, 64) % 7
with bg.options(threads=12, int8_activations=True):
    codes = bg.linear(np.float32([[2, 0] * 32]), bg.quantize(np.ones((4, 64), np.float32), "q8_0"))
    product = bg.relu(bg.asarray(x) @ x.T).numpy()
    print(parse_target("host").name, np.array_equal(product, x @ x.T), round(codes.max().item()))
"""
    assert run(QEMU, "-c", script) == "aarch64+dotprod True 64\n"
