"""A short run of the fuzzer, and planted faults that it must find. `tests/fuzz_graphs.py` makes a long run."""

import functools
from unittest import mock

import jinja2
import numpy as np
import pytest
from systems import needs_fork

import brograph as bg
from brograph.codegen import render
from brograph.ir.passes import pipeline
from brograph.ir.schedule import memory, scheduler
from brograph.ir.text import parse_graph
from fuzz.campaign import campaign
from fuzz.checking import _wrong_elements
from fuzz.programs import Known
from fuzz.search import GRAPH_HEADING, Findings, Stop, each_case, primitives_in, search

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_compute_the_same_compiled(seed):
    found = search(50, seed)
    if found.failures:
        pytest.fail(found.failures[0], pytrace=False)
    assert len(found.ran - found.refused) >= 45


def test_a_run_reaches_every_primitive():
    """A new primitive needs a step that makes it. These programs go through the passes, but are not compiled."""
    found = Findings()

    def count(case):
        if not found.missed:
            raise Stop
        found.reached |= primitives_in(case)

    each_case(count, 5000, seed=0)
    assert found.missed == []


def test_a_relative_margin_adds_to_the_absolute_one():
    value = mock.Mock(known=Known(error=1e-6, relative_error=1e-3))
    actual, expected = np.float32([5e-7, 2e-6, 1.0005, 1.002]), np.float32([0, 0, 1, 1])
    assert _wrong_elements(actual, expected, value, is_gradient=False).tolist() == [False, True, False, True]


def graph_in(failure):
    return parse_graph(failure.partition(GRAPH_HEADING)[2])


def edited(template, old, new):
    """A patch that replaces some text in a template."""
    environment = render._environment()
    name = f"{template}.ll.j2"
    source, *_ = environment.loader.get_source(environment, name)
    assert old in source
    loader = jinja2.ChoiceLoader([jinja2.DictLoader({name: source.replace(old, new)}), environment.loader])
    return mock.patch.object(render, "_environment", return_value=environment.overlay(loader=loader))


def plant_a_read_past_the_end(cache):
    """For the rest of the process, the load of a partial vector takes all of its lanes."""
    edited("access", "{% elif mask and type.lanes > 1 %}\n%{{ raw }}", "{% elif false %}\n%{{ raw }}").start()
    mock.patch.dict("os.environ", BROGRAPH_CACHE_DIR=cache).start()


class TestPlantedFaults:
    @pytest.fixture(autouse=True)
    def own_cache(self, tmp_path):
        """Keeps right code from hiding the fault, and wrong code from the other tests."""
        with bg.options(cache_dir=tmp_path):
            yield

    def test_one_in_a_pass_is_found_and_shrunk(self):
        def swap_operands(node):
            # With the fault in a loop's counter, the loop would never end.
            is_faulty = node.name == "subtract" and node.shape != ()
            return node.with_operands(node.operands[::-1]) if is_faulty else node

        def size(seed, shrink):
            (failure,) = search(100, seed=seed, shrink=shrink).failures
            assert "is wrong in" in failure
            return len(graph_in(failure).nodes)

        # Several seeds, since one may first meet a subtraction inside a larger op, which cannot shrink as far.
        with mock.patch.dict(pipeline.PASSES, common=lambda graph: graph.rewritten(swap_operands)):
            drawn, shrunk = ([size(seed, shrink) for seed in range(3)] for shrink in (False, True))
        assert min(shrunk) <= 8 and sum(shrunk) < sum(drawn)

    def test_one_in_a_template_is_found(self):
        with edited("columns", "spec.lanes, finish)", 'spec.lanes, ["whole"])'):
            (failure,) = search(100, seed=0, shrink=False).failures
        assert "is wrong in" in failure

    def test_one_in_the_memory_planner_is_found(self):
        def one_slot_for_all(order, held):
            arena = memory.plan_memory(order, held)
            # A loop whose counter is written over might never end.
            if arena.handed_on or order.graph.definers or any(node.name == "loop" for node in order.graph.nodes):
                return arena
            sizes = {size: None for slot in arena.slots for size in slot}
            opened = [[0] * bool(slots) for slots in arena.opened]
            return memory.Arena([sizes] if sizes else [], dict.fromkeys(arena.slot_of, 0), opened, set())

        with mock.patch.object(scheduler, "plan_memory", one_slot_for_all):
            (failure,) = search(100, seed=0, shrink=False).failures
        assert "is wrong in" in failure

    @needs_fork
    def test_a_long_run_outlives_a_crash_and_reports_it(self, tmp_path):
        said, prepare = [], functools.partial(plant_a_read_past_the_end, str(tmp_path))
        found = campaign(100, seed=0, shrink=False, max_failures=1, say=said.append, prepare=prepare)
        (failure,) = found.failures
        assert "died of SIG" in failure and graph_in(failure).outputs
        assert found.ran and failure in said[0]
