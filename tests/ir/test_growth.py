"""Work, memory and files grow no faster than they must. Work is counted in function calls, so load does not matter."""

import cProfile
import math
from pathlib import Path

import numpy as np
import pytest

import brograph as bg
from brograph.codegen.lower import lower
from brograph.codegen.target import parse_target
from brograph.compiler.planner import make_plan
from brograph.ir.lengths import evaluate
from brograph.ir.schedule.scheduler import schedule
from brograph.programs.program import draft


def calls_to_plan(workload):
    with cProfile.Profile() as profile:
        make_plan(draft(workload.function, workload.inputs).traced.graph, parse_target("x86-64-v3"))
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("decoder", 6),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("chain", 100), ("branches", 30)]),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("training", 12), ("encoder", 5)]),
    ],
)
def test_a_part_costs_as_much_in_a_program_ten_times_the_size(name, size, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import growth

    _, small, double, large = (calls_to_plan(getattr(growth, name)(size * times)) for times in (1, 1, 2, 10))
    assert large <= 12 * small
    # The fixed costs drop out of this, so a quadratic term shows while it is still small.
    assert (large - double) / 8 <= 1.005 * (double - small)


def working_bytes(function, *specs, n=0):
    """The arena and one thread's scratch memory."""
    decided, target = schedule(draft(function, specs).traced.graph), parse_target("x86-64-v3")
    launches = [lower(group, target) for step in decided.order.steps for group in step]
    sizes = [*decided.arena.slots, [launch.scratch_bytes for launch in launches]]
    return sum(max(evaluate(size, {"n": n}) for size in slot) for slot in sizes)


REDUCTIONS = {
    **{name: getattr(bg, name) for name in ("sum", "prod", "mean", "max", "any", "var", "std", "argmax")},
    "log of the sum of exponentials": lambda x: bg.log(bg.exp(x - x.max()).sum()),
    "flattened": lambda x: x.flatten().sum(),
    "both axes": lambda x: x.min(0).mean() + x.min(1).mean(),
    "several": lambda x: (x.mean(), x.std(), x.min(), x.argmax()),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("length", [8000, 8191, 8192, 100_003, "n"])
def test_a_reduction_does_not_store_its_operand(name, length):
    def reduced(a):
        return REDUCTIONS[name](bg.exp(-abs(a[:, None] - a)))

    assert working_bytes(reduced, bg.Spec((length,), "float32"), n=8000) < 2**22


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x.astype("int32")].sum(),
        lambda x: bg.concat([x * 2, x * 3]).sum(),
        lambda x: abs(bg.diff(bg.exp(x))).sum(),
        lambda x: bg.masked_mean(x * 2, x > 0),
        lambda x: bg.mse_loss(x, x * 2),
        lambda x: bg.vecdot(x, x * 2),
    ],
)
def test_other_long_operands_are_not_stored(function):
    assert working_bytes(function, bg.Spec((10_000_019,), "float32")) < 2**20


@pytest.mark.parametrize("place", [5, -1])
def test_a_bad_index_under_a_long_reduction_is_refused_before_a_state_is_written(place):
    table, total, indices = bg.asarray([1, 2]), bg.State(0), np.ones(2**18 + 3, np.int32)

    @bg.jit
    def add(indices):
        total.value += table[indices].sum()

    add(indices)
    indices[place] = 2
    with pytest.raises(IndexError, match="index 2 is out of range"):
        add(indices)
    with pytest.raises(IndexError, match="index 2 is out of range"):
        table[indices].sum().item()
    assert total.value.item() == 2 * indices.size


@pytest.mark.parametrize("length", [8000, "n"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_distances_between_points_are_not_stored(name, length):
    def reduced(a):
        return REDUCTIONS[name](bg.sqrt(((a[:, None] - a) ** 2).sum(-1)))

    assert working_bytes(reduced, bg.Spec((length, 3), "float32"), n=8000) < 2**22


@pytest.mark.parametrize("combine", ["sum", "max"])
def test_short_reductions_that_are_written_out_are_right(combine):
    def nearest(a, b):
        return getattr(abs(a[:, None] - b), combine)(-1).min(1)

    a, b = (np.random.default_rng(0).integers(-99, 99, (length, 3)).astype(np.float32) for length in (37, 53))
    program = bg.compile(nearest, bg.Spec(("n", 3), "float32"), bg.Spec(("m", 3), "float32"))
    assert bg.dump(program, "reductions").count("reduce(") == 1
    np.testing.assert_array_equal(program(a, b + 7).numpy(), nearest(a, b + 7))


@pytest.mark.parametrize("shape", [(2**31 + 1000,), (1_000_003,), (3, 2**29 + 1), (2**29 + 1, 3), (7, 11, 1_000_003)])
@pytest.mark.parametrize("op", [bg.sum, bg.mean, bg.var, bg.argmin, bg.count_nonzero])
def test_a_reduction_does_not_store_its_widened_operand(op, shape):
    assert working_bytes(op, bg.Spec(shape, "uint8")) < math.prod(shape) / 100


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((262_147,), None),
        ((523, 521), None),
        ((5, 3, 20_011), None),
        ((257, 16_411), None),
        ((3, 521, 523), (1, 2)),
        ((131, 1, 2003, 3), (0, 2)),
    ],
)
def test_long_reductions_are_right_and_the_same_on_any_threads(shape, axis):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    function = bg.jit(lambda x: (abs(x).sum(axis), abs(x).var(axis), (x > 0).sum(axis), (x + 1).max(axis)))
    with bg.options(threads=1):
        results = [each.numpy() for each in function(x)]
    with bg.options(threads=3):
        assert [each.numpy().tobytes() for each in function(x)] == [each.tobytes() for each in results]
    np.testing.assert_allclose(results[:2], [abs(x).sum(axis, float), abs(x).var(axis, float)], rtol=1e-6)
    np.testing.assert_array_equal(results[2:], [(x > 0).sum(axis), (x + 1).max(axis)])
