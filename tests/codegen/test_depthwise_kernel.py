"""The channels-last depthwise kernel at the edges of its runs, strips, bands and blocks."""

import pytest
from test_kernels import assert_gives, one_at_a_time, target, whole  # noqa: F401

import brograph as bg
from brograph.ir.primitives.convolutions.depthwise import Depthwise, depthwise
from brograph.ir.sliding import Slide

# Down, across, and the width of a group.
WINDOWS = {
    "plain": (Slide(5, 1, 1, 2, 2), Slide(5, 1, 1, 2, 2), 1),
    "skipping": (Slide(2, 3, 1, 4, 3), Slide(2, 3, 1, 0, 7), 1),
    "dilated_groups": (Slide(3, 2, 4, 4, 4), Slide(7, 1, 3, 9, 9), 4),
}


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("name", WINDOWS)
def test_the_depthwise_kernel_at_each_edge(name):
    down, across, group = WINDOWS[name]
    for channels in (4, 76):
        weight = whole(down.size, across.size, group, channels)

        def convolved(x, weight=weight):
            return bg.Tensor(depthwise(x._node, bg.asarray(weight)._node, down=down, across=across)) + 1

        program = bg.compile(convolved, bg.Spec(("n", "height", "width", channels), "float32"))
        for lengths in one_at_a_time((1, 6, 13), [2], [1, 2, 53], [1, 12, 131]):
            x = whole(*lengths, channels)
            assert_gives(program, [x], depthwise.reference(Depthwise(down, across), x, weight) + 1)
