"""The token cache, when it is reused, shared, killed or damaged."""

import errno
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults import cut_off, full_disk
from feeds import documents, feed, marked, segments, tokenizer_in, write_records, write_tokenizer
from reference import ROOT

from jzero import InputError
from jzero.data import cache, encoding
from jzero.data.tokenizer import Bytes
from jzero.errors import JzeroError, JzeroWarning


@pytest.fixture(autouse=True)
def _book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (tmp_path / "a.txt").write_text("the book")


def entries(folder):
    return sorted(path for path in folder.glob("v1-*") if path.is_dir())


def test_the_key_is_the_content_and_the_tokenizer(tmp_path, capsys):
    def is_tokenised(path="a.txt", **data):
        feed(path=path, cache="kept", **data)
        return "Tokenising" in capsys.readouterr().out

    assert is_tokenised()
    assert not is_tokenised(shutil.copy("a.txt", "moved.txt"), length=3, held_out=0.3, seed=1)
    assert is_tokenised(tokenizer=write_tokenizer(tmp_path / "t"))
    times = os.stat("a.txt")  # noqa: PTH116
    (tmp_path / "a.txt").write_text("the look")
    os.utime("a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert documents("a.txt", cache="kept") == ["the look"]
    capsys.readouterr()

    write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    assert is_tokenised("a.jsonl", tokenizer="t", length=32)
    assert not is_tokenised("a.jsonl", tokenizer="t", length=64)
    assert is_tokenised("a.jsonl", tokenizer="t", fields="prompt")
    write_tokenizer(tmp_path / "t", template=None)
    assert is_tokenised("a.jsonl", tokenizer="t", length=32)


def test_only_large_data_goes_to_the_default_folder_and_is_hashed_once(tmp_path, monkeypatch):
    with full_disk(4):
        feed(path="a.txt")
        feed()
    assert not (tmp_path / "home").exists()
    monkeypatch.setattr(cache, "_SETTLED_NS", -(10**9))
    (tmp_path / "a.txt").write_text("word " * 2**18)
    checksum = feed(path="a.txt").checksum
    assert len(entries(tmp_path / "home" / "jzero" / "tokens")) == 1
    monkeypatch.delattr(hashlib, "file_digest")
    assert feed(path="a.txt").checksum == checksum


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_GROUP_CHARS", 2**17)
    (tmp_path / "a.txt").write_text("one long line " * 10**6)
    tracemalloc.start()
    try:
        feed(path="a.txt")
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


BUILDER = """
import pathlib, sys, time
from jzero.data.cache import Cache

def fill(out):
    out.add([1] * 10_000)
    print("halfway", flush=True)
    time.sleep(600)

Cache(pathlib.Path("kept")).entry("key", 256, fill)
"""


def write_two(out):
    out.add([7, 8])
    out.end_document()


def test_a_process_waits_for_another_and_takes_over_when_that_is_killed(tmp_path, monkeypatch):
    is_waiting = threading.Event()
    monkeypatch.setattr(cache, "print", lambda *_, **__: is_waiting.set(), raising=False)
    store, fills = cache.Cache(tmp_path / "kept"), []
    with (
        subprocess.Popen([sys.executable, "-c", BUILDER], stdout=subprocess.PIPE) as builder,
        ThreadPoolExecutor() as threads,
    ):
        try:
            assert builder.stdout.readline() == b"halfway\n"
            fill = lambda out: fills.append(write_two(out))  # noqa: E731
            waiting = [threads.submit(store.entry, "key", 256, fill) for _ in range(2)]
            assert is_waiting.wait(30)
            assert fills == []
        finally:
            builder.kill()
        assert [entry.result().read(0, 9).tolist() for entry in waiting] == [[7, 8]] * 2
    assert len(fills) == len(entries(store.folder)) == 1


def test_without_locks_the_first_to_finish_wins(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def overtaken(out):
        store.entry("key", 256, write_two)
        write_two(out)

    monkeypatch.setattr(fcntl, "flock", flock)
    store = cache.Cache(tmp_path / "kept")
    assert store.entry("key", 256, overtaken).read(0, 9).tolist() == [7, 8]
    assert len(entries(store.folder)) == 1


@pytest.mark.parametrize("name", ["tokens.bin", "ends.bin", "manifest.json"])
def test_a_damaged_entry_is_made_again(name, tmp_path):
    feed(path="a.txt", cache="kept")
    cut_off(entries(tmp_path / "kept")[0] / name)
    with pytest.warns(JzeroWarning, match="is damaged"):
        assert documents("a.txt", cache="kept") == ["the book"]


def test_a_failure_leaves_nothing_behind(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("word " * 10**5)
    with full_disk(2**16), pytest.raises(JzeroError, match=r"Cannot keep tokens .* data\.cache"):
        feed(path="a.txt", cache="kept")

    def while_it_grows(self, texts, encode=Bytes.encode_all):
        (tmp_path / "a.txt").write_text("word " * 10)
        return encode(self, texts)

    monkeypatch.setattr(Bytes, "encode_all", while_it_grows)
    with pytest.raises(InputError, match=r"a\.txt changed while it was read"):
        feed(path="a.txt", cache="kept")
    assert entries(tmp_path / "kept") == []


def test_format_1_opens(tmp_path, monkeypatch):
    """The fixture is permanent: see its README."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "cache1", tmp_path / "copy"))
    monkeypatch.delattr(cache, "_build")
    assert documents("texts.jsonl", length=16, cache="cache") == ["first", "second"]
    (chat,) = segments("chats.jsonl", length=16, cache="cache")
    assert marked(tokenizer_in("bytes"), *chat) == "1+1=«2»"
