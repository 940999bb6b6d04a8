"""Runs the cases of a range of seeds, under caps on memory and time. Exits with 1 if any of them fails."""

import argparse
import contextlib
import faulthandler
import json
import random
import shutil
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import brograph as bg
from file_fuzz.artifact_files import Artifacts
from file_fuzz.caps import Hang, cap_memory, time_cap
from file_fuzz.input_specs import InputSpecs
from file_fuzz.onnx_files import OnnxFiles
from file_fuzz.text_files import TextFiles
from file_fuzz.weight_files import GGUFFiles, ModelFolders, WeightFiles

READERS = {
    "bgx": Artifacts,
    "text": TextFiles,
    "input": InputSpecs,
    "onnx": OnnxFiles,
    "gguf": GGUFFiles,
    "safetensors": WeightFiles,
    "folder": ModelFolders,
}
# A seed's place in this list gives its reader. Those with the most code behind them get the most cases.
TURNS = [*READERS, "onnx", "text", "bgx", "onnx", "text", "gguf", "onnx", "text", "bgx", "input", "onnx", "text"]
TURNS += ["safetensors"]


def outcome(reader, path):
    try:
        with time_cap(), contextlib.redirect_stdout(None):
            reader.read(path)
    except bg.FormatError as error:
        name, _, cause = str(error).partition(": ")
        assert str(path.parent) in name and cause, f"the refusal lacks the file or the cause: {error}"
        return "refused"
    return "loaded"


def place_of(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(Path(bg.__file__).parent)]
    frame = (frames if isinstance(error, AssertionError) else ours or frames)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"


def run(seeds, names, folder, keep):
    readers = {}
    for name in names:
        (folder / name).mkdir()
        readers[name] = READERS[name](folder / name)
    cap_memory()
    counts, faults = defaultdict(Counter), defaultdict(list)
    for seed in seeds:
        if (name := TURNS[seed % len(TURNS)]) not in readers:
            continue
        # Left behind by a crash, this says which case it was.
        (folder / "seed").write_text(str(seed))
        path = readers[name].damaged(random.Random(seed))
        try:
            counts[name][outcome(readers[name], path)] += 1
        except (Exception, Hang) as error:
            counts[name]["failed"] += 1
            faults[name, place_of(error)].append((seed, f"{error!s:.300}"))
            if keep is not None:
                traceback.print_exc()
                shutil.copytree(path.parent, keep / str(seed), dirs_exist_ok=True)
    for (name, place), cases in sorted(faults.items()):
        print(f"{name}: {place}, seeds {[seed for seed, _ in cases[:4]]}: {cases[0][1]!a}", file=sys.stderr)
    print(json.dumps(counts))
    return bool(faults)


def main():
    parser = argparse.ArgumentParser(prog="python -m file_fuzz", description=__doc__)
    parser.add_argument("seeds", help="FIRST:END")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--keep", type=Path, help="a folder for the files that fail, whose tracebacks are then shown")
    arguments = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="file-fuzz-") as folder, bg.options(threads=1):
        return run(range(*map(int, arguments.seeds.split(":"))), arguments.readers, Path(folder), arguments.keep)


sys.exit(main())
