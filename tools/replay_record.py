"""Writes the plans and kernels of many programs into a folder, in a form that does not depend on names.

A function is a file that is named after the first program to use it. Its values and labels are numbered in order.
"""

# ruff: noqa: E402
import dataclasses
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
sys.path[:0] = [str(ROOT / "tests" / folder) for folder in ("", "ops", "ops/array", "ops/layers", "ops/models")]

import gguf_models
import kernel_kinds
import model_size_cases
import size_cases
from graphs import Draw

import brograph as bg
from benchmarks import growth
from brograph import llm
from brograph.codegen import llvm
from brograph.codegen.render import render
from brograph.codegen.target import parse_target
from brograph.compiler.planner import make_plan
from brograph.export.table import exported_table
from brograph.ir.graph import Graph
from brograph.ir.node import PRIMITIVES
from brograph.ir.text import parse_graph
from brograph.llm.engine.network import Network
from brograph.system.recent import Recent
from examples.gpt import GPT

TARGETS = (
    "x86-64-v2",
    "x86-64-v3",
    "x86-64-v3+avxvnni",
    "x86-64-v4",
    "x86-64-v4+avx512vnni",
    "aarch64+dotprod",
    "aarch64",
)
# The many small programs differ between targets only as the larger ones do.
FEW_TARGETS = ("x86-64-v3", "x86-64-v4+avx512vnni")
TOKEN = re.compile(r'c?"[^"]*"|[%@]?[-\w.$]+:?|\S')


def graph_of(function, *specs):
    return parse_graph(bg.dump(bg.compile(function, *specs)))


def zeros(*shape, dtype="float32"):
    return bg.asarray(np.zeros(shape, np.float32), dtype=dtype)


def products():
    """Each kind of left side with each kind of right side."""
    for rows, depth, columns in [(1, 64, 64), (5, 300, 50), (200, 600, 96), ("n", 128, 384)]:
        x, other = bg.Spec((rows, depth), "float32"), bg.Spec((depth, columns), "float32")
        lefts = {"rows": (x, lambda x: x), "columns": (bg.Spec((depth, rows), "float32"), lambda x: x.T)}
        lefts["halves"] = bg.Spec(x.shape, "bfloat16"), lambda x: x.astype("float32")
        weight, half = zeros(columns, depth), zeros(columns, depth, dtype="float16")
        rights = {"given": lambda x, y: x @ y, "strided": lambda x, y: x @ y.reshape(-1, y.shape[0]).T}
        rights |= {"packed": lambda x, _, w=weight: bg.linear(x, w), "half": lambda x, _, w=half: bg.linear(x, w)}
        for name in ("int8", "q4_0") if depth % 32 == 0 else ("int8",):
            rights[name] = lambda x, _, w=bg.quantize(weight, name): bg.linear(x, w)  # noqa: B008
        for left, (spec, view) in lefts.items():
            for right, multiply in rights.items():
                function = lambda x, y, view=view, multiply=multiply: bg.relu(multiply(view(x), y))  # noqa: E731
                yield f"product-{rows}-{left}-{right}", graph_of(function, spec, other)
    image, weight = bg.Spec(("n", 16, 20, 20), "float32"), zeros(24, 16, 3, 3)
    yield "convolution-given", graph_of(bg.conv2d, image, weight)
    yield "convolution-gradient", graph_of(bg.grad(lambda x, w: bg.conv2d(x, w).sum() ** 2, (0, 1)), image, weight)
    codes = bg.quantize(zeros(64, 256), "q4_k"), bg.quantize(zeros(64, 256), "q5_k")
    with bg.options(int8_activations=True):
        gate = graph_of(lambda x: bg.linear(x, codes[0]) * bg.linear(x, codes[1]), bg.Spec(("n", 256), "float32"))
    yield "integer-gate", gate


def models():
    yield "every-kind", parse_graph(bg.dump(kernel_kinds.compiled()))
    for make in (growth.chain, growth.branches, growth.training, growth.decoder, growth.encoder):
        workload = make(3)
        yield make.__name__, graph_of(workload.function, *workload.inputs)
    model = GPT(100, 64, 2, 64, 4, dropout=0.1)
    optimiser = bg.optim.AdamW(model.parameters())
    ids = bg.Spec(("batch", 64), "int64")
    yield "gpt", graph_of(lambda x, y: optimiser.step(bg.nn.value_and_grad(model, model.loss)(x, y)[1]), ids, ids)
    with tempfile.TemporaryDirectory() as folder:
        path = gguf_models.write_model(Path(folder) / "tiny.gguf", gguf_models.random_weights())
        with bg.options(eager=True):
            graph = Network(llm.load(path, quantize="q8_0")._decoder, 4, 16, int8_activations=True).program.graph
    yield "language-model", graph
    yield from products()


def small_programs():
    for name, primitive in PRIMITIVES.items():
        if primitive.samples:
            nodes = primitive.samples(draw := Draw())
            yield f"primitive-{name}", Graph(tuple(draw.arrays), tuple(nodes))
    for number, case in enumerate(each for each in [*size_cases.CASES, *model_size_cases.CASES] if not each.realizes):
        specs = [bg.Spec(operand.shape, operand.dtype) for operand in case.operands]
        yield f"op-{case.name}-{number}", graph_of(lambda *operands, case=case: case.function(*operands), *specs)


def renamed(source, symbols):
    """A line for each instruction, whatever its layout was."""
    with llvm.parsed(source) as module:
        source = str(module)
    names = {}

    def rename(match):
        token = match[0]
        if token.endswith(":"):
            return names.setdefault(f"%{token[:-1]}", f"%v{len(names)}") + ":"
        if token.startswith("%"):
            return names.setdefault(token, f"%v{len(names)}")
        return f"@{symbols[token[1:]]}" if token[1:] in symbols else token

    lines = (TOKEN.sub(rename, line.partition(";")[0]).rstrip() for line in source.splitlines()[2:])
    return "\n".join(filter(None, lines)) + "\n"


class Recorder:
    def __init__(self, folder, target):
        self.folder, self.target, self.symbols = folder / target.name, target, {}
        self.folder.mkdir(parents=True)
        runner = llvm.assembly(render("runner", target=target), target.using(()))
        (self.folder / "runner.s").write_text(re.sub(r"\.L\w+", ".L", runner))

    def record(self, name, graph, steady=None):
        planned = make_plan(graph, self.target, steady)
        new = {symbol: unit for symbol, unit in planned.units.items() if symbol not in self.symbols}
        self.symbols |= {symbol: f"{name}.{number}" for number, symbol in enumerate(new)}
        for symbol, unit in new.items():
            text = renamed(unit.source(self.target), self.symbols)
            (self.folder / f"{self.symbols[symbol]}.ll").write_text(text)
        fields = {field.name: getattr(planned.plan, field.name) for field in dataclasses.fields(planned.plan)}
        fields["table"] = tuple(exported_table(planned.plan))
        lines = [f"{key}: {each!r}" for key, value in fields.items() for each in items_of(value)]
        text = re.sub(r"bg_\w+", lambda match: self.symbols[match[0]], "\n".join(lines))
        (self.folder / f"{name}.plan").write_text(text + "\n")


def items_of(value):
    return value if isinstance(value, tuple) else [value]


def main(folder):
    with bg.options(eager=True):
        large, small = list(models()), list(small_programs())
        lengths = [graph_of(lambda x: bg.softmax(x @ x.T), zeros(length, 40)) for length in (8, 9, 8, 30)]
    for name in TARGETS:
        recorder = Recorder(folder, parse_target(name))
        for program in large + small if name in FEW_TARGETS else large:
            recorder.record(*program)
        steady = Recent(99)
        # What `jit` specialises on depends on the lengths that came before.
        for number, graph in enumerate(lengths if name in FEW_TARGETS else []):
            recorder.record(f"lengths-{number}", graph, steady)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
