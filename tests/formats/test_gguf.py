"""Reading GGUF files that the `gguf` package wrote, whole and damaged."""

import json
import struct
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf_models import write_gguf

import brograph as bg
from brograph.cli import main
from brograph.formats.gguf_file import GGUFFile

VALUES = np.random.default_rng(0).standard_normal((3, 64), np.float32)
BLOCKS = gguf.quantize(VALUES, gguf.GGMLQuantizationType.Q4_0)


@pytest.fixture
def file(tmp_path):
    metadata = {"words": ["é", ""], "numbers": [1, -2], "nested": [[1.5], [2.5]], "flag": True}
    return write_gguf(tmp_path / "small.gguf", {"first": VALUES, "other": (BLOCKS, "Q4_0")}, metadata)


def test_every_plain_type_and_a_block_format(tmp_path):
    plain = {kind: (VALUES * 9).astype(kind) for kind in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    brain = VALUES.astype(ml_dtypes.bfloat16)
    stored = {**plain, "brain": (brain.view(np.uint8), "BF16"), "blocks": (BLOCKS, "Q4_0")}
    loaded = bg.load_weights(write_gguf(tmp_path / "any-name", stored))
    assert list(loaded) == list(stored)
    for name, array in {**plain, "brain": brain}.items():
        assert (loaded[name].dtype, loaded[name].shape) == (array.dtype, array.shape)
        assert loaded[name].numpy().tobytes() == array.tobytes()
    assert (loaded["blocks"].format, loaded["blocks"].shape) == ("q4_0", (3, 64))
    np.testing.assert_array_equal(bg.to_blocks(loaded["blocks"]), BLOCKS)


def test_metadata(file):
    metadata = GGUFFile(file).metadata
    assert (metadata["words"], metadata["numbers"].tolist(), metadata["flag"]) == (["é", ""], [1, -2], True)
    assert [each.tolist() for each in metadata["nested"]] == [[1.5], [2.5]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pages_of_repacked_tensors_are_given_back(tmp_path):
    blocks = np.zeros((4096, 18 * 64), np.uint8)
    tensors = {"blocks": (blocks, "Q4_0"), "bias": VALUES[0], "mapped": VALUES}
    loaded = bg.load_weights(write_gguf(tmp_path / "large.gguf", tensors))
    np.testing.assert_array_equal(loaded["bias"], VALUES[0])
    mapping = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "large.gguf"))[2]
    assert int(mapping.partition("Rss:")[2].split()[0]) == 0
    np.testing.assert_array_equal(loaded["mapped"], VALUES)


def test_a_file_cut_anywhere_is_refused(file):
    content = file.read_bytes()
    for length in range(len(content) - -BLOCKS.size % 32):
        file.write_bytes(content[:length])
        with pytest.raises(bg.FormatError, match=r"small\.gguf: " + ("is cut short" if length >= 4 else "not a")):
            bg.load_weights(file)


def test_any_damaged_byte_of_the_header_loads_or_is_refused(file):
    content, refused = file.read_bytes(), 0
    for position in range(GGUFFile(file).entries["first"].start):
        damaged = file.with_name(f"{position}.gguf")
        damaged.write_bytes(content[:position] + b"\xff" + content[position + 1 :])
        try:
            bg.load_weights(damaged)
        except bg.FormatError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"GGUF\3\0\0\0", b"GGUF\1\0\0\0", "has GGUF version 1"),
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "is big-endian"),
        (b"other", b"first", "holds 'first' twice"),
        (struct.pack("<QQI", 64, 3, 2), struct.pack("<QQI", 64, 3, 999), "'other' has the unknown block type 999"),
        (struct.pack("<QQI", 64, 3, 2), struct.pack("<QQI", 64, 3, 39), "'other' has the block type MXFP4"),
        (struct.pack("<QQI", 64, 3, 2), struct.pack("<QQI", 48, 4, 2), r"shape \(4, 48\), which its type Q4_0 cannot"),
    ],
)
def test_refusals(file, old, new, message):
    file.write_bytes(file.read_bytes().replace(old, new))
    with pytest.raises(bg.FormatError, match=message):
        bg.load_weights(file)


def test_info_describes_it(file, capsys):
    for options in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            main(["info", str(file), *options])
    text, _, report = capsys.readouterr().out.partition("{")
    assert "general.architecture = 'llama'" in text and "other: q4_0[3, 64]" in text
    assert json.loads("{" + report)["tensors"][0] == {"name": "first", "dtype": "float32", "shape": [3, 64]}
