"""The compiler's work grows no faster than the program. It is counted in function calls, so load does not matter."""

import cProfile
from pathlib import Path

import pytest

from brograph.codegen.target import parse_target
from brograph.frontend.planner import make_plan
from brograph.frontend.program import draft


def calls_to_plan(workload):
    with cProfile.Profile() as profile:
        make_plan(draft(workload.function, workload.inputs).traced.graph, parse_target("x86-64-v3"), True)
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
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import growth

    _, small, double, large = (calls_to_plan(getattr(growth, name)(size * times)) for times in (1, 1, 2, 10))
    assert large <= 12 * small
    # The fixed costs drop out of this, so a quadratic term shows while it is still small.
    assert (large - double) / 8 <= 1.005 * (double - small)
