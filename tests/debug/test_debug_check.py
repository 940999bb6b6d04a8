"""`brograph check` names what is planted in the compiler, and accuses nothing else."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

import brograph as bg
from brograph.compiler import planner
from brograph.debug.check import check
from brograph.ir.node import PRIMITIVES, Node
from brograph.ir.passes import pipeline
from brograph.ir.schedule import scheduler

BLOCK = ("model.py:block", "--input", "x=float32[8,16]")
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((8, 16), "float32")


@pytest.fixture
def scratch_cache(tmp_path):
    """Keeps wrong code away from the other tests."""
    with bg.options(cache_dir=tmp_path / "cache"):
        yield


def swapped(node, old, new):
    return PRIMITIVES[new](*node.operands) if node.name == old else node


def plant_in_kernels(monkeypatch, old, new):
    """Generates the code of one primitive for another, and leaves the graph as it is."""
    lower = planner.lower

    def wrong(group, target):
        with monkeypatch.context() as patch:
            for node in group.named(old):
                patch.setattr(node, "primitive", PRIMITIVES[new])
            return lower(group, target)

    monkeypatch.setattr(planner, "lower", wrong)


def test_a_right_program_agrees(command):
    outcome = command("check", *BLOCK)
    assert outcome.status == 0
    assert f"Compiled agrees with eager. Passes checked: {len(pipeline.PASSES)}. Kernels checked: 2." in outcome.out


@pytest.mark.parametrize("name", ["decompose", "common", "buffers"])
def test_a_wrong_pass_is_named(command, scratch_cache, monkeypatch, name):
    right = pipeline.PASSES[name]
    monkeypatch.setitem(
        pipeline.PASSES, name, lambda graph: right(graph).rewritten(lambda node: swapped(node, "tanh", "erf"))
    )
    outcome = command("check", *BLOCK)
    assert outcome.status == 1
    assert f"The first difference is in pass {name}: in output0, " in outcome.out
    assert "DIFFERS" in outcome.out


@pytest.mark.parametrize(("old", "new", "number", "line"), [("tanh", "erf", 0, 10), ("divide", "multiply", 1, 11)])
def test_a_wrong_kernel_is_named(command, scratch_cache, monkeypatch, old, new, number, line):
    plant_in_kernels(monkeypatch, old, new)
    outcome = command("check", *BLOCK, "--json")
    report = json.loads(outcome.out)
    found = report["first_difference"]
    assert (outcome.status, report["agrees"]) == (1, False)
    assert (found["place"], found["name"], found["source"][1]) == ("kernel", number, line)


def test_a_kernel_that_makes_a_nan_of_its_own_differs(command, scratch_cache, monkeypatch):
    plant_in_kernels(monkeypatch, "tanh", "sqrt")
    report = json.loads(command("check", *BLOCK, "--json").out, parse_constant=pytest.fail)
    assert report["first_difference"]["name"] == 0
    assert "is nan where eager gives -" in report["first_difference"]["detail"]
    assert report["first_nan"] is None


def test_a_small_error_is_found(scratch_cache, monkeypatch):
    plant_in_kernels(monkeypatch, "add", "subtract")
    report = check(bg.compile(lambda x: bg.tanh(x @ x.T) + 2e-4, X), X)
    assert (report.first_difference.place, report.first_difference.name) == ("kernel", 0)


def test_a_slot_that_is_used_again_too_soon_is_blamed_on_the_memory_plan(scratch_cache, monkeypatch):
    right, weight = scheduler.plan_memory, bg.asarray(RANDOM.standard_normal((16, 16), "float32"))

    def wrong(order, held):
        arena = right(order, held)
        first, _, third, *_ = arena.slot_of
        return replace(arena, slot_of=arena.slot_of | {third: arena.slot_of[first]})

    def skipping(x):
        early = x @ weight
        return early @ weight @ weight @ weight + early

    monkeypatch.setattr(scheduler, "plan_memory", wrong)
    found = check(bg.compile(skipping, X), X).first_difference
    assert (found.place, found.name) == ("pass", "memory")
    assert "when kernel 3 reads it" in found.detail


def test_an_ill_formed_graph_is_blamed_on_its_pass(scratch_cache, monkeypatch):
    program = bg.compile(lambda x: bg.sum(x, axis=0, keepdims=True), X)

    def wrong(node):
        attributes = node.attributes._replace(axes=(1,)) if node.name == "reduce" else None
        return Node(node.primitive, node.operands, attributes, node.shape, node.dtype, None) if attributes else node

    monkeypatch.setitem(pipeline.PASSES, "common", lambda graph: graph.rewritten(wrong))
    assert str(check(program, X).first_difference).startswith("pass common: its graph does not run")


def test_wrong_code_that_came_from_elsewhere_is_noticed(scratch_cache, monkeypatch):
    with monkeypatch.context() as patch:
        plant_in_kernels(patch, "tanh", "erf")
        program = bg.compile(bg.tanh, X)
    found = check(program, X).first_difference
    assert (found.place, found.name) == ("output", "output0")


def test_the_first_nan_leads_to_its_line(command):
    outcome = command("check", "model.py:logs", *BLOCK[1:])
    assert outcome.status == 0
    assert "The first NaN is in kernel 1 (model.py:16): log makes it, in eager as well" in outcome.out


def test_a_nan_that_is_discarded_is_not_the_one_reported():
    program = bg.compile(lambda x: bg.where(x > 0, bg.log(x), 0) + bg.sqrt(x), X)
    assert check(program, X).first_nan.detail.startswith("sqrt makes it")
    assert check(program, np.abs(X)).first_nan is None
    assert str(check(program, X * np.nan).first_nan) == "input x: it holds one already."


def test_intermediate_values_are_saved_under_their_names_in_the_dump(command):
    np.save("x.npy", X)
    assert command("check", "model.py:block", "--input", "x=x.npy", "--save", "values.npz").status == 0
    dump = command("ir", *BLOCK, "--stage", "kernels").out
    hidden, result = (line.split()[0] for line in dump.splitlines() if "# stored" in line)
    with np.load("values.npz") as saved:
        assert set(saved) == {"%x", hidden, result, f"{hidden}.eager", f"{result}.eager"}
        np.testing.assert_array_equal(saved["%x"], X)
        weight = np.random.default_rng(0).standard_normal((24, 16), "float32")
        for name in (hidden, f"{hidden}.eager"):
            np.testing.assert_allclose(saved[name], np.tanh(X @ weight.T), atol=1e-5)


def test_an_artifact_is_checked(command):
    assert command("compile", "model.py:block", "--input", "x=float32[n,16]", "-o", "block.bgx").status == 0
    assert "Kernels checked: 2" in command("check", "block.bgx", "--dim", "n=3").out


def centred_sums(x):
    return bg.sum(x - bg.mean(x, axis=-1, keepdims=True), axis=-1)


@pytest.mark.parametrize("function", [centred_sums, lambda x: centred_sums(x) > 0])
def test_a_result_that_is_all_rounding_error_is_not_a_difference(function):
    x = RANDOM.standard_normal((4096, 500), "float32")
    report = check(bg.compile(function, x), x)
    assert report.agrees
    assert report.outputs[0].largest_difference > 0


def test_states_folded_weights_pieces_and_eager_steps_agree():
    cache, idle = bg.State(bg.asarray(X), name="cache"), bg.State(bg.asarray(X), name="idle")
    weight, double = bg.asarray(X), bg.custom_op(lambda value: value * 2, lambda value: value)

    def step(x):
        cache.value = bg.concat([cache.value[1:], x[:1]])
        return bg.concat([double(x), x, -x, bg.exp(weight) * x, idle.value]), x

    report = check(bg.compile(step, X), X)
    assert report.agrees
    assert [each.name for each in report.outputs] == ["output0", "output1", "state cache"]
    np.testing.assert_array_equal(cache.value.numpy(), X)


def test_a_custom_op_that_is_not_pure_is_refused():
    calls = itertools.count()
    drifting = bg.custom_op(lambda value: value + np.float32(next(calls)), lambda value: value)
    with pytest.raises(ValueError, match="a custom op is not pure"):
        check(bg.compile(drifting, X), X)


def test_complex_values_are_compared_in_both_parts(monkeypatch, scratch_cache):
    tone = np.sin(np.arange(512, dtype=np.float32) * np.float32(np.pi / 8))
    assert check(bg.compile(bg.fft.rfft, tone), tone).first_difference is None
    plant_in_kernels(monkeypatch, "sin", "cos")
    assert check(bg.compile(lambda x: bg.complex(x, bg.sin(x)), X), X).first_difference.place == "kernel"
