"""`brograph profile`, and the function behind it."""

import json
import os

import numpy as np
import pytest

import brograph as bg
from brograph.debug.profile import profile

BLOCK = ("model.py:block", "--input", "x=float32[n,16]", "--dim", "n=8", "--seconds", "0")


def test_each_kernel_has_its_work_time_and_line(command):
    report = json.loads(command("profile", *BLOCK, "--json").out)
    product, rows = report["kernels"]
    assert (product["kind"], product["source"][1], product["outputs"]) == ("matmul", 10, ["float32[8, 24]"])
    assert product["flops"] == 2 * 8 * 16 * 24 + 8 * 24
    assert product["bytes"] == 4 * (8 * 16 + 24 * 16 + 8 * 24)
    assert (rows["kind"], rows["source"][1], rows["flops"], rows["bytes"]) == ("rows", 11, 3 * 8 * 24, 2 * 4 * 8 * 24)
    assert product["gflops_per_second"] == pytest.approx(product["flops"] / product["seconds"] / 1e9)
    assert rows["gb_per_second"] == pytest.approx(rows["bytes"] / rows["seconds"] / 1e9)
    assert report["seconds"] == pytest.approx(product["seconds"] + rows["seconds"])


def test_a_gather_counts_only_the_rows_that_it_reads(command):
    report = json.loads(command("profile", "model.py:embed", "--input", "ids=int64[5]", "--seconds", "0", "--json").out)
    assert [(kernel["flops"], kernel["bytes"]) for kernel in report["kernels"]] == [(0, 5 * 8 + 2 * 4 * 5 * 8)]


def test_the_trace_has_one_span_for_each_kernel_end_to_end(command, tmp_path):
    outcome = command("profile", *BLOCK, "--trace", "trace.json")
    assert outcome.out.split()[:6] == ["Kernel", "Count", "Total", "us", "Share", "GFLOP/s"]
    first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(each["ph"], each["name"]) for each in (first, second)] == [
        ("X", "matmul model.py:10"),
        ("X", "rows model.py:11"),
    ]
    assert (first["ts"], second["ts"]) == (0, first["dur"])
    assert first["dur"] == pytest.approx(first["args"]["seconds"] * 1e6)


def test_equal_launches_share_a_row_unless_each_is_asked_for():
    weight, x = bg.asarray(np.eye(16, dtype="float32")), np.ones((8, 16), "float32")
    result = profile(bg.compile(lambda x: x @ weight @ weight @ weight, x), x, seconds=0)
    assert [row.split()[:2] for row in str(result).splitlines()[1:-2]] == [["0", "3"]]
    assert [row.split()[0] for row in result.text(merged=False).splitlines()[1:-2]] == ["0", "1", "2"]


def test_states_stay_as_they_are_and_eager_steps_are_timed():
    seen, count, x = [], bg.State(bg.asarray(np.ones(4, "float32"))), np.ones(4, "float32")
    note = bg.custom_op(lambda value: seen.append(value[0]) or value, lambda value: value)

    def step(x):
        count.value = count.value + x
        return note(count.value * 2)

    result = profile(bg.compile(step, x), x, seconds=0)
    (eager,) = [kernel for kernel in result.kernels if kernel.kind == "eager"]
    assert eager.symbol is None and eager.seconds > 0
    assert seen == [4] * (result.runs + 1)
    assert count.value.tolist() == [1] * 4


def test_inputs_are_refused_as_the_program_refuses_them():
    with pytest.raises(ValueError, match=r"input 'x' must have shape \(4,\)"):
        profile(bg.compile(lambda x: -x, bg.Spec((4,), "float32")), np.ones(3, "float32"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("profile", *BLOCK[:3]), "--dim n="),
        (("profile", *BLOCK, "--seconds", "nan"), "--seconds nan: must be from 0"),
        (("profile", *BLOCK, "--trace", "absent/trace.json"), "absent/trace.json: No such file"),
        (("profile", "model.py:embed", "--input", "ids=ids.npy"), "1000"),
        (("check", "model.py:embed", "--input", "ids=ids.npy"), "1000"),
        (("check", *BLOCK[:5], "--save", "absent/values.npz"), "absent/values.npz: No such file"),
        (("ir", *BLOCK[:3], "--dot", "."), "Is a directory"),
        (("ir", *BLOCK[:3], "--diff", "--stage", "asm"), "--diff needs a pass"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(command, arguments, message):
    np.save("ids.npy", np.array([0, 1, 2, 3, 1000]))
    outcome = command(*arguments)
    (line,) = outcome.err.splitlines()
    assert (outcome.status, outcome.out) == (2, "")
    assert message in line.replace(os.sep, "/")


def test_the_kernels_of_a_loop_count_each_turn_and_a_branch_not_taken_has_none():
    weight, x = bg.asarray(np.eye(16, dtype="float32")), np.ones((5, 16), "float32")

    def steps(x):
        return bg.scan(lambda total, row: (bg.tanh(total @ weight) + row, None), x[:1], x[:, None])[0]

    program = bg.compile(lambda x: bg.cond(x[0, 0] > 0, steps, lambda x: bg.exp(x[:1]), x), x)
    taken, other = (profile(program, each, seconds=0).kernels for each in (x, -x))
    (product,) = [each for each in taken if each.kind == "matmul"]
    assert (product.turns, product.flops) == (5, 5 * (2 * 16 * 16 + 2 * 16))
    assert [any("exp" in each.operations for each in kernels) for kernels in (taken, other)] == [False, True]
    assert all(each.kind != "matmul" for each in other)
    assert {each.source[0] for each in taken} == {__file__}
