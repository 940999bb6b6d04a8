"""The caches from the outside: what is compiled, what is found again, and what may happen to the folder meanwhile."""

import functools
import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import jinja2
import numpy as np
import pytest
from systems import press_ctrl_c

import brograph as bg
from brograph.codegen import llvm, render
from brograph.codegen.target import parse_target
from brograph.compiler import driver, store
from brograph.compiler.listing import STAGES
from brograph.ir.passes.pipeline import PASSES
from brograph.ir.text import parse_graph, print_graph
from brograph.system.errors import CompilerError
from brograph.system.sources import source_digest

SCRIPT = """
import json, sys
import numpy as np
import brograph as bg

x = np.arange(24, dtype=np.float32).reshape(4, 6)
weight, scale = bg.asarray(x[:3]), bg.asarray(x[:3, :1])
result = bg.compile(lambda x: bg.linear(x, weight * scale).max(axis=1), bg.Spec(("rows", 6), "float32"))(x)
print(json.dumps({
    "right": result.tolist() == (x @ (x[:3] * x[:3, :1]).T).max(axis=1).tolist(),
    "compiled": bg.stats().kernels_compiled,
    "imported": [name for name in ("jinja2", "networkx") if name in sys.modules],
}))
"""
COLD = {"right": True, "compiled": 2, "imported": ["jinja2", "networkx"]}
WARM = {"right": True, "compiled": 0, "imported": []}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A copy of the package, which a test may edit."""
    folder = tmp_path_factory.mktemp("package")
    shutil.copytree(Path(bg.__file__).parent, folder / "brograph")
    return folder


@pytest.fixture(scope="module")
def filled(package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    assert run(package, folder) == COLD
    return folder


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def start(package, cache, **variables):
    environment = os.environ | {"PYTHONPATH": str(package), "BROGRAPH_CACHE_DIR": str(cache)} | variables
    return subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=package, env=environment, stdout=subprocess.PIPE)


def report(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return json.loads(output)


def run(package, cache, **variables):
    return report(start(package, cache, **variables))


def entries(cache):
    return sorted(path for path in cache.rglob("*.bgcache") if path.stem != "tally")


def test_a_warm_start_compiles_nothing_and_imports_no_compiler(package, cache):
    assert run(package, cache) == WARM


@pytest.mark.parametrize("half", [0, 1])
def test_damaged_entries_are_made_again(package, cache, half):
    """With half of them damaged, some plans are found without their code, and some code without its plan."""
    for number, path in enumerate(entries(cache)[half::2]):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data if number % 2 else data[: len(data) // 2])
    assert run(package, cache)["right"]
    assert run(package, cache) == WARM


def test_eight_processes_fill_one_cache(package, tmp_path):
    assert all(report(process)["right"] for process in [start(package, tmp_path) for _ in range(8)])
    assert run(package, tmp_path) == WARM


def test_a_folder_that_cannot_be_written(package, tmp_path):
    (tmp_path / "file").touch()
    assert run(package, tmp_path / "file" / "cache") == COLD


def test_an_edited_template_runs_no_stale_code(package, cache, tmp_path):
    edited = shutil.copytree(package, tmp_path / "edited")
    template = edited / "brograph/codegen/kernels/products/dots.ll.j2"
    template.write_text(template.read_text().replace("@llvm.fmuladd.", "@llvm.fma.") + "\n")
    assert run(edited, cache) == COLD
    assert run(package, cache) == WARM


@pytest.mark.skipif(not parse_target("x86-64-v3").runs_here(), reason="needs two targets")
def test_another_target_in_the_same_folder_runs_no_foreign_code(package, cache):
    assert run(package, cache, BROGRAPH_TARGET="x86-64-v2") == COLD
    assert run(package, cache) == WARM


def compiled_by(function, values):
    before = bg.stats().kernels_compiled
    for value in values:
        function(value)
    return bg.stats().kernels_compiled - before


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("wrap", [bg.jit, lambda function: function], ids=["jit", "lazy"])
class TestChangingNumbers:
    def test_learning_rates(self, wrap):
        step, x = wrap(lambda x, rate: x - rate * x * (1 - rate)), bg.asarray(np.ones(50, np.float32))

        def check(rate):
            assert step(x, rate).tolist() == pytest.approx([1 - rate * (1 - rate)] * 50)

        assert compiled_by(check, np.linspace(0, 1, 200).tolist()) <= 1

    def test_whole_scalars_and_positions(self, wrap):
        pick, x = wrap(lambda x, n: x[n] * (n + 2) // 3), bg.asarray(np.arange(400).reshape(100, 4))

        def check(n):
            assert pick(x, n).tolist() == (x.numpy()[n] * (n + 2) // 3).tolist()

        assert compiled_by(check, range(100)) <= 2

    def test_sequence_lengths(self, wrap):
        weight = bg.asarray(np.eye(16, dtype=np.float32))

        def layer(x):
            attended = bg.scaled_dot_product_attention(x, x, x, is_causal=True)
            return bg.softmax(bg.linear(attended, weight) + x, axis=0).sum(axis=0)

        wrapped = wrap(layer)

        def check(length):
            assert wrapped(bg.asarray(np.ones((length, 16), np.float32))).tolist() == pytest.approx([1] * 16, 1e-5)

        assert compiled_by(check, range(1, 101)) <= 16
        assert compiled_by(check, range(101, 301)) <= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda y, i: y[i],
        lambda y, i: y[i : 2 * i].sum(),
        lambda y, i: y * (i / 8),
        lambda y, i: y.astype("int64") * i,
        lambda y, i: y[: i + 1].reshape(-1, 1).max(),
    ],
    ids=["index", "slice", "float", "int", "length"],
)
def test_a_changing_number_makes_a_few_files(function, tmp_path):
    y = np.arange(600, dtype=np.float32)
    with bg.options(cache_dir=tmp_path):
        for i in range(300):
            np.testing.assert_array_equal(function(bg.asarray(y), i).numpy(), function(y, i))
    assert len(entries(tmp_path)) <= 10


def test_the_latest_plans_of_similar_graphs_are_found_again(tmp_path, monkeypatch):
    y = bg.asarray(np.arange(200))
    with bg.options(cache_dir=tmp_path):
        assert [each.item() for each in y] == list(range(200))
        monkeypatch.setattr(driver, "_loaded", store.Recent(1))
        monkeypatch.setattr("brograph.compiler.planner.make_plan", None)
        assert [y[i].item() for i in range(100, 200)] == list(range(100, 200))


def test_one_symbolic_program_compiles_nothing_for_new_sizes():
    program = bg.compile(lambda x: bg.softmax(x @ x.mT).sum(axis=-1), bg.Spec(("batch", "seq", 8), "float32"))

    def check(shape):
        np.testing.assert_allclose(program(np.ones((*shape, 8), np.float32)).numpy(), np.ones(shape), 1e-5)

    assert compiled_by(check, [(batch, seq) for batch in (0, 1, 2, 7) for seq in (1, 16, 17, 300)]) == 0


def test_programs_that_are_dropped_let_go_of_their_code(monkeypatch):
    limit, libraries, load = 16, weakref.WeakSet(), driver.load

    def watched(*arguments):
        libraries.add(library := load(*arguments))
        return library

    monkeypatch.setattr(driver, "load", watched)
    monkeypatch.setattr(driver, "_loaded", store.Recent(limit))
    x = np.ones(3, np.float32)

    def objects_after(numbers):
        for number in numbers:
            assert bg.compile(lambda x, number=number: x + float(number), x)(x).tolist() == [1 + number] * 3
        gc.collect()
        return len(gc.get_objects())

    level = objects_after(range(100))
    assert objects_after(range(100, 400)) < level + 100
    assert len(libraries) == limit


def test_an_interrupt_leaves_the_states_whole():
    """Wherever in a call the signal lands, the states are those of one and the same step."""
    first, second = (bg.State(np.zeros((256, 256), np.float32)) for _ in range(2))
    identity = bg.asarray(np.eye(256, dtype=np.float32))

    @bg.jit
    def step():
        first.value = first.value + 1
        second.value = bg.linear(first.value, identity)

    for delay in np.linspace(0.001, 0.01, 30):
        step()
        timer = threading.Timer(delay, press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                step()
        timer.join()
        assert len(np.unique([first.value.numpy(), second.value.numpy()])) == 1


@pytest.mark.parametrize("stage", STAGES)
def test_a_dump_at_each_stage(stage):
    weight, total = bg.asarray(np.ones((8, 6), np.float32)), bg.State(np.zeros(4, np.float32))

    def function(x):
        y = bg.softmax(bg.swiglu(bg.linear(x, weight)))
        total.value += y.sum(axis=0)
        return y

    x = np.ones((3, 6), np.float32)
    for subject in (bg.compile(function, bg.Spec(("rows", 6), "float32")), function(bg.asarray(x))):
        before = bg.stats()
        text = bg.dump(subject, stage)
        assert bg.stats() == before
        if stage == "graph" or stage in PASSES:
            assert "matmul(" in text and print_graph(parse_graph(text)) == text
        else:
            assert {"kernels": "# 0: matmul kernel", "llvm": "define i64 @bg_matmul_", "asm": "bg_matmul_"}[
                stage
            ] in text


def test_a_pattern_of_sources_that_matches_nothing_is_refused():
    with pytest.raises(FileNotFoundError, match=r"no file moved/\*\.py"):
        source_digest("", "ir/*.py", "moved/*.py")


def test_threads_compile_the_objects_that_one_does(monkeypatch):
    target = parse_target("host")
    texts = [f"define i64 @f(i64 %x) {{\n%y = udiv i64 %x, {divisor}\nret i64 %y\n}}" for divisor in range(3, 20)]
    expected = [llvm.object_code(text, target) for text in texts]

    def compiled(texts):
        return list(llvm.object_codes(((text, target) for text in texts), 3))

    assert compiled(texts) == expected
    with pytest.raises(CompilerError, match="invalid LLVM IR"):
        compiled([*texts, "define"])
    assert all(each.name != "brograph compiler" for each in threading.enumerate())
    monkeypatch.setattr(llvm, "_BATCH_SECONDS", 0)
    assert compiled(texts) == expected

    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compiled(texts) == expected


def test_another_process_finds_the_templates_compiled(tmp_path, monkeypatch):
    def compile_anew(function):
        monkeypatch.setattr(render, "_environment", functools.cache(render._environment.__wrapped__))
        with bg.options(cache_dir=tmp_path):
            return bg.compile(function, bg.Spec((2,), "float32"))(np.float32([2, 3])).tolist()

    assert compile_anew(lambda x: x * x + x) == [6, 12]
    monkeypatch.setattr(jinja2.Environment, "compile", lambda *_: pytest.fail("compiled a template"))
    assert compile_anew(lambda x: (x + x) * x) == [8, 18]
