"""Damaged checkpoints, failed saves and odd folders."""

import json
import shutil
import zlib

import chex
import optax
import pytest
from faults import cut_off, flip_a_bit, full_disk, largest_file
from reference import (
    MLP,
    make_engine,
    mlp_params,
    regression_batches,
    train,
)

import jzero
from jzero.checkpoint.files import Stored
from jzero.checkpoint.state import start_save

PARAMS = mlp_params(hidden=13)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    engine = make_engine(MLP, optax.adam(1e-2))
    state, _ = train(engine, PARAMS, regression_batches(rows=24, steps=2))
    return jzero.save(tmp_path_factory.mktemp("saved"), engine, state), engine, state


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "step-2")


def test_a_flipped_bit_is_caught(saved, copy):
    flip_a_bit(copy, "params/layers/w")
    with pytest.raises(jzero.InputError, match="'params/layers/w' fails its checksum"):
        jzero.restore(copy, saved[1], PARAMS)


def test_a_cut_off_or_missing_file_is_named(saved, copy):
    path = largest_file(copy / "arrays")
    cut_off(path)
    with pytest.raises(jzero.InputError, match=rf"damaged: arrays/.*{path.name} has \d+ bytes"):
        jzero.restore(copy.parent, saved[1], PARAMS)
    path.unlink()
    with pytest.raises(jzero.InputError, match=f"{path.name} is missing"):
        jzero.restore(copy, saved[1], PARAMS)


def test_a_damaged_description_of_an_array(saved, copy):
    path = copy / "arrays" / "3" / ".zarray"
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(jzero.InputError, match=r"damaged: arrays/3/\.zarray fails its checksum"):
        jzero.restore(copy, saved[1], PARAMS)


def test_every_file_of_a_tokenizer_is_kept(saved, tmp_path):
    texts = {"tokenizer.json": "{}", "chat_template.jinja": "é\r\n", "more/tools.jinja": ""}
    path = start_save(tmp_path, *saved[1:], in_background=True, tokenizer=texts).finish()
    assert Stored(path).tokenizer_files() == texts
    (path / "tokenizer" / "tokenizer.json").write_text("[]")
    with pytest.raises(jzero.InputError, match=r"tokenizer\.json fails its checksum"):
        Stored(path)


def test_a_damaged_manifest_and_a_later_format(saved, copy):
    path = copy / "manifest.json"
    manifest = json.loads(path.read_text()) | {"format": 2}
    path.write_text(json.dumps(manifest))
    with pytest.raises(jzero.InputError, match=r"manifest\.json fails its checksum"):
        jzero.restore(copy, saved[1], PARAMS)
    del manifest["crc32"]
    manifest["crc32"] = f"{zlib.crc32(json.dumps(manifest, sort_keys=True).encode()):08x}"
    path.write_text(json.dumps(manifest))
    with pytest.raises(jzero.InputError, match=r"has format 2.*Upgrade"):
        jzero.restore(copy, saved[1], PARAMS)
    cut_off(path)
    with pytest.raises(jzero.InputError, match=r"manifest\.json is not JSON"):
        jzero.restore(copy, saved[1], PARAMS)


def test_a_failed_write_leaves_the_checkpoint_that_it_would_replace(saved, copy):
    _, engine, state = saved
    zeroed = engine.edit(state, optax.tree.zeros_like)
    with pytest.raises(jzero.JzeroError, match=r"Cannot save step 2.*too large"), full_disk(2000):
        jzero.save(copy.parent, engine, zeroed)
    chex.assert_trees_all_equal(jzero.restore(copy.parent, engine, PARAMS), state)
    jzero.save(copy.parent, engine, zeroed)
    assert not (copy.parent / "step-2.replaced").exists()
    chex.assert_trees_all_equal(jzero.restore(copy.parent, engine, PARAMS), zeroed)


def test_what_a_killed_save_leaves_behind(saved, copy, tmp_path):
    _, engine, state = saved
    (tmp_path / "step-3.0a1b2c3d.partial" / "arrays").mkdir(parents=True)
    copy.rename(tmp_path / "step-2.replaced")
    chex.assert_trees_all_equal(jzero.restore(tmp_path, engine, PARAMS), state)
    with pytest.warns(jzero.JzeroWarning, match="holds step-2, which `restore` will prefer"):
        jzero.save(tmp_path, engine, engine.init(PARAMS))
    assert names_in(tmp_path) == ["step-0", "step-2"]


def test_folders_that_are_no_checkpoint(saved, tmp_path):
    _, engine, state = saved
    with pytest.raises(jzero.InputError, match="no checkpoint in"):
        jzero.restore(tmp_path / "nowhere", engine, PARAMS)
    (tmp_path / "step-2" / "notes").mkdir(parents=True)
    with pytest.raises(jzero.InputError, match="exists and is no checkpoint"):
        jzero.save(tmp_path, engine, state)
    assert (tmp_path / "step-2" / "notes").exists()


def test_odd_characters_in_a_path(saved, tmp_path, monkeypatch):
    from etils.epath import gpath

    _, engine, state = saved
    monkeypatch.chdir(tmp_path)
    for folder, message in [
        ("a\\b", "has a backslash"),
        ("a.__lock/b", "ends in .__lock"),
        ("a\udcff", "not UTF-8"),
        ("gs://bucket/run", "gs:// is a URL"),
    ]:
        with pytest.raises(jzero.InputError, match=message):
            jzero.save(folder, engine, state)
        with pytest.raises(jzero.InputError, match=message):
            jzero.restore(folder, engine, PARAMS)
    assert names_in(tmp_path) == []
    # As if the folder lay in /s3 or /hf, which are buckets to Orbax's paths.
    monkeypatch.setattr(gpath, "_URI_SCHEMES", {tmp_path.resolve().parts[1]})
    path = jzero.save("a b?c#d%20[é]*:", engine, state)
    chex.assert_trees_all_equal(jzero.restore(path.parent, engine, PARAMS), state)
