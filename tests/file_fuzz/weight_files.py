"""GGUF, safetensors with their index, `.npz`, and the folder of a language model."""

import contextlib
import json
import math
import struct

import gguf
import gguf_models
import numpy as np
import safetensors

import brograph as bg
import brograph.llm
from brograph.cli.info import info
from brograph.formats.gguf_file import GGUFFile, is_gguf
from brograph.llm.engine.network import Network
from file_fuzz.damage import FLOATS, STRINGS, damaged_bytes, damaged_json, other_integer, rewritten

RANDOM = np.random.default_rng(0)
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.scaling.original_context_length": 24}
YARN |= {"rope.scaling.yarn_beta_fast": 16.0, "attention.key_length": 16, "rope.dimension_count": 16}
PIECES = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.5] * len(gguf_models.TOKENS)}
_ALIGNMENT = [np.uint64([17]), np.frombuffer(b"general.alignment", np.uint8), np.uint32([4]), np.uint32([32])]


def gguf_string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


class GGUFFiles:
    def __init__(self, folder):
        self._path = path = folder / "model.gguf"
        tensors = {"half": np.ones((2, 3), np.float16), "vector": np.arange(4, dtype=np.int32)}
        for kind, size in [("Q8_0", 34), ("Q4_0", 18), ("Q4_K", 144), ("Q6_K", 210)]:
            tensors[kind] = RANDOM.integers(0, 60, (3, size), np.uint8), kind
        plain = _Fields(gguf_models.write_gguf(path, tensors, {"list": [[1, 2], [3]]}))
        llama = gguf_models.random_weights() | {"rope_freqs.weight": np.ones(8, np.float32)}
        qwen = {f"qwen3.{key}": value for key, value in YARN.items()} | PIECES
        self._originals = [
            plain,
            _Fields(gguf_models.write_model(path, llama)),
            _Fields(gguf_models.write_model(path, gguf_models.random_weights("qwen3"), "qwen3", qwen)),
        ]

    def damaged(self, random):
        original = random.choice(self._originals)
        self._is_model = original is not self._originals[0]
        if random.random() < 0.3:
            content = damaged_bytes(random, original.content, end=random.choice([600, original.data_start]))
            return rewritten(self._path, content)
        return rewritten(self._path, original.damaged(random))

    def read(self, path):
        with contextlib.suppress(bg.FormatError):
            info(str(path))
        tensors = bg.load_weights(path)
        if is_gguf(path):
            shapes = {name: entry.shape for name, entry in GGUFFile(path).entries.items()}
            assert {name: tensor.shape for name, tensor in tensors.items()} == shapes
        if self._is_model:
            model = brograph.llm.load(path)
            assert_is_a_model(model)
            assert isinstance(model.decode(model.encode("the 12")[:0]), str)


class _Fields:
    """A file's header, as the `gguf` package parts it: a list of numbers and strings for each key and tensor."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.content, self.data_start = path.read_bytes(), int(reader.data_offset)
        fields = [field for name, field in reader.fields.items() if not name.startswith("GGUF.")]
        self._keys = [[np.array(part) for part in field.parts] for field in fields]
        self._keys += [_ALIGNMENT]
        self._tensors = [[np.array(part) for part in tensor.field.parts] for tensor in reader.tensors]
        del reader
        path.unlink()

    def damaged(self, random):
        keys, tensors = list(self._keys), list(self._tensors)
        for _ in range(random.choice([1, 1, 2])):
            fields = random.choice([keys, keys, tensors])
            at, choice = random.randrange(len(fields)), random.random()
            if choice < 0.15:
                fields[at : at + 1] = [fields[at]] * random.choice([0, 0, 2])
            elif choice < 0.55 and fields is keys:
                keys[at] = [*keys[at][:2], np.frombuffer(_any_value(random), np.uint8)]
            else:
                parts = fields[at] = list(fields[at])
                number = random.choice([-1, random.randrange(2, min(len(parts), 6))])
                parts[number] = _other_numbers(random, parts[number])
        header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
        header += b"".join(part.tobytes() for parts in keys + tensors for part in parts)
        return header + bytes(-len(header) % 32) + self.content[self.data_start :]


def _other_numbers(random, part):
    part, at = part.copy(), random.randrange(len(part))
    if part.dtype.kind == "f":
        part[at] = random.choice(FLOATS)
    else:
        part[at] = np.array(other_integer(random, int(part[at])) % 2**64, np.uint64).astype(part.dtype)
    return part


def _any_value(random):
    """The type and the bytes of a value of metadata."""
    kind, value = random.choice(
        [
            (11, struct.pack("<q", other_integer(random, 16))),
            (10, struct.pack("<Q", other_integer(random, 16) % 2**64)),
            (12, struct.pack("<d", random.choice(FLOATS))),
            (7, b"\1"),
            (8, gguf_string(random.choice([*STRINGS, "llama", "llama3", "yarn", "gpt2"]))),
        ]
    )
    count = random.choice([0, 2, len(gguf_models.TOKENS)])
    return (
        struct.pack("<I", kind) + value
        if random.random() < 0.7
        else struct.pack("<IIQ", 9, kind, count) + value * count
    )


def assert_is_a_model(model):
    """Tracing it is enough to show that its settings and its weights fit each other."""
    with bg.options(eager=True):
        program = Network(model._decoder, 2, 4, int8_activations=True).program
    assert program.outputs[0].shape[1] == model._vocabulary


class WeightFiles:
    def __init__(self, folder):
        self._folder = folder
        arrays = {"matrix": np.ones((2, 3), np.float32), "mask": np.array([True, False]), "one": np.array(7)}
        arrays |= {"empty": np.ones((0, 4), np.int8)}
        np.savez_compressed(folder / "packed.npz", **arrays)
        np.savez(folder / "plain.npz", **arrays)
        bg.save_weights(folder / "shard.safetensors", arrays | {"brain": np.ones(3, bg.bfloat16)})
        self._archives = [(folder / name).read_bytes() for name in ("packed.npz", "plain.npz")]
        self._content = (folder / "shard.safetensors").read_bytes()
        self._index = {"metadata": {"total_size": 40}, "weight_map": dict.fromkeys(arrays, "shard.safetensors")}

    def damaged(self, random):
        choice, path = random.random(), self._folder / "model.safetensors"
        if choice < 0.15:
            return rewritten(self._folder / "model.npz", damaged_bytes(random, random.choice(self._archives)))
        if choice < 0.3:
            return rewritten(self._folder / "index.json", json.dumps(damaged_json(random, self._index)).encode())
        if choice < 0.5:
            return rewritten(path, damaged_bytes(random, self._content))
        end = 8 + int.from_bytes(self._content[:8], "little")
        header = json.dumps(damaged_json(random, json.loads(self._content[8:end]) | {"__metadata__": {"a": "b"}}))
        return rewritten(path, struct.pack("<Q", len(header)) + header.encode() + self._content[end:])

    def read(self, path):
        info(str(path))
        arrays = {name: tensor.numpy() for name, tensor in bg.load_weights(path).items()}
        assert all(array.size == math.prod(array.shape) for array in arrays.values())
        if path.suffix == ".safetensors":
            for name, entry in safetensors.deserialize(path.read_bytes()):
                array = arrays.pop(name)
                assert list(array.shape) == entry["shape"]
                assert array.dtype == bool or array.tobytes() == entry["data"]
            assert not arrays


class ModelFolders:
    def __init__(self, folder):
        self._folder = folder
        shapes = {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
        shapes |= {f"self_attn.{name}_proj": (8, 8) for name in "qkvo"}
        shapes |= {f"mlp.{name}_proj": (8, 8) for name in ("gate", "up", "down")}
        shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()} | {"embed_tokens": (5, 8), "norm": (8,)}
        weights = {f"model.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
        bg.save_weights(folder / "model.safetensors", weights)
        common = {"hidden_size": 8, "num_attention_heads": 2, "head_dim": 4, "max_position_embeddings": 16}
        common |= {"num_hidden_layers": 1, "intermediate_size": 8, "rms_norm_eps": 1e-6, "rope_theta": 100.0}
        common |= {"tie_word_embeddings": True, "eos_token_id": [1], "sliding_window": 4}
        scaling = {"factor": 2.0, "original_max_position_embeddings": 8}
        yarn = scaling | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "beta_slow": 2}
        llama3 = scaling | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        self.configs = [
            common | {"model_type": "mistral"},
            common | {"model_type": "llama", "rope_scaling": llama3},
            common | {"model_type": "qwen2", "rope_scaling": yarn, "use_sliding_window": True, "max_window_layers": 0},
        ]

    def damaged(self, random):
        config = random.choice(self.configs)
        content = json.dumps(damaged_json(random, config)).encode()
        return rewritten(
            self._folder / "config.json", damaged_bytes(random, content) if random.random() < 0.1 else content
        )

    def read(self, path):
        assert_is_a_model(brograph.llm.load(path.parent))
