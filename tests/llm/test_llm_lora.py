"""Trains an adapter on a loaded model, and reads it again."""

import numpy as np
import pytest
from gguf_models import random_weights, write_folder

import brograph as bg
from brograph import llm

IDS = np.array([[5, 9, 7, 3, 8, 4, 6, 9]])


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base").mkdir()
    write_folder(tmp_path / "base", random_weights())
    return tmp_path / "base"


@pytest.mark.parametrize(("quantize", "checkpoint"), [(None, True), ("q8_0", False)])
def test_a_trained_adapter_is_what_load_reads(base, tmp_path, quantize, checkpoint):
    bg.nn.seed(0)
    if quantize:
        # `quantize=` at the second load would round the weights again, with the adapter merged into them.
        llm.load(base, quantize=quantize).save(tmp_path / "small.gguf")
        base = tmp_path / "small.gguf"
    model = llm.load(base, int8_activations=False)
    adapter = llm.LoRA(model, rank=2, dropout=0.1, checkpoint=checkpoint)
    optimiser = bg.optim.Adam(adapter.parameters(), 0.01)

    @bg.jit
    def step():
        loss, grads = bg.nn.value_and_grad(adapter, lambda: bg.cross_entropy(adapter(IDS)[0, :-1], IDS[0, 1:]))()
        optimiser.step(grads)
        return loss

    logits = bg.jit(adapter.forward)
    np.testing.assert_allclose(logits(IDS)[0], model.logits(IDS[0]), atol=1e-4)
    losses = [step().item() for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    adapter.eval().save(tmp_path / "new" / "adapter")
    adapted = llm.load(base, int8_activations=False, adapter=tmp_path / "new" / "adapter")
    np.testing.assert_allclose(adapted.logits(IDS[0]), logits(IDS)[0], atol=1e-3)


def test_an_adapter_lies_beside_the_weights_of_a_quantised_file(base, tmp_path):
    llm.load(base, quantize="q4_0").save(tmp_path / "small.gguf")
    adapter = llm.LoRA(llm.load(tmp_path / "small.gguf"), targets=["q_proj", "mlp.down_proj"])
    assert next(iter(adapter.parameters())) == "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    for state in adapter.parameters().values():
        state.value = 0.1 * bg.random.normal(0, state.shape)
    adapter.save(tmp_path / "adapter")
    adapted = llm.load(tmp_path / "small.gguf", adapter=tmp_path / "adapter", int8_activations=False)
    np.testing.assert_allclose(adapted.logits(IDS[0]), adapter(IDS)[0], atol=1e-3)
    np.testing.assert_allclose(llm.LoRA(adapted)(IDS), adapter(IDS), atol=1e-3)
    with pytest.raises(ValueError, match="lies beside quantised weights"):
        adapted.save(tmp_path / "adapted.gguf")


def test_refusals(base):
    model = llm.load(base, context=4)
    with pytest.raises(ValueError, match=r"targets must be some of q_proj, .* but got \['query'\]"):
        llm.LoRA(model, targets="query")
    with pytest.raises(ValueError, match="has 8 tokens, but the context holds 4"):
        llm.LoRA(model)(IDS)
