"""Imported models against ONNX Runtime: its own ops, variants that the node tests lack, and a real model."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_close, one_node, random

import brograph as bg
import brograph.onnx

pytestmark = pytest.mark.peers

MS = "com.microsoft."
X, IMAGE = random(2, 5, 16), random(2, 4, 9, 11)
VECTOR, OTHER = random(16), random(16, seed=1)
QKV = [X, random(16, 48) / 4, random(48)]
MASK = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]], np.int32)
IDS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]], np.int32)
TABLES = [random(10, 16), random(8, 16), random(2, 16), VECTOR, OTHER]
KV, PAST = [random(2, 5, 32, seed=seed) for seed in (1, 2)], [random(2, 2, 3, 16, seed=seed) for seed in (1, 2)]
ANGLES = [np.cos(random(12, 8)), np.sin(random(12, 8))]
BYTES = np.random.default_rng(0).integers(0, 256, (6, 2, 16), np.uint8)
STEPS = np.random.default_rng(1).integers(-60, 60, (16, 48), np.int8)
SCALE, ZERO = np.float32(0.02), np.uint8(120)


def int32(*values):
    return np.array(values, np.int32)


def scales(*values):
    return np.array([1, 1, *values], np.float32)


def case(op, inputs, outputs=1, symbolic=(0, 1), **attributes):
    model = one_node(op, inputs, outputs, symbolic=symbolic, **attributes)
    return pytest.param(*model, id=op.removeprefix(MS))


def spatial(op, inputs=(), outputs=1, **attributes):
    return case(op, [IMAGE, *inputs], outputs, symbolic=(0, 2, 3), **attributes)


def recurrent(op, gates, outputs, extra=(), **attributes):
    weights = [random(2, gates * 3, 16) / 4, random(2, gates * 3, 3), random(2, gates * 6)]
    inputs = [X, *weights, int32(2, 1, 2, 1, 2), *extra]
    return case(op, inputs, outputs, symbolic=(0,), hidden_size=3, direction="bidirectional", **attributes)


GQA = {"num_heads": 4, "kv_num_heads": 2}
CASES = [
    case(MS + "Gelu", [X]),
    case(MS + "BiasGelu", [X, VECTOR]),
    case(MS + "FastGelu", [X, VECTOR]),
    case(MS + "QuickGelu", [X]),
    case(MS + "SkipLayerNormalization", [X, X[::-1], VECTOR, OTHER, VECTOR], ["y", "", "", "sum"]),
    case(MS + "SkipSimplifiedLayerNormalization", [X, X[::-1], VECTOR], ["y", "", "", "sum"], epsilon=1e-3),
    case("SimplifiedLayerNormalization", [X, VECTOR], opset=14),
    case("LayerNormalization", [X, VECTOR, OTHER], opset=11),
    case(MS + "EmbedLayerNormalization", [IDS, IDS % 2, *TABLES, MASK], 3),
    case(MS + "EmbedLayerNormalization", [IDS, None, *TABLES[:2], None, VECTOR, OTHER, None, IDS[:1] + 1], 2),
    case(MS + "FusedMatMul", [X, random(2, 7, 16)], alpha=0.5, transB=1),
    case(MS + "FusedMatMul", [X, random(5, 2, 3)], transA=1, transBatchA=1),
    case(MS + "FusedGemm", [X[0], random(16, 16), VECTOR], activation="LeakyRelu", activation_alpha=0.3),
    spatial(MS + "FusedConv", [random(3, 4, 3, 3)], activation="Clip", activation_params=[0.0, 6.0]),
    case(MS + "Attention", QKV, num_heads=2),
    case(MS + "Attention", [*QKV, MASK], num_heads=2, scale=0.1),
    case(MS + "Attention", [*QKV, int32(3, 5)], num_heads=2),
    case(MS + "Attention", [*QKV, int32(3, 5, 0, 2)], symbolic=(1,), num_heads=2),
    case(MS + "Attention", [*QKV, None, None, random(1, 2, 5, 5)], num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    case(MS + "Attention", [*QKV, None, random(2, 2, 2, 3, 8)], 2, num_heads=2, unidirectional=1),
    case(MS + "MultiHeadAttention", [X, X[::-1], X + 1, random(48), MASK], num_heads=4),
    case(MS + "MultiHeadAttention", [KV[0], *KV, None, None, None, *PAST], 3, num_heads=2, unidirectional=1),
    case(MS + "MultiHeadAttention", [KV[0], *PAST], num_heads=2),
    case(MS + "RotaryEmbedding", [KV[0], IDS.astype(np.int64), *ANGLES]),
    case(MS + "RotaryEmbedding", [PAST[0], np.array([2]), *ANGLES], symbolic=(2,), interleaved=1),
    case(MS + "GroupQueryAttention", [random(2, 5, 64), *KV, None, None, int32(4, 4), np.int32(5)], 3, **GQA),
    case(
        MS + "GroupQueryAttention",
        [random(2, 1, 128), None, None, *PAST, int32(3, 3), np.int32(4), *ANGLES],
        3,
        do_rotary=1,
        local_window_size=2,
        **GQA,
    ),
    case(MS + "MatMulNBits", [random(2, 5, 60), BYTES, random(12)], K=60, N=6, block_size=32, bits=4),
    case(MS + "MatMulNBits", [random(2, 5, 64), BYTES, random(12), BYTES[:, 0, 0]], K=64, N=6, block_size=32, bits=4),
    case(MS + "DynamicQuantizeMatMul", [X, STEPS, random(48), None, random(48)]),
    case(MS + "QAttention", [BYTES, STEPS, random(48), SCALE, SCALE, None, ZERO], num_heads=2),
    case(MS + "QLinearAdd", [BYTES, SCALE, ZERO, BYTES[::-1], SCALE, ZERO, np.float32(0.0731), ZERO]),
    case(MS + "QLinearMul", [BYTES, SCALE, ZERO, BYTES[::-1], SCALE, ZERO, np.float32(0.0731), ZERO]),
    case(MS + "QLinearGlobalAveragePool", [BYTES, SCALE, ZERO, np.float32(0.0131), ZERO], channels_last=0),
    spatial("Conv", [random(6, 2, 3, 2)], group=2, strides=[2, 3], auto_pad="SAME_UPPER"),
    spatial("Conv", [random(6, 4, 2, 2), random(6)], pads=[0, 1, 2, 0], dilations=[2, 1]),
    spatial("ConvTranspose", [random(4, 3, 3, 3), random(6)], group=2, strides=[2, 2], pads=[1, 0, 0, 2]),
    spatial("ConvTranspose", [random(4, 3, 3, 3)], strides=[2, 2], auto_pad="SAME_LOWER"),
    spatial("MaxPool", outputs=2, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1),
    spatial("AveragePool", kernel_shape=[3, 3], strides=[2, 3], pads=[1, 0, 0, 1], ceil_mode=1, count_include_pad=1),
    spatial("AveragePool", kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_UPPER"),
    spatial("Upsample", [scales(2, 1.5)], opset=9, mode="linear"),
    spatial("Resize", [scales(2, 3)], opset=10),
    spatial("Resize", [scales(0.5, 0.7)], opset=10),
    *(
        spatial("Resize", [None, *size], mode=mode, coordinate_transformation_mode=coordinates)
        for mode in ("nearest", "linear", "cubic")
        for coordinates in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
        for size in ([scales(2, 0.75)], [None, np.array([2, 4, 5, 16])])
    ),
    spatial("Softmax", opset=11),
    spatial("Clip", opset=7, min=-0.5),
    spatial("Pad", opset=7, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
    spatial("Slice", opset=7, starts=[1, -4], ends=[1000, -1], axes=[2, 3]),
    spatial("TopK", outputs=2, opset=7, k=3),
    recurrent("RNN", 1, 2, activations=["Relu", "LeakyRelu"], activation_alpha=[0.3, 0.3]),
    recurrent("GRU", 3, 2),
    recurrent("GRU", 3, 2, linear_before_reset=1, clip=1.0),
    recurrent("LSTM", 4, 3, [random(2, 5, 3), random(2, 5, 3, seed=1), random(2, 9)]),
]


def session(model):
    import onnxruntime

    return onnxruntime.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)


@pytest.mark.parametrize(("proto", "x"), CASES)
def test_a_node_matches_with_fixed_and_symbolic_lengths(proto, x):
    expected = session(proto).run(None, {"x0": x})
    model = brograph.onnx.load(proto)
    eager_ops = bg.stats().eager_ops
    assert_close(model(x), expected, 1e-4)
    assert_close(model.compile()(x), expected, 1e-4)
    assert bg.stats().eager_ops == eager_ops


@pytest.mark.parametrize("optimised", [False, True])
def test_one_program_serves_minilm_at_every_size(optimised, tmp_path):
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if optimised:
        fused = optimize_model(path, "bert", num_heads=12, hidden_size=384, opt_level=0)
        assert fused.get_fused_operator_statistics()["Attention"] == 6
        fused.save_model_to_file(path := str(tmp_path / "fused.onnx"))
    program, reference = brograph.onnx.load(path).compile(), session(path)
    before = bg.stats()
    for shape in [(1, 1), (1, 7), (3, 130)]:
        ids = np.random.default_rng(0).integers(0, 30000, shape)
        mask = np.ones_like(ids)
        mask[0, shape[1] // 2 + 1 :] = 0
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        given = {spec.name: given[spec.name].astype(spec.dtype) for spec in program.inputs}
        assert_close(program(**given), reference.run(None, given), 1e-4)
    assert (bg.stats().eager_ops, bg.stats().kernels_compiled) == (before.eager_ops, before.kernels_compiled)
