"""The CPUs that code can be generated for."""

import functools
import platform
from dataclasses import dataclass

from brograph.ir.dtypes import DType, float64

_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Each level's architecture, LLVM features, bytes in a vector and number of vector registers; the best comes first.
_LEVELS: dict[str, tuple[str, frozenset[str], int, int]] = {
    "x86-64-v4": ("x86_64", _V4, 64, 32),
    "x86-64-v3": ("x86_64", _V3, 32, 16),
    "x86-64-v2": ("x86_64", _V2, 16, 16),
    "aarch64": ("aarch64", frozenset({"neon"}), 16, 32),
}
# Features that may be added to a level. LLVM ends the process on some names that it does not know.
_EXTRAS = {
    "x86-64-v4": ("avx512vnni", "avx512bf16", "avxvnni"),
    "x86-64-v3": ("avxvnni",),
    "x86-64-v2": (),
    "aarch64": ("dotprod", "fullfp16", "i8mm"),
}


@dataclass(frozen=True)
class Target:
    """An instruction set, and the shape of the register file that tiles are sized for.

    LLVM splits vectors that are too wide, so a test may replace `vector_bytes` and `registers` to run one CPU's tiles
    on another. Anything that needs a real instruction must therefore look at `features`.
    """

    name: str
    arch: str
    features: frozenset[str]
    vector_bytes: int
    registers: int

    @property
    def cpu(self) -> str:
        return self.name.partition("+")[0] if self.arch == "x86_64" else "generic"

    @property
    def triple(self) -> str:
        system = "apple-darwin" if platform.system() == "Darwin" else "unknown-linux-gnu"
        return f"{self.arch}-{system}"

    @property
    def key(self) -> str:
        """Everything about the target that generated code depends on."""
        return f"{self.triple} {self.name} {self.vector_bytes}x{self.registers} {','.join(sorted(self.features))}"

    def lanes(self, dtype: DType) -> int:
        """Elements in one vector step. Everything narrower than 64 bits steps as `float32` does."""
        return self.vector_bytes // (8 if dtype == float64 else 4)

    def runs_here(self) -> bool:
        return self.arch == _host_arch() and self.features <= _host_features()


@functools.cache
def parse_target(text: str) -> Target:
    """The target named by `host`, or by a level with optional features, such as `x86-64-v4+avx512vnni`."""
    if text == "host":
        return _host_target()
    level, *extras = text.split("+")
    if level not in _LEVELS:
        raise ValueError(f"unknown target {text!r}: use host, {', '.join(_LEVELS)}")
    for extra in extras:
        if extra not in _EXTRAS[level]:
            known = ", ".join(_EXTRAS[level]) or "none"
            raise ValueError(f"unknown feature {extra!r} in target {text!r}: those of {level} are {known}")
    arch, features, vector_bytes, registers = _LEVELS[level]
    return Target("+".join([level, *sorted(set(extras))]), arch, features | set(extras), vector_bytes, registers)


def _host_target() -> Target:
    for level in _LEVELS:
        if parse_target(level).runs_here():
            return parse_target("+".join([level, *(extra for extra in _EXTRAS[level] if extra in _host_features())]))
    raise RuntimeError(
        f"brograph compiles for x86-64-v2 or later and for AArch64, not for this {platform.machine()} CPU; "
        "set BROGRAPH_EAGER=1 to run through NumPy"
    )


def _host_arch() -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())


@functools.cache
def _host_features() -> frozenset[str]:
    import llvmlite.binding as llvm

    found = {name for name, present in llvm.get_host_cpu_features().items() if present}
    return frozenset(found | {"neon"} if _host_arch() == "aarch64" else found)
