"""The names in the pickles of release 0.1.0, which are those of files that have moved. Later ones name public paths."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from brograph.programs.program import Program
from brograph.tensor.attributes import Cell
from brograph.tensor.state import State
from brograph.transforms.jit import jit


def _program(*state: Any) -> Program:
    program = Program.__new__(Program)
    program.__setstate__(state)
    return program


_FRONTEND = """
    artifact artifact.loading artifact.manifest artifact.pickling capture control custom custom_vjp dim gradients
    inspection jit options program quantized settings spec state tensor weights
"""
_OPS = """
    activations arranging attention attention_maps codebooks complex contractions convolutions creation cumulative
    diffusion elementwise functions gather interpolation kv_cache losses masked_diffusion multi_head namespace norms
    optim pooling products quantized recurrent reductions rope sampling shapes sorting spatial spectrograms stylegan
"""
# Each old module, and the public one that has its names now.
_MODULES = {
    "brograph.frontend": "brograph",
    **{f"brograph.frontend.{name}": "brograph" for name in _FRONTEND.split()},
    **{f"brograph.ops.{name}": "brograph" for name in _OPS.split()},
    "brograph.frontend.restore": "brograph.nn",
    "brograph.ops.fourier": "brograph.fft",
    "brograph.ops.random": "brograph.random",
    "brograph.ir.errors": "brograph",
    "brograph.onnx.stages": "brograph",
}
# The names that were never public.
_PRIVATE = {
    "_Cell": Cell,
    "_Jitted": jit,
    "_restored": lambda value, name: State(value, name=name),
    "_unpickled": _program,
    # An ONNX model's cache, which it drops.
    "Stages": SimpleNamespace,
    "_Stage": SimpleNamespace,
}


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_MODULES[module.__name__])
        vars(module).update(_PRIVATE, __getattr__=lambda name: getattr(home, name))


def old_module(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _Loader(), is_package=True) if name in _MODULES else None  # type: ignore[arg-type]
