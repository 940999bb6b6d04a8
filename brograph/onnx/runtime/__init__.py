"""Stands in for the module `onnxruntime`: `from brograph.onnx import runtime as ort`."""

from brograph.onnx.runtime.binding import IOBinding, OrtValue
from brograph.onnx.runtime.description import ModelMetadata, NodeArg
from brograph.onnx.runtime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from brograph.onnx.runtime.session import PROVIDER, InferenceSession

# The release of ONNX Runtime whose interface this follows. Applications compare it with the least that they need.
__version__ = "1.32.0"


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def set_default_logger_severity(severity: int) -> None:
    """There is no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """There is no log."""


def disable_telemetry_events() -> None:
    """There is no telemetry."""


def set_seed(seed: int) -> None:
    raise NotImplementedError("set_seed is not supported: give the model's random nodes a `seed` attribute")


__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
