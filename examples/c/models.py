"""The two models of the C example. Run as a script, this prints what main.c prints, from the same artifacts."""

import numpy as np

import brograph as bg

VOCABULARY, MAX_LENGTH, WIDTH, HEADS = 100, 32, 64, 4
_random = np.random.default_rng(0)


def _weight(*shape: int) -> bg.Tensor:
    return bg.asarray(_random.standard_normal(shape, np.float32) * shape[-1] ** -0.5)


WORDS, POSITIONS = _weight(VOCABULARY, WIDTH), _weight(MAX_LENGTH, WIDTH)
MIX, GATE, DOWN = _weight(WIDTH, WIDTH), _weight(4 * WIDTH, WIDTH), _weight(WIDTH, 2 * WIDTH)


def encoder(ids: bg.Tensor) -> dict[str, bg.Tensor]:
    """A vector for each row of tokens, from one transformer layer with random weights."""
    batch, seq = ids.shape
    x = bg.layer_norm(bg.embedding(ids, WORDS) + POSITIONS[:seq], WIDTH)
    heads = bg.permute_dims(bg.reshape(bg.linear(x, MIX), (batch, seq, HEADS, WIDTH // HEADS)), (0, 2, 1, 3))
    x = x + bg.reshape(bg.permute_dims(bg.scaled_dot_product_attention(heads, heads, heads), (0, 2, 1, 3)), x.shape)
    x = x + bg.linear(bg.swiglu(bg.linear(x, GATE)), DOWN)
    return {"vectors": bg.normalize(x.mean(axis=1))}


TOTAL = bg.State(np.zeros(WIDTH, np.float32), name="total")
SEEN = bg.State(np.zeros((), np.int64), name="seen")


def tracker(vectors: bg.Tensor) -> dict[str, bg.Tensor]:
    """The mean of all the vectors so far."""
    TOTAL.value += vectors.sum(axis=0)
    SEEN.value += vectors.shape[0]
    return {"mean": TOTAL.value / SEEN.value.astype(bg.float32)}


def _checksum(tensor: bg.Tensor) -> int:
    """32-bit FNV-1a of the bytes."""
    result = 0x811C9DC5
    for byte in tensor.numpy().tobytes():
        result = (result ^ byte) * 0x01000193 % 2**32
    return result


def main() -> None:
    encode, track = bg.load("build/encoder.bgx"), bg.load("build/tracker.bgx")
    for batch, seq in ((1, 5), (3, 32), (2, 17)):
        ids = np.arange(batch * seq).reshape(batch, seq) * 7 % VOCABULARY
        vectors = encode(ids)["vectors"]
        mean = track(vectors)["mean"]
        print(f"{batch} x {seq}: vectors {_checksum(vectors):08x}, mean {_checksum(mean):08x}")
    print(f"seen: {track.state['seen'].value.item()}")
    for ids in (np.full((1, 1), VOCABULARY), np.zeros((1, MAX_LENGTH + 1), np.int64)):
        try:
            encode(ids)
        except (IndexError, ValueError) as error:
            print(f"refused: {error}")


if __name__ == "__main__":
    main()
