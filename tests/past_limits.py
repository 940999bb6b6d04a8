"""Files that ask for too much. As a script, it reads each under caps on memory and time, and lists the refusals."""

import contextlib
import io
import json
import struct
import sys
from pathlib import Path

import gguf_models
import numpy as np
import onnx
from artifacts import make
from file_fuzz.artifact_files import HEADER, manifest_of, sealed
from file_fuzz.caps import cap_memory, time_cap
from onnx_models import one_node, parse, random

import brograph as bg
import brograph.llm
import brograph.onnx
from brograph import cli, limits
from brograph.cli.sources import load_graph

KEPT = (Path(make.__file__).parent / "format-1.bgx").read_bytes()
IMAGE = random(1, 2, 4, 4)


def written(name, content, size=None):
    """Up to `size` the file is a hole, which takes no room on the disk."""
    with open(name, "wb") as file:
        file.write(content)
        file.truncate(size)
    return name


def text(shape, rest="return %x"):
    return load_graph(written("graph.txt", f"%x = input() : float32[{shape}]\n{rest}".encode()), [], [])


def artifact(**changes):
    return bg.load(written("model.bgx", sealed(KEPT, manifest_of(KEPT) | changes)))


def nested(depth, inner, wrap):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def leaf(shape):
    return {"$": "Leaf", "name": "y", "shape": shape, "dtype": {"$": "dtype", "name": "float32"}}


def doubling_lengths():
    first = {"$": "length", "terms": [[1, ["symbol", [], "n"]]]}
    rest = [{"$": "length", "terms": [[1, ["min", [{"$": "length", "number": n}] * 2, ""]]]} for n in range(60)]
    return [first, *rest]


def functions(count, calls):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    bodies = [
        f"t = local.F{n + 1}(p) q = " + (f"local.F{n + 1}(t)" if calls == 2 else "Neg(t)") for n in range(count)
    ] + ["q = Neg(p)"]
    listed = "\n".join(f"{header} F{n} (p) => (q) {{ {body} }}" for n, body in enumerate(bodies))
    return brograph.onnx.load(parse(f"g (float[2] x) => (float[2] y) {{ y = local.F0(x) }}\n{listed}"))


def sparse(length):
    model = parse("g (float[1] x) => (y) { y = Add(x, s) }")
    values, indices = onnx.numpy_helper.from_array(random(1), "s"), onnx.numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [length]))
    return brograph.onnx.load(model)


def traced(op, inputs, **attributes):
    with bg.options(eager=True):
        return brograph.onnx.load(one_node(op, inputs, **attributes)[0]).compile()


def gguf(header):
    return bg.load_weights(written("model.gguf", b"GGUF" + struct.pack("<I", 3) + header, 2**29))


def language_model(key, value):
    Path("llm.gguf").unlink(missing_ok=True)

    return brograph.llm.load(
        gguf_models.write_model(Path("llm.gguf"), gguf_models.random_weights(), changes={key: value})
    )


def safetensors(shape):
    header = json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    return bg.load_weights(written("x.safetensors", struct.pack("<Q", len(header)) + header))


def command(*options):
    written("model.py", b"def f(x):\n    return x\n")
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            cli.main(["ir", "model.py:f", *options])
        except SystemExit as stop:
            raise ValueError(f"status {stop.code}: {errors.getvalue()}") from None


AXES, ELEMENTS = "65 axes, but the limit is 64", f"the limit is {limits.MAX_ELEMENTS:,} elements"
TEXT = f"limit of {limits.MAX_TEXT_BYTES:,}"
LONG_HEADER = HEADER.pack(KEPT[:8], 1, 2**29, HEADER.size, bytes(32))
SUMS = [f"a{n} + b{n}" for n in range(60)]
# What each must raise, and part of its message. A node's numbers mean something only once its inputs have shapes.
CASES = {
    "text rank": (bg.FormatError, AXES, lambda: text("1, " * 65)),
    "text size": (bg.FormatError, ELEMENTS, lambda: text(f"0, {2**40}, {2**40}")),
    "text digits": (bg.FormatError, "does not fit 64 bits", lambda: text("9" * 10**6)),
    "text brackets": (bg.FormatError, "nested more than 64", lambda: text("(" * 10**5)),
    "text operators": (bg.FormatError, "operators in a row", lambda: text("*".join(["n"] * 10**5))),
    "text terms": (bg.FormatError, "1024 terms", lambda: text("*".join(f"({each})" for each in SUMS))),
    "text terms of a size": (
        bg.FormatError,
        "1024 terms",
        lambda: text(", ".join(SUMS), "%y = reshape(%x) : float32[1]"),
    ),
    "text doubling": (
        bg.FormatError,
        "characters in a length",
        lambda: text(nested(30, "n", "min({}*(a+b), c)".format)),
    ),
    "text file": (bg.FormatError, TEXT, lambda: load_graph(written("big.txt", b"", 2**32), [], [])),
    "bgx rank": (bg.FormatError, AXES, lambda: artifact(results=leaf([1] * 65))),
    "bgx size": (bg.FormatError, ELEMENTS, lambda: artifact(results=leaf([2**62, 2**62]))),
    "bgx tree": (
        bg.FormatError,
        "nested beyond the limit",
        lambda: artifact(results=nested(300, None, lambda tree: {"$": "Branch", "kind": "list", "children": [tree]})),
    ),
    "bgx brackets": (bg.FormatError, "the manifest", lambda: bg.load(written("model.bgx", sealed(KEPT, b"[" * 10**6)))),
    "bgx doubling": (bg.FormatError, "holds a length", lambda: artifact(release=doubling_lengths())),
    "bgx manifest": (bg.FormatError, TEXT, lambda: bg.load(written("big.bgx", LONG_HEADER, 2**29))),
    "onnx rank": (bg.FormatError, AXES, lambda: brograph.onnx.load(parse(f"g (float{[1] * 65} x) => (x) {{}}"))),
    "onnx size": (bg.FormatError, ELEMENTS, lambda: brograph.onnx.load(parse(f"g (float[{2**62}] x) => (x) {{}}"))),
    "onnx calls": (bg.FormatError, "nested more than 32", lambda: functions(500, calls=1)),
    "onnx doubling": (bg.FormatError, "nodes are more than the limit", lambda: functions(30, calls=2)),
    "onnx sparse": (bg.FormatError, "elements are more than the limit", lambda: sparse(2**36)),
    "onnx result": (ValueError, ELEMENTS, lambda: traced("Tile", [random(2), [2**60]])),
    "onnx channels": (ValueError, "limit of 4,096", lambda: traced("LRN", [IMAGE], size=2**40)),
    "onnx window": (
        ValueError,
        "limit of 4,096",
        lambda: traced("MaxPool", [IMAGE], kernel_shape=[2**30, 1], auto_pad="SAME_UPPER", dilations=[2, 1]),
    ),
    "onnx transform": (ValueError, "points are more", lambda: traced("DFT", [random(1, 4, 1), 2**31 - 1, 1])),
    "onnx outputs": (ValueError, "num_outputs is", lambda: traced("Split", [IMAGE], num_outputs=2**40)),
    "gguf keys": (bg.FormatError, "keys, but the limit", lambda: gguf(struct.pack("<QQ", 0, 2**40))),
    "gguf tensors": (bg.FormatError, "tensors, but the limit", lambda: gguf(struct.pack("<QQ", 2**40, 0))),
    "gguf strings": (
        bg.FormatError,
        "array, but the limit",
        lambda: gguf(struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 2**40)),
    ),
    "gguf string": (bg.FormatError, TEXT, lambda: gguf(struct.pack("<QQQ", 0, 1, 2**28 + 1))),
    "gguf arrays": (
        bg.FormatError,
        "metadata of type 9",
        lambda: gguf(struct.pack("<QQQI", 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 10**4),
    ),
    "gguf head": (
        bg.FormatError,
        "features in a head",
        lambda: language_model("llama.attention.key_length", 2**31 - 2),
    ),
    "gguf layers": (bg.FormatError, "limit is 65,536", lambda: language_model("llama.block_count", 2**31 - 1)),
    "safetensors rank": (bg.FormatError, AXES, lambda: safetensors([0] * 65)),
    "safetensors size": (bg.FormatError, ELEMENTS, lambda: safetensors([0, 2**55])),
    "index file": (bg.FormatError, TEXT, lambda: bg.load_weights(written("index.json", b"{", 2**32))),
    "input rank": (ValueError, f"status 2: .*{AXES}", lambda: command("--input", f"x=float32{[1] * 65}")),
    "input size": (
        ValueError,
        f"status 2: .*{ELEMENTS}",
        lambda: command("--input=x=float32[n,n]", f"--dim=n={2**40}"),
    ),
}

if __name__ == "__main__":
    cap_memory()
    refusals = {}
    for name, (kind, _, read) in CASES.items():
        print(name, file=sys.stderr)
        try:
            with time_cap():
                read()
        except kind as error:
            refusals[name] = str(error)
    print(json.dumps(refusals))
