"""Maps that transpose, interleave or skip elements, at the edges of their vectors and tiles."""

import re

import numpy as np
import pytest
from test_kernels import assert_gives, target, whole  # noqa: F401

import brograph as bg


def padded(xp, x):
    zeros = xp.zeros_like(x[:, :1])
    return xp.concat([zeros, x, zeros], axis=1)


def pyramid(xp, x):
    levels = [xp.repeat(x, times, axis=2)[..., : 2 * x.shape[2]] for times in (8, 4, 2)]
    return xp.concat(levels, axis=1)


# The function of (2, rows, columns), and the kernel that it should get.
MAPS = {
    "transposed": (lambda xp, x: x.mT, "turned"),
    "transposed_far": (lambda xp, x: xp.permute_dims(x, (2, 0, 1))[:, ::-1], "turned"),
    "padded": (lambda xp, x: padded(xp, x.mT), "turned"),
    "repeated": (lambda xp, x: xp.repeat(xp.repeat(x, 2, axis=1), 3, axis=2), "interleaved"),
    "doubled": (lambda xp, x: xp.repeat(xp.repeat(x, 2, axis=1), 2, axis=2), "columns"),
    "doubled_and_cut": (
        lambda xp, x: xp.repeat(x[..., : (x.shape[2] + 1) // 2], 2, axis=2)[..., : x.shape[2]],
        "columns",
    ),
    "pyramid": (pyramid, "columns"),
    "paired": (lambda xp, x: xp.stack([x[0], x[1]], axis=-1), "interleaved"),
    "every_third": (lambda xp, x: x[:, :, ::3], "columns"),
    "every_ninth": (lambda xp, x: x[:, :, ::9], "columns"),
}


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("name", MAPS)
def test_a_map_at_each_edge(name, dtype="float32"):
    function, kernel = MAPS[name]
    program = bg.compile(lambda x: function(bg, x), bg.Spec((2, "rows", "columns"), dtype))
    assert dtype != "float32" or f"bg_{kernel}_" in bg.dump(program, "llvm")
    for rows, columns in [(1, 1), (3, 7), (8, 16), (17, 9), (65, 33), (31, 150), (130, 67)]:
        x = whole(2, rows, columns, dtype="int32").astype(dtype)
        assert_gives(program, [x], function(np, x))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float64"])
@pytest.mark.parametrize("name", ["padded", "repeated", "doubled", "every_third"])
def test_a_map_of_another_width(name, dtype):
    test_a_map_at_each_edge(name, dtype)


@pytest.mark.parametrize("name", ["doubled", "doubled_and_cut", "pyramid"])
def test_repeated_elements_are_spread_and_not_gathered(name):
    program = bg.compile(lambda x: MAPS[name][0](bg, x), bg.Spec((2, "rows", "columns"), "float32"))
    assert not re.search(r"masked\.gather|extractelement", bg.dump(program, "llvm"))


def test_slices_of_symbolic_lengths_are_read_in_whole_vectors():
    program = bg.compile(lambda x: x[:, 1:, 1:] - x[:, :-1, :-1], bg.Spec(("n", "rows", "columns"), "float32"))
    assert "gather" not in bg.dump(program, "llvm")
    x = whole(2, 5, 21)
    assert_gives(program, [x], x[:, 1:, 1:] - x[:, :-1, :-1])
