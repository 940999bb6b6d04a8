"""The options of a session and of a run. One that would change results, and is not supported, raises."""

import enum
from dataclasses import dataclass, field
from typing import Any


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


# Entries that tune only ONNX Runtime's own threads, memory and passes, by how their keys begin.
_TUNING = (
    "disable_synchronize_execution_providers",
    "memory.",
    "optimization.disable_specified_optimizers",
    "session.disable_aot_function_inlining",
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    # It keeps 8-bit sums from saturating, which they never do here.
    "session.x64quantprecision",
)
# Entries that change results or what is read, with the value that says what brograph does.
_FIXED = {
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.disable_quant_qdq": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.load_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
}


def _accepted(key: str, value: str) -> str:
    if key in _FIXED and value != _FIXED[key]:
        raise NotImplementedError(f"the entry {key!r} is supported only as {_FIXED[key]!r}, but got {value!r}")
    if key not in _FIXED and not key.startswith(_TUNING):
        raise NotImplementedError(f"the entry {key!r} is not supported, and might change results: leave it out")
    return value


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions:
    """`intra_op_num_threads` and the overrides of lengths take effect. The other fields tune ONNX Runtime alone."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    lengths_by_name: dict[str, int] = field(default_factory=dict, init=False)
    lengths_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_free_dimension_override_by_name(self, name: str, length: int) -> None:
        self.lengths_by_name[name] = length

    def add_free_dimension_override_by_denotation(self, denotation: str, length: int) -> None:
        self.lengths_by_denotation[denotation.lower()] = length

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _accepted(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_initializer(self, name: str, value: Any) -> None:
        raise NotImplementedError("add_initializer is not supported: put the value in the model, or feed it")

    def add_external_initializers(self, names: Any, values: Any) -> None:
        raise NotImplementedError("add_external_initializers is not supported: load the model from its path")

    def register_custom_ops_library(self, path: str) -> None:
        raise NotImplementedError("register_custom_ops_library is not supported: its ops run only in ONNX Runtime")


@dataclass(slots=True, eq=False)
class RunOptions:
    """`terminate` refuses runs that have not yet begun. The other fields tune ONNX Runtime alone."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _accepted(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> None:
        raise NotImplementedError("add_active_adapter is not supported: feed the adapter's weights as inputs")
