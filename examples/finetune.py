"""Fine-tunes MiniLM with LoRA to sort texts into classes. The encoder is frozen, so its weights cost no gradient.

    python examples/finetune.py
    python examples/finetune.py billing.txt shipping.txt returns.txt --save adapters.safetensors

Needs the `examples` extra: pip install '.[examples]'.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from embed import MAX_TOKENS, MODEL, MODEL_FILES, read_documents
from hub import find_model
from minilm import TOKENS, Bert

import brograph as bg
from brograph import nn

BATCH_SIZE = 16
HELD_OUT_EVERY = 5
LORA_ALPHA = 16
# Embeddings are unit vectors, which is too small a range for logits.
LOGIT_SCALE = 10
THINGS = [
    "The film",
    "Our hotel",
    "This phone",
    "The soup",
    "Her talk",
    "The new album",
    "That train ride",
    "The garden",
]
VERDICTS = {
    "praise": ["was a delight", "is worth every penny", "was not bad at all", "beat my hopes", "never let me down"],
    "complaint": ["was a mess", "is a waste of money", "was not good at all", "fell short", "let me down again"],
}


class Adapter(nn.Module):
    """A low-rank change to a linear layer. It starts as no change."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        self.down = nn.Linear(inputs, rank, bias=False)
        self.up = nn.Linear(rank, outputs, bias=False)
        self.up.weight.value = np.zeros((outputs, rank), np.float32)
        self.scale = LORA_ALPHA / rank

    def forward(self, x: bg.Tensor) -> bg.Tensor:
        return self.up(self.down(x) * self.scale)


@dataclass(frozen=True)
class AdaptedBert(Bert):
    adapters: dict[str, Adapter]

    def _linear(self, x: bg.Tensor, name: str) -> bg.Tensor:
        y = super()._linear(x, name)
        return y + self.adapters[name](x) if name in self.adapters else y


class Classifier(nn.Module):
    """Its parameters are a head and the adapters of the query and value layers. The encoder holds only constants."""

    def __init__(self, bert: Bert, classes: int, rank: int) -> None:
        width = bert.weights["embeddings.word_embeddings.weight"].shape[1]
        self.adapters = {
            f"encoder.layer.{index}.attention.self.{part}": Adapter(width, width, rank)
            for index in range(bert.config["num_hidden_layers"])
            for part in ("query", "value")
        }
        self.encoder = AdaptedBert(bert.config, bert.weights, self.adapters)
        self.head = nn.Linear(width, classes)

    def forward(self, ids: bg.Tensor, mask: bg.Tensor, token_types: bg.Tensor) -> bg.Tensor:
        return self.head(self.encoder.embed(ids, mask, token_types) * LOGIT_SCALE)


def compile_step(model: Classifier, optimiser: bg.optim.AdamW) -> bg.Program:
    """One program for every batch size and length, so a batch is padded only to its own longest text."""

    def step(ids: bg.Tensor, mask: bg.Tensor, token_types: bg.Tensor, labels: bg.Tensor) -> bg.Tensor:
        loss, grads = nn.value_and_grad(model, lambda: bg.cross_entropy(model(ids, mask, token_types), labels))()
        optimiser.step(grads)
        return loss

    return bg.compile(step, TOKENS, TOKENS, TOKENS, bg.Spec(("batch",), "int64"))


def read_classes(files: list[Path]) -> list[list[str]]:
    if not files:
        return [[f"{thing} {verdict}." for verdict in each for thing in THINGS] for each in VERDICTS.values()]
    if len(files) < 2:
        raise ValueError("give a file for each class, and so at least two")
    classes = [read_documents(file) for file in files]
    for file, texts in zip(files, classes, strict=True):
        if len(texts) < 2:
            raise ValueError(f"{file} has one text, but a class needs one to learn from and one to hold out")
    return classes


def load_tokenizer(folder: Path, bert: Bert) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing more specific.
        raise ValueError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
    tokenizer.enable_truncation(min(MAX_TOKENS, bert.config["max_position_embeddings"]))
    tokenizer.enable_padding()
    return tokenizer


def tokenize(tokenizer: Any, texts: list[str]) -> np.ndarray:
    """The ids, the mask and the token types, each `(batch, seq)`."""
    rows = [(text.ids, text.attention_mask, text.type_ids) for text in tokenizer.encode_batch(texts)]
    return np.array(rows, np.int64).swapaxes(0, 1)


def batches(examples: list[tuple[str, int]]) -> list[tuple[list[str], np.ndarray]]:
    parts = [examples[start : start + BATCH_SIZE] for start in range(0, len(examples), BATCH_SIZE)]
    return [([text for text, _ in part], np.array([label for _, label in part], np.int64)) for part in parts]


def run(args: argparse.Namespace) -> None:
    classes = read_classes(args.files)
    examples: list[tuple[str, int]] = []
    held_out: list[tuple[str, int]] = []
    for label, texts in enumerate(classes):
        for position, text in enumerate(texts):
            (examples if position % HELD_OUT_EVERY else held_out).append((text, label))

    folder = find_model(args.model, MODEL_FILES)
    bert = Bert.load(folder)
    try:
        tokenizer = load_tokenizer(folder, bert)
        model = Classifier(bert, len(classes), args.rank)
        optimiser = bg.optim.AdamW(model.parameters(), args.lr)
        step, predict = compile_step(model, optimiser), bg.compile(model.forward, TOKENS, TOKENS, TOKENS)
    except KeyError as error:
        raise ValueError(f"the model in {folder} has no weight or setting named {error}") from None
    trained = sum(math.prod(state.shape) for state in model.parameters().values())
    print(f"training {trained:,} parameters beside {sum(each.size for each in bert.weights.values()):,} frozen ones")

    def score() -> str:
        right = sum(
            np.count_nonzero(predict(*tokenize(tokenizer, texts)).numpy().argmax(axis=1) == labels)
            for texts, labels in batches(held_out)
        )
        return f"{right} of {len(held_out)} held-out texts right"

    print(f"before    {score()}")
    shuffler = np.random.default_rng(0)
    for epoch in range(1, args.epochs + 1):
        shuffler.shuffle(examples)
        losses = [float(step(*tokenize(tokenizer, texts), labels)) for texts, labels in batches(examples)]
        print(f"epoch {epoch:<3} {score()}, loss {np.mean(losses):.3f}", flush=True)
    if args.save:
        bg.save_weights(args.save, model.state_dict())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "files", nargs="*", type=Path, help="for each class, UTF-8 text with one example a line (default: samples)"
    )
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=5, help="passes over the examples (default: %(default)s)")
    parser.add_argument("--rank", type=int, default=8, help="of each adapter (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=2e-3, help="the learning rate (default: %(default)s)")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the adapters and the head, as safetensors")
    args = parser.parse_intermixed_args(argv)
    if min(args.epochs, args.rank) < 1:
        parser.error(f"--epochs and --rank must be at least 1, not {args.epochs} and {args.rank}")
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        parser.error(f"--save must name a file in a folder that exists, not {args.save}")
    try:
        run(args)
    except ModuleNotFoundError as error:
        parser.exit(2, f"error: {error.name} is missing: pip install 'brograph[examples]'\n")
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
