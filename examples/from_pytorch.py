"""Trains a PyTorch module through brograph, and saves it as an artifact that runs with no PyTorch.

    python examples/from_pytorch.py [ARTIFACT]

The network learns which quarter of a noisy image has a bright patch.

Needs the `torch` extra: pip install '.[torch]'.
"""

import argparse

import torch
from torch import nn

import brograph as bg

SIDE = 16


def batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = torch.randn(size, 1, SIDE, SIDE), torch.randint(4, (size,))
    for image, label in zip(images, labels.tolist(), strict=True):
        top, left = (SIDE // 2 * half + 2 for half in divmod(label, 2))
        image[:, top : top + 4, left : left + 4] += 1.5
    return images, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", nargs="?", default="patches.bgx")
    artifact = parser.parse_args().artifact

    torch.manual_seed(0)
    features = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(4)
    model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(16 * (SIDE // 4) ** 2, 4))
    compiled = torch.compile(model, backend="brograph")
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(201):
        images, labels = batch(64)
        loss = nn.functional.cross_entropy(compiled(images), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    bg.torch.export(model.eval(), (images,), dynamic_shapes=[{0: torch.export.Dim("batch")}]).save(artifact)

    images, labels = (each.numpy() for each in batch(500))
    guesses = bg.load(artifact)(images).numpy().argmax(1)
    print(f"{artifact} labels {(guesses == labels).mean():.0%} of new images rightly")


if __name__ == "__main__":
    main()
