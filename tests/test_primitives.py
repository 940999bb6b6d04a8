"""Every primitive's samples, compiled against their NumPy reference."""

import pytest

from brograph.ir.graph import Graph, verify
from brograph.ir.node import PRIMITIVES, Kind
from graphs import Draw, assert_same, run_compiled, run_eager

SAMPLED = [name for name, primitive in PRIMITIVES.items() if primitive.samples]


@pytest.mark.parametrize("name", SAMPLED)
def test_compiled_samples_match_the_reference(name):
    draw = Draw()
    nodes = PRIMITIVES[name].samples(draw)
    graph = Graph(tuple(draw.arrays), tuple(nodes))
    verify(graph)
    arrays = list(draw.arrays.values())
    assert_same(run_compiled(graph, arrays), run_eager(graph, arrays))


def test_every_primitive_that_computes_has_samples():
    unsampled = {
        name for name, each in PRIMITIVES.items() if not each.samples and each.kind not in (Kind.LEAF, Kind.EAGER)
    }
    assert unsampled == {"empty"}
