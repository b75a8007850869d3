"""`jzero export`."""

import json
import re
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from feeds import CHAT_ML, write_records, write_tokenizer
from reference import GOLDEN, MLP, make_engine, mlp_params, normal

import jzero
from jzero import models
from jzero.checkpoint.files import Stored
from jzero.cli.main import main
from jzero.data.tokenizer import Bytes, HuggingFace

TEXT = "".join(map(chr, range(1, 400))) + " naïve  cafés\ncost €3 🙂"


@pytest.mark.filterwarnings("always::jzero.errors.JzeroWarning")
def test_any_layout_and_precision_gives_the_master_weights(tmp_path, capsys, compiles):
    model = models.named("llama-tiny", rope_scaling=models.RopeScaling(8, 1, 4, 64))
    shapes = jax.tree.map(lambda leaf: leaf.shape, jax.eval_shape(model.init, jax.random.key(0)))
    settings = {"precision": {"dtype": "bf16"}, "frozen": lambda path: path == "lm_head"}
    engine = make_engine(model, devices=3, **settings)
    state = engine.init(normal(0, shapes))
    jzero.save(tmp_path, engine, state)
    compiles.clear()
    assert main(["export", str(tmp_path), str(tmp_path / "model")]) == 0
    assert compiles == []
    assert "keeps no tokenizer" in capsys.readouterr().err
    found_model, found = models.from_pretrained(tmp_path / "model")
    assert found_model == model
    chex.assert_trees_all_equal(found, jax.tree.map(np.float32, engine.params(state)))


def test_bytes_as_a_hugging_face_tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").write_text(Bytes().to_json())
    tokenizer = HuggingFace(tmp_path / "tokenizer.json")
    assert tokenizer.encode(TEXT).tolist() == list(TEXT.encode())
    assert tokenizer.decode(Bytes().encode(TEXT)) == TEXT


def test_save_pretrained_with_a_tokenizer_names_its_special_tokens(tmp_path):
    description = json.loads(Bytes().to_json()) | {"added_tokens": [{"id": 7, "content": "<end>"}]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    model = models.named("gpt2-tiny", hf_extras={"eos_token_id": [7, 8], "bos_token_id": None})
    params = jax.tree.map(
        lambda x: np.zeros(x.shape), jax.eval_shape(model.init, jax.random.key(0))
    )
    models.save_pretrained(tmp_path / "model", model, params, tokenizer=tmp_path)
    assert json.loads((tmp_path / "model" / "tokenizer.json").read_text()) == description
    config = json.loads((tmp_path / "model" / "tokenizer_config.json").read_text())
    assert (config["eos_token"], config.get("bos_token")) == ("<end>", None)


def test_transformers_gives_the_same_tokens_and_logits(format1, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    assert main(["export", str(format1), str(tmp_path)]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(TEXT).input_ids == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT

    model = models.named("gpt2-tiny", width=8, heads=2, max_length=8)
    engine = make_engine(model)
    params = engine.params(jzero.restore(format1, engine, model.init, weights_only=True))
    ids = np.array([tokenizer("the sun ").input_ids])
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(ids))
    ours = jax.jit(model.logits)(params, {"input_ids": ids})
    np.testing.assert_allclose(ours, theirs.logits, atol=1e-5, rtol=0)


def test_what_cannot_be_exported(format1, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    engine = make_engine(MLP)
    jzero.save("own", engine, engine.init(mlp_params()))
    (tmp_path / "file").touch()
    for arguments, message in [
        (["nowhere", "model"], "no checkpoint in nowhere"),
        (["own", "model"], "not of a built-in model"),
        ([str(format1), "model", "--adapter"], "no LoRA weights"),
        ([str(format1), "file"], "Cannot write to file"),
        ([str(format1), "model", "--fast"], "'--fast' is unexpected"),
    ]:
        assert main(["export", *arguments]) == 2
        assert re.match(f"error: .*{message}", capsys.readouterr().err)
    assert not (tmp_path / "model").exists()


def test_lora_run_keeps_its_base_in_16_bits_and_exports_both_ways(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(GOLDEN / "models" / "tiny-llama", tmp_path / "base")
    (base / "tokenizer.json").write_text(Bytes().to_json())
    (tmp_path / "book.txt").write_text("the sun rises and the moon sets. " * 100)
    settings = """model.pretrained=base lora.rank=2 lora.alpha=4 lora.targets=v_proj steps=8
        precision.dtype=bf16 optimizer.lr=0.03 batch.size=8 data.path=book.txt data.length=8
        data.held_out=0 data.cache=cache log.sample_tokens=0 zero.stage=3"""
    assert main(["train", "--workdir=run", *(f"--config.{x}" for x in settings.split())]) == 0
    tensors = Stored(tmp_path / "run" / "checkpoints" / "step-8").tensors
    large = {name: entry["dtype"] for name, entry in tensors.items() if entry["shape"][1:]}
    assert {dtype for name, dtype in large.items() if "lora" not in name} == {"bfloat16"}
    assert all("lora" in name for name in large if name.startswith("optimizer"))

    assert main(["export", "run", "merged"]) == main(["export", "run", "alone", "--adapter"]) == 0
    before, after, adapter = (
        safetensors.numpy.load_file(next((tmp_path / name).glob("*.safetensors")))
        for name in ("base", "merged", "alone")
    )
    assert len(adapter) == 2 * 4
    for name, weight in before.items():
        expected = weight.astype(jnp.bfloat16).astype(np.float32)
        if "v_proj" in name:
            a, b = (adapter[f"base_model.model.{name[:-6]}lora_{x}.weight"] for x in "AB")
            assert np.abs(b).max() > 0.01
            expected += 2 * b @ a
        np.testing.assert_allclose(after[name], expected, atol=1e-6, err_msg=name)
    assert main(["export", "run", "alone"]) == 2
    assert "apply the change twice" in capsys.readouterr().err


def test_model_from_scratch_is_prompted_and_stops_as_it_was_trained(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    write_records(tmp_path / "chats.jsonl", [{"messages": chat}] * 8)
    config = {"eos_token": "<end>", "chat_template": CHAT_ML}
    (write_tokenizer(tmp_path / "tokenizer") / "tokenizer_config.json").write_text(
        json.dumps(config)
    )
    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    settings = """model.width=8 model.layers=1 steps=1 batch.size=8 data.path=chats.jsonl
        data.tokenizer=tokenizer data.chat_template=own.jinja data.length=8 data.held_out=0
        data.cache=cache log.sample_tokens=0"""
    assert main(["train", "--workdir=run", *(f"--config.{x}" for x in settings.split())]) == 0
    shutil.rmtree("tokenizer")
    assert main(["export", "run", "model"]) == 0

    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    end = transformers.AutoConfig.from_pretrained("model").eos_token_id
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("<end>", end)
    assert tokenizer.apply_chat_template(chat)["input_ids"] == [ord("a"), end, ord("b"), end]
