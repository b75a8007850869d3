"""Logits against Hugging Face's own code. Needs the `reference` extra, and the hub."""

import dataclasses

import jax
import numpy as np
import pytest
from reference import normal

from jzero import models
from jzero.data.tokenizer import HuggingFace
from jzero.models import hub

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXT = "The quick brown fox jumps over the lazy dog, and naïve cafés cost €3.\nThen it rains."


def their_output(source, batch):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model.eval()(**{key: torch.tensor(value).long() for key, value in batch.items()})


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_logits(name):
    tokenizer = HuggingFace(hub.require(name, "tokenizer.json"))
    ids = tokenizer.encode(TEXT)
    assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    assert tokenizer.decode(ids) == TEXT
    model, params = models.from_pretrained(name)
    batch = {"input_ids": ids[None]}
    found = jax.jit(model.logits)(params, batch)
    np.testing.assert_allclose(found, their_output(name, batch).logits, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "model",
    [
        models.named("gpt2-tiny", tied=False, hidden=40),
        models.named("llama-tiny", tied=True, head_size=24, kv_heads=1),
        models.named("llama-tiny", rope_theta=500.0, rope_scaling=models.RopeScaling(8, 1, 4, 64)),
    ],
    ids=["untied gpt2", "tied llama", "llama3 rope"],
)
def test_exported_model_with_padding_and_labels(model, tmp_path):
    shapes = jax.tree.map(lambda leaf: leaf.shape, jax.eval_shape(model.init, jax.random.key(0)))
    params = normal(0, shapes, std=0.4)
    models.save_pretrained(tmp_path, model, params)
    ids = np.random.default_rng(0).integers(256, size=(3, 100))
    mask = (np.arange(100) >= np.array([[0], [0], [20]])) & (np.arange(100) < [[100], [70], [100]])
    labels = np.where(mask & np.roll(mask, 1, axis=1), ids, -100)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    theirs = their_output(tmp_path, batch)
    logits = np.asarray(jax.jit(model.logits)(params, batch))
    np.testing.assert_allclose(logits[mask], theirs.logits.numpy()[mask], atol=2e-4, rtol=0)
    assert jax.jit(model)(params, batch).value == pytest.approx(theirs.loss.item(), rel=1e-5)

    if getattr(model, "rope_scaling", None):
        unscaled = dataclasses.replace(model, rope_scaling=None).logits(params, batch)
        assert np.abs(unscaled - logits)[mask].max() > 0.1
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        theirs.save_pretrained(tmp_path / "split", max_shard_size="100KB")
        assert models.from_pretrained(tmp_path / "split")[0].rope_scaling == model.rope_scaling
