"""How far a model's GGUF files take brograph and llama.cpp from the `float32` model: `python -m benchmarks.divergence`.

The figure is the mean KL divergence of the next token's distribution, in nats. `gguf_models.py` says how to get files.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np

from benchmarks.gguf_models import GRANITE, SMOLLM2, model_file

TOKENS = 512


def _log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = np.asarray(logits, np.float64) - np.max(logits, -1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.divergence", description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["F16", "Q8_0", "Q4_0", "Q4_K_M"], help="llama.cpp's names")
    parser.add_argument("--experts", action="store_true", help="Granite's mixture of experts, and not SmolLM2")
    args = parser.parse_args()
    name = GRANITE if args.experts else SMOLLM2
    files = {kind: model_file(kind, name) for kind in args.kinds}

    import llama_cpp
    import torch
    import transformers

    from brograph import llm

    # English prose that comes with Python.
    text = " ".join(topics["objects"].split())
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text)[:TOKENS]
    with torch.no_grad():
        original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        exact = _log_probabilities(original(torch.tensor([ids])).logits[0].numpy())

    def divergence(logits: np.ndarray) -> float:
        return (np.exp(exact) * (exact - _log_probabilities(logits))).sum(-1).mean()

    print(f"{'file':8}{'brograph':>12}{'llama.cpp':>12}{'ratio':>8}")
    for kind, file in files.items():
        peer = llama_cpp.Llama(str(file), n_ctx=TOKENS, logits_all=True, verbose=False)
        peer.eval(ids)
        ours, theirs = divergence(llm.load(file, context=TOKENS).logits(ids).numpy()), divergence(peer.scores)
        print(f"{kind:8}{ours:12.3g}{theirs:12.3g}{ours / theirs:8.2f}", flush=True)


if __name__ == "__main__":
    main()
