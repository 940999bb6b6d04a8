"""`--input` and `--dim`, and the `.npy` files that they name. A refusal is one message and status 2."""

import contextlib
import io
import json
import re

import numpy as np

import brograph as bg
from brograph import cli
from file_fuzz.damage import STRINGS, damaged_bytes, damaged_text, rewritten

WORDS = ["float32", "bfloat16", "bool", "complex64", "object", "f", "i", "U", "O", "V2", "S1", "a", "x", "n", "None"]
WORDS += [
    "[",
    "]",
    ",",
    "=",
    "()",
    "²",
    "٣",
    "9" * 18,
    "9" * 5000,
    "\udcff",
    *(each for each in STRINGS if each != "\0"),
]
OPTIONS = [["x=float32[n,4]", "n=3"], ["x = int64[2, batch, n,]", "batch=128"], ["x=bool[]"], ["x=float16[7,n]"]]


class InputSpecs:
    def __init__(self, folder):
        self._folder = folder
        (folder / "model.py").write_text("def double(x):\n    return x + x\n")
        file = io.BytesIO()
        np.save(file, np.ones((2, 3), np.float32))
        self._array = file.getvalue()

    def damaged(self, random):
        source = f"{self._folder / 'model.py'}:double"
        if random.random() < 0.35:
            end = self._array.index(b"\n")
            header = damaged_text(random, self._array[10:end].decode().rstrip(), WORDS).encode(errors="replace")
            content = self._array[:8] + (len(header) % 2**16).to_bytes(2, "little") + header + self._array[end + 1 :]
            content = content if random.random() < 0.6 else damaged_bytes(random, self._array)
            arguments = ["run", source, "--input", f"x={rewritten(self._folder / 'x.npy', content)}"]
        else:
            texts = list(random.choice(OPTIONS))
            at = random.choice([0, 0, len(texts) - 1])
            texts[at] = damaged_text(random, texts[at], WORDS)
            arguments = ["ir", source, "--input", texts[0], *(f"--dim={each}" for each in texts[1:])]
        return rewritten(self._folder / "arguments.json", json.dumps(arguments).encode())

    def read(self, path):
        out, errors = io.StringIO(), io.StringIO()
        try:
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors), bg.options(eager=True):
                cli.main(json.loads(path.read_text()))
        except SystemExit as stop:
            status = stop.code
        if status == 2:
            assert not out.getvalue() and re.findall("(?m)^Error: .", errors.getvalue())[1:] == [], errors.getvalue()
            assert errors.getvalue().startswith("Error: ")
            raise bg.FormatError(f"{path}: {errors.getvalue().strip()}")
        assert status == 0 and out.getvalue() and not errors.getvalue(), f"status {status}: {errors.getvalue()}"
