"""The bytes of an artifact: a header, then checksummed sections, and last the manifest that says what they are."""

import contextlib
import contextvars
import hashlib
import itertools
import math
import os
import re
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import xxhash

from brograph import limits
from brograph.formats.bgx.checks import check_derived, check_interface, check_manifest
from brograph.formats.bgx.manifest import Form, Manifest, Section, Value, manifest_codec
from brograph.ir.buffer import ALIGNMENT, bytes_of
from brograph.ir.graph import Graph
from brograph.ir.node import Array
from brograph.ir.text import parse_graph
from brograph.runtime.plan import Output, Plan
from brograph.system.errors import FormatError
from brograph.system.mapping import Content, MappedFile, map_file, reading

# As in PNG, these bytes do not survive being copied as text.
MAGIC = b"\x89BGX\r\n\x1a\n"
VERSION = 2
# The magic, the version, the length of the file, and the offset and SHA-256 of the manifest, which runs to the end.
_HEADER = struct.Struct("<8sQQQ32s")
_VERSION_END = 16
_INPUT = re.compile(r"%\S+ = input\(")


def is_artifact(path: str) -> bool:
    """Whether the file is meant as one, even if it is damaged."""
    if path.endswith(".bgx") or not os.path.isfile(path):
        return path.endswith(".bgx")
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class Writer:
    """Takes sections one at a time, so that no more than one weight need be repacked in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._written: dict[str, Section] = {}
        file.write(bytes(_HEADER.size))

    def add(self, content: bytes | Array) -> Section:
        data = content if isinstance(content, bytes) else bytes_of(content)
        digest = xxhash.xxh3_128_hexdigest(data)
        if digest not in self._written:
            self._file.write(bytes(-self._file.tell() % ALIGNMENT))
            self._written[digest] = Section(self._file.tell(), len(data), xxh3=digest)
            self._file.write(data)
        return self._written[digest]

    def finish(self, manifest: Manifest) -> None:
        text, offset = manifest_codec().write(manifest), self._file.tell()
        self._file.write(text)
        self._file.seek(0)
        self._file.write(_HEADER.pack(MAGIC, VERSION, offset + len(text), offset, hashlib.sha256(text).digest()))


class Artifact:
    """A file whose length and manifest have been checked. Nothing here links or runs its code."""

    def __init__(self, content: Content, origin: str) -> None:
        self.origin, self.size = origin, len(content)
        self.content = content
        self.version, offset, digest = self._read_header()
        if self.size - offset > limits.MAX_TEXT_BYTES:
            raise self.error(
                f"the header is damaged: it puts the manifest past the limit of {limits.MAX_TEXT_BYTES:,} bytes"
            )
        text = content[offset:]
        if hashlib.sha256(text).digest() != digest:
            raise self.error("the manifest is damaged: its checksum does not match")
        try:
            self.manifest = manifest_codec().read(text)
            check_manifest(self.manifest, offset)
        except ValueError as error:
            raise self.error(f"cannot read the manifest: {error}") from None

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Artifact":
        return cls(map_file(path), os.fspath(path))

    def error(self, cause: str) -> FormatError:
        return FormatError(f"{self.origin}: {cause}")

    def read(self, section: Section) -> bytes:
        with reading(self.content):
            return self.content[section.offset : section.offset + section.size]

    def graph(self) -> Graph:
        with self._blaming_graph():
            # The caller may be tracing, and what it knows of its own lengths does not hold of these.
            text = self.read(self.manifest.graph).decode()
            graph = contextvars.Context().run(parse_graph, text, "the graph", closed=True)
            outputs = [Output(node.shape, node.dtype, graph.updates.get(n)) for n, node in enumerate(graph.outputs)]
            check_interface(self.manifest, graph.inputs, outputs)
            check_derived(self.manifest)
        return graph

    def check_plan(self, plan: Plan) -> None:
        """All that running `plan` needs of the graph is its inputs. Reading the rest would take most of a load."""
        with self._blaming_graph():
            lines = self.read(self.manifest.graph).decode().split("\n")
            inputs = parse_graph("\n".join([*itertools.takewhile(_INPUT.match, lines), "return"]), "the graph").inputs
            check_interface(self.manifest, inputs, plan.outputs)
            check_derived(self.manifest)

    @contextlib.contextmanager
    def _blaming_graph(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            raise self.error(str(error)) from None
        except ValueError as error:
            raise self.error(f"the graph is not the one that the manifest describes: {error}") from None

    def array(self, form: Form) -> Array:
        """The bytes where they lie, read-only."""
        count = math.prod(form.shape)
        # Unlike `ndarray`, `frombuffer` pins the mapping.
        return np.frombuffer(self.content, form.dtype, count, form.section.offset).reshape(form.shape)

    def verify(self, weights: bool = True) -> None:
        """Checks every byte, or all but those of the weights."""
        labels = {section: label for label, section in self._sections(weights)}
        with reading(self.content):
            for section, label in labels.items():
                if not self._matches(section):
                    raise self.error(f"{label} is damaged: its checksum does not match")
            for before, after in itertools.pairwise(sorted(labels)):
                end = before.offset + before.size
                if 0 < after.offset - end < ALIGNMENT and any(b"".join(self._chunks(end, after.offset))):
                    raise self.error(f"the padding after {labels[before]} is damaged: it is not zeros")

    def _matches(self, section: Section) -> bool:
        digest = hashlib.sha256() if section.sha256 else xxhash.xxh3_128()
        for chunk in self._chunks(section.offset, section.offset + section.size):
            digest.update(chunk)
        return digest.hexdigest() == (section.sha256 or section.xxh3)

    def _chunks(self, start: int, stop: int) -> Iterable[memoryview]:
        if isinstance(self.content, MappedFile):
            return self.content.chunks(start, stop)
        return [memoryview(self.content)[start:stop]]

    def _sections(self, weights: bool) -> Iterator[tuple[str, Section]]:
        manifest = self.manifest
        yield "the graph", manifest.graph
        for native in manifest.native:
            for section in native.sections:
                yield f"the code for {native.target}", section
        values: list[Value] = list(manifest.written)
        if weights:
            values += [*manifest.weights, *(each.value for each in manifest.derived)]
        states = {state.number: f"the state {state.key!r}" for state in manifest.states}
        for number, value in enumerate(values):
            label = states.get(number) or f"weight {number - len(manifest.written)} ({value.dtype}{list(value.shape)})"
            for form in value.forms:
                yield label, form.section

    def _read_header(self) -> tuple[Any, ...]:
        start = self.content[: _HEADER.size]
        if not start or not MAGIC.startswith(start[: len(MAGIC)]):
            cause = f"it starts with {start[:12]!r}" if start else "it is empty"
            raise self.error(f"not a brograph artifact: {cause}")
        # All that follows the version may mean something else in a later one.
        version = int.from_bytes(start[len(MAGIC) : _VERSION_END], "little")
        if version > VERSION:
            raise self.error(f"its format, version {version}, is newer than this release's {VERSION}: upgrade brograph")
        if len(start) < _HEADER.size:
            raise self.error(f"cut short: it ends after {self.size} bytes, inside its header")
        if version == 0:
            raise self.error("the header is damaged: there is no format version 0")
        _, _, size, offset, digest = _HEADER.unpack(start)
        if size != self.size:
            cause = "cut short" if self.size < size else "too long"
            raise self.error(f"{cause}: it has {self.size} bytes, but its header says {size}")
        return version, offset, digest
