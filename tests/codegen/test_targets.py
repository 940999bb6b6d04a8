"""Every kind of kernel on every target: compiled for all, and run natively or under QEMU against the eager results."""

import platform
import shutil
import struct
import subprocess
import sys

import jinja2
import numpy as np
import pytest
from kernel_kinds import INPUTS, compiled
from systems import not_on_windows

import brograph as bg
from brograph.codegen import render, target as targets
from brograph.codegen.target import parse_target
from brograph.compiler import driver
from brograph.compiler.planner import make_plan
from brograph.export import export
from brograph.formats.bgx.container import Artifact
from brograph.system.sources import source_files

TARGETS = [
    *("x86-64-v2", "x86-64-v3", "x86-64-v3+avxvnni", "x86-64-v4", "x86-64-v4+avx512bf16+avx512vnni"),
    *("aarch64", "aarch64+dotprod", "aarch64+dotprod+fullfp16+i8mm"),
]
# Each CPU has no more than its target needs, so a later instruction would end the process.
EMULATED = {
    "aarch64": ("aarch64", "cortex-a53"),
    "aarch64+dotprod": ("aarch64", "cortex-a76"),
    "aarch64+dotprod+fullfp16+i8mm": ("aarch64", "max"),
    "x86-64-v2": ("x86_64", "Nehalem"),
}

# The structs of arrays are runs of (pointer, count), and the arguments give a file, a count and a size for each.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "m.h"
int main(int argc, char **argv) {
    struct array { void *data; int64_t count; } all[argc];
    int given = sizeof(m_inputs) / sizeof *all, count = argc / 3;
    for (int i = 0; i < count; i++) {
        all[i] = (struct array){malloc(atol(argv[3 * i + 3])), atol(argv[3 * i + 2])};
        if (i < given && !fread(all[i].data, atol(argv[3 * i + 3]), 1, fopen(argv[3 * i + 1], "rb"))) return 1;
    }
    m_model *model;
    m_error error;
    if (m_open("m.weights", 3, &model, &error) || m_run(model, NULL, (void *)all, (void *)(all + given), &error))
        return fputs(error.message, stderr), 1;
    for (int i = given; i < count; i++) fwrite(all[i].data, atol(argv[3 * i + 3]), 1, fopen(argv[3 * i + 1], "wb"));
    m_close(model);
}
"""


@pytest.fixture(scope="module")
def eager():
    return compiled(eager=True)


@pytest.fixture(scope="module")
def expected(eager):
    return {name: result.numpy() for name, result in eager(**INPUTS).items()}


@pytest.fixture(scope="module")
def artifact(eager, tmp_path_factory):
    path = tmp_path_factory.mktemp("targets") / "m.bgx"
    eager.save(path)
    return Artifact.open(path)


def assert_agree(results, expected):
    for name, want in expected.items():
        tolerance = {"float32": 1e-5, "float64": 1e-13}.get(want.dtype.name, 0) * float(np.abs(want).max())
        np.testing.assert_allclose(results[name].astype(float), want.astype(float), 0, tolerance, err_msg=name)


def test_no_template_is_left_out(eager, monkeypatch):
    used, get_source = set(), jinja2.FileSystemLoader.get_source

    def noting(loader, environment, name):
        used.add(name)
        return get_source(loader, environment, name)

    monkeypatch.setattr(jinja2.FileSystemLoader, "get_source", noting)
    render._environment.cache_clear()
    for target in map(parse_target, ("x86-64-v4", "aarch64")):
        for unit in make_plan(eager.graph, target).units.values():
            unit.source(target)
    paths = source_files("**/*.ll.j2")
    names = {path.name for path in paths}
    assert len(names) == len(paths)
    # Every export, such as those below, is made of these kinds.
    assert {name for name in names - used if not name.startswith(("export", "lengths", "runner"))} == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_compiles_and_runs_if_it_can(name, eager, expected):
    target = parse_target(name)
    if target.runs_here():
        results = compiled(target=name)(**INPUTS)
        assert_agree({key: result.numpy() for key, result in results.items()}, expected)
    else:
        plan, objects, _ = driver.ahead_of_time(eager.graph, target)
        assert all(symbol.encode() in code for symbol, code in zip(plan.symbols, objects, strict=True))


@pytest.mark.slow
@pytest.mark.skipif(platform.system() != "Linux", reason="QEMU runs single programs only on Linux")
@pytest.mark.parametrize("name", EMULATED)
def test_every_kernel_runs_under_qemu(name, artifact, expected, tmp_path):
    arch, cpu = EMULATED[name]
    gcc, qemu = f"{arch}-linux-gnu-gcc", f"qemu-{arch}"
    if not shutil.which(gcc) or not shutil.which(qemu):
        pytest.skip(f"needs {gcc} and {qemu}")
    export(artifact, tmp_path, "m", parse_target(name))
    (tmp_path / "main.c").write_text(MAIN)
    for key, array in INPUTS.items():
        array.tofile(tmp_path / key)
    arrays = [str(word) for key, each in (*INPUTS.items(), *expected.items()) for word in (key, each.size, each.nbytes)]
    for command in ([gcc, "-static", "main.c", "m.o", "-lm", "-pthread"], [qemu, "-cpu", cpu, "./a.out", *arrays]):
        subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    results = {key: np.fromfile(tmp_path / key, want.dtype).reshape(want.shape) for key, want in expected.items()}
    assert_agree(results, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aarch64+dotprod", "x86-64-v3"])
def test_the_runner_and_the_export_compile_for_macos(name, tmp_path):
    bg.compile(lambda x: bg.softmax(x @ x), bg.Spec(("n", "n"), "float32")).save(tmp_path / "m.bgx")
    target = parse_target(f"macos/{name}")
    assert target.triple.endswith("apple-darwin") and (sys.platform == "darwin" or not target.runs_here())
    code = export(Artifact.open(tmp_path / "m.bgx"), tmp_path, "m", target)[1].read_bytes()
    assert code.startswith(b"\xcf\xfa\xed\xfe") and b"_m_run" in code  # Mach-O.
    assert b"__errno_location" not in code and b"getauxval" not in code


@pytest.mark.slow
def test_objects_for_windows_hold_no_distance_between_sections(eager):
    """Its linker may put them further apart than 32 bits reach."""
    _, objects, runner = driver.ahead_of_time(eager.graph, parse_target("windows/x86-64-v3"))
    kinds = set()
    for code in (*objects, runner):
        for section in range(struct.unpack_from("<H", code, 2)[0]):
            start, count = struct.unpack_from("<I4xH", code, 20 + 40 * section + 24)
            kinds.update(struct.unpack_from("<H", code, start + 10 * n + 8)[0] for n in range(count))
    assert kinds == {1}  # IMAGE_REL_AMD64_ADDR64


def test_a_target_may_name_its_system():
    here = parse_target("host")
    assert parse_target(f"{here.system}/{here.name}") == here and here.spelling == here.name
    other = parse_target("macos/x86-64-v3" if here.system == "windows" else "windows/x86-64-v3")
    assert not other.runs_here() and parse_target(other.spelling) == other
    for name, cause in [("beos/x86-64-v3", "unknown system 'beos'"), ("windows/aarch64", "not supported")]:
        with pytest.raises(ValueError, match=cause):
            parse_target(name)


@not_on_windows("is not asked this way")
def test_a_mac_on_arm_has_dot_products(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(targets, "_host_features", targets._host_features.__wrapped__)
    assert targets._host_target().name == "aarch64+dotprod"


@not_on_windows("is not asked this way")
@pytest.mark.parametrize(
    ("capabilities", "name"),
    [({16: 0xFF, 26: 0}, "aarch64"), ({16: 0x10119FFF, 26: 0x2000}, "aarch64+dotprod")],
)
def test_linux_on_arm_finds_its_features(capabilities, name, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(targets, "_auxiliary_value", capabilities.get)
    monkeypatch.setattr(targets, "_host_features", targets._host_features.__wrapped__)
    assert targets._host_target().name == name


@pytest.mark.parametrize(
    ("name", "level", "extra"),
    [
        ("x86-64-v4+avx512bf16+avx512vnni+avxvnni", "x86-64-v4", "avx512vnni"),
        ("x86-64-v3+avxvnni", "x86-64-v3", "avxvnni"),
        ("aarch64+dotprod+fullfp16+i8mm", "aarch64", "dotprod"),
    ],
)
@pytest.mark.parametrize("rounds", [False, True])
def test_saved_and_exported_code_needs_only_the_features_that_it_uses(name, level, extra, rounds, tmp_path):
    weight = bg.quantize(np.ones((4, 32), np.float32), "q8_0")
    with bg.options(eager=True, int8_activations=rounds):
        program = bg.compile(lambda x: bg.linear(x, weight), bg.Spec((1, 32), "float32"))
    program.save(tmp_path / "m.bgx", targets=[name])
    artifact, needed = Artifact.open(tmp_path / "m.bgx"), parse_target(f"{level}+{extra}" if rounds else level)
    assert set(artifact.manifest.native[0].features) == needed.features
    header, code, _ = export(artifact, tmp_path, "m", parse_target(name))
    assert f"for {needed.name} (" in header.read_text()
    assert (extra.encode() in code.read_bytes()) == rounds
    if needed.runs_here():
        with bg.options(target=needed.name):
            loaded = bg.load(tmp_path / "m.bgx", compile=False)
        # Activations are rounded in pairs, and exactly if one of each is zero.
        np.testing.assert_allclose(loaded(np.float32([[2, 0] * 16])).numpy(), np.full((1, 4), 32), rtol=1e-3)
