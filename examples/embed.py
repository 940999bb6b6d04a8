"""Semantic search: ranks documents by how close their meaning is to a query.

    python examples/embed.py "what should I cook tonight?"
    python examples/embed.py "late delivery" reviews.txt --top 10

Needs the `examples` extra: pip install '.[examples]'.
"""

import argparse
from pathlib import Path

import numpy as np
from hub import find_model
from minilm import TOKENS, Bert

import brograph as bg

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json"]
MAX_TOKENS = 256  # Where sentence-transformers cuts a text for this model.
BATCH_SIZE = 32
DOCUMENTS = [
    "Simmer the lentils with garlic and cumin for a quick supper.",
    "The night train to Vienna leaves from platform nine.",
    "A compiler fuses small loops so that the data stays in cache.",
    "Our cat sleeps on the radiator all winter.",
    "The central bank raised interest rates again on Thursday.",
    "She scored the winning goal in the last minute.",
    "Heavy rain and strong winds are expected along the coast.",
]


class Encoder:
    """Turns texts into unit vectors, with a single compiled program."""

    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        try:
            model = Bert.load(folder)
            self.program = bg.compile(model.embed, TOKENS, TOKENS, TOKENS)
            max_tokens = min(MAX_TOKENS, model.config["max_position_embeddings"])
        except KeyError as error:
            raise ValueError(f"the model in {folder} has no weight or setting named {error}") from None
        try:
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing more specific.
            raise ValueError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        self.tokenizer.enable_truncation(max_tokens)
        self.tokenizer.enable_padding()

    def __call__(self, texts: list[str]) -> bg.Tensor:
        return bg.concat([self._embed(texts[start : start + BATCH_SIZE]) for start in range(0, len(texts), BATCH_SIZE)])

    def _embed(self, texts: list[str]) -> bg.Tensor:
        return self.program(**self.tokenize(texts))

    def tokenize(self, texts: list[str]) -> dict[str, np.ndarray]:
        """The program's inputs for one batch."""
        batch = self.tokenizer.encode_batch(texts)
        return {
            "ids": np.array([text.ids for text in batch], np.int64),
            "mask": np.array([text.attention_mask for text in batch], np.int64),
            "token_types": np.array([text.type_ids for text in batch], np.int64),
        }


def nearest(query: bg.Tensor, documents: bg.Tensor, count: int) -> list[tuple[float, int]]:
    """The cosine similarity and the index of the closest documents, the best first."""
    scores, indices = bg.realize(*bg.topk(documents @ query, min(count, documents.shape[0])))
    return list(zip(scores.tolist(), indices.tolist(), strict=True))


def read_documents(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it again with that encoding") from None
    documents = [line.strip() for line in lines if line.strip()]
    if not documents:
        raise ValueError(f"{path} has no documents: write one on each line")
    return documents


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text, one document a line (default: a few samples)")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub (default: %(default)s)")
    parser.add_argument("--top", type=int, default=3, help="how many documents to show (default: %(default)s)")
    args = parser.parse_intermixed_args(argv)
    try:
        if not args.query.strip():
            raise ValueError("the query is empty")
        if args.top < 1:
            raise ValueError(f"--top must be at least 1, not {args.top}")
        documents = read_documents(args.file) if args.file else DOCUMENTS
        encode = Encoder(find_model(args.model, MODEL_FILES))
    except ModuleNotFoundError as error:
        parser.exit(2, f"error: {error.name} is missing: pip install 'brograph[examples]'\n")
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")

    for score, index in nearest(encode([args.query])[0], encode(documents), args.top):
        print(f"{score:6.3f}  {documents[index]}")


if __name__ == "__main__":
    main()
