"""Trains a small GPT on the bytes of a text file, then draws the loss curve and writes a sample.

python examples/train_gpt.py book.txt
python examples/train_gpt.py book.txt --steps 5000 --checkpoint book.safetensors
"""

import argparse
import math
from pathlib import Path

import numpy as np
from gpt import GPT
from rich.progress import MofNCompleteColumn, Progress

import brograph as bg

BYTES = 256
REPORTS = 10
HELD_OUT_SHARE = 0.1
HELD_OUT_BATCHES = 8
MAX_GRAD_NORM = 1.0
CURVE_ROWS, CURVE_COLUMNS = 10, 60


def read_text(path: Path, context: int) -> tuple[np.ndarray, np.ndarray]:
    """The bytes to train on, and those of the end of the text, which are held out."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it again with that encoding") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, so it is not UTF-8 text: if it is UTF-16, save it again as UTF-8")
    data = np.frombuffer(text.encode(), np.uint8)
    held_out = max(int(len(data) * HELD_OUT_SHARE), context + 1)
    if len(data) < held_out + context + 1:
        raise ValueError(f"{path} has {len(data)} bytes of text, but --context {context} needs {2 * context + 2}")
    return data[:-held_out], data[-held_out:]


def batch(data: np.ndarray, number: int, args: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets. They depend only on the seed and `number`, so a resumed run sees what the whole one would."""
    starts = np.random.default_rng([args.seed, number]).integers(len(data) - args.context, size=(args.batch, 1))
    windows = data[starts + np.arange(args.context + 1)].astype(np.int64)
    return windows[:, :-1], windows[:, 1:]


def learning_rate(number: int, args: argparse.Namespace) -> float:
    """Rises over the first twentieth of the run, and falls along a cosine to a tenth."""
    warm_up = min((number + 1) / (args.steps / 20), 1)
    return args.lr * warm_up * (0.55 + 0.45 * math.cos(math.pi * number / args.steps))


def train(
    model: GPT, optimiser: bg.optim.AdamW, data: np.ndarray, held_out: np.ndarray, args: argparse.Namespace
) -> list[float]:
    """Takes the steps that the optimiser has yet to, and gives the loss of each."""

    @bg.jit
    def step(ids: bg.Tensor, targets: bg.Tensor) -> bg.Tensor:
        loss, grads = bg.nn.value_and_grad(model, model.loss)(ids, targets)
        clipped, _ = bg.optim.clip_grad_norm(grads, MAX_GRAD_NORM)
        optimiser.step(clipped)
        return loss

    evaluate = bg.jit(model.loss)
    losses = []
    # Where output is not a terminal, the bar stays away and the reports remain.
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True) as progress:
        bar = progress.add_task("compiling", total=args.steps, completed=optimiser.steps)
        for number in range(optimiser.steps, args.steps):
            optimiser.lr = learning_rate(number, args)
            losses.append(float(step(*batch(data, number, args))))
            if not math.isfinite(losses[-1]):
                raise ValueError(f"the loss is {losses[-1]} at step {number + 1}: try a lower --lr")
            progress.update(bar, advance=1, description=f"loss {losses[-1]:.3f}")
            if (number + 1) % math.ceil(args.steps / REPORTS) == 0 or number + 1 == args.steps:
                model.eval()
                unseen = np.mean([float(evaluate(*batch(held_out, each, args))) for each in range(HELD_OUT_BATCHES)])
                model.train()
                print(f"step {number + 1:>6}  loss {losses[-1]:.3f}  held out {unseen:.3f}", flush=True)
                if args.checkpoint:
                    bg.nn.save_checkpoint(args.checkpoint, model, optimiser)
    return losses


def loss_curve(losses: list[float], last_step: int) -> str:
    means = np.array([part.mean() for part in np.array_split(np.array(losses), min(CURVE_COLUMNS, len(losses)))])
    levels = np.linspace(means.max(), means.min(), CURVE_ROWS)
    rows = np.abs(means - levels[:, None]).argmin(axis=0)
    lines = [f"{level:7.3f} |{''.join(np.where(rows == row, '*', ' '))}".rstrip() for row, level in enumerate(levels)]
    return "\n".join(
        [*lines, f"{'':8}+{'-' * len(means)}", f"{'':9}steps {last_step - len(losses) + 1} to {last_step}"]
    )


def sample(model: GPT, prompt: np.ndarray, args: argparse.Namespace) -> str:
    """What the model writes after `prompt`, which fills its context."""
    chances = bg.jit(lambda ids: bg.softmax(model(ids)[0, -1]))
    generator, written = np.random.default_rng(args.seed), prompt.tolist()
    model.eval()
    for _ in range(args.sample):
        weights = chances(np.array([written[-args.context :]], np.int64)).numpy().astype(np.float64)
        written.append(generator.choice(BYTES, p=weights / weights.sum()))
    text = bytes(written[len(prompt) :]).decode(errors="replace")
    # A model that has learnt little writes control codes, which would upset a terminal.
    return "".join(each if each.isprintable() or each in "\n\t" else "?" for each in text).replace("\ufffd", "?")


def parse_arguments(argv: list[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("--checkpoint", type=Path, help="saved at each report, and resumed from if it exists")
    # For each number: its default, its least value, and what it means.
    numbers = {
        "steps": (1000, 1, "in the whole run, counting those before a checkpoint"),
        "batch": (16, 1, "windows of text in a step"),
        "context": (64, 1, "bytes in a window"),
        "layers": (3, 1, "transformer blocks"),
        "width": (128, 1, "features of a token"),
        "heads": (4, 1, "attention heads"),
        "lr": (3e-3, 0, "the highest learning rate"),
        "dropout": (0.0, 0, "the share of each block's output to drop"),
        "seed": (0, 0, "for the first weights, the batches and dropout"),
        "sample": (300, 0, "bytes to write at the end"),
    }
    for name, (default, _, meaning) in numbers.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"{meaning} (default: {default})")
    args = parser.parse_args(argv)
    for name, (_, least, _) in numbers.items():
        if not getattr(args, name) >= least:
            parser.error(f"--{name} must be at least {least}, not {getattr(args, name)}")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"--checkpoint must be in a folder that exists, not {args.checkpoint.parent}")
    return parser, args


def run(args: argparse.Namespace) -> None:
    data, held_out = read_text(args.file, args.context)
    bg.nn.seed(args.seed)
    model = GPT(BYTES, args.context, args.layers, args.width, args.heads, args.dropout)
    optimiser = bg.optim.AdamW(model.parameters())
    size = sum(math.prod(state.shape) for state in model.parameters().values())
    print(f"{size:,} parameters, {len(data):,} bytes to train on and {len(held_out):,} held out")
    if args.checkpoint and args.checkpoint.exists():
        bg.nn.load_checkpoint(args.checkpoint, model, optimiser)
        print(f"resumed from {args.checkpoint} after step {optimiser.steps}")
    if losses := train(model, optimiser, data, held_out, args):
        print(f"\n{loss_curve(losses, args.steps)}")
    if args.sample:
        print(f"\n{sample(model, held_out[: args.context], args)}")


def main(argv: list[str] | None = None) -> None:
    parser, args = parse_arguments(argv)
    try:
        run(args)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "stopped\n")


if __name__ == "__main__":
    main()
