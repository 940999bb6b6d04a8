"""`brograph` as a namespace of the Array API standard, and a library that uses it as one."""

import einops
import einops.array_api
import numpy as np
import pytest
from op_harness import ALL, FLOATS, INTEGERS, assert_matches, draw

import brograph as bg


def test_a_tensor_names_its_namespace():
    x = bg.zeros(2)
    assert x.__array_namespace__() is x.__array_namespace__(api_version=bg.__array_api_version__) is bg
    assert (bg.e, bg.pi, bg.inf, x[bg.newaxis].shape) == (np.e, np.pi, np.inf, (1, 2))
    assert np.isnan(bg.nan)
    with pytest.raises(ValueError, match="api_version"):
        x.__array_namespace__(api_version="1999.12")


@pytest.mark.parametrize(
    "make",
    [
        lambda device: bg.zeros(2).to_device(device),
        lambda device: bg.asarray([1], device=device),
        lambda device: bg.astype(bg.zeros(2), "int8", copy=False, device=device),
        lambda device: bg.from_dlpack(np.ones(2), device=device),
        lambda device: bg.empty(2, device=device),
        lambda device: bg.empty_like(bg.zeros(2), device=device),
        lambda device: bg.arange(2, device=device),
        lambda device: bg.eye(2, device=device),
        lambda device: bg.linspace(0, 1, 2, device=device),
    ],
)
def test_the_cpu_is_the_only_device(make):
    (device,) = bg.__array_namespace_info__().devices()
    assert make(device).device == device == bg.__array_namespace_info__().default_device()
    with pytest.raises(ValueError, match=r"device must be 'cpu'.*'cuda'"):
        make("cuda")


def test_memory_is_shared_only_on_request():
    source = np.ones(3)
    for convert in (bg.asarray, bg.from_dlpack):
        assert not np.shares_memory(convert(source, copy=None).numpy(), source)
        assert np.shares_memory(convert(source, copy=False).numpy(), source)
    with pytest.raises(TypeError, match=r"from_dlpack: .*list"):
        bg.from_dlpack([1])


def test_inspection():
    info = bg.__array_namespace_info__()
    assert bg.ones((1,) * info.capabilities()["max dimensions"]).numpy().size == 1
    assert info.default_dtypes()["real floating"] == bg.zeros(1).dtype
    assert info.default_dtypes()["indexing"] == bg.argsort([1]).dtype
    for kind in ("bool", "integral", "real floating", ("bool", "unsigned integer")):
        assert info.dtypes(kind=kind) == np.__array_namespace_info__().dtypes(kind=kind)
    assert info.dtypes().keys() >= {"bool", "int8", "float64"}


def test_limits():
    assert bg.finfo(bg.zeros(1)) == (32, 2**-23, 2**128 - 2**104, 2**104 - 2**128, 2**-126, bg.float32)
    assert [bg.finfo(dtype).eps for dtype in FLOATS] == [2**-10, 2**-7, 2**-23, 2**-52]
    assert bg.iinfo(bg.int8) == (8, 127, -128, bg.int8)
    assert bg.iinfo("uint64").max == 2**64 - 1
    for limits, dtype in ((bg.finfo, "int8"), (bg.iinfo, "bool")):
        with pytest.raises(TypeError, match=f"info: needs .* but got {dtype}"):
            limits(dtype)


def test_isdtype():
    assert [dtype for dtype in ALL if bg.isdtype(dtype, "real floating")] == FLOATS
    assert [dtype for dtype in ALL if bg.isdtype(dtype, ("integral", bg.bool))] == ["bool", *INTEGERS]
    assert [dtype for dtype in ALL if not bg.isdtype(dtype, "numeric")] == ["bool"]
    with pytest.raises(ValueError, match="isdtype: kind must be one of"):
        bg.isdtype(bg.int8, "whole")


def test_promotion_is_that_of_the_ops():
    for first in ALL:
        for second in ("int16", "uint8", "float16", "float64"):
            if (first, second) != ("uint64", "int16"):
                promoted = (bg.zeros(1, dtype=first) + bg.zeros(1, dtype=second)).dtype
                assert bg.result_type(bg.zeros(1, dtype=first), second) == promoted
                assert bg.can_cast(first, second) == (promoted == second)
    assert (bg.result_type(bg.int8, 1), bg.result_type(bg.int8, 1.0)) == (bg.int8, bg.float32)
    assert not bg.can_cast(bg.uint64, bg.int64)


PATTERNS = [
    lambda module, x: module.rearrange(x, "b (h p) w -> (b h) w p", p=2),
    lambda module, x: module.rearrange([x, -x], "n ... w -> w ... n"),
    lambda module, x: module.repeat(x, "b h w -> b (h 2) w c", c=3),
    *(lambda module, x, how=how: module.reduce(x, "b (h 2) w -> w h", how) for how in ("max", "mean", "sum", "prod")),
    lambda module, x: module.unpack(*module.pack([x, x[..., 0]], "b *"), "b *")[1],
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_einops(eager, pattern):
    x = draw((2, 6, 5))
    assert_matches(pattern(einops.array_api, bg.asarray(x)), pattern(einops, x), "float32")


def test_einops_compiles_with_a_symbolic_length():
    program = bg.compile(lambda x: PATTERNS[0](einops.array_api, x), bg.Spec(("batch", 6, 5), "float32"))
    for batch in (1, 3):
        x = draw((batch, 6, 5))
        np.testing.assert_array_equal(einops.array_api.asnumpy(program(x)), PATTERNS[0](einops, x))
