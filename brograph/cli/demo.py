"""`brograph demo`: the main job from end to end, with nothing to download."""

import gc
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import typer
from rich import box
from rich.padding import Padding
from rich.table import Column, Table

import brograph as bg
from brograph.cli import demo_model as model
from brograph.cli.output import console, print_error, size_text
from brograph.compiler.options import THREADS
from brograph.ir.node import PRIMITIVES, Array

IDS = bg.Spec(("batch", "seq"), "int64")
SHAPES = ((1, 16), (1, 128), (4, 77))
# Compiled and eager code sum in different orders. The outputs are normalised, so this is absolute.
TOLERANCE = 1e-4
TIMING_SECONDS = 0.25


def demo() -> None:
    """Compile a small transformer, check it, time it, save it and load it again."""
    random = np.random.default_rng(0)
    _heading("Build")
    encoder = model.Encoder()
    _say(f"A transformer encoder with random weights: {model.LAYERS} layers, {model.HEADS} heads, {model.WIDTH} wide.")
    program = _compile(encoder)
    _show_fusion(program)
    batches = {f"{batch} x {seq}": random.integers(0, model.VOCABULARY, (batch, seq)) for batch, seq in SHAPES}
    _check(program, encoder, batches)
    _time(program, batches)
    _save_and_reload(program, batches)


def _compile(encoder: model.Encoder) -> bg.Program:
    _heading("Compile")
    _say(f"bg.compile(encoder, bg.{IDS})")
    before, start = bg.stats(), time.perf_counter()
    with bg.options(eager=False):
        program = bg.compile(encoder, IDS)
    seconds, after = time.perf_counter() - start, bg.stats()
    compiled, cached = after.kernels_compiled - before.kernels_compiled, after.cache_hits - before.cache_hits
    _say(f"{seconds:.2f} s, with {compiled} kernels compiled and {cached} cache hits.")
    return program


def _show_fusion(program: bg.Program) -> None:
    from brograph.compiler.listing import kernel_summaries
    from brograph.debug.wording import counted

    _heading("What fused")
    kernels = kernel_summaries(program.graph)
    _say(f"{sum(len(kernel.operations) for kernel in kernels)} primitive operations run as {len(kernels)} kernels.")
    table = _table(
        Column("Count", justify="right"), Column("Kind"), Column("Holds, besides views and constants", overflow="fold")
    )
    work = [(kernel.kind, [name for name in kernel.operations if PRIMITIVES[name].cost]) for kernel in kernels]
    for (kind, held), count in Counter((kind, counted(names, len(names))) for kind, names in work).items():
        table.add_row(str(count), kind, held)
    _show(table)


def _check(program: bg.Program, encoder: model.Encoder, batches: Mapping[str, Array]) -> None:
    _heading("Check against eager NumPy")
    with bg.options(eager=True):
        reference = bg.compile(encoder, IDS)
        expected = {label: reference(ids).numpy() for label, ids in batches.items()}
    before = bg.stats()
    errors = {label: np.abs(program(ids).numpy() - expected[label]).max() for label, ids in batches.items()}
    after = bg.stats()
    table = _table(Column("Tokens"), Column("Largest difference", justify="right"))
    for label, error in errors.items():
        table.add_row(label, f"{error:.1e}")
    _show(table)
    # Written so that a NaN fails.
    if not all(error <= TOLERANCE for error in errors.values()):
        print_error(f"compiled and eager results differ by more than {TOLERANCE:g}, which is a fault in brograph")
        raise typer.Exit(1)
    _say(f"All agree within {TOLERANCE:g}.")
    _say(
        f"The {len(batches)} shapes needed {after.kernels_compiled - before.kernels_compiled} more kernels "
        f"and {after.eager_ops - before.eager_ops} eager ops."
    )


def _time(program: bg.Program, batches: Mapping[str, Array]) -> None:
    _heading(f"Time (threads: {THREADS.get()})")
    table = _table(Column("Tokens"), *(Column(name, justify="right") for name in ("Median ms", "GFLOP/s")))
    for label, ids in batches.items():
        seconds = _median_seconds(program, ids)
        table.add_row(label, f"{seconds * 1e3:.2f}", f"{model.product_flops(*ids.shape) / seconds / 1e9:.0f}")
    _show(table)


def _median_seconds(program: bg.Program, ids: Array) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + TIMING_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        program(ids)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _save_and_reload(program: bg.Program, batches: Mapping[str, Array]) -> None:
    _heading("Save and reload")
    with tempfile.TemporaryDirectory() as folder, bg.options(eager=False):
        path = Path(folder, "encoder.bgx")
        program.save(path)
        _say(f'program.save("{path.name}"): {size_text(path.stat().st_size)} of graph, code and weights.')
        before, start = bg.stats(), time.perf_counter()
        loaded = bg.load(path, compile=False)
        seconds, compiled = time.perf_counter() - start, bg.stats().kernels_compiled - before.kernels_compiled
        _say(f'bg.load("{path.name}"): {seconds * 1e3:.0f} ms, with {compiled} kernels compiled.')
        agrees = all(loaded(ids).numpy().tobytes() == program(ids).numpy().tobytes() for ids in batches.values())
        # Windows deletes no file that is mapped.
        del loaded
        gc.collect()
    if not agrees:
        print_error("the loaded program gives other results than the saved one, which is a fault in brograph")
        raise typer.Exit(1)
    _say("The loaded program gives the same bits.")


def _heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def _say(text: str) -> None:
    console.print(f"  {text}")


def _table(*columns: Column) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _show(table: Table) -> None:
    console.print(Padding.indent(table, 2), soft_wrap=False)
