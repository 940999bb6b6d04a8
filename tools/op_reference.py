"""Writes docs/ops.md from the docstrings of the public ops: python tools/op_reference.py"""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import brograph as bg

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
PACKAGE = "brograph.ops."
INTRODUCTION = """\
# Ops

<!-- Written by tools/op_reference.py from the docstrings. Edit those, and run it. -->

A tensor argument may also be a NumPy array or a nested list. The [guide](guide.md#ops) says how ops are named, and
[brotensor.md](brotensor.md) finds them by their names in brotensor."""

# The modules of each family. A star marks one whose docstring states rules that its ops do not repeat.
# That docstring opens the family's section, as a namespace's does, so it has to hold for the whole family.
FAMILIES = {
    "Creation": "array.creation",
    "Elementwise": "array.elementwise* array.functions",
    "Complex numbers": "array.complex",
    "Activations": "layers.activations*",
    "Shapes": "array.shapes array.arranging",
    "Indexing": "array.gather*",
    "Reductions": "array.reductions* array.cumulative",
    "Sorting and sets": "array.sorting*",
    "Products": "array.products array.contractions",
    "Linear algebra": "linalg.solving linalg.factorisations linalg.matrices",
    "Norms": "layers.norms*",
    "Softmax and losses": "layers.losses*",
    "Attention": "layers.attention layers.multi_head layers.attention_maps layers.kv_cache layers.rope",
    "Sampling": "models.sampling",
    "Masked diffusion": "models.masked_diffusion*",
    "Recurrent layers": "layers.recurrent*",
    "Convolutions": "layers.convolutions",
    "Images": "layers.spatial layers.pooling layers.interpolation models.grids",
    "Detection": "models.detection",
    "Fourier transforms": "array.fourier array.spectra",
    "Audio": "models.spectrograms models.codebooks",
    "Diffusion": "models.diffusion*",
    "StyleGAN": "models.stylegan*",
    "Quantised weights": "array.quantized",
    "Random numbers": "array.random",
    "Optimiser steps": "layers.optim",
    "Questions about dtypes": "array.namespace",
}
NAMESPACES = {"": bg, "fft.": bg.fft, "linalg.": bg.linalg, "random.": bg.random}

Ops = dict[str, Callable[..., Any]]


def home_of(op: Callable[..., Any]) -> str:
    """The module that defines it. Its `__module__` is the public one."""
    return inspect.unwrap(op).__globals__["__name__"]


def public_ops() -> Ops:
    """By their names after `bg.`."""
    public = {prefix + name: getattr(space, name) for prefix, space in NAMESPACES.items() for name in space.__all__}
    # `linalg` also has four ops that are in `bg` itself.
    public = {name: op for name, op in public.items() if "." not in name or op.__module__ != "brograph"}
    return {name: op for name, op in sorted(public.items()) if inspect.isfunction(op) and PACKAGE in home_of(op)}


def by_family(ops: Ops) -> dict[str, Ops]:
    titles = {PACKAGE + module.rstrip("*"): title for title, modules in FAMILIES.items() for module in modules.split()}
    families: dict[str, Ops] = {title: {} for title in FAMILIES}
    for name, op in ops.items():
        if home_of(op) not in titles:
            raise ValueError(f"{name} is in {home_of(op)}, which FAMILIES in tools/op_reference.py lacks")
        families[titles[home_of(op)]][name] = op
    return families


def rules(title: str, ops: Ops) -> list[str]:
    modules = [sys.modules[PACKAGE + name[:-1]] for name in FAMILIES[title].split() if name.endswith("*")]
    modules += [
        space for prefix, space in NAMESPACES.items() if prefix and any(name.startswith(prefix) for name in ops)
    ]
    return [str(inspect.getdoc(module)) for module in modules]


def entry(name: str, op: Callable[..., Any]) -> str:
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(op).parameters.values()]
    return f"### {name}\n\n`bg.{name}{inspect.Signature(parameters)}`\n\n{inspect.getdoc(op)}"


def index_row(title: str, ops: Ops) -> str:
    links = ", ".join(f"[{name}](#{name.replace('.', '')})" for name in ops)
    return f"| {title} | {links} |"


def page() -> str:
    families = by_family(public_ops())
    index = ["| Family | Ops |", "|---|---|", *(index_row(title, ops) for title, ops in families.items())]
    parts = [INTRODUCTION, "\n".join(index)]
    for title, ops in families.items():
        parts += [f"## {title}", *rules(title, ops), *(entry(name, op) for name, op in ops.items())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
