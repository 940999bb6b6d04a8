"""Products with compressed weights on each target: which instructions they use, and that no sum saturates."""

import dataclasses
import re

import gguf
import numpy as np
import pytest

import brograph as bg
from brograph.codegen import llvm
from brograph.codegen.kernels.products.dots import choose_dot
from brograph.codegen.kernels.products.quantized import IntegerMultiply, tile_of_panels
from brograph.codegen.target import parse_target
from brograph.ir import dtypes
from brograph.ir.quantized.blocks import BLOCKS

DOT_PRODUCTS = {
    "x86-64-v2": r"pmaddubsw.*xmm",
    "x86-64-v3": r"vpmaddubsw.*ymm",
    "x86-64-v3+avxvnni": r"vpdpbusd.*ymm",
    "x86-64-v4": r"vpmaddubsw.*zmm",
    "x86-64-v4+avx512vnni": r"vpdpbusd.*zmm",
    "aarch64+dotprod": r"sdot",
}
# These add pairs of products in 16 bits. The others go straight to 32.
NARROW = [name for name, used in DOT_PRODUCTS.items() if "pmaddubsw" in used and parse_target(name).runs_here()]


def assembly_of_one_row(name, format):
    target = parse_target(name)
    dot = choose_dot(dtypes.int8, target)
    unit = IntegerMultiply(dot, dataclasses.replace(tile_of_panels(dtypes.float32, dot, target), rows=1), format, 256)
    return llvm.assembly(unit.source(target), target.using(unit.extras(target)))


@pytest.mark.parametrize("name", DOT_PRODUCTS)
def test_the_targets_own_dot_product_is_used(name):
    assert re.search(DOT_PRODUCTS[name], assembly_of_one_row(name, "q4_0"))


@pytest.mark.parametrize("name", DOT_PRODUCTS)
def test_uneven_levels_are_looked_up_in_registers(name):
    assert re.search(r"pshufb|tbl", assembly_of_one_row(name, "iq4_nl"))


def extreme_blocks(format):
    """Three rows, whose codes are the highest, the lowest, and those two by turns; and their values."""
    kind = gguf.GGMLQuantizationType[format.upper()]
    bytes_in_row = gguf.quant_shape_to_byte_shape((256,), kind)[0]
    patterns = [[0x7F], [0x80]] if format == "q8_0" else [[0xFF], [0x00]]
    raw = np.array([np.resize(each, bytes_in_row) for each in [*patterns, patterns[0] + patterns[1]]], np.uint8)
    blocks = raw.view(BLOCKS[format].record)
    blocks["scale"] = 1
    if format == "q6_k":
        blocks["small"] = 1
    return bg.from_blocks(raw, format, (3, 256)), gguf.dequantize(raw, kind)


# One format for each width of code that fills 16 bits at another rate.
@pytest.mark.parametrize("format", ["q8_0", "q6_k", "q5_0", "q4_0", "iq4_nl"])
@pytest.mark.parametrize("name", NARROW)
def test_the_largest_products_do_not_saturate(name, format):
    weight, values = extreme_blocks(format)
    # Every sum is a whole number that float32 holds.
    x = np.float32([np.resize(each, 256) for each in ([127], [-127], [127, -127], [127, 0], [63.5])])
    rounded = x.copy()
    if format != "q4_0":
        # Two equal neighbours both round up to 64, and so to the largest pair that there is.
        rounded[[0, 1, 4]] *= 128 / 127
    with bg.options(target=name, int8_activations=True):
        np.testing.assert_array_equal(bg.linear(x, weight), rounded.round(2) @ values.T)


def test_small_pairs_take_no_split_weights():
    target = parse_target("x86-64-v3")
    dot = choose_dot(dtypes.int8, target)
    tile = tile_of_panels(dtypes.float32, dot, target)
    whole, split = (IntegerMultiply(dot, tile, "q8_0", bound).source(target) for bound in (128, 256))
    assert 2 * whole.count("pmadd.ub.sw") == split.count("pmadd.ub.sw") > 0


@pytest.mark.parametrize("name", NARROW)
def test_weights_at_and_just_beyond_the_narrow_range_do_not_saturate(name):
    weight = np.resize(np.int8([64, -64, 63, 0]), (96, 512))
    # Each of these widens one tile of columns, and they are at the start, the middle and the end of the depth.
    weight[:2, 64], weight[50:52, 192 + 31], weight[-2:, 384 + 63] = 65, -65, 127
    x = np.resize(np.int8([-128, 127]), (21, 1)).repeat(96, 1)
    weights = bg.asarray(weight)
    with bg.options(target=name):
        program = bg.compile(lambda x: x.astype(bg.float32) @ weights.astype(bg.float32), x)
        assert "integer_matmul" in bg.dump(program, "kernels")
        np.testing.assert_array_equal(program(x), x.astype(np.int32) @ weight)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_weight_is_widened_inside_the_product(dtype, tmp_path):
    weight = bg.asarray(np.ones((512, 256), getattr(bg, dtype)))
    program = bg.compile(lambda x: bg.gelu(bg.linear(x, weight)), bg.Spec((1, 256), "float32"))
    assert re.findall(r"(\w+) kernel", bg.dump(program, "kernels")) == ["matmul"]
    program.save(tmp_path / "halves.bgx")
    assert (tmp_path / "halves.bgx").stat().st_size < 1.2 * 2 * weight.size


@pytest.mark.parametrize(("rounds", "kernels"), [(False, ["matmul"]), (True, ["rows", "matmul"])])
def test_a_quantised_product_takes_its_epilogue(rounds, kernels):
    weight = bg.quantize(np.ones((64, 256), np.float32), "q4_k")
    with bg.options(int8_activations=rounds):
        y = bg.gelu(bg.linear(np.ones((3, 256), np.float32), weight, np.ones(64, np.float32)))
    assert re.findall(r"(\w+) kernel", bg.dump(y, "kernels")) == kernels
