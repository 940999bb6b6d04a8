"""Artifacts. Damage to code and plans is left for their checksums to find: what passes those is trusted, and is run."""

import contextlib
import hashlib
import json
import struct

import numpy as np
from artifacts import make

import brograph as bg
from brograph.cli.info import info
from brograph.formats.bgx.container import Artifact
from brograph.tensor import trees
from file_fuzz.damage import damaged_bytes, damaged_json, damaged_text, rewritten
from file_fuzz.text_files import WORDS, is_cheap

HEADER = struct.Struct("<8sQQQ32s")


def gated_program():
    """Its weight is stored only in pieces."""
    weight = bg.State(np.linspace(-1, 1, 2**14, dtype=np.float32).reshape(256, 64), name="weight")
    return bg.compile(lambda x: bg.swiglu(bg.linear(x, weight.value)), bg.Spec((3, 64), "float32"))


def manifest_of(content):
    return json.loads(content[HEADER.unpack_from(content)[3] :])


def sealed(content, manifest, graph=None):
    """The artifact with another manifest and perhaps another graph, and with checksums that vouch for them."""
    magic, version, _, offset, _ = HEADER.unpack_from(content)
    sections = content[HEADER.size : offset]
    if graph is not None:
        section = {"$": "Section", "offset": offset, "size": len(graph), "sha256": hashlib.sha256(graph).hexdigest()}
        manifest, sections, offset = manifest | {"graph": section}, sections + graph, offset + len(graph)
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    return HEADER.pack(magic, version, offset + len(text), offset, hashlib.sha256(text).digest()) + sections + text


class Artifacts:
    def __init__(self, folder):
        self._path, self._originals = folder / "model.bgx", []
        for program in (make.program(), gated_program()):
            program.save(self._path)
            self._originals.append((Artifact(self._path.read_bytes(), "the original"), _results(program)))

    def damaged(self, random):
        self._original, self._expected = random.choice(self._originals)
        content, choice = self._original.content, random.random()
        manifest, graph = manifest_of(content), self._original.read(self._original.manifest.graph)
        if choice < 0.12:
            content = damaged_bytes(random, content, end=random.choice([HEADER.size, None, None]))
        elif choice < 0.2:
            content = sealed(content, damaged_bytes(random, json.dumps(manifest).encode()))
        elif choice < 0.25:
            content = sealed(content, manifest, damaged_bytes(random, graph))
        elif choice < 0.4:
            content = sealed(content, manifest, damaged_text(random, graph.decode(), WORDS).encode())
        elif choice < 0.48:
            derived = random.choice(manifest["derived"])
            derived["graph"] = damaged_text(random, derived["graph"], WORDS)
            content = sealed(content, manifest)
        else:
            content = sealed(content, damaged_json(random, manifest))
        return rewritten(self._path, content)

    def read(self, path):
        with contextlib.suppress(bg.FormatError):
            info(str(path))
        with bg.options(eager=True):
            program = bg.load(path)
            if is_cheap(program.graph, _Lengths()):
                assert all(each.value.numpy().shape == each.shape for each in program.state.values())
                # A damaged graph may be a sound one that refuses these inputs.
                with contextlib.suppress(_RefusedError):
                    _results(program)
        artifact, original = Artifact.open(path), self._original.manifest
        artifact.verify(weights=True)
        manifest, folds = artifact.manifest, [each[:2] for each in original.derived]
        # With another graph the code would not be its own, and with other folds there would be something to compile.
        if (manifest.graph, manifest.native, [each[:2] for each in manifest.derived]) == (
            original.graph,
            original.native,
            folds,
        ):
            results = _results(bg.load(path, compile=False))
            assert manifest != original or results == self._expected


class _Lengths(dict):
    def __missing__(self, name):
        return 2


class _RefusedError(Exception):
    pass


def _results(program):
    shapes = [[2 if isinstance(length, str) else length for length in spec.shape] for spec in program.inputs]
    arrays = {spec.name: np.ones(shape, spec.dtype) for spec, shape in zip(program.inputs, shapes, strict=True)}
    try:
        for requirement in program.graph.requirements:
            requirement.check(_Lengths())
    except ValueError:
        raise _RefusedError from None
    try:
        results = trees.leaves(program(**arrays))
    except IndexError as error:
        if "out of range for" not in str(error):
            raise
        raise _RefusedError from None
    for spec, result in zip(program.outputs, results, strict=True):
        assert result.dtype == spec.dtype
        assert all(isinstance(said, str) or said == got for said, got in zip(spec.shape, result.shape, strict=True))
    return [result.numpy().tobytes() for result in results]
