"""The search example, as far as it goes with no download and no tokenizer."""

import importlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import brograph as bg

VOCABULARY, POSITIONS, WIDTH, INNER, HEADS, LAYERS, EPS = 50, 20, 24, 40, 3, 2, 1e-12
CONFIG = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": POSITIONS,
    "layer_norm_eps": EPS,
}


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("embed")


@pytest.fixture(scope="module")
def weights():
    shapes = {
        "embeddings.word_embeddings": (VOCABULARY, WIDTH),
        "embeddings.token_type_embeddings": (2, WIDTH),
        "embeddings.position_embeddings": (POSITIONS, WIDTH),
        "embeddings.LayerNorm": (WIDTH,),
    }
    layer = {
        "attention.self.query": (WIDTH, WIDTH),
        "attention.self.key": (WIDTH, WIDTH),
        "attention.self.value": (WIDTH, WIDTH),
        "attention.output.dense": (WIDTH, WIDTH),
        "attention.output.LayerNorm": (WIDTH,),
        "intermediate.dense": (INNER, WIDTH),
        "output.dense": (WIDTH, INNER),
        "output.LayerNorm": (WIDTH,),
    }
    shapes |= {f"encoder.layer.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    arrays = {}
    for name, shape in shapes.items():
        arrays[f"{name}.weight"] = rng.normal(1 if name.endswith("LayerNorm") else 0, 0.3, shape).astype(np.float32)
        if not name.endswith("_embeddings"):
            arrays[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)
    return arrays


@pytest.fixture(scope="module")
def program(example, weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(weights, folder / "model.safetensors")
    return bg.compile(example.Bert.load(folder).embed, *[example.TOKENS] * 3)


def expected_embedding(weights, ids, token_types):
    """BERT in float64 on one sentence, which needs no mask."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPS)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    rows = {"word": ids, "token_type": token_types, "position": np.arange(len(ids))}
    x = sum(weights[f"embeddings.{table}_embeddings.weight"][row].astype(np.float64) for table, row in rows.items())
    x = norm(x, "embeddings.LayerNorm")
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        q, k, v = (
            linear(x, f"{layer}.attention.self.{name}").reshape(len(ids), HEADS, -1)
            for name in ("query", "key", "value")
        )
        scores = np.exp(np.einsum("ihd,jhd->hij", q, k) / math.sqrt(WIDTH // HEADS))
        mixed = np.einsum("hij,jhd->ihd", scores / scores.sum(-1, keepdims=True), v).reshape(x.shape)
        x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output.LayerNorm")
        inner = linear(x, f"{layer}.intermediate.dense")
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + linear(inner, f"{layer}.output.dense"), f"{layer}.output.LayerNorm")
    return x.mean(0) / np.linalg.norm(x.mean(0))


def padded_batch(lengths):
    rng = np.random.default_rng(1)
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return rng.integers(VOCABULARY, size=mask.shape), mask, rng.integers(2, size=mask.shape)


@pytest.mark.parametrize("lengths", [[1], [7], [POSITIONS, POSITIONS], [3, 17, 1, 9, 16]], ids=str)
def test_embeddings_follow_the_formula_whatever_the_padding(program, weights, lengths):
    ids, mask, token_types = padded_batch(lengths)
    expected = [expected_embedding(weights, ids[row, :n], token_types[row, :n]) for row, n in enumerate(lengths)]
    np.testing.assert_allclose(program(ids, mask, token_types).numpy(), expected, rtol=0, atol=1e-5)


def test_new_shapes_compile_nothing_and_run_no_eager_op(program):
    before = bg.stats()
    for lengths in ([2], [5, 11, 4], [19] * 9):
        program(*padded_batch(lengths))
    after = bg.stats()
    assert (after.kernels_compiled, after.eager_ops) == (before.kernels_compiled, before.eager_ops)


def test_a_sentence_longer_than_the_position_table_is_refused(program):
    with pytest.raises(ValueError, match="seq"):
        program(*padded_batch([POSITIONS + 1]))


@pytest.mark.parametrize(("count", "expected"), [(1, [(1.0, 2)]), (9, [(1.0, 2), (0.5, 0), (-1.0, 1)])])
def test_nearest_documents_come_best_first(example, count, expected):
    documents = bg.asarray([[0.5, 0.75], [-1.0, 0.0], [1.0, 0.0]])
    assert example.nearest(bg.asarray([1.0, 0.0]), documents, count) == expected


@pytest.mark.parametrize(
    "text",
    [
        "a café\ntwo dogs\n",
        "a café\ntwo dogs",
        "\ufeffa café\r\ntwo dogs\r\n",
        "a café\rtwo dogs\r",
        "\n a café\t\n \n\ntwo dogs\n\n",
    ],
    ids=["clean", "no last newline", "BOM and CRLF", "CR", "blank lines"],
)
def test_files_read_alike_however_they_were_saved(example, tmp_path, text):
    path = tmp_path / "documents.txt"
    path.write_bytes(text.encode())
    assert example.read_documents(path) == ["a café", "two dogs"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "the query is empty"),
        (["tea", "--top", "0"], "--top must be at least 1"),
        (["tea", "missing.txt"], "missing.txt"),
        (["tea", "blank.txt"], "blank.txt has no documents"),
        (["tea", "utf16.txt"], "utf16.txt is not UTF-8"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(example, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("blank.txt").write_text("\n \n")
    Path("utf16.txt").write_text("tea\n", encoding="utf-16")
    with pytest.raises(SystemExit) as stopped:
        example.main(arguments)
    assert stopped.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("config", "message"), [("{", "is not JSON"), (json.dumps(CONFIG | {"model_type": "mpnet"}), "model_type")]
)
def test_a_config_that_is_not_berts_is_refused_by_name(example, tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        example.Bert.load(tmp_path)
