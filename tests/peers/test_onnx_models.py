"""Whole ONNX models match ONNX Runtime, with no eager op, and reach the kernels that a model written for us does."""

from collections import Counter

import numpy as np
import onnx_architectures
import pytest
from onnx_models import assert_close, parse, random

import brograph as bg
import brograph.onnx
from benchmarks import onnx_models as files
from benchmarks.deployed import FILES
from benchmarks.peers import onnxruntime_session
from benchmarks.rows.onnx import MODELS
from brograph.compiler.listing import kernel_summaries

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def reference(file, inputs, optimized=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"]).run(None, inputs)


def run(program, inputs):
    eager_ops = bg.stats().eager_ops
    results = [each.numpy() for each in program(*(inputs[spec.name] for spec in program.inputs))]
    assert bg.stats().eager_ops == eager_ops
    return results


def launches(program):
    return Counter(kernel.kind for kernel in kernel_summaries(program.graph))


def operations(program):
    return Counter(name for kernel in kernel_summaries(program.graph) for name in kernel.operations)


def padded_tokens(batch, seq):
    inputs = files.token_inputs(batch, seq)
    inputs["attention_mask"][1:, seq // 2 :] = 0
    return inputs


@pytest.mark.parametrize("file", [files.minilm_xenova, files.minilm_exported, files.minilm_optimized])
def test_minilm(file):
    program = brograph.onnx.load(file()).compile()
    for inputs in (padded_tokens(1, 16), padded_tokens(3, 37)):
        assert_close(run(program, inputs), reference(file(), inputs), 1e-3)
    # A layer is Q, K and V in one launch, attention, three more products and two norms. The rest is done once.
    counts = launches(program)
    assert (counts["attention"], counts["matmul"], operations(program)["gelu"]) == (6, 6 * 4, 6)
    assert counts.total() <= 6 * 7 + 4


def test_whisper_encoder():
    program, inputs = brograph.onnx.load(files.whisper_encoder()).compile(), files.audio_inputs(1)
    assert_close(run(program, inputs), reference(files.whisper_encoder(), inputs), 1e-3)
    assert launches(program) == {"planar": 2, "attention": 4, "matmul": 4 * 4, "rows": 4 * 2 + 1}
    assert operations(program)["gelu"] == 4 + 2


def test_resnet():
    program, inputs = brograph.onnx.load(files.resnet_50()).compile(), files.image_inputs(2)
    assert_close(run(program, inputs), reference(files.resnet_50(), inputs), 1e-3)


def test_quantized_minilm_is_as_close_to_float32_as_in_onnx_runtime():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer.enable_padding()
    subjects = ["A cat", "The old engineer", "Nobody in Lisbon", "Our compiler"]
    rests = ["sleeps.", "reads the news on a slow train.", "expected 42 inches of rain", "is faster than it looks"]
    encoded = tokenizer.encode_batch([f"{subject} {rest}" for subject in subjects for rest in rests])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}

    def embeddings(outputs):
        sums = (outputs[0] * inputs["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    program = brograph.onnx.load(files.minilm_quantized()).compile()
    exact = embeddings(reference(files.minilm_xenova(), inputs))
    ours = np.linalg.norm(embeddings(run(program, inputs)) - exact)
    theirs = np.linalg.norm(embeddings(reference(files.minilm_quantized(), inputs)) - exact)
    assert ours <= 1.25 * theirs
    found = operations(program)
    assert (found["integer_matmul"], found["matmul"], found["attention"], found["gelu"]) == (6 * 6, 0, 6, 6)
    assert launches(program)["matmul"] == 6 * 4


def two_layers():
    text = """g (float[n, 96] x) => (float[n, 70] y) {
        a = MatMul(x, first)  b = Relu(a)  y = MatMul(b, second)
    }"""
    return parse(text, first=random(96, 128), second=random(128, 70))


@pytest.mark.parametrize("per_channel", [False, True])
def test_static_quantization_in_pairs_reaches_the_integer_kernel(per_channel, tmp_path):
    from onnxruntime import quantization

    inputs, file = {"x": random(9, 96)}, tmp_path / "model.onnx"

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([inputs])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(two_layers(), file, Calibration(), per_channel=per_channel)
    program = brograph.onnx.load(file).compile()
    # A result that lies between two of the 256 levels may go to either.
    assert_close(run(program, inputs), reference(file, inputs, optimized=False), 2 / 255)
    assert operations(program)["integer_matmul"] == 2


@pytest.mark.parametrize(("form", "accuracy_level"), [("QOperator", 0), ("QOperator", 4), ("QDQ", 0)])
def test_four_bit_weights_reach_the_quantized_kernels(form, accuracy_level):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = {"block_size": 32, "accuracy_level": accuracy_level, "quant_format": QuantFormat[form]}
    quantizer = MatMulNBitsQuantizer(two_layers(), **options)
    quantizer.process()
    data, inputs = quantizer.model.model.SerializeToString(), {"x": random(9, 96)}
    program = brograph.onnx.load(data).compile()
    # At level 4 each engine rounds the activations to 8 bits in its own way.
    assert_close(run(program, inputs), reference(data, inputs, optimized=False), 2 / 255 if accuracy_level else 1e-5)
    assert operations(program)["integer_matmul" if accuracy_level else "quantized_matmul"] == 2


@pytest.mark.parametrize("dynamo", [False, True], ids=["old exporter", "new exporter"])
@pytest.mark.parametrize(
    ("name", "attentions", "most_launches"),
    [("mobilenet", 0, 55), ("vit", 2, 18), ("t5", 6, 47), ("qwen_with_cache", 2, 27)],
)
def test_other_architectures(name, attentions, most_launches, dynamo, tmp_path):
    import torch

    torch.manual_seed(0)
    model, inputs_of, axes, (traced, *others), forward = getattr(onnx_architectures, name)()
    file = tmp_path / "model.onnx"
    files.export(model, inputs_of(*traced), axes, file, dynamo=dynamo, forward=forward)
    program = brograph.onnx.load(file).compile()
    for lengths in others:
        inputs = inputs_of(*lengths)
        assert_close(run(program, inputs), reference(file, inputs), 1e-3)
    counts = launches(program)
    assert counts["attention"] == attentions and counts.total() <= most_launches


def relative_error(result, exact):
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("name", MODELS)
def test_high_precision_is_within_two_thousandths(name):
    file, inputs = (each() for each in MODELS[name][:2])
    with bg.options(matmul_precision="high"):
        program = brograph.onnx.load(file).compile()
    assert relative_error(run(program, inputs)[0], reference(file, inputs)[0]) < 2e-3


@pytest.mark.parametrize("name", ["minilm", "resnet-50"])
def test_the_option_quantize_loses_no_more_than_onnx_runtimes_quantisers(name, tmp_path):
    resnet = FILES["resnet-50-qdq"]
    file, theirs, inputs = files.minilm_xenova, files.minilm_quantized, files.token_inputs(8, 128)
    if name == "resnet-50":
        file, theirs, inputs = resnet.original, resnet.file, resnet.sizes["4"]()
    with bg.options(quantize="q8_0"):
        brograph.onnx.load(file()).compile().save(tmp_path / "small.bgx")
    assert (tmp_path / "small.bgx").stat().st_size < 0.35 * file().stat().st_size
    exact, their_result = (onnxruntime_session(each()).run(None, inputs)[0] for each in (file, theirs))
    errors = [relative_error(each, exact) for each in (run(bg.load(tmp_path / "small.bgx"), inputs)[0], their_result)]
    print(f"{name}: {errors[0]:.3g}, and ONNX Runtime {errors[1]:.3g}")
    assert errors[0] <= errors[1]
