"""Each pass from graph to graph, as text before and after."""

import textwrap

import numpy as np
import pytest
from graphs import assert_same, run_eager

from brograph.ir.graph import Graph, verify
from brograph.ir.passes.pipeline import PASSES
from brograph.ir.text import parse_graph, print_graph


def assert_rewrites(name, before, after=None):
    """Without `after`, the pass must leave the graph as it is. Returns what it folded, as text."""
    graph = parse_graph(textwrap.dedent(before))
    result = PASSES[name](graph)
    result, folded = (result, []) if isinstance(result, Graph) else result
    verify(result)
    assert print_graph(result) == print_graph(parse_graph(textwrap.dedent(after or before)))
    if not any(node.attributes.weight for node in graph.inputs):
        rng = np.random.default_rng(0)
        arrays = [rng.integers(0, 3, node.shape).astype(node.dtype) for node in graph.inputs]
        assert_same(run_eager(result, arrays), run_eager(graph, arrays))
    return [(print_graph(each.graph), each.sources) for each in folded]


def test_decompose_leaves_no_composite():
    assert_rewrites(
        "decompose",
        """
        %x = input() : float32[4]
        %y = relu(%x)
        return %y
        """,
        """
        %x = input() : float32[4]
        %zero = full(value=0.0) : float32[4]
        %y = maximum(%x, %zero)
        return %y
        """,
    )


UNTURNED = """
%x = input() : float32[2, 6, 3]
%w = input() : float32[2, 3, 4]
%p = matmul(%x, %w)
"""
TURNED = UNTURNED + "%t = permute(%p, axes=(2, 0, 1))\n"


def test_layout_moves_a_permutation_until_it_cancels():
    assert_rewrites(
        "layout",
        TURNED + "%a = abs(%t)\n%b = add(%a, %t)\n%y = permute(%b, axes=(1, 2, 0))\nreturn %y",
        UNTURNED + "%a = abs(%p)\n%b = add(%a, %p)\nreturn %b",
    )


@pytest.mark.parametrize(
    ("before", "after", "axes"),
    [
        ('reduce(%t, combine="add", axes=(0, 2))', 'reduce(%p, combine="add", axes=(1, 2))', (2, 0, 1)),
        ("concat(%t, %t, axis=0)", "concat(%p, %p, axis=2)", (2, 0, 1)),
        (
            "slice(%t, starts=(1, 0, 5), steps=(2, 1, -1)) : float32[2, 1, 3]",
            "slice(%p, starts=(0, 5, 1), steps=(1, -1, 2)) : float32[1, 3, 2]",
            (2, 0, 1),
        ),
        (
            "windows(%t, axis=2, size=3, stride=2, dilation=1)",
            "windows(%p, axis=1, size=3, stride=2, dilation=1)",
            (3, 0, 1, 2),
        ),
        ("reshape(%t) : float32[2, 2, 2, 2, 3]", "reshape(%p) : float32[2, 2, 3, 2, 2]", (3, 4, 0, 1, 2)),
        ("reshape(%t) : float32[4, 12]", "reshape(%p) : float32[12, 4]", (1, 0)),
    ],
)
def test_layout_renumbers_the_axes_of_what_it_passes(before, after, axes):
    assert_rewrites(
        "layout",
        f"{TURNED}%y = {before}\nreturn %y",
        f"{UNTURNED}%m = {after}\n%y = permute(%m, axes={axes})\nreturn %y",
    )


def test_layout_keeps_a_bias_a_repetition():
    bias = "%b = input() : float32[4, 1, 1]\n"
    assert_rewrites(
        "layout",
        bias + TURNED + "%c = broadcast(%b) : float32[4, 2, 6]\n%y = add(%t, %c)\nreturn %y",
        bias
        + UNTURNED
        + "%u = permute(%b, axes=(1, 2, 0))\n%c = broadcast(%u) : float32[2, 6, 4]\n"
        + "%m = add(%p, %c)\n%y = permute(%m, axes=(2, 0, 1))\nreturn %y",
    )


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(TURNED + "%y = reshape(%t) : float32[8, 6]", id="merging axes that were not neighbours"),
        pytest.param("%s = input() : float32[4, 2, 6]" + TURNED + "%y = add(%t, %s)", id="a value in the user's order"),
        pytest.param(UNTURNED + "%t = permute(%p, axes=(1, 0, 2))\n%y = abs(%t)", id="the last axis stays"),
        pytest.param("%x = input() : float32[2, 3]\n%t = permute(%x, axes=(1, 0))\n%y = abs(%t)", id="no product"),
    ],
)
def test_layout_stops(text):
    assert_rewrites("layout", text + "\nreturn %y")


def test_simplify_joins_views_and_drops_those_that_do_nothing():
    assert_rewrites(
        "simplify",
        """
        %x = input() : float32[2, 3, 4]
        %a = permute(%x, axes=(1, 2, 0))
        %b = permute(%a, axes=(2, 0, 1))
        %c = reshape(%b) : float32[6, 4]
        %d = reshape(%c) : float32[24, 1]
        %e = permute(%d, axes=(1, 0))
        %f = slice(%e, starts=(0, 0), steps=(1, 1)) : float32[1, 24]
        return %f
        """,
        """
        %x = input() : float32[2, 3, 4]
        %f = reshape(%x) : float32[1, 24]
        return %f
        """,
    )


def test_simplify_writes_one_of_each_pair_as_a_stride():
    assert_rewrites(
        "simplify",
        """
        %x = input() : float32[3, 8]
        %pairs = reshape(%x) : float32[3, 4, 2]
        %y = slice(%pairs, starts=(0, 0, 1), steps=(1, 1, 1)) : float32[3, 4, 1]
        return %y
        """,
        """
        %x = input() : float32[3, 8]
        %odd = slice(%x, starts=(0, 1), steps=(1, 2)) : float32[3, 4]
        %y = reshape(%odd) : float32[3, 4, 1]
        return %y
        """,
    )


def test_simplify_works_before_broadcasting():
    assert_rewrites(
        "simplify",
        """
        %x = input() : float32[1, 4]
        %wide = broadcast(%x) : float32[9, 4]
        %y = exp(%wide)
        return %y
        """,
        """
        %x = input() : float32[1, 4]
        %once = exp(%x)
        %y = broadcast(%once) : float32[9, 4]
        return %y
        """,
    )


def test_simplify_knows_the_identities_of_integers():
    assert_rewrites(
        "simplify",
        """
        %x = input() : int32[4]
        %zero = full(value=0) : int32[4]
        %a = add(%x, %zero)
        %b = negative(%a)
        %c = negative(%b)
        return %c
        """,
        """
        %x = input() : int32[4]
        return %x
        """,
    )


@pytest.mark.parametrize("operation", ["add", "multiply"])
def test_simplify_keeps_signed_zeros_nans_and_casts(operation):
    assert_rewrites(
        "simplify",
        f"""
        %x = input() : float32[4]
        %zero = full(value=0.0) : float32[4]
        %a = {operation}(%x, %zero)
        %b = convert(%a) : float16[4]
        %c = convert(%b) : float32[4]
        return %c
        """,
    )


def test_simplify_drops_work_on_nothing_but_keeps_its_check():
    assert_rewrites(
        "simplify",
        """
        %table = input() : float32[3, 0]
        %index = input() : int64[2, 1]
        %valid = less_equal(%index, %index)
        %checked = check(%index, %valid, message="bad")
        %positions = broadcast(%checked) : int64[2, 0]
        %rows = gather(%table, %positions, axis=0)
        %y = reduce(%rows, combine="multiply", axes=(1,))
        return %y
        """,
        """
        %table = input() : float32[3, 0]
        %index = input() : int64[2, 1]
        %valid = less_equal(%index, %index)
        %checked = check(%index, %valid, message="bad")
        %y = full(value=1.0) : float32[2, 1]
        keep %checked
        return %y
        """,
    )


def test_common_merges_equal_work_and_tells_the_zeros_apart():
    start = """
        %x = input() : float32[4]
        %zero = full(value=0.0) : float32[4]
        %minus = full(value=-0.0) : float32[4]
        %a = multiply(%x, %zero)
        %c = multiply(%x, %minus)
        """
    assert_rewrites(
        "common",
        start + "%again = full(value=0.0) : float32[4]\n%b = multiply(%x, %again)\nreturn %a, %b, %c",
        start + "return %a, %a, %c",
    )


PRODUCT = """
    %x = input() : float32[3, 5]
    %w = input() : float32[5, 8]
    %p = matmul(%x, %w)
    %a = slice(%p, starts=(0, 0), steps=(1, 1)) : float32[3, 4]
    %b = slice(%p, starts=(0, 4), steps=(1, 1)) : float32[3, 4]
    %y = multiply(%a, %b)
    """


def test_products_gives_each_slice_of_columns_its_own():
    assert_rewrites(
        "products",
        PRODUCT + "return %y",
        """
        %x = input() : float32[3, 5]
        %w = input() : float32[5, 8]
        %first = slice(%w, starts=(0, 0), steps=(1, 1)) : float32[5, 4]
        %second = slice(%w, starts=(0, 4), steps=(1, 1)) : float32[5, 4]
        %a = matmul(%x, %first)
        %b = matmul(%x, %second)
        %y = multiply(%a, %b)
        return %y
        """,
    )


def test_products_leaves_one_that_is_also_needed_whole():
    assert_rewrites("products", PRODUCT + "return %y, %p")


def test_products_makes_one_column_a_sum():
    assert_rewrites(
        "products",
        """
        %x = input() : float32[3, 5]
        %w = input() : float32[5, 1]
        %y = matmul(%x, %w)
        return %y
        """,
        """
        %x = input() : float32[3, 5]
        %w = input() : float32[5, 1]
        %row = reshape(%w) : float32[1, 5]
        %rows = broadcast(%row) : float32[3, 5]
        %terms = multiply(%x, %rows)
        %y = reduce(%terms, combine="add", axes=(1,))
        return %y
        """,
    )


def test_reductions_cuts_a_long_one_into_chunks_and_a_rest():
    assert_rewrites(
        "reductions",
        """
        %x = input() : int64[262149]
        %y = reduce(%x, combine="add", axes=(0,))
        return %y
        """,
        """
        %x = input() : int64[262149]
        %whole = slice(%x, starts=(0,), steps=(1,)) : int64[262144]
        %chunks = reshape(%whole) : int64[16, 16384]
        %each = reduce(%chunks, combine="add", axes=(1,))
        %all = reduce(%each, combine="add", axes=(0,))
        %most = reshape(%all) : int64[1]
        %rest = slice(%x, starts=(262144,), steps=(1,)) : int64[5]
        %last = reduce(%rest, combine="add", axes=(0,))
        %y = add(%most, %last)
        return %y
        """,
    )


def test_fold_takes_out_work_on_weights_but_neither_views_nor_what_would_grow():
    folded = assert_rewrites(
        "fold",
        """
        %x = input() : float32[9000, 4]
        %w = input(weight=True) : float32[1, 4]
        %scale = exp(%w)
        %wide = broadcast(%scale) : float32[9000, 4]
        %large = sin(%wide)
        %y = multiply(%x, %large)
        return %y
        """,
        """
        %x = input() : float32[9000, 4]
        %w = input(weight=True) : float32[1, 4]
        %folded0 = input(weight=True) : float32[1, 4]
        %wide = broadcast(%folded0) : float32[9000, 4]
        %large = sin(%wide)
        %y = multiply(%x, %large)
        return %y
        """,
    )
    assert folded == [("%source0 = input() : float32[1, 4]\n%0 = exp(%source0) : float32[1, 4]\nreturn %0\n", (0,))]


def test_buffers_copies_what_is_updated_once_and_outputs_that_would_alias():
    assert_rewrites(
        "buffers",
        """
        %x = input() : float32[8]
        %v = input() : float32[2]
        %a = update_slice(%x, %v, starts=(0,), steps=(1,), shape=(2,))
        %b = update_slice(%a, %v, starts=(4,), steps=(1,), shape=(2,))
        return %b, %b, %v
        """,
        """
        %x = input() : float32[8]
        %v = input() : float32[2]
        %own = copy(%x)
        %a = update_slice(%own, %v, starts=(0,), steps=(1,), shape=(2,))
        %b = update_slice(%a, %v, starts=(4,), steps=(1,), shape=(2,))
        %again = copy(%b)
        %passed = copy(%v)
        return %b, %again, %passed
        """,
    )


def test_buffers_writes_many_pieces_one_by_one():
    pieces = [f"%{n + 1} = update_slice(%{n}, %x, starts=({2 * n},), steps=(1,), shape=(2,))" for n in range(5)]
    assert_rewrites(
        "buffers",
        "%x = input() : float32[2]\n%y = concat(%x, %x, %x, %x, %x, axis=0)\nreturn %y",
        "\n".join(["%x = input() : float32[2]", "%0 = empty() : float32[10]", *pieces, "return %5"]),
    )


def test_whether_all_are_minus_infinity_is_asked_of_the_maximum():
    before = """
        %x = input() : float32[2, 3]
        %lowest = full(value=-inf) : float32[2, 3]
        %hidden = equal(%x, %lowest)
        %all = reduce(%hidden, combine="minimum", axes=(1,))
        return %all
        """
    after = """
        %x = input() : float32[2, 3]
        %peak = reduce(%x, combine="maximum", axes=(1,))
        %lowest = full(value=-inf) : float32[2, 1]
        %all = equal(%peak, %lowest)
        return %all
        """
    assert_rewrites("simplify", before, after)
