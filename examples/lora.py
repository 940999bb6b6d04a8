"""Teaches a language model a way of answering, with LoRA. `brograph.llm.load` and PEFT both read the adapter.

    python examples/lora.py adapter
    python examples/lora.py adapter --data chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --quantize q8_0

Each line of the data is `{"messages": [...]}`, whose last message is the answer to learn.
Needs the `llm` extra: pip install '.[llm]'.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg
from brograph.optim.lr_scheduler import CosineAnnealingLR

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 4
# As a label, it leaves a token out of the loss.
IGNORED = -100
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima", "Norway": "Oslo"}
CAPITALS |= {"Kenya": "Nairobi", "Cuba": "Havana", "Greece": "Athens", "China": "Beijing", "Spain": "Madrid"}

Chat = list[dict[str, Any]]


def read_chats(file: Path | None) -> list[Chat]:
    if file is None:
        return [
            [
                {"role": "user", "content": f"What is the capital of {country}?"},
                {"role": "assistant", "content": f"Arr, that be {city}, matey!"},
            ]
            for country, city in CAPITALS.items()
        ]
    try:
        lines = file.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text") from None
    chats = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            chats.append(messages := json.loads(line)["messages"])
            is_answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
        except (ValueError, LookupError, TypeError):
            is_answered = False
        if not is_answered:
            raise ValueError(f"{file}, line {number}: needs a JSON object whose messages end with the assistant's")
    if len(chats) < 2:
        raise ValueError(f"{file} needs at least two chats: one to learn from, and one to hold out")
    return chats


def encode(model: Any, chat: Chat) -> tuple[list[int], list[int]]:
    """The tokens that are read, and for each the one that should follow. Only the answer is learnt."""
    start, ids = len(model.encode_chat(chat[:-1])), model.encode_chat(chat, add_generation_prompt=False)
    if len(ids) > model.context:
        raise ValueError(f"a chat has {len(ids)} tokens, but the model's context holds {model.context}")
    return ids[:-1], [IGNORED] * (start - 1) + ids[start:]


def padded(rows: list[list[int]], filler: int) -> np.ndarray:
    length = max(map(len, rows))
    return np.array([row + [filler] * (length - len(row)) for row in rows], np.int64)


def run(args: argparse.Namespace) -> None:
    from brograph import llm

    *chats, held_out = read_chats(args.data)
    model = llm.load(args.model, quantize=args.quantize)
    examples = [encode(model, chat) for chat in chats]

    adapter = llm.LoRA(model, rank=args.rank, alpha=2 * args.rank, checkpoint=args.checkpoint)
    optimiser = bg.optim.AdamW(adapter.parameters(), args.lr)
    schedule = CosineAnnealingLR(optimiser, args.epochs * math.ceil(len(examples) / BATCH_SIZE))

    def step(ids: bg.Tensor, labels: bg.Tensor) -> bg.Tensor:
        def loss() -> bg.Tensor:
            return bg.cross_entropy(adapter(ids).flatten(0, 1), labels.flatten(), ignore_index=IGNORED)

        value, grads = bg.nn.value_and_grad(adapter, loss)()
        optimiser.step(grads)
        schedule.step()
        return value

    tokens = bg.Spec(("batch", "tokens"), "int64")
    program, shuffler = bg.compile(step, tokens, tokens), np.random.default_rng(0)
    for epoch in range(1, args.epochs + 1):
        shuffler.shuffle(examples)
        batches = (
            zip(*examples[start : start + BATCH_SIZE], strict=True) for start in range(0, len(examples), BATCH_SIZE)
        )
        losses = [float(program(padded(ids, 0), padded(labels, IGNORED))) for ids, labels in batches]
        print(f"epoch {epoch:<3} loss {np.mean(losses):.3f}", flush=True)
    adapter.save(args.folder)

    print(f"held out  {held_out[-2]['content']}")
    for name, each in {
        "before": model,
        "after": llm.load(args.model, quantize=args.quantize, adapter=args.folder),
    }.items():
        print(f"{name:<9} {''.join(each.chat(held_out[:-1], max_tokens=40, temperature=0))}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the adapter")
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="chats, of which the last is held out (default: samples)"
    )
    parser.add_argument(
        "--model", default=MODEL, help="a GGUF file, a folder or a name on the hub (default: %(default)s)"
    )
    parser.add_argument("--quantize", metavar="FORMAT", help="for a float model's weights, such as q8_0")
    parser.add_argument("--epochs", type=int, default=5, help="passes over the chats (default: %(default)s)")
    parser.add_argument("--rank", type=int, default=8, help="of the adapter (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=1e-3, help="the first learning rate (default: %(default)s)")
    parser.add_argument("--checkpoint", action="store_true", help="take less memory, and more time")
    args = parser.parse_args(argv)
    if min(args.epochs, args.rank) < 1:
        parser.error(f"--epochs and --rank must be at least 1, not {args.epochs} and {args.rank}")
    try:
        # Now, so that no training is lost to a folder that cannot be made.
        args.folder.mkdir(parents=True, exist_ok=True)
        run(args)
    except ModuleNotFoundError as error:
        parser.exit(2, f"error: {error.name} is missing: pip install 'brograph[llm]'\n")
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
