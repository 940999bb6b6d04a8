"""The CPUs that code can be generated for."""

import ctypes
import functools
import platform
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace

from brograph.ir.dtypes import DType, float64
from brograph.system.interrupts import uninterrupted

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
    "x86-64-v4": ("avx512vnni", "avxvnni"),
    "x86-64-v3": ("avxvnni",),
    "x86-64-v2": (),
    "aarch64": ("dotprod",),
}
# A target may name these too, but no kernel has a use for them.
_UNUSED = {"x86-64-v4": ("avx512bf16",), "aarch64": ("fullfp16", "i8mm")}
# Where Linux on AArch64 says that it has a feature: the entry of the auxiliary vector (AT_HWCAP), and bit.
HWCAP_BITS = {"neon": (16, 1), "dotprod": (16, 20)}
# For a feature, a number of bytes and the intrinsic that looks up each of them in a table of 16.
_BYTE_SHUFFLES = {
    "neon": (16, "aarch64.neon.tbl1.v16i8"),
    "ssse3": (16, "x86.ssse3.pshuf.b.128"),
    "avx2": (32, "x86.avx2.pshuf.b"),
    "avx512bw": (64, "x86.avx512.pshuf.b.512"),
}
# How each system ends a triple. Its functions are in `runner/runner_<system>.ll.j2`.
_SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "apple-darwin", "windows": "pc-windows-msvc"}
_HOST_SYSTEM = {"darwin": "macos", "win32": "windows"}.get(sys.platform, "linux")


@dataclass(frozen=True)
class Target:
    """An instruction set, an operating system, and the shape of the register file that tiles are sized for.

    LLVM splits vectors that are too wide, so a test may replace `vector_bytes` and `registers` to run one CPU's tiles
    on another. Anything that needs a real instruction must therefore look at `features`.
    """

    name: str
    arch: str
    features: frozenset[str]
    vector_bytes: int
    registers: int
    system: str = _HOST_SYSTEM

    @property
    def spelling(self) -> str:
        """What `parse_target` takes for it in this process."""
        return self.name if self.system == _usual_system(self.arch) else f"{self.system}/{self.name}"

    @property
    def cpu(self) -> str:
        return self.name.partition("+")[0] if self.arch == "x86_64" else "generic"

    @property
    def triple(self) -> str:
        return f"{self.arch}-{_SYSTEMS[self.system]}"

    @property
    def key(self) -> str:
        """Everything about the target that generated code depends on."""
        return f"{self.triple} {self.name} {self.vector_bytes}x{self.registers} {','.join(sorted(self.features))}"

    @property
    def byte_shuffles(self) -> dict[int, str]:
        return dict(shuffle for feature, shuffle in _BYTE_SHUFFLES.items() if feature in self.features)

    def lanes(self, dtype: DType) -> int:
        """Elements in one vector step. Everything narrower than 64 bits steps as `float32` does."""
        return self.vector_bytes // (8 if dtype == float64 else 4)

    def using(self, extras: Iterable[str]) -> "Target":
        """This level with only `extras`. LLVM may use any feature that it is given, so it gets no other."""
        narrow = _parse_cpu("+".join([self.name.partition("+")[0], *extras]))
        return replace(self, name=narrow.name, features=narrow.features)

    def runs_here(self) -> bool:
        return self.system == _HOST_SYSTEM and self.arch == _host_arch() and self.features <= _host_features()


@functools.cache
def parse_target(text: str) -> Target:
    """`host`, or a level with optional features. Another system may come first: `windows/x86-64-v4+avx512vnni`."""
    system, slash, cpu = text.rpartition("/")
    if slash and system not in _SYSTEMS:
        raise ValueError(f"unknown system {system!r} in target {text!r}: use {', '.join(_SYSTEMS)}")
    target = _parse_cpu(cpu)
    target = replace(target, system=system or _usual_system(target.arch))
    if (target.system, target.arch) == ("windows", "aarch64"):
        raise ValueError(f"the target {text!r} is for Windows on AArch64, which is not supported")
    return target


def _usual_system(arch: str) -> str:
    return "linux" if (_HOST_SYSTEM, arch) == ("windows", "aarch64") else _HOST_SYSTEM


@functools.cache
def _parse_cpu(text: str) -> Target:
    if text == "host":
        return _host_target()
    level, *extras = text.split("+")
    if level not in _LEVELS:
        raise ValueError(f"unknown target {text!r}: use host, {', '.join(_LEVELS)}")
    extras = [extra for extra in extras if extra not in _UNUSED.get(level, ())]
    for extra in extras:
        if extra not in _EXTRAS[level]:
            known = ", ".join(_EXTRAS[level]) or "none"
            raise ValueError(f"unknown feature {extra!r} in target {text!r}: those of {level} are {known}")
    arch, features, vector_bytes, registers = _LEVELS[level]
    return Target("+".join([level, *sorted(set(extras))]), arch, features | set(extras), vector_bytes, registers)


def why_not_native() -> str | None:
    """Why no target runs in this process, or None if one does."""
    if any(_parse_cpu(level).runs_here() for level in _LEVELS):
        return None
    return (
        "brograph compiles for 64-bit Linux and macOS on x86-64-v2 or later and on AArch64, and for Windows on the "
        f"former, not for this {sys.maxsize.bit_length() + 1}-bit {platform.system()} on this {platform.machine()} CPU"
    )


def _host_target() -> Target:
    if reason := why_not_native():
        raise RuntimeError(f"{reason}; set BROGRAPH_EAGER=1 to run through NumPy")
    level = next(level for level in _LEVELS if _parse_cpu(level).runs_here())
    return parse_target("+".join([level, *(extra for extra in _EXTRAS[level] if extra in _host_features())]))


def _host_arch() -> str | None:
    # The runner has these systems' constants and 64-bit pointers written into it.
    if sys.maxsize < 2**32:
        return None
    if sys.platform == "win32":
        # An x86-64 Python may be emulated on Arm, and `platform` would name the real CPU, after starting a process.
        return "x86_64" if "(AMD64)" in sys.version else None
    if platform.system() not in ("Linux", "Darwin"):
        return None
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())


@functools.cache
@uninterrupted()
def _host_features() -> frozenset[str]:
    # On AArch64 the C export asks the same source, so the two cannot disagree.
    if _host_arch() == "aarch64":
        if platform.system() == "Darwin":
            # LLVM may report no features here, but every Mac's chip is Armv8.4 or later, which requires these.
            return frozenset(HWCAP_BITS)
        return frozenset(name for name, (entry, bit) in HWCAP_BITS.items() if _auxiliary_value(entry) >> bit & 1)
    import llvmlite.binding as llvm

    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def _auxiliary_value(entry: int) -> int:
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(entry)
