"""The peers at their best settings for float32. Each is imported only by the process that runs it."""

import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.row import Run

_DESCRIPTION = Path("/proc/cpuinfo")
CPU_FEATURES = set(_DESCRIPTION.read_text().split() if _DESCRIPTION.exists() else ())
HAS_VNNI = not CPU_FEATURES.isdisjoint({"avx512_vnni", "avx_vnni"})


def onnxruntime_session(model: Path | bytes, threads: int = 0, guards_sums: bool = True) -> Any:
    """Symbolic lengths stay: fixing them made MiniLM up to 20% slower."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3  # A warning at each call would be timed.
    # Without this, its sums of 8-bit products saturate on an x86-64 CPU that has no VNNI. Elsewhere it only costs time.
    options.add_session_config_entry("session.x64quantprecision", str(int(guards_sums)))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime_run(model: Path | bytes, inputs: dict[str, np.ndarray], threads: int) -> Run:
    """Computes the model's first output."""
    session = onnxruntime_session(model, threads, guards_sums=not HAS_VNNI)
    outputs = [session.get_outputs()[0].name]
    return lambda: session.run(outputs, inputs)[0]


def openvino_run(model: Path | bytes, inputs: dict[str, np.ndarray], threads: int, precision: str = "f32") -> Run:
    """Computes the model's first output.

    It is compiled for these inputs' shapes, which is 5 to 15% faster on MiniLM, unless a branch does not fit them.
    """
    if importlib.util.find_spec("openvino_telemetry"):
        raise RuntimeError("importing OpenVINO would send usage data: run `pip uninstall openvino-telemetry` first")
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    try:
        graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    except RuntimeError:
        graph = core.read_model(model)
    # Without the precision hint, OpenVINO computes in bfloat16 on the CPUs that have it.
    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def openvino_8_bit_run(model: Path | bytes, inputs: dict[str, np.ndarray], threads: int) -> Run:
    """As `openvino_run`, but raises where its sums of 8-bit products saturate, which no setting prevents."""
    import onnx

    probe = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
    probe (float[1, 64, 8, 8] x) => (float[1, 64, 8, 8] y) <float one = {1}, uint8 low = {0}, int8 middle = {0}> {
        codes = QuantizeLinear(x, one, low)  image = DequantizeLinear(codes, one, low)
        weight = DequantizeLinear(w, one, middle)  y = Conv(image, weight)
    }""")
    probe.graph.initializer.append(onnx.numpy_helper.from_array(np.full((64, 64, 1, 1), 127, np.int8), "w"))
    sums = openvino_run(probe.SerializeToString(), {"x": np.full((1, 64, 8, 8), 255, np.float32)}, threads)()
    if not np.allclose(sums, 64 * 255 * 127, rtol=1e-3):
        raise RuntimeError("its 8-bit sums saturate on this CPU")
    return openvino_run(model, inputs, threads)


def torch_for_inference(threads: int) -> ModuleType:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return torch
