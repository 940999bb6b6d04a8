"""Exported models, built with the system's C compiler."""

import ctypes
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import brograph as bg
from brograph.codegen.target import parse_target
from brograph.export import export
from brograph.export.interface import FUNCTIONS, STATUSES, identifier
from brograph.formats.bgx.container import Artifact

EXAMPLE = Path(__file__).parents[2] / "examples/c"
ODD = 'a"b</script> */ %s%n \\\n??/'
HAS_AVX2 = parse_target("x86-64-v3").runs_here()


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


pytestmark = needs("cc")


def shell(*command, folder=None):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def exported(program, folder, name, target="host"):
    program.save(folder / f"{name}.bgx")
    return export(Artifact.open(folder / f"{name}.bgx"), folder, name, parse_target(target))


class Model:
    """An exported model through ctypes. Each of its structs is a run of 64-bit words."""

    def __init__(self, program, folder):
        self.program, self.folder = program, folder
        _, code, self.weights = exported(program, folder, "m")
        shell("cc", "-shared", code, "-o", folder / "m.so", "-lm", "-pthread", "-Wl,--no-undefined")
        self.library = ctypes.CDLL(str(folder / "m.so"))
        self.handle = ctypes.c_void_p()
        assert self.call("open", bytes(self.weights), 2, ctypes.byref(self.handle)) == ("OK", "")

    def call(self, function, *arguments):
        error = ctypes.create_string_buffer(512)
        status = getattr(self.library, f"m_{function}")(*arguments, error)
        return list(STATUSES)[status], error.value.decode()

    def run(self, lengths, inputs, outputs):
        return self.call("run", self.handle, words(lengths), arrays(inputs), arrays(outputs))


def words(values):
    return None if values is None else (ctypes.c_int64 * len(values))(*values)


def arrays(items):
    pairs = [(each.ctypes.data, each.size) if isinstance(each, np.ndarray) else each for each in items or ()]
    return None if items is None else words([word for pair in pairs for word in pair])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    table, total = bg.asarray(np.arange(40, dtype=np.float32)), bg.State(np.full(3, 7, np.float32), name=ODD)

    def function(ids, x):
        n, m = ids.shape[0], x.shape[0]
        total.value += bg.take(table, ids).sum()
        mixed = bg.full((2,), (n - 9) // 4 * 1000 + (n - 9) % m * 100 + n // m + bg.minimum(n, m), dtype=bg.int64)
        return {ODD: x[:, None] * table[:n], "int": mixed, "total": total.value.sum()}

    program = bg.compile(function, bg.Spec((ODD,), "int64", ODD), bg.Spec(("class",), "float32", "1.x"))
    found = Model(program, tmp_path_factory.mktemp("export"))
    yield found
    found.library.m_close(found.handle)


def call_for(n, m):
    inputs = [np.arange(n) % 40, np.linspace(-1, 1, m, dtype=np.float32)]
    return [n, m], inputs, [np.empty((m, n), np.float32), np.empty(2, np.int64), np.empty((), np.float32)]


def test_lengths_and_state_give_the_bits_that_python_does(model):
    model.program.reset()
    assert model.call("reset", model.handle) == ("OK", "")
    for threads, (n, m) in enumerate([(1, 1), (0, 3), (5, 4), (40, 3000), (7, 2)], 1):
        lengths, inputs, outputs = call_for(n, m)
        shapes = words([0] * 6)
        assert model.call("output_shapes", words(lengths), shapes) == ("OK", "")
        assert list(shapes) == [m * n, m, n, 2, 2, 1]
        assert model.call("set_threads", model.handle, threads) == model.run(lengths, inputs, outputs) == ("OK", "")
        assert [each.tobytes() for each in outputs] == [
            each.numpy().tobytes() for each in model.program(*inputs).values()
        ]


def test_loops_and_branches_run_natively(tmp_path):
    table = bg.asarray(np.float32([1, 2, 4]))

    def function(ids):
        return bg.scan(lambda total, i: (bg.cond(i < 0, lambda: -total, lambda: total + table[i]), total), 0.0, ids)

    looping = Model(bg.compile(function, bg.Spec(("n",), "int64")), tmp_path)
    for ids, expected in [([2, -9, 0, 1], [0, 4, -4, -3, -1]), ([], [0])]:
        total, totals = np.empty((), np.float32), np.empty(len(ids), np.float32)
        assert looping.run([len(ids)], [np.int64(ids)], [total, totals]) == ("OK", "")
        assert [*totals, total] == expected
    status, said = looping.run([2], [np.int64([1, 17])], [total, np.empty(2, np.float32)])
    assert status == "BAD_VALUE" and "17" in said
    looping.library.m_close(looping.handle)


def test_a_complex_element_is_two_floats_that_count_once(tmp_path):
    spectra = Model(bg.compile(lambda z: bg.fft.fft(z * 1j), bg.Spec(("n", 6), "complex64")), tmp_path)
    z, result = np.arange(36, dtype=np.float32).view(np.complex64).reshape(3, 6), np.empty((3, 6), np.complex64)
    assert spectra.run([3], [z], [result]) == ("OK", "")
    np.testing.assert_allclose(result, np.fft.fft(z * 1j), atol=1e-4)
    assert "const float *data; int64_t count; } z; // complex64[n, 6]" in (tmp_path / "m.h").read_text()
    spectra.library.m_close(spectra.handle)


def test_bad_arguments_are_refused_and_change_nothing(model):
    lengths, (ids, x), (y, *rest) = call_for(5, 4)
    states = words([0, 0])
    assert model.call("get_states", model.handle, states) == ("OK", "")
    before = ctypes.string_at(states[0], 4 * states[1])
    for arguments, message in [
        ((None, [ids, x], [y, *rest]), "lengths is NULL"),
        ((lengths, None, [y, *rest]), "inputs is NULL"),
        ((lengths, [ids, x], None), "outputs is NULL"),
        (([-1, 4], [ids, x], [y, *rest]), f"the length {ODD} must be at least 0, but is -1"),
        (([41, 4], [ids, x], [y, *rest]), f"with {ODD} = 41"),
        (([40, 2**60], [ids, x], [y, *rest]), "overflows 64 bits"),
        ((lengths, [ids[:4], x], [y, *rest]), f"input '{ODD}' must have 5 elements, but its count is 4"),
        ((lengths, [ids, (0, 4)], [y, *rest]), "the data of input '1.x' is NULL"),
        ((lengths, [ids, x], [y[:3], *rest]), "must have room for 20 elements, but its count is 15"),
        ((lengths, [ids, y[3, 1:]], [y, *rest]), f"output '{ODD}' overlaps input '1.x'"),
        ((lengths, [ids, x], [y, rest[0], tuple(states)]), f"output 'total' overlaps state '{ODD}'"),
    ]:
        status, said = model.run(*arguments)
        assert status == "BAD_ARGUMENT" and message in said, said
    with pytest.raises(IndexError) as caught:
        model.program(ids + 38, x)
    assert model.run(lengths, [ids + 38, x], [y, *rest]) == ("BAD_VALUE", str(caught.value))
    assert model.call("run", None, None, None, None) == ("BAD_ARGUMENT", "model is NULL")
    assert model.call("set_threads", model.handle, 0) == ("BAD_ARGUMENT", "threads must be at least 1, but is 0")
    assert model.library.m_run(model.handle, None, None, None, None) == list(STATUSES).index("BAD_ARGUMENT")
    assert ctypes.string_at(states[0], 4 * states[1]) == before
    assert model.run(lengths, [ids, x], [y, *rest]) == ("OK", "")


def test_threads_take_turns_with_one_model(model):
    def total(_):
        call = call_for(3, 2)
        assert model.run(*call) == ("OK", "")
        return call[2][2].item()

    model.call("reset", model.handle)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(total, range(200))) == [21 + 9 * calls for calls in range(1, 201)]


def test_only_its_own_weights_open(model, tmp_path):
    content = model.weights.read_bytes()
    (tmp_path / "cut").write_bytes(content[:-1])
    (tmp_path / "other").write_bytes(content[:20] + bytes(8) + content[28:])
    (tmp_path / "flipped").write_bytes(content[:71] + bytes([content[71] ^ 0x80]) + content[72:])
    for name, message in [
        ("flipped", "is damaged"),
        ("absent", "No such file"),
        ("cut", "a file of"),
        ("other", "not the weights"),
        ("", "not the"),
    ]:
        handle = ctypes.c_void_p(1)
        status, said = model.call("open", bytes(tmp_path / name), 1, ctypes.byref(handle))
        assert (status, handle.value) == ("BAD_WEIGHTS", None)
        assert said.startswith(str(tmp_path / name)) and message in said


@pytest.mark.parametrize("content", [lambda old: old[:8], lambda old: old[:64] + old[:63:-1]], ids=["cut", "other"])
def test_weights_may_be_renamed_but_a_write_is_refused(tmp_path, content):
    table, result = bg.asarray(np.arange(2**14, dtype=np.float32)), np.empty(1, np.float32)
    model, ids = Model(bg.compile(lambda ids: table[ids], bg.Spec((1,), "int64")), tmp_path), np.array([9999])
    moved = model.weights.rename(tmp_path / "moved")
    assert model.run(None, [ids], [result]) == ("OK", "") and result == [9999]
    moved.write_bytes(content(moved.read_bytes()))
    for status, said in (model.run(None, [ids], [result]), model.call("reset", model.handle)):
        assert status == "BAD_WEIGHTS" and "was written into" in said
    model.library.m_close(model.handle)


def test_a_failure_after_the_first_write_needs_a_reset(tmp_path):
    # Too large to be copied, so it is written before the check that depends on it.
    large, table = bg.State(np.full(2**21, -0.5, np.float32)), bg.asarray(np.arange(2.0, dtype=np.float32))

    def step():
        large.value = bg.exp(large.value) * 2
        return bg.take(table, large.value.max(keepdims=True).astype("int64"))

    model, result = Model(bg.compile(step), tmp_path), np.empty(1, np.float32)
    statuses = [model.run(None, None, [result])[0] for _ in range(3)]
    assert statuses == ["OK", "BAD_VALUE", "BAD_STATE"]
    assert model.call("reset", model.handle)[0] == model.run(None, None, [result])[0] == "OK"
    model.library.m_close(model.handle)


@needs("c++", "nm")
def test_the_header_is_c_and_cpp_and_only_the_api_is_visible(model, tmp_path):
    exported(bg.compile(lambda: None), tmp_path, "brograph")
    for header in (model.folder / "m.h", tmp_path / "brograph.h"):
        for compiler, language, standard in (("cc", "c", "c99"), ("c++", "c++", "c++20")):
            flags = ("-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-std={standard}")
            shell(compiler, *flags, "-x", language, header)
        visible = shell("nm", "--defined-only", "-g", header.with_suffix(".o")).splitlines()
        assert {line.split()[-1].lstrip("_") for line in visible} == {f"{header.stem}_{name}" for name in FUNCTIONS}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ids", "ids"), ("X", "X"), ("a.0", "a_0"), ("0", "x0"), ("é", "x"), ("new", "new_"), ("NULL", "NULL_")],
)
def test_names_in_c(name, expected):
    assert identifier(name) == expected


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("c") / "c", ignore=shutil.ignore_patterns("build"))
    target = "x86-64-v3" if HAS_AVX2 else "host"
    return lambda goal: shell("make", "-s", goal, f"PYTHON={sys.executable}", f"TARGET={target}", folder=folder)


@needs("make")
def test_the_example_prints_what_python_does(example):
    assert "seen: 6\nrefused: embedding: index 100" in example("check")


@needs("make", "valgrind")
def test_the_example_is_clean_under_valgrind(example):
    assert "seen: 6" in example("valgrind")


PROBE = """
#include <stdio.h>
#include "m.h"
int main(void) {
    m_model *model;
    m_error error;
    float x[3] = {1, 2, 3}, y[3];
    m_lengths lengths = {3};
    m_inputs inputs = {{x, 3}};
    m_outputs outputs = {{y, 3}};
    if (m_open("m.weights", 2, &model, &error) || m_run(model, &lengths, &inputs, &outputs, &error))
        puts(error.message);
    else printf("%g %g %g\\n", y[0], y[1], y[2]);
    m_close(model);
}
"""


@pytest.mark.skipif(parse_target("host").arch != "x86_64", reason="emulates other CPUs from x86-64")
@pytest.mark.parametrize(
    ("target", "compiler", "emulator", "expected"),
    [
        ("aarch64+dotprod", "aarch64-linux-gnu-gcc", ["qemu-aarch64"], "2 5 10"),
        ("aarch64+dotprod", "aarch64-linux-gnu-gcc", ["qemu-aarch64", "-cpu", "cortex-a53"], "2 5 10"),
        ("x86-64-v2", "cc", ["qemu-x86_64", "-cpu", "Nehalem"], "2 5 10"),
        ("x86-64-v4", "cc", ["qemu-x86_64", "-cpu", "Nehalem"], "is for x86-64-v4, and needs avx, which this CPU"),
    ],
)
def test_other_cpus_run_the_code_or_refuse_it(tmp_path, target, compiler, emulator, expected):
    if not shutil.which(compiler) or not shutil.which(emulator[0]):
        pytest.skip(f"needs {compiler} and {emulator[0]}")
    exported(bg.compile(lambda x: x * x + 1, bg.Spec(("n",), "float32")), tmp_path, "m", target)
    (tmp_path / "main.c").write_text(PROBE)
    shell(compiler, "-static", "main.c", "m.o", "-o", "main", "-lm", "-pthread", folder=tmp_path)
    assert expected in shell(*emulator, "./main", folder=tmp_path)


def test_a_fresh_key_is_new_at_each_call_and_after_a_reset(tmp_path):
    model, keys = Model(bg.compile(bg.random.fresh_key), tmp_path), np.zeros((4, 1), np.int64)
    for key in keys:
        assert model.run(None, None, [key]) == model.call("reset", model.handle) == ("OK", "")
    assert np.unique(keys).size == 4


def test_a_run_allocates_the_outputs_whose_size_depends_on_data(tmp_path):
    def function(x):
        doubled = bg.while_loop(lambda y: y.sum() < 1e5, lambda y: bg.concat([y, y]), x[x > 0])
        return doubled.reshape(-1, 2), x + 1, x[x < 0][bg.asarray([0])]

    program = bg.compile(function, bg.Spec(("n",), "float32"))
    model = Model(program, tmp_path)
    assert "int64_t count; int64_t shape[2]; } output0;" in (tmp_path / "m.h").read_text()
    shell("cc", "-fsyntax-only", "-Wall", "-Werror", "-x", "c", tmp_path / "m.h")
    shapes = words([0] * 7)
    assert model.call("output_shapes", words([5]), shapes) == ("OK", "")
    assert list(shapes) == [-1, -1, -1, 5, 5, 1, 1]
    libc = ctypes.CDLL(None)

    def run(x):
        more, first = np.zeros_like(x), np.zeros(1, np.float32)
        outputs = words([0, 0, 0, 0, more.ctypes.data, more.size, first.ctypes.data, 1])
        status = model.call("run", model.handle, words([x.size]), arrays([x]), outputs)
        if status[0] != "OK":
            assert not outputs[0]
            return status
        found = np.frombuffer(ctypes.string_at(outputs[0], 4 * outputs[1]), np.float32).reshape(outputs[2:4])
        libc.free(ctypes.c_void_p(outputs[0]))
        return found, more, first

    for x in ([9e4, -1], [1, -2, 3, 0, 5], [5e4, -3, 5e4]):
        for got, expected in zip(run(np.float32(x)), program(np.float32(x)), strict=True):
            np.testing.assert_array_equal(got, expected.numpy(), strict=True)
    status, message = run(np.float32([1e6, -1]))
    assert status == "BAD_VALUE" and message.startswith("reshape: cannot turn") and message.endswith(" = 1")
    assert run(np.float32([1, 1])) == ("BAD_VALUE", "indexing: index 0 is out of range for an axis of length 0")
